#include "coordinator/server/monitor_server.h"

#include <algorithm>
#include <thread>

#include "common/base/text.h"
#include "common/http/metrics.h"
#include "common/http/server.h"
#include "common/runtime/log.h"
#include "coordinator/dashboard/assets.h"
#include "coordinator/server/feed.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

// Must exceed the scrape interval, or each scrape would read the whole fleet again.
constexpr Duration kStatusIdleTimeout = std::chrono::minutes(3);
constexpr Duration kTreeIdleTimeout = std::chrono::seconds(30);
constexpr Duration kMaxMetricsAge = std::chrono::minutes(1);

HttpResponse MakeJsonResponse(std::string text) {
  return {200, std::move(text), "application/json"};
}

// If `name` is empty, selects the dataset that most urgently needs an operator.
const DatasetStatus* SelectDataset(const std::vector<DatasetStatus>& datasets,
                                   const std::string& name) {
  const auto get_urgency = [](const DatasetStatus& status) {
    return std::pair(IsBelowFloor(status), GetRolloutCondition(status));
  };
  const auto chosen = name.empty() ? std::ranges::max_element(datasets, {}, get_urgency)
                                   : std::ranges::find(datasets, name, &DatasetStatus::name);
  return chosen == datasets.end() ? nullptr : &*chosen;
}

const char* GetContentType(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "text/html; charset=utf-8";
}

HttpResponse ServeAsset(std::string_view path) {
  const auto file = GetEmbeddedFiles().find(path == "/" ? "/index.html" : path);
  if (file == GetEmbeddedFiles().end()) return {404, "only /, /metrics and /healthz are here\n"};
  return {200, std::string(file->second), GetContentType(file->first)};
}

class MonitorServer {
 public:
  MonitorServer(const Address& address, zk::SessionOptions zookeeper, std::string name,
                const Heartbeat& heartbeat)
      : zookeeper_(std::move(zookeeper)),
        name_(std::move(name)),
        heartbeat_(heartbeat),
        server_(ServeHttp(loop_, address, std::bind_front(&MonitorServer::HandleRequest, this))),
        thread_(std::bind_front(&MonitorServer::RunLoop, this)) {}

 private:
  void RunLoop(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { loop_.Post([] {}); });
    while (!stop.stop_requested()) {
      try {
        loop_.RunUntil([&] { return stop.stop_requested(); });
      } catch (const std::exception& error) {
        // A monitoring error must not terminate the coordinator.
        log::Warn("--http: {}", error.what());
      }
    }
  }

  void HandleRequest(const HttpRequest& request, const RespondCallback& respond) {
    if (request.path == "/healthz") {
      const std::optional<HealthStatus> health = heartbeat_.GetHealth(loop_.Now());
      return respond(health ? MakeHealthResponse(health->connected)
                            : HttpResponse{503, "the coordinator has stalled\n"});
    }
    if (auto rejection = ValidateRequest(request)) return respond(*rejection);
    if (request.path == "/metrics" || request.path == "/api/update") {
      StatusFeed& feed = status_feed_.GetOrCreate();
      return feed.RunWhenSynchronized([this, &feed, request, respond] {
        respond(request.path == "/metrics" ? HandleMetrics(feed) : HandleUpdate(feed, request));
      });
    }
    if (request.path == "/api/tree") {
      TreeFeed& feed = tree_feed_.GetOrCreate();
      TreeQuery query{.name_filter = request.GetParameter("find")};
      for (const auto& [key, value] : request.query) {
        if (key == "open") query.expanded_paths.insert(value);
      }
      return feed.RunWhenSynchronized([&feed, query, respond] {
        respond(MakeJsonResponse(
            FormatTreeJson(feed.znodes(), ToString(feed.connection_state()), query)));
      });
    }
    respond(ServeAsset(request.path));
  }

  StatusSnapshot* GetSnapshot(StatusFeed& feed) {
    StatusSnapshot* const snapshot = feed.GetSnapshot();
    // An outdated snapshot would override shares that have been published since.
    if (snapshot && snapshot->is_current) recorder_.OverrideStaleShares(snapshot->status);
    return snapshot;
  }

  HttpResponse HandleMetrics(StatusFeed& feed) {
    const StatusSnapshot* const snapshot = GetSnapshot(feed);
    const HealthStatus health = heartbeat_.GetHealth(loop_.Now()).value_or(HealthStatus());
    Metrics metrics("lockstep", health.connected);
    metrics.AddGauge("lockstep_leader", "Whether this coordinator leads, and has not stalled.", {},
                     health.leading);
    // Omit stale values: they would suppress an alert, whereas missing values trigger one.
    const bool is_fresh = snapshot && loop_.Now() - snapshot->confirmed_at < kMaxMetricsAge;
    if (is_fresh) AddFleetMetrics(snapshot->status, metrics);
    return metrics.ToResponse();
  }

  HttpResponse HandleUpdate(StatusFeed& feed, const HttpRequest& request) {
    StatusSnapshot* const snapshot = GetSnapshot(feed);
    // A mirror may be unsynchronized again right after its first synchronization.
    const bool is_loading = !snapshot && feed.connection_state() == ConnectionState::kLive;
    DashboardUpdate update{.now = loop_.WallTimeNow(),
                           .coordinator = name_,
                           .is_event_loop_stalled = !heartbeat_.GetHealth(loop_.Now()),
                           .connection_state = ToString(is_loading ? ConnectionState::kLoading
                                                                   : feed.connection_state()),
                           .known_tags = Split(request.GetParameter("have"), ','),
                           .node_id = request.GetParameter("node")};
    if (!snapshot) return MakeJsonResponse(FormatUpdateJson(update));

    update.age = std::chrono::duration_cast<Duration>(loop_.Now() - snapshot->confirmed_at);
    if (!snapshot->fleet_panel) snapshot->fleet_panel = BuildFleetPanel(snapshot->status);
    update.panels["fleet"] = &*snapshot->fleet_panel;
    update.dataset = SelectDataset(snapshot->status.datasets, request.GetParameter("dataset"));
    if (!update.dataset) return MakeJsonResponse(FormatUpdateJson(update));

    std::map<std::string, Panel>& panels = snapshot->panels_by_dataset[update.dataset->name];
    if (panels.empty()) panels = BuildDatasetPanels(*update.dataset);
    panels["capacity"] = BuildCapacityPanel(recorder_.GetCapacityTrace(update.dataset->name));
    for (const auto& [name, panel] : panels) update.panels[name] = &panel;
    update.panels["traffic"] = &recorder_.GetTrafficPanel(update.dataset->name);
    update.panels["history"] = &feed.GetHistoryPanel(update.dataset->name);
    return MakeJsonResponse(FormatUpdateJson(update));
  }

  AsioLoop loop_;
  const zk::SessionOptions zookeeper_;
  const std::string name_;
  const Heartbeat& heartbeat_;
  TraceRecorder recorder_{loop_, zookeeper_};
  OnDemandFeed<StatusFeed> status_feed_{loop_, zookeeper_, kStatusIdleTimeout};
  OnDemandFeed<TreeFeed> tree_feed_{loop_, zookeeper_, kTreeIdleTimeout};
  Subscription server_;
  std::jthread thread_;
};

}  // namespace

Subscription StartMonitorServer(const Address& address, const zk::SessionOptions& zookeeper,
                                const std::string& name, const Heartbeat& heartbeat) {
  return std::make_shared<MonitorServer>(address, zookeeper, name, heartbeat);
}

}  // namespace lockstep
