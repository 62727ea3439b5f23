// Data delivery logic: manifests, chunking, segments, retention, fetch limits and locations.
#include <gmock/gmock.h>

#include <random>

#include "agent/fetch/delta_planner.h"
#include "agent/swap/retention.h"
#include "common/artifact/location.h"
#include "common/artifact/manifest_file.h"
#include "common/artifact/piece_io.h"
#include "common/artifact/source_access.h"
#include "common/controller/fetch_limiter.h"
#include "tests/support/input_error.h"
#include "tests/support/test_utils.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep {
namespace {

using test::CaptureInputError;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Kind = ManifestEntry::Kind;
using Strings = std::vector<std::string>;

struct SeededRandom {
  std::mt19937 engine;

  uint32_t NextBelow(size_t bound) { return engine() % bound; }
};

void ForEachSeed(unsigned count, void (*check)(SeededRandom& rng)) {
  for (unsigned seed = 1; seed <= count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    SeededRandom rng{std::mt19937(seed)};
    check(rng);
  }
}

Manifest MakeManifest(const std::vector<ManifestEntry>& entries) {
  Manifest manifest = MakeEmptyManifest();
  for (const ManifestEntry& entry : entries) manifest.Add(entry);
  manifest.SortAndValidate();
  return manifest;
}

Manifest MakeSampleManifest() {
  return MakeManifest({{"ab", Kind::kDirectory},
                       {"ab/file", Kind::kFile, 0644, kPieceBytes + 1},
                       {"ab/up", Kind::kSymlink, 0, 0, "./.."},
                       {"ab.c", Kind::kFile},
                       {"abc", Kind::kDirectory},
                       {"abc/d", Kind::kFile, 04755}});
}

TEST(Manifests, RefuseEscapingPathsAndInvalidEntries) {
  const auto get_error = [](const std::vector<ManifestEntry>& entries) {
    return CaptureInputError([&] { MakeManifest(entries); });
  };
  for (const char* path : {"/a", "..", "a/../b", "a//b", "./a", "a/"}) {
    EXPECT_THAT(get_error({{path}}), HasSubstr("may lead outside")) << path;
  }
  EXPECT_THAT(get_error({{std::string_view("a\0b", 3)}}), HasSubstr("may lead outside"));
  EXPECT_THAT(get_error({{std::string(256, 'a')}}), HasSubstr("over 255 bytes"));
  EXPECT_THAT(get_error({{"a"}, {"a"}}), HasSubstr("duplicate path"));
  EXPECT_THAT(get_error({{"a/b"}}), HasSubstr("not a directory"));
  EXPECT_THAT(get_error({{"a", Kind::kSymlink, 0, 0, "."}, {"a/b"}}), HasSubstr("not a directory"));
  EXPECT_THAT(get_error({{"a", Kind::kFile, 0, uint64_t{1} << 45}}), HasSubstr("larger than"));
}

TEST(Manifests, ASubdirectoryHasOnlyItsEntriesAndNoSetuidBit) {
  const Manifest subtree = MakeSampleManifest().ExtractSubdirectory("abc").value();
  ASSERT_EQ(subtree.size(), 2);
  EXPECT_EQ(subtree[1].path, "d");
  EXPECT_EQ(subtree[1].mode, 0755);
  EXPECT_FALSE(MakeSampleManifest().ExtractSubdirectory("ab.c"));
  EXPECT_FALSE(MakeSampleManifest().ExtractSubdirectory("a"));
  EXPECT_THAT(CaptureInputError([] { return MakeSampleManifest().ExtractSubdirectory("ab"); }),
              HasSubstr("may lead outside"));
}

TEST(Manifests, ATruncatedOrBitFlippedManifestFileIsRefused) {
  const std::string file = EncodeManifestFile({.manifest = MakeSampleManifest()});
  // The 8 bytes after this offset are `archive_bytes`, which is checked against the source, not by
  // DecodeManifestFile.
  constexpr size_t kSourceTypeOffset = 20;
  for (size_t position = 0; position < file.size(); ++position) {
    EXPECT_THAT(CaptureInputError([&] { DecodeManifestFile(file.substr(0, position)); }),
                HasSubstr("it is"))
        << position;
    std::string changed = file;
    changed[position] ^= 4;
    if (position > kSourceTypeOffset && position < kSourceTypeOffset + 9) continue;
    EXPECT_THAT(CaptureInputError([&] { DecodeManifestFile(changed); }), testing::StartsWith("it"))
        << position;
  }
}

// A checksum does not make the entries valid, since a manifest's author can recompute it.
TEST(Manifests, CorruptEntriesAreRefusedOrSafe) {
  ForEachSeed(20'000, [](SeededRandom& rng) {
    std::string bytes = MakeSampleManifest().Encode();
    for (uint32_t edit_count = 1 + rng.NextBelow(3); edit_count > 0; --edit_count) {
      constexpr std::string_view kSignificantBytes("./dfl\0\1\xFF", 8);
      bytes[rng.NextBelow(bytes.size())] =
          kSignificantBytes[rng.NextBelow(kSignificantBytes.size())];
    }
    Manifest manifest;
    const std::string error = CaptureInputError([&] { manifest = Manifest::Decode(bytes); });
    ASSERT_NE(error, "(failed, but did not refuse)");
    for (uint32_t index = 1; index < manifest.size(); ++index) {
      const ManifestEntry entry = manifest[index];
      const fs::path path = entry.path;
      EXPECT_EQ(fs::path("/root") / path, (fs::path("/root") / path).lexically_normal());
      EXPECT_TRUE(path.is_relative());
      EXPECT_EQ(manifest[manifest.Find(path.parent_path().native()).value()].kind,
                Kind::kDirectory);
      EXPECT_LE(entry.mode, 0777);
      if (entry.kind == Kind::kFile) {
        EXPECT_EQ(entry.content.size(), entry.piece_count() * kHashBytes);
      } else if (entry.kind == Kind::kSymlink) {
        const fs::path target = ("/root" / path.parent_path() / entry.content / "x");
        EXPECT_THAT(target.lexically_normal().native(), testing::StartsWith("/root/"));
      }
    }
  });
}

