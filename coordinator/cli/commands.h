// The entry points of the `lockstep` subcommands. Each runs on the main thread, and returns its
// exit code or throws Error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/zookeeper/session.h"

namespace lockstep {

struct ServeArgs {
  bool dev = false;
  std::string dev_dir;
  std::optional<std::string> check;
  std::optional<std::string> check_interval;
  std::optional<std::string> notify;
  std::optional<std::string> hook_timeout;
  std::optional<std::string> http;
  bool no_check = false;
};
ExitCode RunServe(const zk::SessionOptions& zookeeper, const ServeArgs& args);

ExitCode RunApply(const zk::SessionOptions& zookeeper, const std::string& spec_file, bool insecure);

// Overrides for one rollout, unparsed.
struct LimitArgs {
  std::optional<std::string> min_capacity;
  std::optional<std::string> max_parallel;
};

struct PlanArgs {
  std::string dataset_or_spec_file;
  std::vector<std::string> nodes;
  LimitArgs limits;
  bool json = false;
  bool rollback = false;
};
ExitCode RunPlan(const zk::SessionOptions& zookeeper, const PlanArgs& args);

struct RolloutArgs {
  std::string dataset;
  std::optional<std::string> version;
  std::vector<std::string> sources;
  LimitArgs limits;
  bool detach = false;
  bool preempt = false;
  std::vector<std::string> manifests;
  std::optional<std::string> strip_components;
  bool follow_symlinks = false;
  bool allow_size_change = false;
};
ExitCode RunRollout(const zk::SessionOptions& zookeeper, const RolloutArgs& args);
ExitCode RunRollback(const zk::SessionOptions& zookeeper, const RolloutArgs& args);

ExitCode RunPack(const std::string& source_argument, bool follow_symlinks);

ExitCode RunPause(const zk::SessionOptions& zookeeper, const std::string& dataset_name);
ExitCode RunResume(const zk::SessionOptions& zookeeper, const std::string& dataset_name,
                   bool skip_step, bool unpin);

struct NodeArgs {
  std::string id;
  bool force = false;
  bool detach = false;
};
ExitCode RunNodeDrain(const zk::SessionOptions& zookeeper, const NodeArgs& args);
ExitCode RunNodeResume(const zk::SessionOptions& zookeeper, const NodeArgs& args);
ExitCode RunNodeRetry(const zk::SessionOptions& zookeeper, const NodeArgs& args);
ExitCode RunNodeRemove(const zk::SessionOptions& zookeeper, const NodeArgs& args);

ExitCode RunAccessCreate(const std::string& directory);
ExitCode RunAccessProtect(const zk::SessionOptions& zookeeper,
                          const std::optional<std::string>& previous_auth_file);
ExitCode RunAccessAdopt(const zk::SessionOptions& zookeeper, const std::string& dataset,
                        const std::string& version);

ExitCode RunHistory(const zk::SessionOptions& zookeeper, const std::string& dataset, bool json);
ExitCode RunStatus(const zk::SessionOptions& zookeeper, const std::optional<std::string>& dataset,
                   bool json, bool watch);
ExitCode RunTree(const zk::SessionOptions& zookeeper, std::string path, bool watch);

}  // namespace lockstep
