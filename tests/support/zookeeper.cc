#include "tests/support/zookeeper.h"

namespace lockstep::test {

void ZooKeeper::Start() {
  server_.emplace(zk::PrivateServer::Options{.address = {"127.0.0.1", port()},
                                             .directory = directory_.path(),
                                             .tick_time = Duration(100)});
}

void ZooKeeper::Wipe() {
  Kill();
  fs::remove_all(directory_ / "data");
}

void ZooKeeper::BackUp() {
  fs::copy(directory_ / "data", directory_ / "backup", fs::copy_options::recursive);
}

void ZooKeeper::Restore() {
  Wipe();
  fs::rename(directory_ / "backup", directory_ / "data");
  Start();
}

}  // namespace lockstep::test
