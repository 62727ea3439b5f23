#include "sdk/cache/core/backoff.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

namespace lockstep::cache::internal {

double GenerateRandomFraction() {
  thread_local std::minstd_rand engine(std::random_device{}());
  return std::uniform_real_distribution<double>()(engine);
}

std::chrono::microseconds ComputeBackoffDelay(size_t attempt_count, double random_fraction) {
  const double max_delay_us = std::min(1000 * std::pow(1.125, attempt_count), 50'000.0);
  return std::chrono::microseconds(std::lround(max_delay_us * (1 + random_fraction) / 2));
}

bool Backoff::Sleep() {
  const Instant now = Clock::now();
  if (now >= deadline_) return false;
  std::this_thread::sleep_until(
      std::min(deadline_, now + ComputeBackoffDelay(attempt_count_++, GenerateRandomFraction())));
  return true;
}

}  // namespace lockstep::cache::internal
