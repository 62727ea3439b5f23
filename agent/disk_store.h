// The Store on a real file system. Stage() and RemoveOldVersions() run on a worker thread. The root
// directory holds a VersionDirectory, and also:
//
//   <root>/current -> versions/T2
//   <root>/state.json
#pragma once

#include <memory>
#include <stop_token>

#include "agent/peers/disk_peer_exchange.h"
#include "agent/store/store.h"
#include "agent/store/version_directory.h"
#include "common/artifact/parallel_work.h"
#include "common/artifact/source_access.h"

namespace lockstep {

class DiskStore final : public Store {
 public:
  // Throws if `current` exists in `root` and is not a symlink.
  DiskStore(Loop& loop, fs::path root, SourceAccess access = {});
  ~DiskStore() override { stop_.request_stop(); }

  // Copies the service's existing data from `source`, and records the node as serving `version`.
  // Blocks. Does nothing if the node already has a version. An empty `source` means no data.
  void Adopt(const std::string& version, const fs::path& source);

  // Offers the versions in `catalog`, and fetches through peers. Blocks. Call it after Adopt().
  void EnablePeers(std::shared_ptr<PartCatalog> catalog);

  LocalState Load() override;
  void Save(const LocalState& state) override;
  void Stage(const std::string& version, const Artifact& artifact, StageOperation operation,
             std::function<void(const StageResult&)> done) override;
  void CancelStage() override { stop_.request_stop(); }
  [[nodiscard]] FetchProgress GetProgress() const override;
  [[nodiscard]] uint64_t GetFreeBytes() const override;
  [[nodiscard]] FetchedBytes GetFetchedBytes() const override {
    return progress_counter_->GetFetchedBytes();
  }
  PeerExchange* peer_exchange() override { return peer_exchange_.get(); }
  [[nodiscard]] std::vector<std::string> ListVersions() const override {
    return version_directory_.ListVersions();
  }
  void RemoveOldVersions(std::vector<std::string> versions, bool clear_staging, Task done) override;
  std::string GetCurrentVersion() override;
  void SwitchSymlink(const std::string& version) override;
  [[nodiscard]] std::string GetVersionPath(const std::string& version) const override {
    return version_directory_.GetVersionPath(version);
  }
  [[nodiscard]] std::string GetHookOutputPath() const override {
    return version_directory_.staging_data_path();
  }

 private:
  [[nodiscard]] fs::path state_file() const { return root_ / "state.json"; }

  Loop& loop_;
  const fs::path root_;
  const VersionDirectory version_directory_;
  const SourceAccess access_;
  std::stop_source stop_;
  std::shared_ptr<ProgressCounter> progress_counter_ = std::make_shared<ProgressCounter>();
  std::unique_ptr<DiskPeerExchange> peer_exchange_;
  Lifetime lifetime_;
};

}  // namespace lockstep
