// Bytes transferred by a fetch, and its recovery from network faults and local corruption.
#include <sys/stat.h>

#include "tests/integration/data/fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Ge;
using testing::HasSubstr;
using testing::Le;

auto IsWithinOverheadOf(uint64_t bytes) { return AllOf(Ge(bytes), Le(bytes + kOverheadBytes)); }

class Transfers : public FetchTest {
 protected:
  // Resets the byte counter afterwards, so that tests count only the fetch.
  Artifact PackAndPublish(const std::string& name, const std::string& root_url = "") {
    origin.RunShell("lockstep pack " + name);
    Artifact artifact = Publish((root_url.empty() ? origin.http_url() : root_url) + "/" + name);
    origin.TakeBytesSent();
    return artifact;
  }

  void PublishAndFetch(const std::string& version, const std::string& root_url = "") {
    ASSERT_EQ(FetchVersion(version, PackAndPublish(version, root_url)), "");
    ExpectVersionEquals(version, origin / version);
  }

  // Returns once the first MiB of T1/big is on the disk and the transfer has stalled.
  void BeginStalledFetch(const std::string& root_url) {
    WriteTestFile(origin / "T1/big", MakeRandomBytes(3 * kMiB, 1));
    const Artifact artifact = PackAndPublish("T1", root_url);
    origin.StallResponses();
    BeginFetch("T1", artifact);
    ASSERT_TRUE(WaitForFileSize("data/big", kMiB));
    origin.ClearFaults();
  }

  // Corrupts `file` in place, keeping its size and modification time.
  static void FlipBit(const fs::path& file, size_t offset) {
    const auto modification_time = fs::last_write_time(file);
    std::string bytes = ReadFileOrEmpty(file);
    bytes.at(offset) ^= 1;
    WriteTestFile(file, bytes);
    fs::last_write_time(file, modification_time);
  }

  Relay relay{origin.port()};
  const std::string relay_url = "http://" + relay.address();
};

TEST_F(Transfers, AnInterruptedTransferResumesAtItsOffset) {
  ASSERT_NO_FATAL_FAILURE(BeginStalledFetch(relay_url));
  relay.ResetConnections();
  ASSERT_TRUE(WaitForFetchError("cannot read " + relay_url + "/T1/big"));
  relay.Heal();
  ASSERT_EQ(EndFetch(), "");
  ExpectVersionEquals("T1", origin / "T1");
  EXPECT_THAT(origin.TakeBytesSent(), IsWithinOverheadOf(3 * kMiB));
  EXPECT_EQ(progress.GetSnapshot().last_error, "");
}

TEST_F(Transfers, AnInterruptedTransferRestartsWithoutRangeSupport) {
  ASSERT_NO_FATAL_FAILURE(BeginStalledFetch(relay_url + "/no-ranges"));
  relay.ResetConnections();
  ASSERT_TRUE(WaitForFetchError("cannot read"));
  relay.Heal();
  ASSERT_EQ(EndFetch(), "");
  ExpectVersionEquals("T1", origin / "T1");
}

TEST_F(Transfers, AStalledConnectionTimesOut) {
  WriteTestFile(origin / "T1/words", "words");
  const Artifact artifact = PackAndPublish("T1", relay_url);
  access.stall_timeout = 200ms;
  relay.DropReplies();
  BeginFetch("T1", artifact);
  ASSERT_TRUE(WaitForFetchError("no data received for 200ms"));
  relay.Heal();
  ASSERT_EQ(EndFetch(), "");
  ExpectVersionEquals("T1", origin / "T1");
}

TEST_F(Transfers, AFailingServerIsRetriedWithBackoff) {
  WriteTestFile(origin / "T1/words", "words");
  const Artifact artifact = PackAndPublish("T1");
  origin.FailRequests();
  const Instant start_time = std::chrono::steady_clock::now();
  EXPECT_THAT(GetPublishError(origin.http_url() + "/T1"), HasSubstr("status 503"));
  EXPECT_GE(std::chrono::steady_clock::now() - start_time, 50ms + 100ms + 200ms);

  BeginFetch("T1", artifact);
  ASSERT_TRUE(WaitForFetchError("status 503"));
  origin.ClearFaults();
  ASSERT_EQ(EndFetch(), "");
  ExpectVersionEquals("T1", origin / "T1");
}

