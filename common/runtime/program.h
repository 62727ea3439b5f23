// A program's start and exit: signal setup, top-level exception handling, and systemd's readiness
// notification and restart signal.
#pragma once

#include <functional>

#include "common/base/error.h"

namespace lockstep {

// Runs `body` and returns the exit code. An exception is reported on standard error.
int RunProgram(const char* name, const std::function<ExitCode()>& body);

// Reports that startup is complete to a Type=notify unit. Does nothing outside one.
void NotifyReady();

// Installs a SIGUSR2 handler that makes IsRestartRequested() true and sends SIGTERM to this
// process. SIGUSR2 means that the program will be started again after it exits.
void CatchRestartSignal();
[[nodiscard]] bool IsRestartRequested();

}  // namespace lockstep
