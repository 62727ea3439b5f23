// Captures the message of an invalid-input error, for assertions.
#pragma once

#include <string>

#include "common/base/error.h"

namespace lockstep::test {

// Runs `action` and returns the message of the Error with `kInvalidInput` that it throws. Returns a
// fixed text in parentheses if `action` succeeds or throws an Error with another code.
template <typename Action>
std::string CaptureInputError(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.code() == ExitCode::kInvalidInput ? error.what() : "(failed, but did not refuse)";
  }
  return "(accepted)";
}

}  // namespace lockstep::test
