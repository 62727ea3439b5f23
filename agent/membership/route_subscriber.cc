#include "agent/membership/route_subscriber.h"

#include <algorithm>

#include "agent/membership/ack_collector.h"
#include "common/model/routes.h"
#include "common/storage/paths.h"

namespace lockstep {
namespace {

// Changes accumulate while the agent cannot apply them. Beyond this count, all routes are copied.
constexpr size_t kMaxChangedRoutes = 1000;

}  // namespace

RouteSubscriber::RouteSubscriber(Loop& loop, FleetMirror& mirror, RoutingPublisher& publisher,
                                 DatagramTransport& transport, std::string dataset,
                                 std::string caller_id, bool needs_all_pages, Task wake)
    : loop_(loop),
      mirror_(mirror),
      publisher_(publisher),
      transport_(transport),
      dataset_(std::move(dataset)),
      caller_id_(std::move(caller_id)),
      needs_all_pages_(needs_all_pages),
      wake_(std::move(wake)) {
  publisher_.GetDatasetRoutes(dataset_);
  mirror_.SetRouteListener([this](const std::string& service, const std::string& node) {
    if (changed_routes_.size() == kMaxChangedRoutes) is_publisher_current_ = false;
    if (is_publisher_current_) changed_routes_.emplace_back(service, node);
  });
}

void RouteSubscriber::SubscribeToCallees(const std::vector<std::string>& callees) {
  if (callees == callees_) return;
  is_publisher_current_ = false;
  for (const std::string& old : std::exchange(callees_, callees)) {
    SetSubscribedPages(old, {});
    mirror_.znodes().Unsubscribe(paths::BuildPath(paths::kRoutes, dataset_, old));
  }
  for (const std::string& callee : callees_) {
    mirror_.znodes().Subscribe(paths::BuildPath(paths::kRoutes, dataset_, callee), 0);
  }
}

void RouteSubscriber::UpdatePageSubscriptions(const NodeRecord* record) {
  const Dataset& dataset = mirror_.dataset(dataset_);
  RouteCaller caller{caller_id_, {}, needs_all_pages_};
  if (record && record->phase != Phase::kClosed) caller.versions.insert(record->version);
  if (record && !record->allowed_version.empty()) caller.versions.insert(record->allowed_version);
  for (const std::string& name : callees_) {
    SetSubscribedPages(name, SelectRoutePages(caller, mirror_.GetRoutes(dataset_, name),
                                              GetNodesPerPage(*dataset.spec), pages_[name]));
  }
}

void RouteSubscriber::SetSubscribedPages(const std::string& callee, const std::set<int>& pages) {
  if (pages_[callee] == pages) return;
  const auto get_page_path = [&](int page) {
    return paths::BuildPath(paths::kRoutes, dataset_, callee, std::to_string(page));
  };
  for (const int page : std::exchange(pages_[callee], pages)) {
    if (!pages.contains(page)) mirror_.znodes().Unsubscribe(get_page_path(page));
  }
  for (const int page : pages) mirror_.znodes().Subscribe(get_page_path(page), 0);
}

void RouteSubscriber::UpdateRoutes(const NodeRecord* record) {
  const Dataset& dataset = mirror_.dataset(dataset_);
  if (!record) publisher_.SetField(dataset_, &DatasetRoutes::shares, dataset.split.shares);
  ForwardChangedRoutes();
  std::map<std::string, CalleeInfo> callee_info;
  for (const std::string& name : callees_) {
    callee_info[name] = {dataset.spec->services.at(name).protocol,
                         record != nullptr || dataset.HasCallers(name)};
    const AckRound& round = dataset.service(name).round;
    if (seen_rounds_[name] != round.number && (!record || MustAcknowledge(round, *record))) {
      seen_rounds_[name] = round.number;
      requested_rounds_[name] = round;
    }
  }
  publisher_.SetField(dataset_, &DatasetRoutes::callee_info, std::move(callee_info));
}

void RouteSubscriber::ForwardChangedRoutes() {
  const bool has_missing_pages = std::ranges::any_of(callees_, [&](const std::string& name) {
    return mirror_.GetRoutes(dataset_, name).pages().empty();
  });
  if (has_missing_pages || !is_publisher_current_) {
    ForwardAllRoutes();
  } else {
    for (const auto& [service, node] : changed_routes_) {
      publisher_.SetRoute(dataset_, service, node,
                          mirror_.GetRoutes(dataset_, service).FindRoute(node));
    }
  }
  changed_routes_.clear();
  is_publisher_current_ = !has_missing_pages;
}

void RouteSubscriber::ForwardAllRoutes() {
  const std::map<std::string, RoutePage>& previous_routes =
      publisher_.GetDatasetRoutes(dataset_).callees;
  std::map<std::string, RoutePage> routes;
  for (const std::string& name : callees_) {
    const std::map<std::string, RoutePage>& pages = mirror_.GetRoutes(dataset_, name).pages();
    RoutePage& merged = routes[name];
    // A wiped ZooKeeper has no pages. The previous routes are more useful than none.
    if (pages.empty() && previous_routes.contains(name)) merged = previous_routes.at(name);
    for (const auto& [number, page] : pages) merged.nodes.insert_range(page.nodes);
  }
  publisher_.SetField(dataset_, &DatasetRoutes::callees, std::move(routes));
}

const RouteSubscriber::Acks& RouteSubscriber::Acknowledge(Duration withdraw_timeout) {
  while (pending_ || (!requested_rounds_.empty() && !publisher_.is_stale())) {
    if (!pending_)
      pending_ = {std::exchange(requested_rounds_, {}), publisher_.Publish(), loop_.Now()};
    if (!publisher_.HasConverged(pending_->config_sequence)) {
      const auto remaining =
          std::chrono::ceil<Duration>(pending_->publish_time + withdraw_timeout - loop_.Now());
      if (remaining > Duration::zero()) pending_->timer = loop_.RunAfter(remaining, wake_);
      if (remaining > Duration::zero() ||
          !publisher_.data_plane().IsApplied(pending_->config_sequence))
        break;
    }
    for (const auto& [service, round] : pending_->rounds) SendAck(service, round);
    pending_.reset();
  }
  return zookeeper_acks_;
}

void RouteSubscriber::SendAck(const std::string& service, const AckRound& round) {
  active_sends_.erase(service);
  if (round.ack_endpoint.address.empty()) {
    zookeeper_acks_[service] = round.number;
    return;
  }
  active_sends_[service] =
      transport_.Send(round.ack_endpoint.address, FormatAckMessage(round, caller_id_),
                      GetAckTimeout(round.expected_ack_count),
                      [this, service, number = round.number](bool is_confirmed) {
                        if (is_confirmed) return;
                        zookeeper_acks_[service] = number;
                        wake_();
                      });
}

void RouteSubscriber::ResetAcks() {
  requested_rounds_.clear();
  pending_.reset();
  seen_rounds_.clear();
  zookeeper_acks_.clear();
  active_sends_.clear();
}

}  // namespace lockstep
