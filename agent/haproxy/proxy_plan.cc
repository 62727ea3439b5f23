#include "agent/haproxy/proxy_plan.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "agent/haproxy/gate_instances.h"
#include "agent/haproxy/layout.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

constexpr int kMaxWeight = 256;
constexpr double kMaxWeightError = 0.05;

// The versions that one node serves, and its standby versions if it has any.
using VersionSets = std::set<Versions>;

VersionSets GetVersionSets(const Route& route) {
  if (route.standby_versions.empty()) return {route.versions};
  return {route.versions, route.standby_versions};
}

// Returns the smallest weight for a share of 1 that expresses all of `shares`, each at most 1. A
// round of HAProxy's round robin lasts 16 requests for each unit of weight, and a server that is
// enabled during a round may get no request until the next one. So weights must be small.
int ChooseWeightScale(const std::map<VersionSets, double>& shares) {
  for (int scale = 1; scale < kMaxWeight; ++scale) {
    const auto is_accurate = [scale](double share) {
      return std::abs(std::round(share * scale) - share * scale) <= kMaxWeightError * share * scale;
    };
    if (std::ranges::all_of(shares | std::views::values, is_accurate)) return scale;
  }
  return kMaxWeight;
}

// HAProxy 2.6 can crash if a server is deleted while a retry still points at it.
constexpr int64_t kSecondsBeforeDeletion = 60;

struct PoolMember {
  const Route* route;
  std::string endpoint;  // IP:PORT
  int weight = 1;
};
using Pool = std::vector<PoolMember>;

// For each version pool, the header entry that selects it and the header that ranks its routes.
using PoolHeadersByEntry = std::map<std::string, std::string>;

std::string EncodeValue(const std::string& text) {
  return text.empty() ? layout::kEmptyValue : text;
}
std::string EncodeFlag(bool value) { return value ? "yes" : layout::kEmptyValue; }

class ProxyPlanner {
 public:
  ProxyPlanner(const ProxySettings& settings, const RoutingConfig& config,
               const HostAddresses& hosts, const ProxyVariables& current_variables)
      : settings_(settings),
        config_(config),
        hosts_(hosts),
        current_variables_(current_variables),
        assignment_(AssignInstances(settings, config, current_variables)) {}

  ProxyPlan BuildPlan(bool is_ready) && {
    if (settings_.endpoints) PlanEndpoints(settings_.endpoints->agent, is_ready);
    size_t call_index = 0;
    for (const auto& [service, port] : settings_.GetCalls()) PlanCall(call_index++, service);
    if (!settings_.is_gateway) PlanNode();
    return std::move(plan_);
  }

 private:
  // Returns "IP:PORT", or "" if the host has not been resolved.
  [[nodiscard]] std::string ResolveAddress(const Address& address) const {
    const auto found = hosts_.find(address.host);
    return found == hosts_.end() ? "" : fmt::format("{}:{}", found->second, address.port);
  }

  static void AddServer(ProxyPlan::Stage& stage, const std::string& backend,
                        const std::string& endpoint, Protocol protocol, int weight,
                        const std::string& tag = "") {
    if (endpoint.empty()) return;
    stage.servers[{backend, fmt::format("{}{}_{}", protocol == Protocol::kGrpc ? "h2" : "h1", tag,
                                        endpoint)}] = weight;
  }

  void PlanEndpoints(const Address& agent, bool is_ready) {
    first_stage_.variables[layout::kReadyVariable] = EncodeFlag(is_ready);
    const std::string endpoint = ResolveAddress(agent);
    plan_.routable_addresses.insert(endpoint);
    for (const char* backend : {layout::kReadyBackend, layout::kAgentBackend})
      AddServer(first_stage_, backend, endpoint, Protocol::kHttp, 1);
  }

  void PlanNode() {
    for (const auto& [i, dataset] : std::views::enumerate(settings_.datasets)) {
      gate_stage_.variables[layout::GetObserveOnlyVariable(i)] =
          EncodeFlag(std::ranges::contains(config_.gate.observed, dataset));
      gate_stage_.variables[layout::GetHeaderRequiredVariable(i)] =
          EncodeFlag(std::ranges::contains(config_.gate.required, dataset));
    }
    for (size_t index = 0; index < settings_.instance_count(); ++index) PlanInstance(index);
    if (settings_.is_single_instance()) return;
    PlanInstanceSelection();
    PlanCallHeaders();
  }

