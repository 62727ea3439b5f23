#include "agent/config.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <set>

#include "agent/process/hook_actions.h"
#include "agent/process/process_table.h"
#include "common/base/identity.h"
#include "common/routing/names.h"
#include "common/runtime/hook_runner.h"
#include "common/storage/zookeeper_options.h"

namespace lockstep {
namespace {

void AddCall(const std::string& service, const std::string& port, ProxySettings& proxy) {
  proxy.calls[CheckServiceName(service)] = ParseLocalAddress(port);
}

void ReadCalls(const UserJson& object, ProxySettings& proxy) {
  for (const auto& [service, port] : object.GetMembers())
    port.ParseWith([&](const std::string& text) { AddCall(service, text, proxy); });
}

void ApplyCallFlags(const std::vector<std::string>& calls, ProxySettings& proxy) {
  std::set<std::string> called;
  for (const std::string& call : calls) {
    const std::vector<std::string> fields = Split(call, '=');
    if (fields.size() != 2) ThrowInvalidInput("--call: {} is not SERVICE=PORT", Quote(call));
    if (!called.insert(fields[0]).second)
      ThrowInvalidInput("--call: {} is given twice", Quote(fields[0]));
    WithErrorContext("--call", [&] { AddCall(fields[0], fields[1], proxy); });
  }
}

void SetAdoption(const std::string& text, DatasetConfig& dataset) {
  const size_t equals = text.find('=');
  dataset.adopt_version = CheckVersion(text.substr(0, equals));
  dataset.adopt_directory = equals == std::string::npos ? "" : ExpandHome(text.substr(equals + 1));
  if (equals + 1 == text.size()) ThrowInvalidInput("{} names no directory", Quote(text));
}

std::string CheckHealthExpect(const std::string& text) {
  const size_t position = text.find(kVersionPlaceholder);
  if (position == std::string::npos || position != text.rfind(kVersionPlaceholder)) {
    ThrowInvalidInput("{} must have {} in it, once, where the service names its version",
                      Quote(text), kVersionPlaceholder);
  }
  return text;
}

std::string ValidateAgentHook(const std::string& action) {
  ValidateHook(ReplaceBackendPlaceholder(action, "127.0.0.1:1"));
  return action;
}

std::string CheckExecCommand(const std::string& command) {
  if (command.find_first_not_of(" \t\r\n") == std::string::npos)
    ThrowInvalidInput("the command is empty");
  return command;
}

std::string CheckAdvertisedAddress(const std::string& text) {
  const std::string host = ParseAddress(text).host;
  if (host == "0.0.0.0" || host == "::")
    ThrowInvalidInput("callers cannot reach {}; give this machine's own address", host);
  return text;
}

Duration ParseSettleTime(const std::string& text) {
  return text == "0" ? Duration::zero() : ParseDuration(text);
}

// Returns a parser that maps "off" to nullopt, and passes any other text to `parse`.
auto MakeParserWithOff(auto parse) {
  return [=](const std::string& text) {
    return text == "off" ? std::nullopt : std::optional(parse(text));
  };
}

void ReadS3(const UserJson& object, Settings<S3Settings> settings, S3Settings& s3) {
  // A token from the environment belongs to another key.
  if (object.Find("access_key_id")) s3.secret_access_key = s3.session_token = "";
  s3 = ReadObject(object, settings, s3);
  WithErrorContext(object.GetLocation(), [&] { ValidateS3Settings(s3); });
}

void ReadDatasets(const UserJson& object, Settings<DatasetConfig> settings, AgentConfig& config) {
  for (const auto& [name, entry] : object.GetMembers()) {
    WithErrorContext(object.GetLocation(), [&] { return CheckDatasetName(name); });
    config.datasets[name] = ReadObject(entry, settings, config.dataset_defaults);
  }
}

#include "agent/config_settings.inc"

void ReadConfigFile(const fs::path& path, AgentConfig& config) {
  const UserJson file = UserJson::Load(path);
  file.RejectUnknownKeys({kTopLevelKeys.begin(), kTopLevelKeys.end()});
  ApplyKnownKeys(file, kDatasetSettings, config.dataset_defaults);
  ApplyKnownKeys(file, kNodeSettings, config);
  // Relative paths are resolved against the file's directory, not the working directory.
  if (!config.data_dir.empty()) config.data_dir = path.parent_path() / config.data_dir;
  if (file.Find("ca_file")) config.access.ca_file = path.parent_path() / config.access.ca_file;
  for (std::optional<std::string>* const setting :
       {&config.zk_auth_file, &config.zk_tls.ca, &config.zk_tls.certificate, &config.zk_tls.key}) {
    *setting = setting->transform(
        [&](const std::string& value) { return (path.parent_path() / value).string(); });
  }
  if (std::string& access_log = config.proxy.access_log; !access_log.empty())
    access_log = path.parent_path() / access_log;
  for (auto& [name, dataset] : config.datasets) {
    if (!dataset.adopt_directory.empty())
      dataset.adopt_directory = path.parent_path() / dataset.adopt_directory;
  }
}

template <typename Target>
void ApplyFlags(const AgentFlags& flags, Settings<Target> settings, Target& target) {
  for (const auto& setting : settings) {
    const auto given = flags.values.find(setting.key);
    if (given == flags.values.end() || !given->second) continue;
    setting.read(target, setting.value_name ? UserJson::FromString(*given->second, setting.flag)
                                            : UserJson::Parse(*given->second, setting.flag));
  }
}

void ValidateConfig(const AgentConfig& config) {
  if (config.datasets.empty())
    ThrowInvalidInput("no dataset is named; give --dataset, or a file by --config");
  if (config.data_dir.empty()) ThrowInvalidInput("no data directory is named; give --data-dir");
  for (const auto& [name, dataset] : config.datasets) {
    if (dataset.hooks.health_expect.empty() || dataset.hooks.actions.contains(Hook::kHealth))
      continue;
    ThrowInvalidInput("--health-expect needs a --health hook, and {} has none", name);
  }
  if (config.upload_throttle && config.peer_address.empty())
    ThrowInvalidInput("--max-upload-bandwidth needs --peer-address");
  if (config.gateway && !config.peer_address.empty())
    ThrowInvalidInput("a gateway holds no data, so it takes no --peer-address");
  if (!config.gateway) {
    if (config.service.empty())
      ThrowInvalidInput("no service is named; give --service, or --gateway");
    return;
  }
  const bool has_hooks = std::ranges::any_of(config.datasets, [](const auto& dataset) {
    return !dataset.second.hooks.actions.empty() || !dataset.second.adopt_version.empty();
  });
  if (has_hooks || !config.address.empty() || config.proxy.backend || config.shard) {
    ThrowInvalidInput(
        "a gateway holds no data and is in no routes, so it takes no hooks, --adopt, --address, "
        "--backend or --shard");
  }
  if (!config.service.empty() && !config.proxy.calls.empty()) {
    ThrowInvalidInput("a gateway takes its services from --call or from --service, not both");
  }
}

void ValidateExec(const AgentConfig& config) {
  const auto reject_if = [](bool is_given, std::string_view flag, std::string_view reason) {
    if (is_given) ThrowInvalidInput("--exec conflicts with --{}: {}", flag, reason);
  };
  reject_if(config.gateway, "gateway", "a gateway runs no service");
  reject_if(config.proxy.backend.has_value(), "backend",
            "the agent chooses the port and sets PORT");
  reject_if(!config.proxy.calls.empty(), "call",
            "the agent chooses the call ports and sets LOCKSTEP_CALL_<SERVICE>");
  for (const auto& [name, dataset] : config.datasets) {
    for (const Hook hook : {Hook::kReload, Hook::kLoad, Hook::kUnload}) {
      reject_if(dataset.hooks.actions.contains(hook), GetHookName(hook),
                "the agent starts a process for each version of " + name);
    }
  }
  if (config.address.empty())
    ThrowInvalidInput("--exec needs --address, where the gate in front of the service listens");
  WithErrorContext("--exec", [&] { CheckVariableSuffixes(GetKeys(config.datasets)); });
}

void ValidateHooksWithoutExec(const AgentConfig& config) {
  for (const auto& [name, dataset] : config.datasets) {
    const std::map<Hook, std::string>& actions = dataset.hooks.actions;
    if (actions.contains(Hook::kLoad) != actions.contains(Hook::kUnload))
      ThrowInvalidInput("--load and --unload need each other, and {} has only one of them", name);
    for (const auto& [hook, action] : actions) {
      if (HasBackendPlaceholder(action))
        ThrowInvalidInput("--{}: {} needs --exec", GetHookName(hook), kBackendPlaceholder);
    }
  }
}

void ResolveProxySettings(AgentConfig& config) {
  ProxySettings& proxy = config.proxy;
  proxy.is_gateway = config.gateway;
  proxy.datasets = GetKeys(config.datasets);
  if (proxy.backend && config.address.empty()) {
    ThrowInvalidInput("--backend needs --address, where the gate in front of it listens");
  }
  if (proxy.backend || !config.exec.empty()) proxy.gate = ParseAddress(config.address);
  if (!proxy.access_log.empty() && !proxy.gate && !(config.gateway && proxy.is_enabled()))
    ThrowInvalidInput("--access-log needs --backend, or --gateway with --call, or --exec");
  if (!config.exec.empty()) proxy.instance_mode = InstanceMode::kProcessPerInstance;
  for (const auto& [name, dataset] : config.datasets) {
    if (proxy.is_enabled() && dataset.hooks.actions.contains(Hook::kLoad))
      proxy.instance_mode = InstanceMode::kSharedProcess;
    for (const auto& [hook, action] : dataset.hooks.actions) {
      if (hook != Hook::kHealth && IsHttpUrl(action)) proxy.hook_urls.push_back(action);
    }
  }

  std::map<std::string, std::string> flags_by_address;
  const auto claim_address = [&](const std::optional<Address>& address, const std::string& flag) {
    if (!address) return;
    const auto [other, inserted] = flags_by_address.emplace(
        FormatAddress({address->host == "localhost" ? "127.0.0.1" : address->host, address->port}),
        flag);
    if (!inserted)
      ThrowInvalidInput("{} and {} are both {}; each needs its own port", other->second, flag,
                        other->first);
  };
  claim_address(proxy.gate, "--address");
  claim_address(proxy.backend, "--backend");
  claim_address(config.http, "--http");
  if (!config.peer_address.empty()) {
    if (!proxy.gate && !config.address.empty())
      claim_address(ParseAddress(config.address), "--address");
    claim_address(ParseAddress(config.peer_address), "--peer-address");
  }
  for (const auto& [service, port] : proxy.calls) claim_address(port, "--call " + service);
}

// A command such as `nginx -s reload` returns while the old workers still serve.
void ApplyDefaultSettleTimes(AgentConfig& config) {
  constexpr Duration kCommandSettleTime{500};
  for (auto& [name, dataset] : config.datasets) {
    HookSettings& hooks = dataset.hooks;
    const auto reload = hooks.actions.find(Hook::kReload);
    const bool reloads_by_command = reload != hooks.actions.end() && !IsHttpUrl(reload->second);
    if (!hooks.settle_time && reloads_by_command && !config.address.empty())
      hooks.settle_time = kCommandSettleTime;
  }
}

// Runs last, since the other steps take every action for the user's.
void AddBuiltInHooks(AgentConfig& config) {
  for (auto& [name, dataset] : config.datasets) {
    HookSettings& hooks = dataset.hooks;
    hooks.runs_processes = !config.exec.empty();
    if (hooks.runs_processes) {
      for (const Hook hook : {Hook::kReload, Hook::kLoad, Hook::kUnload, Hook::kHealth})
        hooks.actions.emplace(hook, kBuiltInAction);
    }
    if (hooks.actions.contains(Hook::kLoad)) hooks.actions.emplace(Hook::kMemory, kBuiltInAction);
  }
}

void ResolveAdoptDirectories(AgentConfig& config) {
  std::set<fs::path> adopted;
  for (auto& [name, dataset] : config.datasets) {
    if (dataset.adopt_directory.empty()) continue;
    dataset.adopt_directory = fs::absolute(dataset.adopt_directory);
    if (!adopted.insert(dataset.adopt_directory).second) {
      ThrowInvalidInput(
          "--adopt would give several datasets the same data; set it for each in a --config file");
    }
  }
}

}  // namespace

Settings<AgentConfig> GetNodeSettings() { return kNodeSettings; }
Settings<DatasetConfig> GetDatasetSettings() { return kDatasetSettings; }

AgentConfig ReadConfig(const AgentFlags& flags) {
  auto config = WithDefaults<AgentConfig>(kNodeSettings, {.zookeeper = GetDefaultSessionOptions(),
                                                          .access = GetAccessFromEnvironment()});
  config.dataset_defaults = WithDefaults<DatasetConfig>(kDatasetSettings);
  if (flags.config_file) ReadConfigFile(ExpandHome(*flags.config_file), config);
  ApplyFlags(flags, kNodeSettings, config);
  ApplyCallFlags(flags.calls, config.proxy);
  for (const std::string& name : flags.datasets) {
    config.datasets.emplace(WithErrorContext("--dataset", [&] { return CheckDatasetName(name); }),
                            config.dataset_defaults);
  }
  for (auto& [name, dataset] : config.datasets) ApplyFlags(flags, kDatasetSettings, dataset);

  // systemd sets this to the directories that it has created for the unit.
  if (const char* const directories = std::getenv("STATE_DIRECTORY");
      directories && config.data_dir.empty()) {
    config.data_dir = Split(directories, ':').front();
  }
  if (config.node.empty()) {
    config.node =
        WithErrorContext("--node is needed", [] { return CheckName("node", GetHostName()); });
  }
  WithErrorContext("the ZooKeeper address",
                   [&] { return zk::ParseEnsemble(config.zookeeper.address); });
  if (const std::string& file = config.access.ca_file; !file.empty() && !std::ifstream(file)) {
    ThrowInvalidInput("cannot read the certificates in {}", file);
  }
  ConfigureLogin(config.zookeeper, config.zk_auth_file);
  ConfigureTls(config.zookeeper, config.zk_tls);
  RequireRole(config.zookeeper, {zk::Role::kAgent});
  ValidateConfig(config);
  if (config.exec.empty()) {
    ValidateHooksWithoutExec(config);
  } else {
    ValidateExec(config);
  }
  ResolveProxySettings(config);
  if (config.shard) config.service = ShardName(config.service, *config.shard);
  config.proxy.node_name = config.service + "/" + config.node;
  config.data_dir = fs::absolute(config.data_dir);
  ResolveAdoptDirectories(config);
  ApplyDefaultSettleTimes(config);
  AddBuiltInHooks(config);
  return config;
}

}  // namespace lockstep
