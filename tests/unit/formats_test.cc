// Every later release must decode these literals. Add new ones; never change the existing ones.
#include <gmock/gmock.h>

#include <boost/algorithm/hex.hpp>

#include "agent/store/formats.h"
#include "common/artifact/manifest_file.h"
#include "common/artifact/piece_io.h"
#include "common/base/error.h"
#include "common/model/records.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr WallTime kNoon{Duration(43'200'000)};

TEST(FormatOne, SpecsDecode) {
  const Spec spec{.dataset = "index",
                  .services = {{"a", {{"b@0"}, {2, 0}, Protocol::kHttp, false}},
                               {"b@0", {{}, {1, 0.25}, Protocol::kGrpc}}},
                  .min_capacity = 0.75,
                  .drain_delay = Duration(5),
                  .observe_only = true,
                  .cut_streams = false,
                  .steps = {{{2, 0}, Duration(7)}, {{1, 0.5}, std::nullopt}},
                  .max_failures = {3, 0},
                  .pause_on_failure = true,
                  .forget_after = std::nullopt,
                  .windows = {"Mon 09:00-10:00 UTC"},
                  .kept_version_count = 3,
                  .max_fetching = NodeCount{4},
                  .subset_size = 64};
  EXPECT_EQ(Decode<Spec>(R"({"format":1,"dataset":"index","min_capacity":0.75,"absent_grace":30000,
    "drain_timeout":60000,"swap_timeout":600000,"withdraw_timeout":10000,"drain_delay":5,
    "hot":false,"observe":true,"cut_streams":false,"fetch_timeout":3600000,"forget_after":null,
    "steps":[{"to":{"fraction":0.0,"nodes":2},"hold":7},{"to":{"fraction":0.5,"nodes":1},"hold":null}],
    "max_failures":{"fraction":0.0,"nodes":3},"pause_on_failure":true,"queued":false,
    "exclusive":false,"subset":64,"keep":3,"max_fetching":{"fraction":0.0,"nodes":4},
    "windows":["Mon 09:00-10:00 UTC"],"services":{
    "a":{"calls":["b@0"],"max_parallel":{"fraction":0.0,"nodes":2},"protocol":"http","data":false},
    "b@0":{"calls":[],"max_parallel":{"fraction":0.25,"nodes":1},"protocol":"grpc","data":true}}})"),
            spec);
  EXPECT_EQ(Decode<Spec>(Encode(spec)), spec);
}

TEST(FormatOne, RolloutsAndReleasesDecode) {
  const Rollouts rollouts{.active = Rollout{.id = "7",
                                            .version = "T2",
                                            .rollback = true,
                                            .requested = {"ops@host", kNoon},
                                            .min_capacity = 0.25,
                                            .max_parallel = NodeCount{3},
                                            .preempt = true,
                                            .inherited_version = "T1",
                                            .epoch = 8,
                                            .started = kNoon,
                                            .previous_epoch = 6,
                                            .step = 1,
                                            .hold = CanaryHold{kNoon, true},
                                            .check_failure = Failure{"T2", "why", "output"},
                                            .already_dirty_nodes = {"a/1"},
                                            .nodes_lost_after_swap = {{"a", -1}},
                                            .stalled = true},
                          .good_versions = {"T1"},
                          .results = {{"6", "T3", Outcome::kRolledBack, "why", false, "output"}},
                          .missing_artifacts = {{"T1", {"c"}}},
                          .bad_versions = {"T3"},
                          .updated_version = "T0",
                          .pinned = Attribution{"ops@host", kNoon},
                          .epoch = 8};
  EXPECT_EQ(Decode<Rollouts>(R"({"format":1,"waiting":null,"good":["T1"],"lacking":{"T1":["c"]},
    "serial":8,
    "bad":["T3"],"updated":"T0","paused":null,"pinned":{"by":"ops@host","at":43200000},
    "active":{"id":"7","version":"T2","rollback":true,"requested":{"by":"ops@host","at":43200000},
    "min_capacity":0.25,"max_parallel":{"fraction":0.0,"nodes":3},"now":true,"started":43200000,
    "step":1,"hold":{"since":43200000,"over":true},"broken":["a/1"],"follows":6,"stalled":true,
    "check_failure":{"version":"T2","message":"why","output":"output","excused":false,"noted":false},
    "inherits":"T1","serial":8,"casualties":{"a":-1}},
    "ended":[{"id":"6","version":"T3","outcome":"rolled back","reason":"why","rollback":false,
    "output":"output"}]})"),
            rollouts);
  EXPECT_EQ(Decode<Rollouts>(Encode(rollouts)), rollouts);
  EXPECT_EQ(
      Decode<Release>(R"({"format":1,"parts":{"a":{"source":"/srv/a","digest":"sha256:00",
    "files":2,"bytes":3,"modes":"11","shape":"archive","within":"a","packed":true,
    "archive_bytes":4,"modified":5}}})"),
      (Release{
          {{"a", {"/srv/a", "sha256:00", 2, 3, "11", SourceType::kArchive, "a", true, 4, 5}}}}));
}