  void PlanInstance(size_t index) {
    const GateInstance& instance = assignment_.instances.at(index);
    const auto get_name = [index](const char* name) {
      return layout::GetInstanceName(name, index);
    };
    plan_.refusal_variable_names.push_back(get_name(layout::kMismatchUntilVariable));
    const std::string version_header = FormatVersionHeader(instance.versions);
    ProxyVariables& variables = (instance.is_open ? gate_stage_ : closing_stage_).variables;
    variables[get_name(layout::kVersionHeaderVariable)] = EncodeValue(version_header);
    variables[get_name(layout::kGateOpenVariable)] = EncodeFlag(instance.is_open);
    for (const auto& [i, dataset] : std::views::enumerate(settings_.datasets)) {
      variables[layout::GetVersionEntryVariable(i, index)] =
          EncodeValue(FormatVersionEntry(instance.versions, dataset));
    }
    // A reload changes the version header or closes the gate. No earlier connection may be reused
    // after it.
    const auto is_unchanged = [&](const char* name) {
      return GetCurrentValue(get_name(name)) == variables.at(get_name(name));
    };
    const int generation =
        std::atoi(GetCurrentValue(get_name(layout::kGenerationVariable)).c_str()) +
        (is_unchanged(layout::kVersionHeaderVariable) && is_unchanged(layout::kGateOpenVariable)
             ? 0
             : 1);
    variables[get_name(layout::kGenerationVariable)] = std::to_string(generation);
    const std::string tag = fmt::format("g{}", generation);
    if (!instance.is_open || !instance.backend) return;
    const std::string endpoint = ResolveAddress(*instance.backend);
    plan_.routable_addresses.insert(endpoint);
    // A gate that stays open changes its servers before its version header. A gate that opens gets
    // its servers afterwards.
    ProxyPlan::Stage& stage =
        is_unchanged(layout::kGateOpenVariable) ? gate_stage_ : opening_stage_;
    AddServer(stage, get_name(layout::kVersionCheckBackend), endpoint, config_.protocol, 1, tag);
    // During a hot swap the version header is empty. kExactVersionBackend then gets no server, so
    // FindDrainingServers() reports its old server until its requests end.
    if (version_header.empty()) return;
    AddServer(stage, get_name(layout::kExactVersionBackend), endpoint, config_.protocol, 1, tag);
  }

  // The share changes after an instance has its servers and selectors, and before one loses them.
  void PlanInstanceSelection() {
    const auto get_admitted_versions = [&](size_t index) {
      const GateInstance& instance = assignment_.instances.at(index);
      return instance.is_open ? instance.versions : Versions();
    };
    const auto entries = FindDifferingEntries(get_admitted_versions(0), get_admitted_versions(1));
    for (size_t index = 0; index < kInstanceCount; ++index) {
      const auto set_selector = [&](const char* name, const std::string& value) {
        (value.empty() ? closing_stage_ : opening_stage_)
            .variables[layout::GetInstanceName(name, index)] = EncodeValue(value);
      };
      set_selector(layout::kSelectorHeaderVariable,
                   FormatVersionHeader(get_admitted_versions(index)));
      set_selector(layout::kSelectorEntryVariable, entries.at(index));
    }
    opening_stage_.variables[layout::kShareVariable] =
        std::to_string(ComputeInstanceShare(assignment_, config_.gate.standby_share));
  }

  // A call port adds a header only while the pools have the nodes for it.
  void PlanCallHeaders() {
    const auto set_header = [&](size_t index, const Versions& versions) {
      const std::string header = FormatVersionHeader(versions);
      (header.empty() ? first_stage_ : release_stage_)
          .variables[layout::GetInstanceName(layout::kCallHeaderVariable, index)] =
          EncodeValue(header);
    };
    if (settings_.has_process_per_instance()) {
      for (size_t index = 0; index < kInstanceCount; ++index)
        set_header(index, settings_.instances.at(index).versions);
    } else {
      // A call without a header could belong to either version of a shared process.
      const size_t primary_index = assignment_.primary_index;
      const bool has_standby = !assignment_.instances.at(1 - primary_index).versions.empty();
      set_header(0, has_standby ? Versions() : assignment_.instances.at(primary_index).versions);
    }
  }

  [[nodiscard]] std::string GetCurrentValue(const std::string& variable,
                                            const char* default_value = "") const {
    const auto found = current_variables_.find(variable);
    return found == current_variables_.end() ? default_value : found->second;
  }