TEST_F(Transfers, AServerThatIsDownBehindARedirectIsRetried) {
  WriteTestFile(origin / "T1/words", "words");
  const ReservedPort closed_port;
  Artifact artifact = PackAndPublish("T1");
  artifact.source = origin.http_url() + Origin::MakeRedirectPath(closed_port.address()) + "/T1";
  BeginFetch("T1", artifact);
  EXPECT_TRUE(WaitForFetchError("connect"));
  CancelFetch();

  artifact.source = origin.http_url() + Origin::MakeRedirectPath(relay.address()) + "/T1";
  relay.ResetConnections();
  BeginFetch("T1", artifact);
  EXPECT_TRUE(WaitForFetchError("cannot read"));
  relay.Heal();
  EXPECT_EQ(EndFetch(), "");
}

TEST_F(Transfers, PiecesOfOneFileAreFetchedInParallelAndEachResumes) {
  WriteTestFile(origin / "T1/big", MakeRandomBytes(kPieceBytes + 2 * kMiB, 1));
  const Artifact artifact = PackAndPublish("T1");
  origin.StallResponses();
  BeginFetch("T1", artifact);
  ASSERT_TRUE(WaitUntil([&] {
    struct stat file_stat{};
    return ::stat((version_directory.staging_data_path() / "big").c_str(), &file_stat) == 0 &&
           static_cast<size_t>(file_stat.st_blocks) * 512 >= 2 * kMiB;
  }));
  CancelFetch();
  origin.ClearFaults();
  ASSERT_EQ(FetchVersion("T1", artifact), "");
  ExpectVersionEquals("T1", origin / "T1");
  EXPECT_THAT(origin.TakeBytesSent(), IsWithinOverheadOf(artifact.total_bytes));
}

TEST_F(Transfers, SourcesWithNoHashesResumeButNeverFromCorruptBytes) {
  WriteTestFile(origin / "T1/big", MakeRandomBytes(3 * kMiB, 1));
  origin.RunShell(
      "chmod 644 T1/big; tar -C T1 -cf t.tar big; cp -a T1 packed; lockstep pack packed");
  for (const auto& [source, staged_file] : std::map<std::string, std::string>{
           {"/T1/big", "data/big"}, {"/t.tar", "download/t.tar"}, {"/packed", "data/big"}}) {
    const Artifact artifact = Publish(origin.http_url() + source);
    for (const bool is_corrupt : {false, true}) {
      SCOPED_TRACE(source + (is_corrupt ? ", corrupt" : ""));
      ClearNodeDirectory();
      origin.TakeBytesSent();
      origin.StallResponses();
      BeginFetch("T1", artifact);
      ASSERT_TRUE(WaitForFileSize(staged_file, kMiB));
      CancelFetch();
      origin.ClearFaults();
      if (is_corrupt)
        FlipBit(version_directory.staging_data_path().parent_path() / staged_file, 5000);
      ASSERT_EQ(FetchVersion("T1", artifact), "");
      ExpectVersionEquals("T1", origin / "T1");
      EXPECT_THAT(origin.TakeBytesSent(), IsWithinOverheadOf((is_corrupt ? 6 : 3) * kMiB));
    }
  }
}

TEST_F(Transfers, ASmallEditTransfersAtMostFourPercentOfTheFile) {
  constexpr size_t kBlockBytes = 64 << 10;
  std::string bytes = MakeRandomBytes(400 * kBlockBytes, 1);
  WriteTestFile(origin / "T1/index", bytes);
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T1"));
  for (const size_t block_index : {17, 127, 200, 399}) {
    bytes.replace(block_index * kBlockBytes, kBlockBytes,
                  MakeRandomBytes(kBlockBytes, block_index));
  }
  WriteTestFile(origin / "T2/index", bytes.insert(1000, MakeRandomBytes(100, 2)));
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T2"));
  EXPECT_THAT(origin.TakeBytesSent(), AllOf(Ge(4 * kBlockBytes), Le(bytes.size() * 4 / 100)));
  ExpectVersionEquals("T1", origin / "T1");

  WriteTestFile(origin / "T3/index", bytes.erase(9 * kMiB, 77));
  PublishAndFetch("T3", origin.no_ranges_url());
}

TEST_F(Transfers, UnchangedFilesAreReusedUnderAnyNameOrMode) {
  for (const int file_number : {1, 2, 3})
    WriteTestFile(origin / "T1" / std::to_string(file_number), MakeRandomBytes(kMiB, file_number));
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T1"));
  origin.RunShell("cp -a T1 T2; cd T2; mkdir new; mv 2 new/moved; chmod 700 3; echo x >added");
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T2"));
  EXPECT_THAT(origin.TakeBytesSent(), IsWithinOverheadOf(0));
  EXPECT_TRUE(fs::equivalent(version_directory.GetVersionPath("T1") / "2",
                             version_directory.GetVersionPath("T2") / "new/moved"));
  ExpectVersionEquals("T1", origin / "T1");
}

