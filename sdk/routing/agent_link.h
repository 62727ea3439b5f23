// Updates a Gate and a Router from routes.json in an agent's data directory, and reports the Gate's
// request counts to the agent. Needs only read access to the directory, and no ZooKeeper session.
// If the agent stops, both keep their last state and the counts are discarded.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "sdk/routing/gate.h"
#include "sdk/routing/router.h"

namespace lockstep {

class AgentLink {
 public:
  using ErrorHandler = std::function<void(const std::string& message)>;

  // Reads routes.json once, then watches it on its own thread, so construct it after any fork().
  // `data_dir` need not exist yet; until it does the gate is closed. If routes.json cannot be read,
  // the last valid one stays in effect and `on_error` is called; the default writes to stderr.
  explicit AgentLink(const std::filesystem::path& data_dir, ErrorHandler on_error = nullptr);

  // Every Ticket and Call must have been destroyed.
  ~AgentLink();

  Gate& gate() { return gate_; }
  Router& router() { return router_; }

 private:
  class RoutesWatcher;

  Gate gate_;
  Router router_{&gate_};
  std::unique_ptr<RoutesWatcher> watcher_;
};

}  // namespace lockstep