  void PlanCall(size_t call_index, const std::string& service) {
    Pool routes;
    if (config_.routes.contains(service)) {
      for (const Route& route : config_.routes.at(service)) {
        const std::string endpoint = ResolveAddress(ParseAddress(route.address));
        if (!endpoint.empty()) routes.push_back({&route, endpoint});
        if (route.state != RouteState::kWithdrawn) plan_.routable_addresses.insert(endpoint);
      }
    }
    const CalleeInfo callee_info =
        config_.callees.contains(service) ? config_.callees.at(service) : CalleeInfo();
    PopulatePool(first_stage_, call_index, layout::kFallbackPool, routes, callee_info.protocol);
    for (size_t size_class = 0; size_class < layout::kSizeClasses.size(); ++size_class) {
      main_stage_.completed_backends.insert(
          layout::GetBackendName(call_index, layout::kMainPool, size_class));
    }
    const PoolHeadersByEntry pool_headers =
        settings_.is_gateway ? GetGatewayPoolHeaders(routes) : GetNodePoolHeaders();
    if (settings_.has_version_pools())
      PlanVersionPools(call_index, routes, pool_headers, callee_info.protocol);
    Pool pool;
    if (settings_.is_gateway) {
      main_stage_.variables[layout::GetHasCallersVariable(call_index)] =
          EncodeFlag(callee_info.has_callers);
      plan_.refusal_variable_names.push_back(layout::GetRoutesStaleVariable(call_index));
      pool = WeightByCapacity(SelectBestRoutes(routes, ""));
    } else if (const std::string version_header = GetMainPoolHeader(); !version_header.empty()) {
      pool = SelectBestRoutes(routes, version_header);
    }
    PopulatePool(main_stage_, call_index, layout::kMainPool, pool, callee_info.protocol);
    // A node, unlike a gateway, also retries the requests of its version pools in the fallback
    // pool.
    const bool has_partial_version_pool =
        !settings_.is_gateway && std::ranges::any_of(pool_headers, [&](const auto& entry) {
          return SelectBestRoutes(routes, entry.second).size() < routes.size();
        });
    main_stage_.variables[layout::GetPartialPoolVariable(call_index)] =
        EncodeFlag(has_partial_version_pool || (!pool.empty() && pool.size() < routes.size()));
  }

  // A node's main pool is for its own versions, or else for its standby's.
  [[nodiscard]] std::string GetMainPoolHeader() const {
    const size_t index = assignment_.primary_index;
    std::string header = FormatVersionHeader(assignment_.instances.at(index).outbound_versions);
    if (!header.empty() || settings_.is_single_instance()) return header;
    return FormatVersionHeader(assignment_.instances.at(1 - index).outbound_versions);
  }

  // A node needs version pools only while it makes calls on two versions.
  [[nodiscard]] PoolHeadersByEntry GetNodePoolHeaders() const {
    const Versions& first = assignment_.instances.front().outbound_versions;
    const Versions& second = assignment_.instances.back().outbound_versions;
    const auto [first_entry, second_entry] = FindDifferingEntries(first, second);
    if (first_entry.empty()) return {};
    return {{first_entry, FormatVersionHeader(first)}, {second_entry, FormatVersionHeader(second)}};
  }

  // A gateway needs them only for a dataset whose version differs among the service's nodes.
  static PoolHeadersByEntry GetGatewayPoolHeaders(const Pool& routes) {
    std::map<std::string, PoolHeadersByEntry> headers_by_dataset;
    for (const Route* route : routes | std::views::transform(&PoolMember::route)) {
      if (route->state == RouteState::kWithdrawn) continue;
      for (const auto& version_entry : GetVersionSets(*route) | std::views::join) {
        if (const std::string entry = FormatVersionHeader({version_entry}); !entry.empty())
          headers_by_dataset[version_entry.first][entry] = entry;
      }
    }
    PoolHeadersByEntry headers;
    for (auto& [dataset, dataset_headers] : headers_by_dataset) {
      if (dataset_headers.size() > 1) headers.merge(dataset_headers);
    }
    return headers;
  }

  void PlanVersionPools(size_t call_index, const Pool& routes, const PoolHeadersByEntry& headers,
                        Protocol protocol) {
    auto entries = headers | std::views::keys | std::ranges::to<std::set>();
    // The pools whose version is still needed keep it.
    std::set<std::string> unassigned_entries = entries;
    for (int pool_index = 1; pool_index <= layout::kVersionPoolCount; ++pool_index)
      unassigned_entries.erase(
          GetCurrentValue(layout::GetPoolEntryVariable(call_index, pool_index)));
    for (int pool_index = 1; pool_index <= layout::kVersionPoolCount; ++pool_index) {
      const std::string variable = layout::GetPoolEntryVariable(call_index, pool_index);
      const std::string current = GetCurrentValue(variable, layout::kEmptyValue);
      std::string entry = entries.erase(current) > 0 ? current : "";
      // A pool that is being released may still get requests for its old version, so is not free.
      if (current == layout::kEmptyValue && !unassigned_entries.empty())
        entry = unassigned_entries.extract(unassigned_entries.begin()).value();
      // A version pool is released only after the main pool has its nodes.
      (entry.empty() ? release_stage_ : first_stage_).variables[variable] = EncodeValue(entry);
      if (!entry.empty())
        PopulatePool(first_stage_, call_index, pool_index,
                     SelectBestRoutes(routes, headers.at(entry)), protocol);
    }
  }