TEST(FormatOne, HistoriesDecode) {
  const Event event{EventKind::kFinish,
                    {"ops@host", kNoon},
                    "text",
                    {"a/1"},
                    "output",
                    "7",
                    "T2",
                    "rule",
                    RolloutSummary{Outcome::kFailed, Duration(9), 0.5},
                    4};
  EXPECT_EQ(Decode<History>(R"({"format":1,"events":[{"kind":"finish","number":4,"text":"text",
    "signature":{"by":"ops@host","at":43200000},"nodes":["a/1"],"output":"output","rollout":"7",
    "version":"T2","rule":"rule","result":{"outcome":"failed","took":9,"lowest_capacity":0.5}}]})"),
            History{{event}});
  EXPECT_EQ(Decode<Timings>(R"({"format":1,"nodes":{"a/1":{"reload":8}},
    "services":{"a":{"staging":1,"swap":8}}})"),
            (Timings{{{"a/1", {{"reload", Duration(8)}}}}, {{"a", {Duration(1), Duration(8)}}}}));
}

TEST(FormatOne, NodesAndRoutesDecode) {
  const NodeRecord node{
      {.version = "T1",
       .staged = "T2",
       .phase = Phase::kDraining,
       .dirty = true,
       .leaving = true,
       .zone = "east",
       .epoch = 8},
      {.allowed_version = "T2", .fallback_version = "T1", .lock_permits = 2, .lost = true},
      {.slot = Slot{"T2", 2, true, SwapMode::kDrain},
       .withdrawal = Withdrawal{9, true},
       .failure = Failure{"T2", "why", "output", true, true},
       .fetch_permit = "T2",
       .drained = Attribution{"ops@host", kNoon}},
      {.address = "h:1",
       .digest = "sha256:00",
       .activity = "draining",
       .times = {"7", {{"fetch", Duration(3)}}}}};
  EXPECT_EQ(Decode<NodeRecord>(R"({"format":1,"address":"h:1","version":"T1","staged":"T2",
    "digest":"sha256:00","shut":false,"zone":"east","times":{"rollout":"7","phases":{"fetch":3}},
    "phase":"draining","dirty":true,"activity":"draining","leaving":true,"adopted":false,
    "permit":"T2","lost":true,"slot":{"version":"T2","permits":2,"started":true,"hot":false,
    "own":false},"invitation":2,"serial":8,"fetch_permit":"T2",
    "withdrawal":{"round":9,"cleared":true},"detour":"T1","drained":{"by":"ops@host","at":43200000},
    "failure":{"version":"T2","message":"why","output":"output","excused":true,"noted":true}})"),
            node);
  EXPECT_EQ(Decode<NodeRecord>(Encode(node)), node);
  EXPECT_EQ(Decode<SlotQuota>(R"({"format":1,"version":"T2","open":3})"), (SlotQuota{"T2", 3}));
  EXPECT_EQ(Decode<Presence>(R"({"format":1,"folder":"f","where":"w","calls":["a"],"acks":{"a":4},
    "inbox":{"address":"h:2","token":"t"},"relayed":{"round":3,"callers":["a/1"]},"unstamped":7,
    "fetch":{"version":"T2","stage":"no_room","done":1,"total":2,"rate":3,"trouble":"why"}})"),
            (Presence{"f",
                      "w",
                      {"a"},
                      {{"a", 4}},
                      {"h:2", "t"},
                      {3, {"a/1"}},
                      7,
                      FetchProgress{"T2", FetchStage::kNoSpace, 1, 2, 3, "why"},
                      std::nullopt,
                      Capabilities::ForFirstRelease()}));
  EXPECT_EQ(Decode<RoutePage>(
                R"({"format":1,"nodes":{"n":{"address":"h:1","version":"T1","state":"absent"}}})"),
            (RoutePage{{{"n", {"h:1", "T1", RouteState::kAbsent}}}}));
  const auto routes_header =
      Decode<RoutesHeader>(R"({"format":1,"round":{"number":4,"versions":["T1"],
    "collector":"n","inbox":{"address":"h:2","token":"t"},"expected":2,
    "paging":{"pages":8,"reach":3}},
    "overlay":{"legend":[{"version":"T1","state":"absent"}],"strips":["","2a"]}})");
  EXPECT_EQ(routes_header.round, (AckRound{4, {"T1"}, "n", {"h:2", "t"}, 2, {8, 3}}));
  EXPECT_EQ(routes_header.overlay, (RouteOverlay{{{"T1", RouteState::kAbsent}}, {"", "2a"}}));
  EXPECT_EQ(Decode<TrafficSplit>(R"({"format":1,"shares":{"T1":0.5},"lowest_capacity":0.25})"),
            (TrafficSplit{{{"T1", 0.5}}, 0.25}));
}

