#include <gmock/gmock.h>
#include <sys/stat.h>

#include "agent/disk_store.h"
#include "common/artifact/file_tree.h"
#include "common/runtime/asio_loop.h"
#include "tests/support/input_error.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using test::CaptureInputError;
using test::ReadFileOrEmpty;
using test::WriteTestFile;
using testing::HasSubstr;

class DiskStoreTest : public testing::Test {
 protected:
  DiskStoreTest() { WriteTestFile(source / "words", "abc"); }

  Artifact ScanSource() {
    Artifact artifact = ListAndHashTree(source, {{}, progress}).Summarize();
    artifact.source = source;
    return artifact;
  }

  std::string ComputeSourceDigest() { return ScanSource().digest; }

  std::string StageVersion(const std::string& version, const Artifact& artifact,
                           StageOperation operation = StageOperation::kFindLocal) {
    std::optional<StageResult> staged;
    store.Stage(version, artifact, operation, [&](const StageResult& result) { staged = result; });
    loop.RunUntil([&] { return staged.has_value(); });
    if (staged->outcome == StageResult::Outcome::kNotFound)
      return StageVersion(version, artifact, StageOperation::kFetch);
    return staged->error_message;
  }

  ProgressCounter progress;
  test::TempDirectory directory;
  const fs::path source = directory / "source";
  AsioLoop loop;
  DiskStore store{loop, directory / "index"};
};

// printf 'fwords\0%s\0' "$(printf abc | sha256sum | cut -c-64)" | sha256sum
TEST_F(DiskStoreTest, TheDigestIsTheDocumentedOne) {
  EXPECT_EQ(ComputeSourceDigest(),
            "sha256:afa8b125c2a175396241fe3c346af20d11dca0f1ca49447620e1f67e6292decc");
}

// printf 'fbig\0%s%s\0' "$(head -c 8388608 /dev/zero | sha256sum | cut -c-64)"
//   "$(printf abc | sha256sum | cut -c-64)" | sha256sum
TEST_F(DiskStoreTest, TheDigestOfALargeFileIsByPieces) {
  fs::remove(source / "words");
  WriteTestFile(source / "big", std::string(8 << 20, '\0') + "abc");
  EXPECT_EQ(ComputeSourceDigest(),
            "sha256:76fb0faf864438c976a0044885bd873df8d831d174a41e175778b7a0f3f6827e");
}

TEST_F(DiskStoreTest, TheDigestCoversContentNamesLinksAndTheExecutableBit) {
  std::set<std::string> digests{ComputeSourceDigest()};
  WriteTestFile(source / "words", "abd");
  digests.insert(ComputeSourceDigest());
  fs::rename(source / "words", source / "word");
  digests.insert(ComputeSourceDigest());
  fs::permissions(source / "word", fs::perms::owner_exec, fs::perm_options::add);
  digests.insert(ComputeSourceDigest());
  fs::create_directory(source / "empty");
  digests.insert(ComputeSourceDigest());
  fs::create_symlink("word", source / "link");
  digests.insert(ComputeSourceDigest());
  EXPECT_EQ(digests.size(), 6);
}

TEST_F(DiskStoreTest, StagingPreservesContentModesAndSymlinks) {
  const std::string large(1'000'003, 'x');
  WriteTestFile(source / "a b/-\n\xFF.bin", large);
  for (int i = 0; i < 100; ++i) WriteTestFile(source / "many" / std::to_string(i), "");
  fs::create_symlink("../words", source / "a b/link");
  fs::permissions(source / "words", fs::perms(0640));

  const Artifact artifact = ScanSource();
  ASSERT_EQ(StageVersion("T1", artifact), "");
  const fs::path copy = store.GetVersionPath("T1");
  EXPECT_EQ(artifact.file_count, 102);
  EXPECT_EQ(artifact.total_bytes, 1'000'006);
  EXPECT_EQ(ListAndHashTree(copy, {{}, progress}).Summarize().digest, ComputeSourceDigest());
  EXPECT_EQ(ReadFileOrEmpty(copy / "a b/-\n\xFF.bin"), large);
  EXPECT_EQ(fs::read_symlink(copy / "a b/link"), "../words");
  EXPECT_EQ(fs::status(copy / "words").permissions(), fs::perms(0640));
}

