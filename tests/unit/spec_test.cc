#include "common/model/spec.h"

#include <gmock/gmock.h>

#include "common/base/user_json.h"
#include "common/routing/names.h"
#include "tests/support/input_error.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using test::CaptureInputError;
using testing::ElementsAre;
using testing::HasSubstr;

Spec ParseSpecText(std::string_view text) { return ReadSpec(UserJson::Parse(text, "spec.json")); }

std::string MakeSpecText(const std::string& services, const std::string& extra_fields = "") {
  return R"({"dataset": "index", )" + extra_fields + R"("services": {)" + services + "}}";
}

Spec ParseSpecWithField(const std::string& field) {
  return ParseSpecText(MakeSpecText(R"("a": {})", field + ", "));
}

TEST(Spec, HasTheDocumentedDefaults) {
  const Spec spec = ParseSpecText(MakeSpecText(R"("a": {})"));
  EXPECT_EQ(spec.min_capacity, 0.5);
  EXPECT_EQ(spec.services.at("a").max_parallel.Resolve(100), 1);
  EXPECT_EQ(spec.withdraw_timeout, 10s);
  EXPECT_EQ(spec.drain_timeout, 1min);
  EXPECT_EQ(spec.swap_timeout, 10min);
  EXPECT_EQ(spec.absent_grace, 30s);
  EXPECT_EQ(spec.fetch_timeout, 1h);
  EXPECT_EQ(spec.forget_after, 1h);
  EXPECT_EQ(spec.max_failures.Resolve(100), 0);
  EXPECT_FALSE(spec.pause_on_failure);
}

// The simulations and many tests construct a Spec without parsing one.
TEST(Spec, MemberInitializersEqualTheParsersDefaults) {
  EXPECT_EQ(ParseSpecText(MakeSpecText(R"("a": {})")),
            (Spec{.dataset = "index", .services = {{"a", {}}}}));
}

TEST(Spec, ParsesAndValidatesKeepAndMaxFetching) {
  const auto parse_with = [](const std::string& extra_fields) {
    return ParseSpecText(MakeSpecText(R"("a": {})", extra_fields));
  };
  EXPECT_EQ(parse_with("").kept_version_count, 2);
  EXPECT_EQ(parse_with("").max_fetching, std::nullopt);
  EXPECT_EQ(parse_with(R"("keep": 50,)").kept_version_count, 50);
  EXPECT_EQ(parse_with(R"("max_fetching": 3,)").max_fetching->Resolve(100), 3);
  EXPECT_EQ(parse_with(R"("max_fetching": "10%",)").max_fetching->Resolve(5), 1);
  for (const char* keep : {R"("keep": 0,)", R"("keep": 51,)", R"("keep": "all",)"}) {
    EXPECT_THAT(CaptureInputError([&] { parse_with(keep); }), HasSubstr("spec.json: keep: "));
  }
  EXPECT_THAT(CaptureInputError([&] { parse_with(R"("max_fetching": 0,)"); }),
              HasSubstr("max_fetching: "));
}

TEST(Spec, ReadsAnalysisAsAnObjectOrABoolean) {
  EXPECT_EQ(ParseSpecWithField(R"("analysis": false)").analysis, std::nullopt);
  EXPECT_EQ(ParseSpecWithField(R"("analysis": true)").analysis, AnalysisSettings());
  EXPECT_EQ(ParseSpecWithField(R"("analysis": {})").analysis, AnalysisSettings());
  EXPECT_EQ(ParseSpecWithField(R"("analysis": {"min_requests": 1})").analysis,
            AnalysisSettings{.min_requests = 1});
  const Spec spec = ParseSpecWithField(
      R"("analysis": {"max_error_ratio": 1.001, "max_latency_ratio": 1000, "max_wait": "30d",
                      "min_requests": 1000000, "warm_up": "0s", "on_inconclusive": "hold"})");
  EXPECT_EQ(spec.analysis, (AnalysisSettings{.max_error_ratio = {1001},
                                             .max_latency_ratio = {1'000'000},
                                             .min_requests = 1'000'000,
                                             .max_wait = 720h,
                                             .warm_up = 0s,
                                             .hold_if_inconclusive = true}));
}

