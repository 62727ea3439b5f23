#include "agent/store/formats.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/model/artifact_format.h"
#include "common/model/standby_format.h"

namespace lockstep {

constexpr auto GetStoredNames(GatePhase /*value*/) {
  return std::array{"closed", "opening", "serving", "draining"};
}

void MapFields(auto& fields, LocalState& state) {
  fields.Required("version", state.version);
  fields.Required("digest", state.digest);
  fields.Required("previous", state.previous_version);
  fields.Required("door", state.gate_phase);
  fields.Required("dirty", state.dirty);
  fields.Required("adopted", state.adopted_artifact);
  fields.Required("serial", state.epoch);
  fields.Optional("down_before_swap", state.down_before_swap, false);
  fields.Optional("reopenable", state.reopenable, false);
  fields.Optional("fleet_id", state.fleet_id, "");
  fields.Optional("foreign", state.is_foreign, false);
  fields.Optional("standby", state.standby, {});
  fields.Optional("standby_digest", state.standby_digest, "");
}

void MapFields(auto& fields, DirectoryIdentity& identity) {
  fields.Required("id", identity.id);
  fields.Required("service", identity.service);
}

namespace {

constexpr StoredFormat kLocalStateFormat{.number = 1};
constexpr StoredFormat kIdentityFormat{.number = 1};

// A disk writes this many bytes atomically.
constexpr size_t kSectorBytes = 512;

template <typename Content>
Content ReadDocument(const fs::path& path, const StoredFormat& format) {
  try {
    return DecodeDocument<Content>(ReadFile(path, size_t{1} << 20), format);
  } catch (const TooNewError& error) {
    ThrowInvalidInput("{}: {}", path.string(), error.what());
  } catch (const Error& error) {
    ThrowInvalidInput(
        "{}: {}\nIf it cannot be repaired, delete it: the node then starts closed, and swaps its "
        "data in again",
        path.string(), error.what());
  }
}

}  // namespace

// A swap waits for five of these writes. Overwriting one sector is much cheaper than replacing the
// file, and needs no free space.
void WriteLocalState(const fs::path& path, const LocalState& state) {
  std::string text = EncodeDocument(state, kLocalStateFormat);
  text.resize(std::max(text.size(), kSectorBytes - 1), ' ');
  text += '\n';
  std::error_code ignored;
  if (text.size() != kSectorBytes || fs::file_size(path, ignored) != kSectorBytes) {
    // The directory may have been deleted while the agent runs.
    CreateDirectoryDurably(path.parent_path());
    return ReplaceFile(path, text, 0600);
  }
  const Fd file = OpenFile(path, O_WRONLY);
  WriteAll(file, path, text);
  if (::fdatasync(file.get()) != 0) ThrowFileError("flush", path);
}

LocalState ReadLocalState(const fs::path& path) {
  return ReadDocument<LocalState>(path, kLocalStateFormat);
}

void WriteIdentity(const fs::path& path, const DirectoryIdentity& identity) {
  ReplaceFile(path, EncodeDocument(identity, kIdentityFormat) + "\n");
}

DirectoryIdentity ReadIdentity(const fs::path& path) {
  return ReadDocument<DirectoryIdentity>(path, kIdentityFormat);
}

}  // namespace lockstep
