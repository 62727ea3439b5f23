// Key and value types, and their limits. Both are arbitrary bytes and may be empty.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "common/base/units.h"

namespace lockstep::cache {

using Clock = std::chrono::steady_clock;

inline constexpr size_t kMaxKeyBytes = 1024;
inline constexpr size_t kMaxValueBytes = 1'000'000;  // Fits memcached's default item size.
inline constexpr Duration kMaxDuration = std::chrono::days(28);

// nullopt if the key has no value.
using Row = std::optional<std::string>;

// Distinguishes tables of the same name, such as on another server or after being recreated.
using TableId = std::array<char, 16>;

// Returns the row that replaces the current one. It is called again after a write conflict, so it
// must have no side effects. If it throws, nothing is written.
using Change = std::function<Row(const Row& current)>;

}  // namespace lockstep::cache
