// Time types, and parsing and formatting of durations, percentages, sizes and rates. The parsers
// throw Error for invalid input.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

using Duration = std::chrono::milliseconds;
using Instant = std::chrono::steady_clock::time_point;
using WallTime = std::chrono::time_point<std::chrono::system_clock, Duration>;

inline constexpr Duration kMaxDuration = std::chrono::days(30);

// Parses "250ms", "10s", "1.5m" or "1h30m". Rejects a number without a unit, and more than 30 days.
Duration ParseDuration(std::string_view text);
Duration ParsePositiveDuration(std::string_view text);
std::string FormatDuration(Duration duration);

// Parses "50%" as 0.5. Accepts "0", but rejects any other number without "%" as ambiguous.
double ParsePercent(std::string_view text);

// As ParsePercent, whose `max_percent` is 100.
double ParsePercentUpTo(std::string_view text, int max_percent);

// Parses "2" or "1.5". Rejects a negative number and an exponent.
double ParseDecimal(std::string_view text, int min_value, int max_value);

// Rounds down to 0.1%, so that the result never exceeds `fraction`.
std::string FormatPercent(double fraction);

std::string FormatBytes(uint64_t bytes);

// Parses "50MB/s", "1.5GiB/s" or "400Mbit/s" into bytes per second. Rejects the ambiguous "50M" and
// "50Mb".
uint64_t ParseRate(std::string_view text);

// Rounds for display, as in "0.250s", "12.3s" or "1h05m".
std::string FormatElapsed(Duration duration);

// Formats `time` in UTC. `format` is a strftime format.
std::string FormatTime(WallTime time, const char* format = "%Y-%m-%dT%H:%M:%SZ");

WallTime GetWallTime();

}  // namespace lockstep