  static Pool SelectBestRoutes(Pool pool, const std::string& version_header) {
    const auto get_rank = [&](const PoolMember& member) {
      return RankRoute(*member.route, version_header);
    };
    int best_rank = kRouteRankCount;
    for (const PoolMember& member : pool) best_rank = std::min(best_rank, get_rank(member));
    std::erase_if(pool, [&](const PoolMember& member) { return get_rank(member) > best_rank; });
    return pool;
  }

  [[nodiscard]] double ComputeTrafficShare(const Versions& versions) const {
    double share = 1;
    for (const auto& [dataset, version] : versions) {
      const auto shares = config_.shares.find(dataset);
      if (version.empty() || shares == config_.shares.end()) continue;
      share *= shares->second.contains(version) ? shares->second.at(version) : 0;
    }
    return share;
  }

  // The gateway selects a node, not a version, so it keeps working with stale routes. The share of
  // a set of versions is divided equally among the nodes that serve it.
  [[nodiscard]] Pool WeightByCapacity(Pool pool) const {
    std::map<VersionSets, int> node_counts;
    std::map<Versions, int> serving_counts;
    for (const PoolMember& member : pool) {
      const VersionSets version_sets = GetVersionSets(*member.route);
      ++node_counts[version_sets];
      for (const Versions& versions : version_sets) ++serving_counts[versions];
    }
    std::map<VersionSets, double> share_per_node;
    double max_share = 0;
    for (const VersionSets& version_sets : node_counts | std::views::keys) {
      double& share = share_per_node[version_sets];
      for (const Versions& versions : version_sets)
        share += 1.0 / serving_counts.at(versions) * ComputeTrafficShare(versions);
      max_share = std::max(max_share, share);
    }
    if (max_share <= 0) return pool;
    for (auto& [version_sets, share] : share_per_node) {
      // If even a weight of 1 on each node would exceed the share, fewer nodes divide it.
      int& node_count = node_counts.at(version_sets);
      const double total_share = share / max_share * node_count;
      node_count = std::clamp(static_cast<int>(total_share * kMaxWeight), 1, node_count);
      share = total_share / node_count;
    }
    const int scale = ChooseWeightScale(share_per_node);
    for (PoolMember& member : pool) {
      const VersionSets version_sets = GetVersionSets(*member.route);
      const double share = share_per_node.at(version_sets);
      const bool is_used = share > 0 && node_counts.at(version_sets)-- > 0;
      member.weight = is_used ? std::max(1, static_cast<int>(std::lround(share * scale))) : 0;
    }
    std::erase_if(pool, [](const PoolMember& member) { return member.weight == 0; });
    return pool;
  }

  void PopulatePool(ProxyPlan::Stage& stage, size_t call_index, int pool_index, const Pool& pool,
                    Protocol protocol) {
    size_t size_class = 0;
    while (pool.size() > layout::kSizeClasses.at(size_class).max_server_count) ++size_class;
    const std::string backend = layout::GetBackendName(call_index, pool_index, size_class);
    for (const auto& [route, endpoint, weight] : pool) {
      const bool needs_serving_tag = settings_.is_gateway && pool_index == layout::kFallbackPool &&
                                     route->state == RouteState::kServing;
      AddServer(stage, backend, endpoint, protocol, weight,
                needs_serving_tag ? layout::kServingTag : "");
      if (pool_index != layout::kFallbackPool) plan_.routable_addresses.insert(endpoint);
    }
    stage.variables[layout::GetPoolBackendVariable(call_index, pool_index)] =
        pool.empty() ? layout::kEmptyValue : backend;
  }

