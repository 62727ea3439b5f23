#include "sdk/routing/router.h"

#include <map>
#include <set>
#include <unordered_set>
#include <utility>

#include "sdk/routing/route_table.h"

namespace lockstep {
namespace {

// A stamp exceeds the small-string capacity, so each Call reuses the previous Call's buffer.
std::string& GetSpareStampBuffer() {
  thread_local std::string spare;
  return spare;
}

}  // namespace

struct Call::RetryState {
  using NodeNames = std::unordered_set<std::string>;

  NodeNames tried_nodes;  // With the current stamp.
  // No node gets a stamp twice, so retries end.
  std::map<Versions, NodeNames> tried_nodes_by_versions;
  std::string restart_node;  // The node that returned the current stamp; it is tried next.
  NodeNames refusing_nodes;
  std::set<std::string> gate_stamps;  // The stamps in the refusals.
};

Call::Call(Router& router, std::string_view service, std::string_view stamp)
    : router_(&router), service_(service), stamp_(std::move(GetSpareStampBuffer())) {
  stamp_.assign(stamp);
}

Call::Call(Call&& other) noexcept
    : router_(other.router_),
      service_(std::move(other.service_)),
      stamp_(std::move(other.stamp_)),
      is_gateway_call_(other.is_gateway_call_),
      client_stamp_size_(other.client_stamp_size_),
      table_(std::move(other.table_)),
      route_(std::exchange(other.route_, nullptr)),
      ended_count_(std::exchange(other.ended_count_, nullptr)),
      retry_state_(std::move(other.retry_state_)) {}

Call::~Call() {
  ReleaseRoute();
  if (stamp_.capacity() > GetSpareStampBuffer().capacity())
    GetSpareStampBuffer() = std::move(stamp_);
}

const Route* Call::Next() {
  if (route_) GetOrCreateRetryState().tried_nodes.insert(route_->node);
  ReleaseRoute();
  {
    // Incremented under the lock, so that Apply sees every call made from the table it replaces.
    const size_t stripe_index = internal::GetThreadStripeIndex();
    Router::Stripe& stripe = router_->stripes_[stripe_index];
    const std::lock_guard lock(stripe.mutex);
    if (const internal::Endpoint* endpoint = PickEndpoint(*stripe.table)) {
      table_ = stripe.table;
      route_ = &endpoint->route;
      auto& [started_count, ended_count] = endpoint->in_flight_calls->stripes[stripe_index];
      started_count.store(started_count.load(std::memory_order_relaxed) + 1,
                          std::memory_order_relaxed);
      ended_count_ = &ended_count;
      return route_;
    }
  }
  if (router_->gate_ && retry_state_ && retry_state_->refusing_nodes == retry_state_->tried_nodes) {
    router_->gate_->CloseOnCalleeMismatch(stamp_, retry_state_->gate_stamps);
  }
  return nullptr;
}

const internal::Endpoint* Call::PickEndpoint(const internal::RouteTable& table) {
  if (!retry_state_) return table.PickEndpoint(service_, stamp_, nullptr);
  // A gate's reply is more recent than the versions in the route table.
  const internal::Endpoint* restart_endpoint =
      table.FindOpenEndpoint(service_, std::exchange(retry_state_->restart_node, {}));
  return restart_endpoint ? restart_endpoint
                          : table.PickEndpoint(service_, stamp_, &retry_state_->tried_nodes);
}

void Call::Refused(std::string_view gate_stamp) {
  if (!route_) return;
  RetryState& state = GetOrCreateRetryState();
  state.tried_nodes.insert(route_->node);
  state.refusing_nodes.insert(route_->node);
  if (gate_stamp.empty() || !IsValidVersionHeader(gate_stamp)) return;
  state.gate_stamps.emplace(gate_stamp);
  if (is_gateway_call_) RestartOnVersions(ParseVersionHeader(gate_stamp));
}

void Call::RestartOnVersions(const Versions& gate_versions) {
  std::string new_stamp = stamp_.substr(0, client_stamp_size_);
  // A refusal names only one set of versions, and the client may have requested the other.
  const bool may_match_other_set =
      !route_->standby_versions.empty() && (MatchesVersions(new_stamp, route_->versions) ||
                                            MatchesVersions(new_stamp, route_->standby_versions));
  if (!MatchesVersions(new_stamp, gate_versions) && !may_match_other_set) return;
  const Versions current_versions = ParseVersionHeader(stamp_);
  for (const auto& [dataset, version] : gate_versions)
    AddVersionIfMissing(new_stamp, dataset, version);
  // Downstream nodes may need the datasets that this gate does not have.
  for (const auto& [dataset, version] : current_versions)
    AddVersionIfMissing(new_stamp, dataset, version);

  RetryState& state = GetOrCreateRetryState();
  state.tried_nodes_by_versions[current_versions] = state.tried_nodes;
  const RetryState::NodeNames& tried_nodes =
      state.tried_nodes_by_versions[ParseVersionHeader(new_stamp)];
  if (tried_nodes.contains(route_->node)) return;
  stamp_ = std::move(new_stamp);
  state.tried_nodes = tried_nodes;
  state.restart_node = route_->node;
  route_ = nullptr;
}

void Call::ReleaseRoute() {
  if (ended_count_) ended_count_->fetch_add(1, std::memory_order_release);
  ended_count_ = nullptr;
  route_ = nullptr;
}

Call::RetryState& Call::GetOrCreateRetryState() {
  if (!retry_state_) retry_state_ = std::make_unique<RetryState>();
  return *retry_state_;
}

Router::Router(Gate* gate) : gate_(gate), table_(std::make_shared<internal::RouteTable>()) {
  Apply({});
}

Call Router::Start(std::string_view service, std::string_view stamp) {
  return {*this, service, stamp};
}

Call Router::StartAtFrontDoor(std::string_view service, std::string_view client_stamp) {
  if (!IsValidVersionHeader(client_stamp)) return {*this, "", ""};
  Call call(*this, service, client_stamp);
  call.is_gateway_call_ = true;
  call.client_stamp_size_ = client_stamp.size();
  Stripe& stripe = stripes_[internal::GetThreadStripeIndex()];
  const std::lock_guard lock(stripe.mutex);
  stripe.table->AppendRandomVersions(call.stamp_);
  return call;
}

int Router::Shards(std::string_view service) {
  Stripe& stripe = stripes_[internal::GetThreadStripeIndex()];
  const std::lock_guard lock(stripe.mutex);
  int count = 0;
  while (stripe.table->HasService(ShardName(service, count))) ++count;
  return count;
}

void Router::Apply(const RoutingConfig& config, RoutesFileLockHandle routes_file_lock) {
  struct alignas(internal::kCacheLineBytes) TableOwner {
    TablePointer table;
  };
  const std::lock_guard update_lock(update_mutex_);
  const TablePointer table = std::make_shared<const internal::RouteTable>(config, *table_);
  for (Stripe& stripe : stripes_) {
    TablePointer stripe_table(std::make_shared<TableOwner>(TableOwner{table}), table.get());
    const std::lock_guard lock(stripe.mutex);
    stripe.table = std::move(stripe_table);
  }
  for (auto& in_flight_calls : table->ListWithdrawnSince(*table_))
    withdrawn_nodes_.push_back({std::move(in_flight_calls), routes_file_lock_});
  table_ = table;
  routes_file_lock_ = std::move(routes_file_lock);
}

bool Router::ReleaseUnusedRoutesFileLocks() {
  const std::lock_guard update_lock(update_mutex_);
  std::erase_if(withdrawn_nodes_,
                [](const WithdrawnNode& node) { return node.in_flight_calls->IsIdle(); });
  return withdrawn_nodes_.empty();
}

}  // namespace lockstep
