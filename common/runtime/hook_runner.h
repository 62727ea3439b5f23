// The interface for running hooks: shell commands and URLs that the operator configures. They come
// from flags or a configuration file, never from ZooKeeper. Failures are reported in HookResult.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "common/runtime/loop.h"

namespace lockstep {

bool IsHttpUrl(std::string_view action);

// Returns `action`. Throws for a malformed URL, and for an empty command, which would always
// succeed.
std::string ValidateHook(const std::string& action);

// Whether `expected` is in `output`, other than as part of a longer label: "T1" is in "on T1." but
// not in "T10" or "T1.2".
bool ContainsLabel(std::string_view output, std::string_view expected);

struct HookCall {
  std::string name;
  std::string action;  // A shell command or an HTTP URL.
  Duration timeout{};
  // The key "VERSION" is passed to a command as $LOCKSTEP_VERSION, and to a URL as the header
  // Lockstep-Hook-Version.
  std::map<std::string, std::string> variables;
  bool use_get = false;         // Request a URL with GET instead of POST.
  std::string json_input;       // A command's standard input, or the body of a POST.
  std::string expected_output;  // If set, the hook fails unless its output contains this label.
  bool may_use_proxy = false;   // Honor https_proxy and no_proxy.
};

struct HookResult {
  std::string error_message;  // Empty on success; otherwise, for example, "exited with 3".
  std::string output;         // The last lines of the output.
  // False if a local problem, such as a full disk, prevented a proper run.
  bool is_conclusive = true;
};

class HookRunner {
 public:
  virtual ~HookRunner() = default;

  // Calls `done` later, on the loop. Destroying the result first cancels the hook and the callback.
  [[nodiscard]] virtual Subscription Run(const HookCall& call,
                                         std::function<void(HookResult)> done) = 0;
};

}  // namespace lockstep
