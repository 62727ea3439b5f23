// Reads and writes the agent's state.json and identity.json. docs/reference.md describes them.
#pragma once

#include <string>

#include "agent/store/store.h"
#include "common/base/files.h"

namespace lockstep {

// <data-dir>/.lockstep/identity.json
struct DirectoryIdentity {
  std::string id;
  std::string service;  // Empty for a gateway.
};

// Writes are atomic and durable. Reads throw if the file is corrupt or has an unsupported format.
void WriteLocalState(const fs::path& path, const LocalState& state);
LocalState ReadLocalState(const fs::path& path);
void WriteIdentity(const fs::path& path, const DirectoryIdentity& identity);
DirectoryIdentity ReadIdentity(const fs::path& path);

}  // namespace lockstep
