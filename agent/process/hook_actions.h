// The special forms of a hook's action that --exec and --load introduce. Pure.
#pragma once

#include <string>
#include <string_view>

#include "common/runtime/hook_runner.h"

namespace lockstep {

// The action of a hook that the agent implements. ValidateHook() rejects it as a user's.
inline constexpr std::string_view kBuiltInAction = " ";

// In a URL, stands for the HOST:PORT of the service's process.
inline constexpr std::string_view kBackendPlaceholder = "{backend}";

inline bool HasBackendPlaceholder(std::string_view action) {
  return IsHttpUrl(action) && action.contains(kBackendPlaceholder);
}

inline std::string ReplaceBackendPlaceholder(std::string action, std::string_view address) {
  while (HasBackendPlaceholder(action))
    action.replace(action.find(kBackendPlaceholder), kBackendPlaceholder.size(), address);
  return action;
}

}  // namespace lockstep
