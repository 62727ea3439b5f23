// The supervisor of one --exec process: a detached, single-threaded run of the agent's program,
// which outlives the agent. It restarts the service with backoff, rotates its output and sets its
// OOM score. On SIGTERM, or once the process table no longer has its launch id, it stops the
// service's process group and exits. SIGUSR1 makes it read the table at once.
#pragma once

#include <span>
#include <string_view>

#include "common/base/error.h"
#include "common/base/units.h"

namespace lockstep {

// As the first argument of the agent's program, selects RunSupervisor().
inline constexpr std::string_view kSupervisorFlag = "--supervise";

// From SIGTERM to SIGKILL.
inline constexpr Duration kStopGracePeriod = std::chrono::seconds(10);

// The limit of each of an instance's two output files.
inline constexpr size_t kMaxOutputFileBytes = size_t{8} << 20;

// `arguments` are the table's directory, the instance's index and the launch id. Forks, and returns
// in the parent once the child has written its pid file. Does nothing if the instance already has a
// supervisor.
ExitCode RunSupervisor(std::span<char* const> arguments);

}  // namespace lockstep
