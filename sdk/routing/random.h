// Fast random numbers for the gate and the router. Each thread has its own generator, so any thread
// may call these. Not part of the SDK's interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>

namespace lockstep::internal {

// The top half of a 64-bit linear congruential generator, with Knuth's constants: no division.
inline uint64_t GenerateRandom32Bits() {
  using Engine =
      std::linear_congruential_engine<uint64_t, 6364136223846793005U, 1442695040888963407U, 0>;
  thread_local Engine engine(std::random_device{}());
  return engine() >> 32;
}

inline size_t GenerateRandomBelow(size_t limit) { return (GenerateRandom32Bits() * limit) >> 32; }

// In the range [0, 1).
inline double GenerateRandomFraction() {
  return static_cast<double>(GenerateRandom32Bits()) / 0x1p32;
}

}  // namespace lockstep::internal
