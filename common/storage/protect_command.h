// Formats the `lockstep access protect` command that error messages suggest. Pure and thread-safe.
#pragma once

#include <string>

#include "common/zookeeper/session.h"

namespace lockstep {

// Returns a shell command that connects with the address and the TLS files in `options`.
std::string FormatProtectCommand(const zk::SessionOptions& options,
                                 const std::string& operator_file);

}  // namespace lockstep