TEST(Spec, ReadsMaxSizeChangeAsAnObjectOrABoolean) {
  const auto parse_limits = [](const std::string& value) {
    return ParseSpecWithField(R"("max_size_change": )" + value).max_size_change;
  };
  EXPECT_EQ(parse_limits("false"), std::nullopt);
  EXPECT_EQ(parse_limits("true"), SizeChangeLimits());
  EXPECT_EQ(parse_limits(R"({"shrink": "2.9%"})"), SizeChangeLimits{.shrink = {29}});
  EXPECT_EQ(parse_limits(R"({"shrink": "100%", "growth": "100000%"})"),
            (SizeChangeLimits{.shrink = {1000}, .growth = {1'000'000}}));
}

TEST(Spec, ReadsTheTrafficOfEachStep) {
  const Spec spec = ParseSpecWithField(R"("steps": [{"to": 1, "hold": "1s", "traffic": "0%"},
      {"to": 2, "hold": "1s", "traffic": "100%"}, {"to": 3, "hold": "1s"}])");
  ASSERT_EQ(spec.steps.size(), 3);
  EXPECT_EQ(spec.steps[0].traffic, 0.0);
  EXPECT_EQ(spec.steps[1].traffic, 1.0);
  EXPECT_EQ(spec.steps[2].traffic, std::nullopt);
}

TEST(Spec, RefusesOnlyExplicitAnalysisInQueueOrder) {
  Spec spec = ParseSpecWithField(R"("order": "queue")");
  EXPECT_EQ(ParseSpecWithField(R"("order": "queue", "analysis": false)").analysis, std::nullopt);
  const auto has_reason = HasSubstr(R"(analysis: with "order": "queue", there is no coordinator)");
  for (const std::string value : {"true", "{}", R"({"warm_up": "1s"})"}) {
    EXPECT_THAT(
        CaptureInputError([&] { ParseSpecWithField(R"("order": "queue", "analysis": )" + value); }),
        has_reason);
  }
  spec.analysis.value().warm_up = 1s;
  EXPECT_THAT(CaptureInputError([&] { ValidateSpec(spec); }), has_reason);
}

TEST(Spec, ErrorsNameTheAnalysisSizeOrTrafficKey) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("analysis": "off")", "analysis: expected an object in { }, true or false, found string"},
      {R"("analysis": {"warmup": "1s"})", R"(analysis: unknown key "warmup"; did you mean)"},
      {R"("analysis": {"max_error_ratio": 0.9999})",
       R"(analysis.max_error_ratio: "0.9999" is not a number from 1 to 1000)"},
      {R"("analysis": {"max_error_ratio": "2x"})", "analysis.max_error_ratio: "},
      {R"("analysis": {"max_latency_ratio": 1e300})", "analysis.max_latency_ratio: "},
      {R"("analysis": {"min_requests": 0})", "analysis.min_requests: "},
      {R"("analysis": {"max_wait": 15})", "analysis.max_wait: "},
      {R"("analysis": {"on_inconclusive": "fail"})", "analysis.on_inconclusive: "},
      {R"("max_size_change": "50%")", "max_size_change: expected an object"},
      {R"("max_size_change": {"shrink": "101%"})", "max_size_change.shrink: "},
      {R"("max_size_change": {"growth": 2})", "max_size_change.growth: "},
      {R"("max_size_change": {"growth": "100001%"})",
       R"(max_size_change.growth: "100001%" is not a percentage from 0% to 100000%)"},
      {R"("steps": [{"to": 1, "hold": "1s", "traffic": "101%"}])", "steps[0].traffic: "},
      {R"("steps": [{"to": 1, "hold": "1s", "traffic": 0.05}])", "steps[0].traffic: "},
  };
  for (const auto& [field, expected_error] : cases) {
    EXPECT_THAT(CaptureInputError([&] { ParseSpecWithField(field); }),
                HasSubstr("spec.json: " + expected_error));
  }
}

