// The cache library's runtime exceptions. Invalid input or settings throw a plain Error
// with ExitCode::kInvalidInput instead, and change nothing.
#pragma once

#include "common/base/error.h"

namespace lockstep::cache {

// The kind of a Failure.
enum class Fault {
  kUnavailable,     // A server was unreachable, timed out or returned an error.
  kBusy,            // The key or all permits were held until the deadline. Nothing changed.
  kOutcomeUnknown,  // A write was sent and got no reply. It may have taken effect, or still may.
  kDamaged,         // The stored data is not in a format that this version reads.
};

class Failure : public Error {
 public:
  Failure(Fault fault, const std::string& message)
      : Error(fault == Fault::kUnavailable ? ExitCode::kUnreachable : ExitCode::kFailed, message),
        fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// A request that never reached a server, and so cannot have had an effect.
struct NotSentFailure : Failure {
  explicit NotSentFailure(const std::string& message) : Failure(Fault::kUnavailable, message) {}
};

template <typename... Args>
[[noreturn]] void ThrowCacheFailure(Fault fault, fmt::format_string<Args...> format,
                                    Args&&... args) {
  throw Failure(fault, fmt::format(format, std::forward<Args>(args)...));
}

// Internal. Runs `step`, which makes a write take effect, and rethrows any Failure other than
// NotSentFailure as kOutcomeUnknown.
template <typename Step>
auto RunWriteAndClassifyFailure(Step step) {
  try {
    return step();
  } catch (const NotSentFailure&) {
    throw;
  } catch (const Failure& failure) {
    ThrowCacheFailure(Fault::kOutcomeUnknown, "the write may or may not have happened: {}",
                      failure.what());
  }
}

}  // namespace lockstep::cache
