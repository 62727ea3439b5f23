// The LeaderExtension of `lockstep serve`: runs a dataset's check and notify hooks, and reports
// blocked rollouts. Runs on the leader's loop.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/controller/leader.h"

namespace lockstep {

struct LeaderHookSettings {
  std::optional<std::string> check;  // Each a shell command or an HTTP URL.
  std::optional<std::string> notify;
  Duration check_interval = std::chrono::seconds(10);
  Duration hook_timeout = std::chrono::minutes(1);
  fs::path log_directory;            // For the hooks' output.
  std::vector<std::string> secrets;  // Redacted from the stored output.
};

LeaderExtensionFactory MakeHookSupervisorFactory(Loop& loop, LeaderHookSettings settings);

}  // namespace lockstep
