#include "coordinator/status/standby_note.h"

#include "common/base/error.h"
#include "common/storage/paths.h"
#include "coordinator/status/render.h"

namespace lockstep {

std::string GetNodeRecordPath(const std::string& label_path) {
  if (!(label_path + "/").starts_with(paths::BuildPath(paths::kVersionLabels, ""))) return "";
  return std::string(paths::kNodes) + label_path.substr(paths::kVersionLabels.size());
}

std::string FormatStandbyNote(const zk::Mirror& znodes, const std::string& path) {
  const std::string record_path = GetNodeRecordPath(path);
  const zk::Znode* const znode = record_path.empty() ? nullptr : znodes.Find(record_path);
  // The parents of the records have no data.
  if (!znode || znode->data.empty()) return "";
  try {
    const Standby standby = Decode<NodeRecord>(znode->data).standby;
    return standby.version.empty() ? "" : " (" + FormatStandby(standby) + ")";
  } catch (const Error&) {
    return "";  // `status` reports a corrupt record.
  }
}

}  // namespace lockstep
