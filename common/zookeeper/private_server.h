// Runs a standalone ZooKeeper server from Debian's package on loopback, as a child process that
// this object owns.
#pragma once

#include <optional>

#include "common/base/files.h"
#include "common/base/units.h"
#include "common/routing/names.h"
#include "common/runtime/process.h"

namespace lockstep::zk {

class PrivateServer {
 public:
  struct Options {
    Address address;
    fs::path directory;  // For data, configuration and the log. Existing data is reused.
    Duration tick_time = Duration(500);  // The minimum session timeout is two ticks.
  };

  // Blocks until the server is serving. Throws if the address is not loopback or is in use, or if
  // the server does not start. The server is killed when the calling thread exits.
  explicit PrivateServer(const Options& options);

  [[nodiscard]] const Process& process() const { return *process_; }

 private:
  std::optional<Process> process_;
};

}  // namespace lockstep::zk
