#include "common/model/time_windows.h"

#include <cctz/time_zone.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <boost/algorithm/string/predicate.hpp>
#include <cctype>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

using TimeInterval = std::pair<WallTime, WallTime>;

constexpr int kMinutesPerDay = 24 * 60;
constexpr std::array<std::string_view, 7> kDays{"monday", "tuesday",  "wednesday", "thursday",
                                                "friday", "saturday", "sunday"};

struct Window {
  std::bitset<kDays.size()> days;  // The days on which the window opens.
  int start_minute = 0;            // Minutes after that day's midnight.
  int end_minute = 0;              // Exceeds kMinutesPerDay if the window ends on the next day.
  cctz::time_zone zone;
};

size_t ParseDay(const std::string& text) {
  for (size_t day = 0; day < kDays.size(); ++day) {
    if (text.size() >= 3 && boost::istarts_with(kDays.at(day), text)) return day;
  }
  ThrowInvalidInput("{} is not a day; write days as Mon-Fri or Sat,Sun", Quote(text));
}

std::bitset<kDays.size()> ParseDays(const std::string& text) {
  std::bitset<kDays.size()> days;
  for (const std::string& range : Split(text, ',')) {
    const size_t dash = range.find('-');
    size_t day = ParseDay(range.substr(0, dash));
    const size_t last = dash == std::string::npos ? day : ParseDay(range.substr(dash + 1));
    for (days.set(day); day != last; days.set(day)) day = (day + 1) % kDays.size();
  }
  return days;
}

int ParseTimeOfDay(const std::string& text) {
  const std::vector<std::string> parts = Split(text, ':');
  if (parts.size() != 2 || parts[1].size() != 2) {
    ThrowInvalidInput("{} is not a time of day such as 09:30", Quote(text));
  }
  const int hour = WithErrorContext("the hour", [&] { return ParseInteger(parts[0], 0, 24); });
  return hour * 60 + WithErrorContext("the minute", [&] {
           return ParseInteger(parts[1], 0, hour < 24 ? 59 : 0);
         });
}

cctz::time_zone LoadTimeZone(const std::string& name) {
  // cctz also accepts paths and "localtime", which would differ between machines.
  const bool is_zone_name = std::isupper(static_cast<uint8_t>(name.front())) != 0 &&
                            name.find_first_of(".:") == std::string::npos;
  cctz::time_zone zone;
  if (!is_zone_name || !cctz::load_time_zone(name, &zone)) {
    ThrowInvalidInput(
        "{} is not a time zone in this machine's tzdata, such as Europe/Berlin or UTC",
        Quote(name));
  }
  return zone;
}

Window ParseWindow(const std::string& text) {
  std::vector<std::string> words = Split(text, ' ');
  std::erase(words, "");
  const std::vector<std::string> times = Split(words.size() == 3 ? words[1] : "", '-');
  if (times.size() != 2) {
    ThrowInvalidInput(
        R"({} is not days, times and a zone, as in "Mon-Fri 09:00-17:00 Europe/Berlin")",
        Quote(text));
  }
  Window window{ParseDays(words[0]), ParseTimeOfDay(times[0]), ParseTimeOfDay(times[1]),
                LoadTimeZone(words[2])};
  if (window.start_minute == window.end_minute || window.start_minute == kMinutesPerDay) {
    ThrowInvalidInput("{} could be no time or a whole day; a whole day is 00:00-24:00",
                      Quote(words[1]));
  }
  if (window.end_minute < window.start_minute) window.end_minute += kMinutesPerDay;
  return window;
}

// Appends the window's intervals from one day before `now` to eight days after it.
void AddWindowIntervals(const Window& window, WallTime now, std::vector<TimeInterval>& intervals) {
  const cctz::civil_day today(cctz::convert(now, window.zone));
  for (cctz::civil_day day = today - 1; day <= today + 8; ++day) {
    if (!window.days.test(static_cast<size_t>(cctz::get_weekday(day)))) continue;
    const cctz::civil_minute midnight(day);
    intervals.emplace_back(cctz::convert(midnight + window.start_minute, window.zone),
                           cctz::convert(midnight + window.end_minute, window.zone));
  }
}

}  // namespace

std::string CheckWindow(const std::string& text) {
  ParseWindow(text);
  return text;
}

WindowState GetWindowState(const std::vector<std::string>& windows, WallTime now) {
  WindowState state{.open = windows.empty()};
  std::vector<TimeInterval> intervals;
  for (const std::string& text : windows) {
    try {
      AddWindowIntervals(ParseWindow(text), now, intervals);
    } catch (const Error& error) {
      state.parse_error = error.what();
    }
  }
  std::ranges::sort(intervals);
  for (const auto& [from, to] : intervals) {
    if (to <= now || to == from) continue;
    if (!state.next_change) {
      state.open = from <= now;
      state.next_change = state.open ? to : from;
    } else if (state.open && from <= *state.next_change) {
      state.next_change = std::max(*state.next_change, to);
    }
  }
  return state;
}

}  // namespace lockstep
