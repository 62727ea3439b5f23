// Controls one HAProxy daemon through the admin socket in its directory. The daemon outlives the
// agent. Not thread-safe. Calls block, and throw if HAProxy does not respond within 5 seconds.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "agent/haproxy/proxy_plan.h"
#include "common/base/files.h"
#include "common/base/units.h"

namespace lockstep {

class Haproxy {
 public:
  explicit Haproxy(fs::path directory);
  Haproxy(const Haproxy&) = delete;
  Haproxy& operator=(const Haproxy&) = delete;

  // Leaves the daemon running. Predecessors are signalled to exit after their last request.
  ~Haproxy();

  // Takes over the daemon that runs in the directory, even if it is hung. False if there is none.
  // Also takes over the predecessors that an earlier agent left running.
  bool Attach();

  // The `config_hash` that the running daemon was started with.
  [[nodiscard]] std::string GetConfigHash() const;

  // Throws, with HAProxy's alerts, if the new daemon does not start; a running daemon then stays in
  // use. Otherwise a running daemon hands over the listening sockets that both use, so that no
  // connection is refused, and becomes a predecessor.
  void Start(const std::string& program, const std::string& config, const std::string& config_hash);

  // A predecessor is a replaced daemon that still serves the connections it had accepted, with the
  // gate and routes that it had. Advances the shutdown of each, without waiting for it to exit.
  // Must be called periodically while has_replaced_processes(). Kills one that has outlasted
  // `timeout`.
  void DrainPredecessors(std::optional<Duration> timeout = std::nullopt);
  // Returns the number of requests that were last seen in flight at their gates.
  int KillPredecessors();
  [[nodiscard]] bool has_replaced_processes() const { return !predecessors_.empty(); }

  // Whether a predecessor's gate may have had an abort since the previous call.
  bool TakePredecessorAbort() { return std::exchange(predecessor_aborted_, false); }

  // Whether a daemon has ever run in the directory.
  [[nodiscard]] bool HasPidFile() const;

  // Lets requests in flight finish, for up to `timeout`. Also stops the predecessors.
  void Stop(Duration timeout);
  void Kill();

  // Does not block. False before Attach or Start.
  [[nodiscard]] bool is_alive() const;
  [[nodiscard]] int pid() const { return pid_; }

  [[nodiscard]] ProxyState ReadState(const std::vector<std::string>& variables) const;

  // Returns the concatenated responses. Any thread may call it.
  std::string RunCommands(const std::vector<std::string>& commands) const;

  // Returns the connection on which the response arrives. Any thread may call it.
  [[nodiscard]] Fd StartCommand(const std::string& command) const;

 private:
  class Predecessor;

  void AttachPredecessors();
  // Takes over the daemons that were started in our directory, if `is_orphaned` holds for their
  // present working directory. Returns whether there were any.
  bool AttachOrphans(const std::function<bool(const fs::path&)>& is_orphaned);
  void StopPredecessors();
  bool Replace(const std::string& program, const std::string& config);
  void Launch(const std::string& program, const std::string& config, bool inherit_ports);

  const fs::path directory_;
  Fd process_;  // A pidfd, which is safe against reuse of the process id.
  int pid_ = 0;
  bool predecessor_aborted_ = false;
  std::map<int, std::unique_ptr<Predecessor>> predecessors_;  // By process id.
};

}  // namespace lockstep
