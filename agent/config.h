// The agent's settings, from flags and a JSON file. Each has one name, written --data-dir as a flag
// and "data_dir" in the file. packaging/schemas/agent.toml defines them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "agent/haproxy/settings.h"
#include "agent/swap/node_hooks.h"
#include "common/artifact/source_access.h"
#include "common/base/settings.h"
#include "common/runtime/log.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/session.h"

namespace lockstep {

struct DatasetConfig {
  HookSettings hooks;
  std::string adopt_version;  // Empty unless the node adopts its existing data.
  fs::path adopt_directory;
};

struct AgentConfig {
  zk::SessionOptions zookeeper;
  std::optional<std::string> zk_auth_file;
  ZooKeeperTlsFlags zk_tls;
  bool gateway = false;
  bool leave_on_exit = false;
  // Includes the shard, if any. If a gateway leaves it empty, it routes to the services of its
  // --call flags, or else to every service that has no callers.
  std::string service;
  std::optional<int> shard;
  std::string node;
  std::string zone;
  std::string address;  // Empty keeps the node out of the routes.
  std::string exec;     // The service's shell command. Empty unless the agent runs the service.
  std::optional<int> ack_port = 0;  // Zero selects any port; nullopt is "off".
  std::optional<Address> http;
  std::string peer_address;  // Empty if the agent neither serves peers nor fetches from them.
  std::shared_ptr<Throttle> upload_throttle;
  fs::path data_dir;
  log::Format log_format = log::Format::kText;
  ProxySettings proxy;
  SourceAccess access;
  std::map<std::string, DatasetConfig> datasets;
  DatasetConfig dataset_defaults;  // From the file's top level. Already applied to `datasets`.
};

Settings<AgentConfig> GetNodeSettings();

// These apply to every dataset, unless the file gives a dataset its own.
Settings<DatasetConfig> GetDatasetSettings();

struct AgentFlags {
  std::optional<std::string> config_file;
  std::vector<std::string> datasets;
  std::vector<std::string> calls;  // Each SERVICE=PORT.
  // The other flags, by key. A flag that takes no value is "true".
  std::map<std::string, std::optional<std::string>> values;
};

// Flags override the file. Throws if a setting is malformed, missing or conflicts with another.
AgentConfig ReadConfig(const AgentFlags& flags);

}  // namespace lockstep
