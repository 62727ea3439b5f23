#include "agent/disk_store.h"

#include "agent/fetch/staging.h"
#include "agent/peers/peer_fetch.h"
#include "agent/store/formats.h"
#include "common/artifact/file_tree.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "common/runtime/log.h"

namespace lockstep {

DiskStore::DiskStore(Loop& loop, fs::path root, SourceAccess access)
    : loop_(loop), root_(std::move(root)), version_directory_(root_), access_(std::move(access)) {
  const fs::file_status current = fs::symlink_status(root_ / "current");
  if (fs::exists(current) && !fs::is_symlink(current)) {
    ThrowInvalidInput("{} exists and is not a symlink. Move it, or choose another --data-dir",
                      (root_ / "current").string());
  }
  version_directory_.CreateDirectories();
  RestrictToOwner(state_file());
}

void DiskStore::Adopt(const std::string& version, const fs::path& source) {
  if (const LocalState state = Load(); !state.version.empty() || state.dirty) return;
  const WorkContext context{{}, *progress_counter_};
  Artifact artifact =
      (source.empty() ? MakeEmptyManifest() : ListAndHashTree(source, context)).Summarize();
  artifact.source = source;
  // Each machine has its own copy, with its own permissions.
  artifact.modes_digest.clear();
  artifact.entry_modes_digest.clear();
  const StageResult result =
      RunStaging({version_directory_, version, artifact}, StageOperation::kFetch, context);
  if (result.outcome == StageResult::Outcome::kDiskFull)
    ThrowFailure("{}", DescribeDiskFull(result, GetFreeBytes()));
  if (result.outcome != StageResult::Outcome::kDone) ThrowFailure("{}", result.error_message);
  SwitchSymlink(version);
  Save({.version = version,
        .digest = artifact.digest,
        .gate_phase = GatePhase::kServing,
        .adopted_artifact = artifact});
  log::Info({.dataset = root_.filename(), .version = version},
            "adopted {} as {}; the service should now read {}",
            FormatCount(artifact.file_count, "file"), version, (root_ / "current").string());
}

void DiskStore::EnablePeers(std::shared_ptr<PartCatalog> catalog) {
  peer_exchange_ = std::make_unique<DiskPeerExchange>(std::move(catalog), version_directory_,
                                                      root_.filename(), access_.stall_timeout);
}

LocalState DiskStore::Load() {
  return fs::exists(state_file()) ? ReadLocalState(state_file()) : LocalState();
}

void DiskStore::Save(const LocalState& state) { WriteLocalState(state_file(), state); }

void DiskStore::Stage(const std::string& version, const Artifact& artifact,
                      StageOperation operation, std::function<void(const StageResult&)> done) {
  const auto result = std::make_shared<StageResult>();
  stop_ = std::stop_source();
  progress_counter_->Begin(false, 0);
  const auto part_id = std::make_shared<std::string>();
  loop_.Offload(
      [=,
       job = StagingJob{version_directory_, version, artifact, GetCurrentVersion(), access_,
                        peer_exchange_ ? peer_exchange_->fetch() : nullptr},
       has_peers = peer_exchange_ != nullptr, counter = progress_counter_,
       stop = stop_.get_token()] {
        *result = RunStaging(job, operation, {stop, *counter});
        if (has_peers && operation != StageOperation::kPrepareSwap &&
            result->outcome == StageResult::Outcome::kDone)
          *part_id = ReadPartId(job.version_directory, job.version);
      },
      lifetime_.Guard([=, this, callback = std::move(done)] {
        // A version that was not found may be on the disk, but corrupt.
        if (peer_exchange_ &&
            (!part_id->empty() || result->outcome == StageResult::Outcome::kNotFound))
          peer_exchange_->OfferVersion(version, *part_id);
        callback(*result);
      }));
}

FetchProgress DiskStore::GetProgress() const {
  const ProgressCounter::Snapshot progress = progress_counter_->GetSnapshot();
  if (peer_exchange_ && peer_exchange_->fetch() && peer_exchange_->fetch()->IsAwaitingPermit())
    return {.stage = FetchStage::kQueued,
            .done_bytes = progress.done_bytes,
            .total_bytes = progress.total_bytes};
  return {.stage = progress.from_source ? FetchStage::kTransferring : FetchStage::kChecking,
          .done_bytes = progress.done_bytes,
          .total_bytes = progress.total_bytes,
          .last_error = progress.last_error};
}

uint64_t DiskStore::GetFreeBytes() const {
  std::error_code error;
  const uint64_t free_bytes = fs::space(root_, error).available;
  return error ? 0 : free_bytes;
}

void DiskStore::RemoveOldVersions(std::vector<std::string> versions, bool clear_staging,
                                  Task done) {
  std::erase(versions, GetCurrentVersion());
  loop_.Offload(
      [version_directory = version_directory_, dataset = root_.filename(),
       removable = std::move(versions), clear_staging] {
        try {
          if (clear_staging) version_directory.ClearStaging();
          version_directory.RemoveVersions(removable);
        } catch (const std::exception& error) {
          log::Warn({.dataset = dataset}, "cannot remove old data: {}", error.what());
        }
      },
      lifetime_.Guard(std::move(done)));
}

std::string DiskStore::GetCurrentVersion() {
  std::error_code ignored;
  const fs::path target = fs::read_symlink(root_ / "current", ignored);
  const bool is_valid =
      target.parent_path() == kVersionsDirectory && fs::is_directory(root_ / target, ignored);
  return is_valid ? target.filename() : "";
}

void DiskStore::SwitchSymlink(const std::string& version) {
  if (!fs::is_directory(GetVersionPath(version)))
    ThrowFailure("{} was deleted after it was fetched", GetVersionPath(version));
  const fs::path temporary_link = root_ / "current.new";
  fs::remove(temporary_link);
  // Relative, so that it stays valid wherever the directory is mounted.
  fs::create_directory_symlink(fs::path(kVersionsDirectory) / version, temporary_link);
  RenameDurably(temporary_link, root_ / "current");
}

}  // namespace lockstep
