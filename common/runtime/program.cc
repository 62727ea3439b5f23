#include "common/runtime/program.h"

#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

#include "common/base/text.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

std::atomic<bool> is_restart_requested = false;

void OnRestartSignal(int /*signal*/) {
  is_restart_requested = true;
  ::kill(::getpid(), SIGTERM);
}

}  // namespace

int RunProgram(const char* name, const std::function<ExitCode()>& body) {
  std::signal(SIGPIPE, SIG_IGN);
  // An ignored SIGCHLD is inherited from the parent, and would make waiting for children fail.
  std::signal(SIGCHLD, SIG_DFL);
  try {
    return static_cast<int>(body());
  } catch (const std::exception& error) {
    std::fflush(stdout);
    if (log::GetFormat() == log::Format::kJson) {
      log::Write(log::Level::kError, {}, error.what());
    } else {
      std::fprintf(stderr, "%s: %s\n", name, MakePrintable(error.what()).c_str());
    }
    const auto* typed_error = dynamic_cast<const Error*>(&error);
    return static_cast<int>(typed_error ? typed_error->code() : ExitCode::kFailed);
  }
}

void NotifyReady() { sd_notify(0, "READY=1"); }

void CatchRestartSignal() { std::signal(SIGUSR2, OnRestartSignal); }

bool IsRestartRequested() { return is_restart_requested; }

}  // namespace lockstep