TEST(FormatOne, AgentStateFilesDecode) {
  const test::TempDirectory directory;
  test::WriteTestFile(directory / "state.json", R"({"format":1,"version":"T2","digest":"sha256:00",
    "previous":"T1","door":"opening","dirty":true,"serial":8,
    "adopted":{"source":"/srv","digest":"sha256:00","files":1,"bytes":2,"modes":"",
    "shape":"folder","within":"","packed":false,"archive_bytes":0,"modified":0}})");
  EXPECT_EQ(ReadLocalState(directory / "state.json"),
            (LocalState{"T2", "sha256:00", "T1", GatePhase::kOpening, true,
                        Artifact{"/srv", "sha256:00", 1, 2}, 8}));
  test::WriteTestFile(directory / "identity.json", R"({"format":1,"id":"12ab","service":"a"})");
  EXPECT_EQ(ReadIdentity(directory / "identity.json").id, "12ab");
}

// The header, then the root directory, the symlink "l" and the file "words", which contains "abc".
TEST(FormatOne, ManifestsDecode) {
  std::string hex =
      "00 0000000000000000 7300000000000000"
      "622cab7dfcdbe37a76e48efb62bb44222e7323ee26dd06b233fd722e651161f8"
      "64 ed01 0000 00000000 000000000000 0000000000 00000000"
      "6c ff01 0100 05000000 000000000000 0000000000 00000000 6c 776f726473"
      "66 a401 0500 20000000 030000000000 0000000000 00000000 776f726473"
      "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
  std::erase(hex, ' ');
  const std::string file = "lockstep manifest 1\n" + boost::algorithm::unhex(hex);
  const ManifestFile decoded_file = DecodeManifestFile(file);
  EXPECT_EQ(decoded_file.source_type, SourceType::kDirectory);
  EXPECT_EQ(decoded_file.chunk_table_offset, file.size());
  ASSERT_EQ(decoded_file.manifest.size(), 3);
  EXPECT_EQ(decoded_file.manifest[1].content, "words");
  EXPECT_EQ(decoded_file.manifest[2].mode, 0644);
  EXPECT_EQ(decoded_file.manifest[2].bytes, 3);

  const test::TempDirectory directory;
  test::WriteTestFile(directory / "words", "abc");
  fs::permissions(directory / "words", fs::perms(0644));
  fs::permissions(directory.path(), fs::perms(0755));
  fs::create_symlink("words", directory / "l");
  ProgressCounter progress;
  EXPECT_EQ(EncodeManifestFile(BuildManifestFile(directory.path(), {{}, progress})), file);
  // A chunk is encoded as its XXH3 hash, then its length.
  EXPECT_EQ(EncodeHex(EncodeChunk(FingerprintChunk("abc"))), "50392f89945faf7803000000");
}

TEST(Formats, ANewerOrCorruptRecordIsAnErrorNotADefault) {
  EXPECT_THAT([] { Decode<RoutesHeader>(R"({"format":2,"number":4,"versions":[]})"); },
              ThrowsMessage<Error>(HasSubstr("format 2")));
  for (const char* text :
       {"", "[]", R"({"format":1})",
        R"({"format":1,"nodes":{"n":{"address":"h:1","version":"T1","state":"?"}}})",
        R"({"format":1,"nodes":{"n":{"address":"h:1\n","version":"","state":"absent"}}})"}) {
    EXPECT_THAT([&] { Decode<RoutePage>(text); }, ThrowsMessage<Error>(HasSubstr("damaged")))
        << text;
  }
}

TEST(Formats, AnOutOfRangeNumberIsReportedAsCorrupt) {
  for (const char* number : {"1e300", "0.5", "4294967297", "-2147483648", "\"1\"", "null"}) {
    const std::string text = fmt::format(R"({{"format":1,"version":"T1","open":{}}})", number);
    EXPECT_THAT([&] { Decode<SlotQuota>(text); },
                ThrowsMessage<Error>(HasSubstr("damaged: open: ")))
        << number;
  }
  EXPECT_THAT([] { Decode<TrafficSplit>(R"({"format":1,"shares":{"T1":-1}})"); },
              ThrowsMessage<Error>(HasSubstr("damaged: shares: -1 is not between 0 and 1")));
  EXPECT_THAT(
      [] { Decode<Timings>(R"({"format":1,"nodes":{"a/1":{"reload":9223372036854775807}}})"); },
      ThrowsMessage<Error>(HasSubstr("damaged: nodes: 9223372036854775807 is not between")));
}

TEST(Formats, FractionsRoundTripExactly) {
  for (int size = 1; size < 3000; ++size) {
    const TrafficSplit split{{{"T1", 1.0 / size}}, 1 - 1.0 / size};
    ASSERT_EQ(Decode<TrafficSplit>(Encode(split)), split);
  }
}

TEST(Formats, HookOutputThatIsNotUtf8IsStillStored) {
  const NodeRecord node{{}, {}, {.failure = Failure{.output = "caf\xE9!"}}};
  EXPECT_EQ(Decode<NodeRecord>(Encode(node)).failure.value().output, "caf\uFFFD!");
}

}  // namespace
}  // namespace lockstep
