#include "coordinator/cli/size_change.h"

#include <gmock/gmock.h>

#include "tests/support/input_error.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// The stable version is T1, in which the artifact of service a has 10 MiB. The request is for T3.
class SizeChange : public testing::Test {
 protected:
  static constexpr uint64_t kMebibyte = uint64_t{1} << 20;
  static constexpr const char* kAccepted = "(accepted)";

  SizeChange() { dataset.releases["T1"] = MakeRelease(10 * kMebibyte); }

  static Release MakeRelease(uint64_t total_bytes) {
    return {.artifacts = {{"a", {.source = "/data", .file_count = 1, .total_bytes = total_bytes}}}};
  }

  [[nodiscard]] std::string CaptureReleaseError(const Release& release) const {
    return test::CaptureInputError(
        [&] { RequireSizeChangeWithinLimits(dataset, request, release); });
  }

  [[nodiscard]] std::string CaptureSizeError(uint64_t total_bytes) const {
    return CaptureReleaseError(MakeRelease(total_bytes));
  }

  Dataset dataset = test::MakeTwoServiceDataset(2, 2);
  Rollout request{.version = "T3"};
};

TEST_F(SizeChange, TheLimitsAreInclusive) {
  EXPECT_EQ(CaptureSizeError(5 * kMebibyte), kAccepted);
  EXPECT_EQ(CaptureSizeError(20 * kMebibyte), kAccepted);
  EXPECT_THAT(
      CaptureSizeError(5 * kMebibyte - 1),
      AllOf(
          HasSubstr("index: T3 is refused"), HasSubstr("from that of T1"),
          HasSubstr("a shrinks from 10.0 MiB to 5.0 MiB, by 50.1%; max_size_change.shrink is 50%"),
          HasSubstr("--allow-size-change")));
  EXPECT_THAT(
      CaptureSizeError(20 * kMebibyte + 1),
      HasSubstr("a grows from 10.0 MiB to 20.0 MiB, by 100.1%; max_size_change.growth is 100%"));
}

TEST_F(SizeChange, UsesTheLimitsOfTheSpec) {
  dataset.spec->max_size_change = SizeChangeLimits{.shrink = {1000}, .growth = {0}};
  EXPECT_EQ(CaptureSizeError(0), kAccepted);
  EXPECT_EQ(CaptureSizeError(10 * kMebibyte), kAccepted);
  EXPECT_THAT(CaptureSizeError(10 * kMebibyte + 1), HasSubstr("max_size_change.growth is 0%"));
  dataset.spec->max_size_change.reset();
  EXPECT_EQ(CaptureSizeError(1000 * kMebibyte), kAccepted);
}

TEST_F(SizeChange, IsCheckedIfEitherSizeIsAtLeastOneMebibyte) {
  dataset.releases["T1"] = MakeRelease(2048 * kMebibyte);
  EXPECT_THAT(CaptureSizeError(4096), HasSubstr("shrinks from 2.0 GiB to 4.0 KiB"));
  dataset.releases["T1"] = MakeRelease(4096);
  EXPECT_THAT(CaptureSizeError(kMebibyte), HasSubstr("grows from 4.0 KiB to 1.0 MiB"));
  EXPECT_EQ(CaptureSizeError(kMebibyte - 1), kAccepted);
  EXPECT_EQ(CaptureSizeError(1), kAccepted);
}

TEST_F(SizeChange, ComparesTheUnpackedSizeOfAnArchive) {
  Release release = MakeRelease(10 * kMebibyte);
  release.artifacts.at("a").source_type = SourceType::kArchive;
  release.artifacts.at("a").archive_bytes = 4096;
  EXPECT_EQ(CaptureReleaseError(release), kAccepted);
}

TEST_F(SizeChange, SkipsAnArtifactWithoutTwoKnownSizes) {
  EXPECT_EQ(CaptureReleaseError({.artifacts = {{"a", {}}}}), kAccepted) << "no source";
  EXPECT_EQ(CaptureReleaseError({.artifacts = {{"b", MakeRelease(kMebibyte).artifacts.at("a")}}}),
            kAccepted)
      << "a new service";
  dataset.releases["T1"] = MakeRelease(0);
  EXPECT_EQ(CaptureSizeError(kMebibyte), kAccepted) << "an empty baseline";
  dataset.rollouts.good_versions.clear();
  dataset.releases["T1"] = MakeRelease(10 * kMebibyte);
  EXPECT_EQ(CaptureSizeError(kMebibyte), kAccepted) << "a first rollout";
}

TEST_F(SizeChange, ExemptsRollbacksInheritedDataAndRepeatedRequests) {
  request.rollback = true;
  EXPECT_EQ(CaptureSizeError(1), kAccepted);
  request = {.version = "T3", .inherited_version = "T2"};
  EXPECT_EQ(CaptureSizeError(1), kAccepted);
  request = {.version = "T3", .preempt = true};
  dataset.rollouts.waiting = request;
  EXPECT_EQ(CaptureSizeError(1), kAccepted);
  dataset.rollouts.active = std::exchange(dataset.rollouts.waiting, std::nullopt);
  EXPECT_EQ(CaptureSizeError(1), kAccepted);
}

TEST_F(SizeChange, TheBaselineIsTheActiveRolloutOnlyIfItCanFinish) {
  EXPECT_EQ(GetSizeBaselineVersion(dataset, request), "T1");
  test::StartStagedRollout(dataset, "T2");
  EXPECT_EQ(GetSizeBaselineVersion(dataset, request), "T2");
  EXPECT_EQ(GetSizeBaselineVersion(dataset, {.version = "T3", .preempt = true}), "T1");
  dataset.rollouts.active->check_failure = Failure{.version = "T2"};
  EXPECT_EQ(GetSizeBaselineVersion(dataset, request), "T1");
  dataset.rollouts.good_versions.clear();
  EXPECT_EQ(GetSizeBaselineVersion(dataset, request), "");
}

TEST_F(SizeChange, ListsAtMostTenServices) {
  Release release;
  for (int shard = 10; shard < 22; ++shard) {
    const std::string service = "c@" + std::to_string(shard);
    dataset.spec->services[service] = {};
    dataset.releases["T1"].artifacts[service] = MakeRelease(kMebibyte).artifacts.at("a");
    release.artifacts[service] = MakeRelease(1).artifacts.at("a");
  }
  EXPECT_THAT(CaptureReleaseError(release),
              AllOf(HasSubstr("c@19 shrinks"), Not(HasSubstr("c@20")), HasSubstr("and 2 more")));
}

}  // namespace
}  // namespace lockstep
