// Error, the base class of Lockstep's exceptions, which carries the process exit code to use.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

enum class ExitCode {
  kSuccess = 0,
  kFailed = 1,
  kInvalidInput = 2,
  kUnreachable = 3,
  kRolloutReplaced = 4,
  kInterrupted = 130,
};

class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

// For invalid input. The message should name the input and the reason.
template <typename... Args>
[[noreturn]] void ThrowInvalidInput(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitCode::kInvalidInput, fmt::format(format, std::forward<Args>(args)...));
}

// For a valid request whose execution failed. `Exception` is Error or a subclass.
template <typename Exception = Error, typename... Args>
[[noreturn]] void ThrowFailure(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(ExitCode::kFailed, fmt::format(format, std::forward<Args>(args)...));
}

// Returns `function()`. An Error from it is rethrown with "<context>: " before its message, as a
// plain Error with the same exit code.
template <typename Function>
auto WithErrorContext(const std::string& context, Function function) {
  try {
    return function();
  } catch (const Error& error) {
    throw Error(error.code(), context + ": " + error.what());
  }
}

}  // namespace lockstep
