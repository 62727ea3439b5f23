#include "common/base/units.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <map>
#include <optional>

#include "common/base/error.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

struct Unit {
  std::string_view name;
  int64_t milliseconds;
};
// "ms" must precede its prefix "m".
constexpr std::array<Unit, 5> kUnits{
    {{"ms", 1}, {"s", 1'000}, {"m", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}}};

void SkipSpaces(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
}

std::optional<double> ConsumeNumber(std::string_view& text) {
  SkipSpaces(text);
  double number = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc() || !std::isfinite(number) || number < 0) return std::nullopt;
  text.remove_prefix(end - text.data());
  SkipSpaces(text);
  return number;
}

}  // namespace

Duration ParseDuration(std::string_view text) {
  double total = 0;
  std::string_view remaining = text;
  do {
    const std::optional<double> number = ConsumeNumber(remaining);
    const auto* unit = std::ranges::find_if(
        kUnits, [&](const Unit& candidate) { return remaining.starts_with(candidate.name); });
    if (!number || unit == kUnits.end()) {
      ThrowInvalidInput(
          "{} is not a duration; write a number and a unit, such as 500ms, 10s, 5m or 1h",
          Quote(text));
    }
    total += *number * static_cast<double>(unit->milliseconds);
    remaining.remove_prefix(unit->name.size());
    SkipSpaces(remaining);
  } while (!remaining.empty());
  if (total > static_cast<double>(kMaxDuration.count()))
    ThrowInvalidInput("{} is above the limit of 30d", Quote(text));
  return Duration(std::llround(total));
}

Duration ParsePositiveDuration(std::string_view text) {
  const Duration duration = ParseDuration(text);
  if (duration == Duration::zero())
    ThrowInvalidInput("{} is too short; the minimum is 1ms", Quote(text));
  return duration;
}

std::string FormatDuration(Duration duration) {
  const int64_t count = duration.count();
  for (auto unit = kUnits.rbegin(); count > 0 && unit != kUnits.rend(); ++unit) {
    if (count % unit->milliseconds == 0) {
      return fmt::format("{}{}", count / unit->milliseconds, unit->name);
    }
  }
  return "0s";
}

double ParsePercent(std::string_view text) { return ParsePercentUpTo(text, 100); }

double ParsePercentUpTo(std::string_view text, int max_percent) {
  std::string_view remaining = text;
  const std::optional<double> number = ConsumeNumber(remaining);
  if (number && remaining.empty() && *number != 0) {
    ThrowInvalidInput("{} could be a fraction or a percentage; write it with a % sign, such as 50%",
                      Quote(text));
  }
  if (!number || *number > max_percent || (!remaining.empty() && remaining != "%")) {
    ThrowInvalidInput("{} is not a percentage from 0% to {}%", Quote(text), max_percent);
  }
  return *number / 100;
}

double ParseDecimal(std::string_view text, int min_value, int max_value) {
  std::string_view remaining = text;
  const std::optional<double> number = ConsumeNumber(remaining);
  if (!number || !remaining.empty() || *number < min_value || *number > max_value)
    ThrowInvalidInput("{} is not a number from {} to {}", Quote(text), min_value, max_value);
  return *number;
}

std::string FormatPercent(double fraction) {
  return fmt::format("{:g}%", std::floor(fraction * 1000 + 1e-6) / 10);
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  auto amount = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; amount >= 1024; amount /= 1024) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}iB", amount, prefixes.front());
}

uint64_t ParseRate(std::string_view text) {
  static const std::map<std::string_view, double> units{
      {"B", 1},          {"kB", 1e3},       {"KB", 1e3},      {"MB", 1e6},
      {"GB", 1e9},       {"KiB", 1 << 10},  {"MiB", 1 << 20}, {"GiB", 1 << 30},
      {"kbit", 1e3 / 8}, {"Mbit", 1e6 / 8}, {"Gbit", 1e9 / 8}};
  std::string_view remaining = text;
  const std::optional<double> number = ConsumeNumber(remaining);
  if (remaining.ends_with("/s")) remaining.remove_suffix(2);
  if (!number || !units.contains(remaining)) {
    ThrowInvalidInput(
        "{} is not a rate with a valid unit; write, for example, 50MB/s, 1GiB/s or 400Mbit/s",
        Quote(text));
  }
  const double rate = *number * units.at(remaining);
  if (rate < 1e3 || rate > 1e12)
    ThrowInvalidInput("{} is not between 1kB/s and 1000GB/s", Quote(text));
  return static_cast<uint64_t>(rate);
}

std::string FormatElapsed(Duration duration) {
  const int64_t seconds = duration.count() / 1000;
  if (seconds >= 3600) return fmt::format("{}h{:02}m", seconds / 3600, seconds / 60 % 60);
  if (seconds >= 60) return fmt::format("{}m{:02}s", seconds / 60, seconds % 60);
  return fmt::format("{:.{}f}s", std::chrono::duration<double>(duration).count(),
                     seconds < 1 ? 3 : 1);
}

WallTime GetWallTime() { return std::chrono::floor<Duration>(std::chrono::system_clock::now()); }

std::string FormatTime(WallTime time, const char* format) {
  const std::time_t seconds = time.time_since_epoch() / std::chrono::seconds(1);
  std::tm calendar_time{};
  gmtime_r(&seconds, &calendar_time);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format, &calendar_time)};
}

}  // namespace lockstep
