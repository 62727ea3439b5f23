// What an agent can give its peers of one part: the manifest, chunk records, files and archive, as
// far as it has them. A request for something that the fetch has yet to reach waits for it. Shared
// by the fetch's worker threads, the PartCatalog and the responses in progress. Thread-safe.
#pragma once

#include <map>

#include "agent/peers/shared_directory.h"
#include "agent/store/version_directory.h"

namespace lockstep {

class SharedPart {
 public:
  // Calls `on_change`, on any thread, when a waiting response may be able to continue.
  explicit SharedPart(Task on_change) : on_change_(std::move(on_change)) {}

  // `manifest` must match the part's digest.
  void ShareManifest(const Manifest& manifest);
  void ShareChunkRecords(uint64_t offset, std::string_view records);

  // Offers `root` as `resource`, which is kArchive or else kFile after ShareManifest(). Requests
  // for other chunk records then fail, and with kFile so do those for the archive.
  std::shared_ptr<SharedDirectory> ShareDirectory(PeerResource resource, const fs::path& root,
                                                  const Manifest& manifest,
                                                  const std::vector<MissingPiece>& missing_pieces);

  // Withdraws the directory, as before the fetch starts again.
  void ResetDirectory();

  // From now on, serves the installed `version`. Throws if that cannot be opened.
  void MarkComplete(const VersionDirectory& version_directory, const std::string& version);

  // The archive stays readable after MarkComplete(), for peers that lag behind, until this call.
  void CloseArchive();

  // While `is_stalled`, a request for the status fails, so that the next peer tries the origin.
  void SetStalled(bool is_stalled);

  // Fails the responses that wait, unless the part is complete.
  void MarkAbandoned();

  [[nodiscard]] uint64_t GetRemainingBytes() const;

  // This object and `buffer` must outlive the result. Without a range, the body is one block.
  [[nodiscard]] ResponseBody Read(PeerQuery query, std::span<char> buffer) const;

 private:
  struct InstalledVersion {
    VersionDirectory version_directory;
    std::string version;

    [[nodiscard]] Manifest ReadManifest() const;
    [[nodiscard]] ResponseBody ComputeChunkRecords(uint64_t offset, uint64_t end) const;
  };

  struct State {
    std::shared_ptr<const Manifest> manifest;
    std::shared_ptr<SharedDirectory> files;
    std::shared_ptr<SharedDirectory> archive;
    std::shared_ptr<const InstalledVersion> installed;
    bool is_abandoned = false;
    bool is_stalled = false;

    void CloseDirectories() const;
  };

  // Throws if the part has been abandoned.
  [[nodiscard]] State GetState() const;
  void UpdateState(const std::function<void(State&)>& update);

  // Returns "" if the record at `offset` has not been shared.
  [[nodiscard]] std::string CopyChunkRecords(uint64_t offset, uint64_t end) const;

  [[nodiscard]] ResponseBody ReadStatus() const;
  [[nodiscard]] ResponseBody ReadManifest() const;
  [[nodiscard]] ResponseBody ReadChunkRecords(uint64_t offset, uint64_t end) const;
  [[nodiscard]] ResponseBody ReadDirectory(PeerQuery query, std::span<char> buffer) const;

  const Task on_change_;
  mutable std::mutex mutex_;
  State state_;
  std::map<uint64_t, std::string> chunk_records_;  // By their offset in the chunk table.
};

}  // namespace lockstep
