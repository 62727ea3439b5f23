// The note that a znode tree shows beside a node's /data znode, which holds only one version label.
// Reads a mirror that the caller owns, on that mirror's thread. Does not fail.
#pragma once

#include <string>

#include "common/zookeeper/mirror.h"

namespace lockstep {

// Maps /data or a path below it to the same path under /lockstep/nodes, and any other path to "".
std::string GetNodeRecordPath(const std::string& label_path);

// Returns, for example, " (standby T2 open)". Returns "" unless `path` is the /data znode of a node
// whose record is in `znodes`, is valid and has a standby.
std::string FormatStandbyNote(const zk::Mirror& znodes, const std::string& path);

}  // namespace lockstep
