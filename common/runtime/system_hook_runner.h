// The production HookRunner, which spawns shell commands and makes HTTP requests. Call it only on
// the loop; it waits for hooks on other threads.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/runtime/hook_runner.h"

namespace lockstep {

// Returns the values to redact, which change when credentials are refreshed.
using SecretSource = std::function<std::vector<std::string>()>;

// Returns the last lines of the file, as for HookResult::output, with `secrets` redacted.
std::string ReadOutputTail(const fs::path& path, const std::vector<std::string>& secrets);

class SystemHookRunner final : public HookRunner {
 public:
  // A command's full output goes to <log_directory>/<hook>.log, which each run replaces. A file,
  // unlike a pipe, lets a hook leave a daemon running.
  //
  // The constructor kills commands left running by a killed agent: an old reload hook that finished
  // after a newer one would leave the service on the wrong data.
  //
  // The values of `get_secrets` are redacted from HookResult::output.
  SystemHookRunner(
      Loop& loop, fs::path log_directory,
      SecretSource get_secrets = [] { return std::vector<std::string>(); });

  [[nodiscard]] Subscription Run(const HookCall& call,
                                 std::function<void(HookResult)> done) override;

 private:
  Loop& loop_;
  const fs::path log_directory_;
  const SecretSource get_secrets_;
};

}  // namespace lockstep