Strings SplitIntoChunkStrings(const std::string& bytes) {
  const test::TempDirectory directory;
  test::WriteTestFile(directory / "file", bytes);
  Strings chunks;
  SplitIntoChunks(InputFile(directory / "file"), 0, bytes.size(),
                  [&](std::string_view chunk) { chunks.emplace_back(chunk); });
  return chunks;
}

TEST(Chunks, CoverTheDataAndAnInsertChangesOnlyAdjacentChunks) {
  ForEachSeed(20, [](SeededRandom& rng) {
    std::string bytes(1'000'000 + rng.NextBelow(100'000), '\0');
    // The tail stays zero-filled, so it has no content-defined chunk boundary.
    for (size_t position = 0; position < 800'000; ++position)
      bytes[position] = static_cast<char>(rng.NextBelow(256));
    const Strings before = SplitIntoChunkStrings(bytes);
    std::string joined;
    for (const std::string& chunk : before) {
      joined += chunk;
      EXPECT_LE(chunk.size(), kMaxChunkBytes);
      EXPECT_TRUE(chunk.size() >= kMinChunkBytes || joined.size() == bytes.size());
    }
    EXPECT_TRUE(joined == bytes);

    Strings after =
        SplitIntoChunkStrings(bytes.insert(rng.NextBelow(500'000), 1 + rng.NextBelow(300), 'x'));
    std::erase_if(after, [&](const auto& chunk) { return std::ranges::count(before, chunk) > 0; });
    EXPECT_LE(after.size(), 5);
  });
}

TEST(Segments, AdjacentSegmentsAreMergedAndWrittenBytesKept) {
  const std::vector<Segment> chunks{{0, 10}, {0, 10}, {50, 10, 3}, {60, 10, 3}, {0, 10, 3}};
  EXPECT_THAT(PlanSegments(chunks, 1000, 4),
              ElementsAre(Segment{1000, 4, Segment::kStaging}, Segment{1004, 16},
                          Segment{50, 20, 3}, Segment{0, 10, 3}));
}

// Base file n has each byte at its target offset plus n million.
TEST(Segments, EachByteComesFromTheRightOffsetInBoundedRequests) {
  ForEachSeed(500, [](SeededRandom& rng) {
    const uint64_t start = rng.NextBelow(3) * kPieceBytes;
    std::vector<Segment> chunks;
    uint32_t bytes = 0;
    for (uint32_t count = 1 + rng.NextBelow(600); count > 0; --count) {
      const int32_t base_file =
          rng.NextBelow(2) ? Segment::kSource : static_cast<int32_t>(rng.NextBelow(3));
      const uint64_t offset = base_file < 0 ? 0 : start + bytes + base_file * 1'000'000;
      bytes += chunks.emplace_back(Segment{offset, 1 + rng.NextBelow(20'000), base_file}).bytes;
    }
    const uint32_t written = rng.NextBelow(2) ? 0 : rng.NextBelow(bytes + 1);
    const std::vector<Segment> plan = PlanSegments(chunks, start, written);
    uint64_t position = start;
    for (const Segment& segment : plan) {
      EXPECT_EQ(segment.offset, position + std::max(segment.base_file, 0) * 1'000'000);
      EXPECT_EQ(segment.base_file == Segment::kStaging, position < start + written);
      position += segment.bytes;
    }
    EXPECT_EQ(position, start + bytes);
    EXPECT_LE(std::ranges::count(plan, Segment::kSource, &Segment::base_file),
              kMaxRequestsPerPiece);
  });
}

TEST(Retention, TheOldestVersionsAreRemovedOnceARolloutHasFinished) {
  Rollouts rollouts{.active = Rollout{.version = "T4"}, .good_versions = {"T1", "T2", "T3"}};
  const auto versions_to_remove = [&](int kept_version_count, const std::string& current_version) {
    return SelectVersionsToRemove({"T4", "T3", "T2", "T1"},
                                  GetRetentionPolicy(rollouts, kept_version_count, "T4"),
                                  {.version = current_version});
  };
  EXPECT_THAT(versions_to_remove(2, "T3"), ElementsAre("T1"));
  EXPECT_THAT(versions_to_remove(1, "T4"), ElementsAre("T2", "T1"));
  rollouts = {.good_versions = {"T1", "T2", "T3", "T4"}};
  EXPECT_THAT(versions_to_remove(3, "T4"), ElementsAre("T1"));
  EXPECT_THAT(versions_to_remove(1, "T4"), ElementsAre("T2", "T1"));
  rollouts.active = Rollout{.version = "T4"};
  EXPECT_THAT(versions_to_remove(1, "T4"), ElementsAre("T2", "T1"));
  rollouts = {.good_versions = {"T4"}, .bad_versions = {"T3"}};
  EXPECT_THAT(versions_to_remove(2, "T4"), ElementsAre("T3", "T1"));
  rollouts = {};
  EXPECT_THAT(versions_to_remove(1, "T4"), IsEmpty());
}

TEST(Retention, AVersionThatMayBeServedIsNeverRemoved) {
  ForEachSeed(3000, [](SeededRandom& rng) {
    const auto pick_version = [&] { return "T" + std::to_string(rng.NextBelow(12)); };
    Rollouts rollouts{.good_versions = {pick_version(), pick_version(), pick_version()}};
    const LocalState local{.version = pick_version(),
                           .previous_version = pick_version(),
                           .dirty = rng.NextBelow(2) == 0};
    const std::string target = pick_version();
    Strings protected_versions{target, local.version, rollouts.good_versions[2]};
    if (local.dirty) protected_versions.push_back(local.previous_version);
    if (rng.NextBelow(2))
      rollouts.waiting = Rollout{.version = protected_versions.emplace_back(pick_version())};
    if (rng.NextBelow(2))
      rollouts.active = Rollout{.version = protected_versions.emplace_back(pick_version())};
    if (!rollouts.active) protected_versions.push_back(rollouts.good_versions[1]);

    Strings stored_versions;
    for (int number = 11; number >= 0; --number)
      stored_versions.push_back("T" + std::to_string(number));
    const int kept_version_count = 1 + static_cast<int>(rng.NextBelow(4));
    const Strings versions_to_remove = SelectVersionsToRemove(
        stored_versions, GetRetentionPolicy(rollouts, kept_version_count, target), local);
    EXPECT_THAT(versions_to_remove,
                testing::Each(testing::Not(testing::AnyOfArray(protected_versions))));
    EXPECT_GE(stored_versions.size() - versions_to_remove.size(), kept_version_count);
    EXPECT_LE(stored_versions.size() - versions_to_remove.size(),
              kept_version_count + protected_versions.size());
  });
}

// Every node is queued for T2.
Dataset MakeFetchQueueDataset(int a_node_count, int b_node_count, int max_fetching) {
  Dataset dataset = test::MakeTwoServiceDataset(a_node_count, b_node_count);
  dataset.spec->max_fetching = NodeCount{max_fetching};
  dataset.rollouts.active = Rollout{.id = "2", .version = "T2"};
  for (auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes) {
      service.present[node].fetch = FetchProgress{"T2", FetchStage::kQueued};
    }
  }
  return dataset;
}

Strings ListPermitHolders(const Dataset& dataset) {
  return dataset.FindNodes([](const NodeRecord& node, bool) { return !node.fetch_permit.empty(); });
}

TEST(FetchLimiter, EachServiceGetsAPermitAndClosedNodesHavePriority) {
  Dataset dataset = MakeFetchQueueDataset(3, 3, 2);
  test::GetNode(dataset, "b", "3").phase = Phase::kClosed;
  GrantFetchPermits(dataset);
  EXPECT_THAT(ListPermitHolders(dataset), ElementsAre("a/1", "b/3"));

  dataset.services.at("a").present.erase("1");
  GrantFetchPermits(dataset);
  EXPECT_THAT(ListPermitHolders(dataset), ElementsAre("a/1", "b/3"));
  test::GetNode(dataset, "a", "1").lost = true;
  GrantFetchPermits(dataset);
  EXPECT_THAT(ListPermitHolders(dataset), ElementsAre("a/2", "b/3"));
}

TEST(FetchLimiter, GrantsExactlyMaxFetchingPermits) {
  ForEachSeed(300, [](SeededRandom& rng) {
    const auto pick_count = [&] { return 1 + static_cast<int>(rng.NextBelow(6)); };
    const int a_node_count = pick_count();
    const int b_node_count = pick_count();
    const int limit = pick_count();
    Dataset dataset = MakeFetchQueueDataset(a_node_count, b_node_count, limit);
    for (int remaining_count = a_node_count + b_node_count; remaining_count > 0;
         --remaining_count) {
      GrantFetchPermits(dataset);
      const Strings holders = ListPermitHolders(dataset);
      ASSERT_EQ(holders.size(), std::min(limit, remaining_count));
      const std::string& id = holders[rng.NextBelow(holders.size())];
      ServiceState& service = dataset.services.at(id.substr(0, 1));
      NodeRecord& record = service.nodes.at(id.substr(2));
      if (rng.NextBelow(2)) {
        record.failure = Failure{"T2"};
      } else {
        record.fetch_permit.clear();
        service.present.at(id.substr(2)).fetch.reset();
      }
    }
  });
}

TEST(Locations, AreClassifiedJoinedAndSplit) {
  EXPECT_EQ(GetScheme("/srv/a://b"), Scheme::kPath);
  EXPECT_EQ(GetScheme("https://h"), Scheme::kHttp);
  EXPECT_EQ(GetScheme("gs://b"), Scheme::kCustom);
  EXPECT_EQ(ValidateSourceUrl("http://[::1]:80/a//"), "http://[::1]:80/a");
  EXPECT_EQ(ValidateSourceUrl("s3://b/why?#"), "s3://b/why?#");
  EXPECT_EQ(JoinLocation("http://h", "a b/%+?#\n\xFF~"), "http://h/a%20b/%25%2B%3F%23%0A%FF~");
  EXPECT_EQ(GetParentLocation("s3://b"), "");
  for (const std::string root : {"/srv", "http://h", "s3://b"}) {
    for (int byte = 1; byte < 256; ++byte) {
      const std::string name{'%', '4', static_cast<char>(byte == '/' ? '1' : byte)};
      EXPECT_EQ(GetBaseName(JoinLocation(root, name)), name);
      EXPECT_EQ(GetParentLocation(JoinLocation(root, name)), root);
    }
  }
  for (const char* url : {"http://", "http:///a", "http://h:99999", "http://h/a b", "s3://",
                          "s3://b c/d", "http://u:p/q@h"}) {
    EXPECT_NE(CaptureInputError([&] { ValidateSourceUrl(url); }), "(accepted)") << url;
  }
}

TEST(Locations, S3RequiresCompleteAndValidSettings) {
  const std::string endpoint = "http://127.0.0.1:1";
  EXPECT_EQ(MakeS3Url({endpoint + "/"}, "s3://b/a b?"), endpoint + "/b/a%20b%3F");
  const auto get_error = [](const S3Settings& s3) {
    return CaptureInputError([&] { MakeS3Url(s3, "s3://b"); });
  };
  EXPECT_THAT(get_error({}), HasSubstr("S3 is not set up"));
  EXPECT_THAT(get_error({"127.0.0.1:1"}), HasSubstr("must start with http"));
  EXPECT_THAT(get_error({endpoint, "", "id"}), HasSubstr("both"));
  EXPECT_THAT(get_error({endpoint, "", "id", "key", "a\r\nb"}), HasSubstr("line break"));
}

TEST(Rates, RequireAnExplicitBitOrByteUnit) {
  EXPECT_EQ(ParseRate("50MB/s"), 50'000'000);
  EXPECT_EQ(ParseRate("1.5KiB"), 1536);
  EXPECT_EQ(ParseRate("400Mbit/s"), 50'000'000);
  for (const char* text :
       {"", "50", "50M", "50Mb/s", "MB/s", "-1MB/s", "0MB/s", "999B/s", "1001GB/s", "nanMB/s"}) {
    EXPECT_THAT(CaptureInputError([&] { ParseRate(text); }), testing::StartsWith("\"")) << text;
  }
}

}  // namespace
}  // namespace lockstep