TEST_F(Transfers, CorruptLocalBytesAreNeitherReusedNorRepairedInPlace) {
  WriteTestFile(origin / "T1/small", "small");
  WriteTestFile(origin / "T1/same", MakeRandomBytes(kPieceBytes + kMiB, 1));
  WriteTestFile(origin / "T1/edited", MakeRandomBytes(kMiB, 2));
  WriteTestFile(origin / "T1/gone", MakeRandomBytes(kMiB, 3));
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T1"));
  const fs::path served_directory = version_directory.GetVersionPath("T1");
  FlipBit(served_directory / "small", 0);
  FlipBit(served_directory / "same", kPieceBytes + 5);
  FlipBit(served_directory / "edited", 500'000);
  fs::remove(served_directory / "gone");
  const auto tree_before = DescribeTree(served_directory);

  origin.RunShell("cp -a T1 T2; echo more >>T2/edited");
  ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T2"));
  EXPECT_EQ(DescribeTree(served_directory), tree_before);
  EXPECT_LE(origin.TakeBytesSent(), kMiB + 256'000);
}

TEST_F(Transfers, ACorruptChunkTableOnlyIncreasesTheTransfer) {
  WriteTestFile(origin / "T1/index", MakeRandomBytes(kMiB, 1));
  WriteTestFile(origin / "T2/index", MakeRandomBytes(kMiB, 1) + "more");
  const Artifact artifact = PackAndPublish("T2");
  const std::string manifest_bytes = ReadFileOrEmpty(origin / "T2/lockstep.manifest");
  const size_t table_offset = manifest_bytes.size() - 12 * 30;  // Its last 30 records.
  const std::string manifest_prefix = manifest_bytes.substr(0, table_offset);
  // Reordered records give the right total length and the wrong bytes.
  const std::string reordered_records =
      manifest_bytes.substr(table_offset + 12) + manifest_bytes.substr(table_offset, 12);
  for (const std::string& table_suffix :
       {std::string(), std::string(360, '\0'), MakeRandomBytes(360, 2), reordered_records}) {
    ClearNodeDirectory();
    ASSERT_NO_FATAL_FAILURE(PublishAndFetch("T1"));
    WriteTestFile(origin / "T2/lockstep.manifest", manifest_prefix + table_suffix);
    ASSERT_EQ(FetchVersion("T2", artifact), "");
    ExpectVersionEquals("T2", origin / "T2");
  }
}

TEST_F(Transfers, ADirectoryWithNoManifestIsRateLimitedEvenIfLittleHasChanged) {
  WriteTestFile(origin / "T1/same", MakeRandomBytes(1'000'000, 1));
  origin.RunShell("cp -a T1 T2; echo x >T2/added");
  ASSERT_EQ(FetchVersion("T1", Publish(origin / "T1")), "");
  const Artifact artifact = Publish(origin / "T2");
  access.throttle = std::make_shared<Throttle>(2'000'000);
  const Instant start_time = std::chrono::steady_clock::now();
  ASSERT_EQ(FetchVersion("T2", artifact), "");
  EXPECT_GE(std::chrono::steady_clock::now() - start_time, 400ms);
}

TEST_F(Transfers, OneRateLimitAppliesToAllStreamsAndEverySourceType) {
  for (const int file_number : {1, 2, 3, 4})
    WriteTestFile(origin / "T1" / std::to_string(file_number),
                  MakeRandomBytes(250'000, file_number));
  origin.RunShell("tar -C T1 -cf t.tar .");
  access.throttle = std::make_shared<Throttle>(2'000'000);
  for (const Artifact& artifact : {Publish(origin / "T1"), Publish(origin / "t.tar"),
                                   Publish(origin.http_url() + "/t.tar"), PackAndPublish("T1")}) {
    ClearNodeDirectory();
    const Instant start_time = std::chrono::steady_clock::now();
    ASSERT_EQ(FetchVersion("T1", artifact), "");
    EXPECT_GE(std::chrono::steady_clock::now() - start_time, 400ms) << artifact.source;
  }
}

}  // namespace
}  // namespace lockstep::test
