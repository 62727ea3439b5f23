#include "common/model/time_windows.h"

#include <gmock/gmock.h>

#include "tests/support/input_error.h"

namespace lockstep {
namespace {

using namespace std::chrono;

// Such as "shut until 2027-01-04T08:00:00Z".
std::string DescribeStateAt(const std::vector<std::string>& windows, year_month_day day,
                            minutes utc) {
  const WindowState state = GetWindowState(windows, sys_days(day) + utc);
  return (state.open ? "open" : "shut") +
         (state.next_change ? " until " + FormatTime(*state.next_change) : "");
}

constexpr year_month_day kSaturday = 2027y / January / 2;

TEST(TimeWindows, OpenAtTheStartTimeAndCloseAtTheEndTime) {
  const std::vector<std::string> office_hours{"Mon-Fri 09:00-17:00 Europe/Berlin"};
  EXPECT_EQ(DescribeStateAt({}, kSaturday, 0h), "open");
  EXPECT_EQ(DescribeStateAt(office_hours, kSaturday, 12h), "shut until 2027-01-04T08:00:00Z");
  EXPECT_EQ(DescribeStateAt(office_hours, 2027y / January / 4, 8h),
            "open until 2027-01-04T16:00:00Z");
  EXPECT_EQ(DescribeStateAt(office_hours, 2027y / January / 4, 16h),
            "shut until 2027-01-05T08:00:00Z");
}

TEST(TimeWindows, WrapPastMidnightAndTheEndOfTheWeekAndMerge) {
  EXPECT_EQ(DescribeStateAt({"friday 22:00-02:00 UTC"}, kSaturday, 1h),
            "open until 2027-01-02T02:00:00Z");
  EXPECT_EQ(DescribeStateAt({"Sat 22:00-02:00 UTC"}, kSaturday, 1h),
            "shut until 2027-01-02T22:00:00Z");
  EXPECT_EQ(DescribeStateAt({"Sat-Mon 00:00-24:00 UTC", "Tue,Thu 00:00-06:00 UTC"}, kSaturday, 1h),
            "open until 2027-01-05T06:00:00Z");
  EXPECT_EQ(DescribeStateAt({"Sun 09:00-10:00 Pacific/Auckland"}, kSaturday, 20h),
            "open until 2027-01-02T21:00:00Z");
}

TEST(TimeWindows, FollowDaylightSaving) {
  EXPECT_EQ(DescribeStateAt({"Sun 09:00-10:00 Europe/Berlin"}, 2027y / March / 27, 0h),
            "shut until 2027-03-28T07:00:00Z");
  // That night has no 02:00.
  EXPECT_EQ(DescribeStateAt({"Sun 02:00-03:00 Europe/Berlin"}, 2027y / March / 27, 0h),
            "shut until 2027-04-04T00:00:00Z");
}

TEST(TimeWindows, AnInvalidWindowIsClosedAndReportsTheError) {
  const WindowState state = GetWindowState({"Mon-Sun 00:00-24:00 Mars/Olympus"}, {});
  EXPECT_FALSE(state.open);
  EXPECT_THAT(state.parse_error, testing::HasSubstr("Mars/Olympus"));
}

TEST(TimeWindows, AreRefusedWithTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is not days, times and a zone"},
      {"Mon-Fri 09:00-17:00", "is not days, times and a zone"},
      {"Mo 09:00-17:00 UTC", "\"Mo\" is not a day"},
      {"Mon, 09:00-17:00 UTC", "is not a day"},
      {"Mon 9-17 UTC", "not a time of day"},
      {"Mon 09:00-24:30 UTC", "the minute"},
      {"Mon 09:00-09:00 UTC", "no time or a whole day"},
      {"Mon 09:00-17:00 localtime", "not a time zone"},
      {"Mon 09:00-17:00 Europe/../UTC", "not a time zone"}};
  for (const auto& test_case : cases) {
    EXPECT_THAT(test::CaptureInputError([&] { CheckWindow(test_case.first); }),
                testing::HasSubstr(test_case.second));
  }
}

}  // namespace
}  // namespace lockstep
