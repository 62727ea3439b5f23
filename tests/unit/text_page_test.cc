#include "coordinator/status/text_page.h"

#include <gmock/gmock.h>

#include "common/base/text.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

TEST(TextPage, ALineIsTruncatedByColumnsAtACharacterBoundary) {
  EXPECT_EQ(TruncateLine("abcd", 4), "abcd");
  EXPECT_EQ(TruncateLine("abcde", 4), "abc…");
  EXPECT_EQ(TruncateLine("漢字", 4), "漢字");
  EXPECT_EQ(TruncateLine("漢字a", 4), "漢…");
  EXPECT_EQ(TruncateLine("e\u0301e\u0301e\u0301", 2), "e\u0301…");
  EXPECT_EQ(TruncateLine("a\tb", 4), "a  …");
  EXPECT_EQ(TruncateLine("a", 0), "");
}

TEST(TextPage, ControlCharactersAndInvalidUtf8AreReplaced) {
  EXPECT_EQ(MakePrintable("é漢😀\n\t"), "é漢😀\n\t");
  for (const char* bytes : {"\x1b", "\x7f", "\x9b", "\xc2\x9b", "\xc0\x9b", "\xe6\x9b", "\xff",
                            "\xe2\x80\xa8", "\xed\xa0\x80"}) {
    EXPECT_THAT(MakePrintable(std::string("a") + bytes + "z"), testing::MatchesRegex("a\\?+z"));
  }
}

TEST(TextPage, TheLowestRankedLinesAreDroppedFirstAndCounted) {
  TextPage page;
  page.AddLines(kPriorityDetail, "d1\nd2\nd3");
  page.AddLines(kPrioritySummary, "a summary that is too wide");
  page.AddLines(kPriorityActionNeeded, "  held for a reason that is long");
  EXPECT_THAT(page.FitToScreen({6, 22}), ElementsAre("d1", "d2", "d3", "a summary that is too…",
                                                     "  held for a reason", "    that is long"));
  EXPECT_THAT(page.FitToScreen({5, 22}),
              ElementsAre("d1", "a summary that is too…", "  held for a reason", "    that is long",
                          "… 2 lines not shown; …"));
  EXPECT_THAT(page.FitToScreen({2, 22}),
              ElementsAre("  held for a reason t…", "… 4 lines not shown; …"));
  EXPECT_THAT(page.FitToScreen({1, 22}), ElementsAre("… 5 lines (1 urgent) …"));
}

TEST(TextPage, OutputFitsEveryTerminalSize) {
  TextPage page;
  page.AddLines(kPriorityActionNeeded,
                "      " + std::string(100, 'x') + "\n\n   \n漢字 漢字 漢字");
  page.AddLines(kPriorityDetail, "detail");
  for (size_t rows = 0; rows < 20; ++rows) {
    for (size_t columns = 0; columns < 20; ++columns) {
      const std::vector<std::string> fitted = page.FitToScreen({rows, columns});
      EXPECT_LE(fitted.size(), rows);
      for (const std::string& row : fitted) EXPECT_EQ(TruncateLine(row, columns), row);
    }
  }
}

}  // namespace
}  // namespace lockstep