TEST(Spec, ValidatesTheRangesOfAStoredSpec) {
  const std::vector<std::pair<Spec, std::string>> cases{
      {{.analysis = AnalysisSettings{.max_error_ratio = {999}}},
       "analysis.max_error_ratio: 0.999 is not from 1 to 1000"},
      {{.analysis = AnalysisSettings{.max_latency_ratio = {0}}}, "analysis.max_latency_ratio: "},
      {{.analysis = AnalysisSettings{.min_requests = 0}}, "analysis.min_requests: "},
      {{.analysis = AnalysisSettings{.max_wait = 721h}}, "analysis.max_wait: "},
      {{.analysis = AnalysisSettings{.warm_up = -1ms}}, "analysis.warm_up: "},
      {{.max_size_change = SizeChangeLimits{.shrink = {1001}}}, "max_size_change.shrink: "},
      {{.max_size_change = SizeChangeLimits{.growth = {-1}}}, "max_size_change.growth: "},
      {{.steps = {{.traffic = 1.5}}}, "steps[0].traffic: 150% is not from 0% to 100%"},
  };
  for (auto [spec, expected_error] : cases) {
    spec.services = {{"a", {}}};
    EXPECT_THAT(CaptureInputError([&] { ValidateSpec(spec); }), HasSubstr(expected_error));
  }
}

TEST(Spec, AcceptsAByteOrderMarkCommentsAndCrlf) {
  EXPECT_EQ(
      ParseSpecText("\xEF\xBB\xBF// Search\r\n{\r\n\t\"dataset\": \"index\", /* for now */\r\n"
                    "\t\"services\": {\"a\": {\"max_parallel\": \"2\"}}\r\n}\r\n"),
      ParseSpecText(MakeSpecText(R"("a": {"max_parallel": 2})")));
}

TEST(Spec, OrdersCallersFirst) {
  const Spec spec = ParseSpecText(MakeSpecText(
      R"("a": {}, "m": {"calls": ["a"]}, "n": {"calls": ["a"]}, "z": {"calls": ["n", "m"]})"));
  EXPECT_THAT(SortCallersFirst(spec), ElementsAre("z", "m", "n", "a"));
  EXPECT_THAT(ListCallers(spec, "a"), ElementsAre("m", "n"));
}

TEST(Spec, MakesEachShardAService) {
  const Spec spec = ParseSpecText(
      MakeSpecText(R"("a": {"calls": ["b"]}, "b": {"shards": 2, "max_parallel": 3})"));
  EXPECT_THAT(SortCallersFirst(spec), ElementsAre("a", "b@0", "b@1"));
  EXPECT_THAT(spec.services.at("a").calls, ElementsAre("b@0", "b@1"));
  EXPECT_EQ(spec.services.at("b@1").max_parallel.Resolve(9), 3);
  EXPECT_THAT(ListShards(ParseSpecText(MakeSpecText(R"("a": {"shards": 2})")), "a"),
              ElementsAre("a@0", "a@1"));
}

TEST(Spec, ErrorsNameTheLocationAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{\n\"dataset\": \"index\",\n}", "spec.json: invalid JSON at line 3"},
      {"", "invalid JSON at line 1"},
      {std::string("\xFF\xFE{\0}\0", 6), "save it as UTF-8"},
      {std::string(100, '['), "nested deeper than 16"},
      {"[]", "expected an object"},
      {R"({"services": {"a": {}}})", R"(the key "dataset" is missing)"},
      {MakeSpecText(""), "from 1 to 512 services"},
      {MakeSpecText(R"("a": {}, "a": {})"), R"("a" appears twice)"},
      {MakeSpecText(R"("a": {"max_paralel": 2})"),
       R"(services.a: unknown key "max_paralel"; did you mean "max_parallel"?)"},
      {MakeSpecText(R"("a": {"calls": "b"}, "b": {})"), "services.a.calls: expected a list"},
      {MakeSpecText(R"("a": {"calls": ["a"]})"), "cycle: a -> a"},
      {MakeSpecText(R"("a": {"calls": ["b"]}, "b": {"calls": ["c"]}, "c": {"calls": ["b"]})"),
       "cycle: c -> b -> c"},
      {MakeSpecText(R"("a": {"calls": ["postigns"]}, "postings": {})"),
       R"(unknown service "postigns"; did you mean "postings"?)"},
      {MakeSpecText(R"("a": {"calls": ["b"]}, "b": {}, "c": {})"), "no call connects c with a, b"},
      {MakeSpecText(R"("a@1": {})"), "not a safe service name"},
      {MakeSpecText(R"("a": {"shards": 0})"), "services.a.shards: \"0\" is not a whole number"},
      {MakeSpecText(R"("a": {"protocol": "tcp"})"), R"("tcp" is neither "http" nor "grpc")"},
      {MakeSpecText(R"("a": {})",
                    R"("swap": "hot", "steps": [{"to": 1, "hold": "1m", "traffic": "0%"}], )"),
       R"("traffic" needs "swap": "drain")"},
      {MakeSpecText(R"("a": {"shards": 2})", R"("swap": "hot", )"), "one service with no shards"},
      {MakeSpecText(R"("../a": {})"), "not a safe service name"},
      {MakeSpecText(R"("a": {"max_parallel": 0})"), "max_parallel: \"0\" is not a whole number"},
      {MakeSpecText(R"("a": {"max_parallel": 1.5})"), "not a whole number"},
      {MakeSpecText(R"("a": {})", R"("min_capacity": 0.5, )"), "fraction or a percentage"},
      {MakeSpecText(R"("a": {})", R"("min_capacity": "101%", )"), "from 0% to 100%"},
      {MakeSpecText(R"("a": {})", R"("swap_timeout": 10, )"), "a number and a unit"},
      {MakeSpecText(R"("a": {})", R"("swap_timeout": "0s", )"), "too short"},
      {MakeSpecText(R"("a": {})", R"("steps": [{"to": "10%"}], )"), R"(steps[0]: the key "hold")"},
      {MakeSpecText(R"("a": {})", R"("steps": [{"to": 1, "hold": "ask"}], )"),
       R"(or write "manual")"},
      {MakeSpecText(R"("a": {})",
                    R"("steps": [{"to": "9%", "hold": "1s"}, {"to": "5%", "hold": "1s"}], )"),
       "steps[1]: 5% comes after 9%"},
      {MakeSpecText(R"("a": {})", R"("max_failures": -1, )"), "max_failures: "},
      {MakeSpecText(R"("a": {})", R"("on_failure": "stop", )"),
       R"(neither "rollback" nor "pause")"},
      {MakeSpecText(R"("a": {})", R"("windows": [], )"), "always or never"},
      {MakeSpecText(R"("a": {})", R"("windows": ["Mon 09:00-10:00 Berlin"], )"), "windows[0]: "},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(CaptureInputError([&] { ParseSpecText(bad.first); }), HasSubstr(bad.second))
        << bad.first;
  }
}

TEST(NodeCount, RoundsAPercentageDownToAtLeastOne) {
  EXPECT_EQ(ParseNodeCount("25%").Resolve(3), 1);
  EXPECT_EQ(ParseNodeCount("25%").Resolve(11), 2);
  EXPECT_EQ(ParseNodeCount("29%").Resolve(100), 29);
}

TEST(Units, AreParsedAndFormatted) {
  EXPECT_EQ(ParseDuration("1h30m"), 90min);
  EXPECT_EQ(ParseDuration("1.5 s"), 1500ms);
  EXPECT_EQ(FormatDuration(90min), "90m");
  EXPECT_EQ(FormatDuration(1500ms), "1500ms");
  EXPECT_EQ(FormatPercent(2.0 / 3), "66.6%");
  EXPECT_EQ(FormatPercent(0.29), "29%");
  for (const char* bad : {"", "s", "-1s", "1x", "nans", "31d", "5min"}) {
    EXPECT_THROW(ParseDuration(bad), Error) << bad;
  }
}

TEST(Names, MustBeSafeAsAZnodeAPathAndAHeader) {
  for (const char* bad :
       {"", ".", "..", ".a", "-a", "a/b", "a b", "a\nb", "a,b", "a=b", "a@1", "é"}) {
    EXPECT_FALSE(IsValidName(bad)) << bad;
    EXPECT_FALSE(IsValidVersion(bad)) << bad;
  }
  EXPECT_FALSE(IsValidName(std::string(101, 'a')));
  EXPECT_TRUE(IsValidName("web-01.eu_west"));
  EXPECT_TRUE(IsValidVersion("2030-01-02T03:04:05Z+build"));
  EXPECT_THROW(CheckDatasetName("routes.json"), Error);
}

TEST(Names, AnAddressIsAHostAndAPort) {
  EXPECT_EQ(ParseAddress("[::1]:80").host, "::1");
  EXPECT_EQ(ParseAddress("db.example:65535").port, 65535);
  for (const char* bad : {"host", "host:", ":80", "host:0", "host:65536", "a b:1", "::1:80"}) {
    EXPECT_THROW(ParseAddress(bad), Error) << bad;
  }
}

}  // namespace
}  // namespace lockstep
