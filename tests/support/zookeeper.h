// A real ZooKeeper server process, owned by one test.
#pragma once

#include <optional>
#include <string>

#include "common/zookeeper/private_server.h"
#include "tests/support/test_utils.h"

namespace lockstep::test {

class ZooKeeper {
 public:
  // Starts the server. It accepts session timeouts as short as 200 ms.
  ZooKeeper() { Start(); }

  // Reuses the port, and the data unless Wipe() has deleted it.
  void Start();
  void Kill() { server_.reset(); }

  // Kills the server and deletes its data.
  void Wipe();

  // BackUp() copies the data of an idle server. Restore() restarts the server on that copy.
  void BackUp();
  void Restore();

  [[nodiscard]] std::string address() const { return port_.address(); }
  [[nodiscard]] int port() const { return port_.number(); }
  [[nodiscard]] const Process& process() const { return server_->process(); }

 private:
  TempDirectory directory_;
  ReservedPort port_;
  std::optional<zk::PrivateServer> server_;
};

}  // namespace lockstep::test