  const ProxySettings& settings_;
  const RoutingConfig& config_;
  const HostAddresses& hosts_;
  const ProxyVariables& current_variables_;
  const InstanceAssignment assignment_;
  ProxyPlan plan_;
  ProxyPlan::Stage& first_stage_ = plan_.stages[0];
  ProxyPlan::Stage& main_stage_ = plan_.stages[1];
  ProxyPlan::Stage& release_stage_ = plan_.stages[2];
  // With two instances, the gate changes after the pools, and one instance opens before the other
  // closes.
  ProxyPlan::Stage& gate_stage_ = settings_.is_single_instance() ? main_stage_ : release_stage_;
  ProxyPlan::Stage& opening_stage_ =
      settings_.is_single_instance() ? release_stage_ : plan_.stages[3];
  ProxyPlan::Stage& closing_stage_ = settings_.is_single_instance() ? main_stage_ : plan_.stages[4];
};

bool IsServerPlanned(const ProxyPlan& plan, const ServerId& server) {
  return std::ranges::any_of(plan.stages,
                             [&](const auto& stage) { return stage.servers.contains(server); });
}

}  // namespace

std::string FormatServerOptions(const ServerId& server, int weight) {
  // By default, a server added at run time keeps no idle connections.
  return fmt::format("{} weight {} pool-max-conn 1000 pool-purge-delay 5s{}", server.address(),
                     weight, server.name.starts_with("h2") ? " proto h2" : "");
}

ProxyPlan PlanProxy(const ProxySettings& settings, const RoutingConfig& config,
                    const HostAddresses& hosts, const ProxyVariables& current_variables,
                    bool is_ready) {
  return ProxyPlanner(settings, config, hosts, current_variables).BuildPlan(is_ready);
}

std::vector<std::string> ComputeProxyCommands(const ProxyPlan& plan, const ProxyState& state) {
  std::vector<std::string> commands;
  std::set<ServerId> obsolete;
  for (const auto& [id, server] : state.servers) {
    if (server.enabled && !IsServerPlanned(plan, id)) obsolete.insert(id);
  }
  const auto disable_obsolete_if = [&](const auto& predicate) {
    std::erase_if(obsolete, [&](const ServerId& id) {
      if (!predicate(id.backend)) return false;
      commands.push_back(fmt::format("disable server {}/{}", id.backend, id.name));
      return true;
    });
  };
  for (const ProxyPlan::Stage& stage : plan.stages) {
    for (const auto& [id, weight] : stage.servers) {
      const std::string server = id.backend + "/" + id.name;
      const auto found = state.servers.find(id);
      if (found == state.servers.end()) {
        commands.push_back(
            fmt::format("add server {} {}", server, FormatServerOptions(id, weight)));
      } else if (found->second.weight != weight) {
        commands.push_back(fmt::format("set server {} weight {}", server, weight));
      }
      if (found == state.servers.end() || !found->second.enabled) {
        commands.push_back("enable server " + server);
      }
    }
    // A gate's server is disabled as soon as the next generation's is enabled.
    disable_obsolete_if([&](const std::string& backend) {
      return layout::IsGateBackend(backend) && !stage.GetServers(backend).empty();
    });
    for (const auto& [name, value] : stage.variables) {
      const auto found = state.variables.find(name);
      if (found != state.variables.end() && found->second == value) continue;
      // HAProxy 2.6 leaks memory for each `set var NAME fmt VALUE`.
      commands.push_back(fmt::format("set var {} str('{}')", name, Join(Split(value, ' '), "\\ ")));
    }
    disable_obsolete_if(
        [&](const std::string& backend) { return stage.completed_backends.contains(backend); });
  }
  disable_obsolete_if([](const std::string&) { return true; });
  if (commands.empty()) return commands;

  for (const std::string& name : plan.refusal_variable_names) {
    commands.push_back(fmt::format("set var {} int(0)", name));
  }
  for (const auto& [id, server] : state.servers) {
    if (!server.enabled && server.request_count == 0 && !IsServerPlanned(plan, id) &&
        server.seconds_unchanged >= kSecondsBeforeDeletion) {
      commands.push_back(fmt::format("del server {}/{}", id.backend, id.name));
    }
  }
  return commands;
}

std::set<ServerId> FindDrainingServers(const ProxyPlan& plan, const ProxyState& state) {
  std::set<ServerId> draining;
  for (const auto& [id, server] : state.servers) {
    if (server.request_count <= 0) continue;
    const auto has_backend = [&](const auto& stage) {
      return !stage.GetServers(id.backend).empty();
    };
    // Two instances can have the same address, so only its backend shows that one is closed.
    const bool is_gate_closed =
        layout::IsGateBackend(id.backend) && std::ranges::none_of(plan.stages, has_backend);
    const bool is_routable = id.backend.starts_with(layout::kExactVersionBackend) ||
                             plan.routable_addresses.contains(id.address());
    if (is_gate_closed || !is_routable) draining.insert(id);
  }
  return draining;
}

}  // namespace lockstep
