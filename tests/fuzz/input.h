// The entry point and helpers of the fuzz targets.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "common/base/error.h"

namespace lockstep::fuzz {

// Each target defines this.
void FuzzOneInput(std::string_view input);

// Removes the first byte of `input` and returns it modulo `count`. Returns 0 if `input` is empty.
inline size_t ConsumeChoice(std::string_view& input, size_t count) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte % count;
}

inline void Require(bool condition, const char* invariant) {
  if (condition) return;
  fmt::print(stderr, "invariant violated: {}\n", invariant);
  std::abort();
}

// Returns false if `parse` throws Error, as it should for bad input. Other exceptions are bugs, and
// propagate to the fuzzer.
template <typename Parse>
bool IsAccepted(Parse parse) {
  try {
    parse();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace lockstep::fuzz