TEST_F(DiskStoreTest, EscapingSymlinksAndSpecialFilesAreRefused) {
  EXPECT_TRUE(IsSymlinkContained("./../../a/b", 2));
  EXPECT_FALSE(IsSymlinkContained("../../../a", 2));
  EXPECT_FALSE(IsSymlinkContained("self/../a", 2));
  EXPECT_FALSE(IsSymlinkContained("/a", 2));

  fs::create_symlink("../outside", source / "link");
  EXPECT_THAT(CaptureInputError([&] { ComputeSourceDigest(); }),
              HasSubstr("\"link\" is a link to \"../outside\""));
  fs::remove(source / "link");
  ASSERT_EQ(::mkfifo((source / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(CaptureInputError([&] { ComputeSourceDigest(); }),
              HasSubstr("\"pipe\" is a device, pipe or socket"));
}

TEST_F(DiskStoreTest, AnAlteredSourceNeverBecomesAVersion) {
  const Artifact artifact = ScanSource();
  WriteTestFile(source / "words", "abd");
  EXPECT_THAT(StageVersion("T1", artifact), HasSubstr("SHA-256 differs"));
  EXPECT_FALSE(fs::exists(store.GetVersionPath("T1")));
  EXPECT_FALSE(fs::exists(directory / "index/staging/data"));
}

TEST_F(DiskStoreTest, ALocalCopyIsReusedOnlyIfItsDigestMatches) {
  const Artifact artifact = ScanSource();
  ASSERT_EQ(StageVersion("T1", artifact), "");
  store.SwitchSymlink("T1");
  WriteTestFile(directory / "index/current/words", "rot");
  ASSERT_EQ(StageVersion("T1", artifact), "");
  EXPECT_EQ(ReadFileOrEmpty(directory / "index/current/words"), "abc");

  fs::remove_all(source);
  EXPECT_EQ(StageVersion("T1", artifact), "");
  EXPECT_EQ(StageVersion("T2", artifact), "");
  EXPECT_EQ(ReadFileOrEmpty(directory / "index/versions/T2/words"), "abc");
  EXPECT_EQ(store.GetCurrentVersion(), "T1");
}

TEST_F(DiskStoreTest, ANewVersionOfTheSameBytesTakesTheSourcesNewPermissions) {
  fs::permissions(source / "words", fs::perms(0600));
  ASSERT_EQ(StageVersion("T1", ScanSource()), "");
  fs::permissions(source / "words", fs::perms(0644));
  ASSERT_EQ(StageVersion("T2", ScanSource()), "");
  EXPECT_EQ(fs::status(directory / "index/versions/T2/words").permissions(), fs::perms(0644));
}

TEST_F(DiskStoreTest, OnlyAStateOfOneSectorIsRewrittenInPlace) {
  const fs::path file = directory / "index/state.json";
  const auto is_saved_in_place = [&](const LocalState& state) {
    fs::remove(directory / "before");
    fs::create_hard_link(file, directory / "before");
    store.Save(state);
    EXPECT_EQ(store.Load(), state);
    EXPECT_EQ(fs::status(file).permissions(), fs::perms(0600));
    return fs::equivalent(file, directory / "before");
  };
  store.Save({.version = "a-longer-label"});
  EXPECT_TRUE(is_saved_in_place({.version = "T1"}));
  EXPECT_FALSE(is_saved_in_place(
      {.version = "T1", .adopted_artifact = Artifact{.source = std::string(500, 'x')}}));
  EXPECT_FALSE(is_saved_in_place({.version = "T2"}));
  EXPECT_TRUE(is_saved_in_place({.version = "T3", .dirty = true}));
}

TEST_F(DiskStoreTest, RemovingOldVersionsKeepsTheCurrentVersion) {
  ASSERT_EQ(StageVersion("T1", ScanSource()), "");
  ASSERT_EQ(StageVersion("T2", ScanSource()), "");
  store.SwitchSymlink("T1");
  bool done = false;
  store.RemoveOldVersions({"T1", "T2"}, true, [&] { done = true; });
  loop.RunUntil([&] { return done; });
  EXPECT_THAT(store.ListVersions(), testing::ElementsAre("T1"));
  EXPECT_EQ(ReadFileOrEmpty(directory / "index/current/words"), "abc");
}

TEST_F(DiskStoreTest, TheCurrentSymlinkIsSwitchedAtomically) {
  ASSERT_EQ(StageVersion("T1", ScanSource()), "");
  ASSERT_EQ(StageVersion("T2", ScanSource()), "");
  store.SwitchSymlink("T1");
  bool is_done = false;
  loop.Offload(
      [&] {
        for (int i = 0; i < 300; ++i) store.SwitchSymlink(i % 2 == 0 ? "T2" : "T1");
      },
      [&] { is_done = true; });
  int missing_count = 0;
  const auto check_symlink = [&] {
    missing_count += fs::is_symlink(directory / "index/current") ? 0 : 1;
    loop.Post([] {});
    return is_done;
  };
  loop.RunUntil(check_symlink);
  EXPECT_EQ(missing_count, 0);
}

}  // namespace
}  // namespace lockstep
