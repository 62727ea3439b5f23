#include "tests/integration/data/fixture.h"

#include "coordinator/cli/source_scanner.h"
#include "tests/support/input_error.h"

namespace lockstep::test {
namespace {

std::map<std::string, Artifact> ScanSources(const Spec& spec,
                                            const std::vector<std::string>& arguments) {
  SourceScanner scanner([](const std::string&) {});
  std::map<std::string, Artifact> artifacts;
  for (const auto& [service, source] : ResolveSources(spec, arguments, {})) {
    artifacts[service] = scanner.Scan(source);
  }
  return artifacts;
}

}  // namespace

FetchTest::FetchTest() { ClearNodeDirectory(); }

FetchTest::~FetchTest() {
  if (fetch_result_.valid()) CancelFetch();
  ClearNodeDirectory();
}

std::map<std::string, Artifact> FetchTest::PublishForAllServices(
    const std::vector<std::string>& arguments) {
  return ScanSources({.services = {{"a", {{"b@0", "b@1"}}}, {"b@0", {}}, {"b@1", {}}}}, arguments);
}

Artifact FetchTest::Publish(const std::string& source) {
  return ScanSources({.services = {{"a", {}}}}, {"a=" + source}).at("a");
}

std::string FetchTest::GetPublishError(const std::string& source) {
  return CaptureInputError([&] { Publish(source); });
}

std::string FetchTest::FetchVersion(const std::string& version, const Artifact& artifact) {
  BeginFetch(version, artifact);
  return EndFetch();
}

void FetchTest::BeginFetch(const std::string& version, const Artifact& artifact) {
  stop_source_ = std::stop_source();
  progress.Begin(/*from_source=*/false, /*total_bytes=*/0);
  fetch_result_ = std::async(std::launch::async,
                             [this, job = StagingJob{version_directory, version, artifact,
                                                     current_version_, access}]() -> std::string {
                               const WorkContext context{stop_source_.get_token(), progress};
                               StageResult result =
                                   RunStaging(job, StageOperation::kFindLocal, context);
                               if (result.outcome == StageResult::Outcome::kNotFound) {
                                 result = RunStaging(job, StageOperation::kFetch, context);
                               }
                               if (result.outcome != StageResult::Outcome::kDone)
                                 return "failed: " + result.error_message;
                               current_version_ = job.version;
                               return "";
                             });
}

std::string FetchTest::EndFetch() {
  if (fetch_result_.wait_for(kWaitTimeout) == std::future_status::ready) return fetch_result_.get();
  CancelFetch();
  return "the fetch timed out: " + progress.GetSnapshot().last_error;
}

void FetchTest::CancelFetch() {
  stop_source_.request_stop();
  fetch_result_.get();
}

bool FetchTest::WaitForFetchError(const std::string& error_text) const {
  const auto is_reported = [&] {
    return progress.GetSnapshot().last_error.find(error_text) != std::string::npos;
  };
  bool was_reported = false;
  return WaitUntil([&] {
           was_reported = is_reported();
           return was_reported || fetch_result_.wait_for(Duration(0)) == std::future_status::ready;
         }) &&
         was_reported;
}

bool FetchTest::WaitForFileSize(const std::string& staged_file, uint64_t min_bytes) const {
  return WaitUntil([&] {
    std::error_code error;
    return fs::file_size(version_directory.staging_data_path().parent_path() / staged_file,
                         error) >= min_bytes &&
           !error;
  });
}

void FetchTest::ExpectVersionEquals(const std::string& version, const fs::path& source) const {
  EXPECT_THAT(DescribeTree(version_directory.GetVersionPath(version)),
              testing::ContainerEq(DescribeTree(source)))
      << version;
}

void FetchTest::ClearNodeDirectory() {
  RemoveTree(origin.home() / "node");
  fs::create_directories(origin.home() / "node" / kVersionsDirectory);
  current_version_.clear();
}

}  // namespace lockstep::test
