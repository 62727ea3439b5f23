#include "coordinator/client/blocking_client.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/runtime/log.h"
#include "common/storage/schema.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/server_selector.h"

namespace lockstep {
namespace {

constexpr Duration kConnectTimeout = std::chrono::seconds(3);
constexpr int kMaxWriteRetries = 50;
constexpr Duration kRoutePageCheckInterval = std::chrono::seconds(5);

[[noreturn]] void ThrowUnreadableZnode(const std::string& path) {
  ThrowInvalidInput("cannot read znode {}: permission denied", Quote(path));
}

std::string DiagnoseConnection(const zk::ServerSelector& selector) {
  if (const auto failures = selector.ListTlsFailures(); !failures.empty())
    return Join(failures, "; ");
  if (selector.IsAnyServerClosingConnections()) return zk::kConnectionLimitAdvice;
  return "set --zk or LOCKSTEP_ZK, or start a private one with `lockstep serve --dev`";
}

}  // namespace

void AwaitZooKeeper(AsioLoop& loop, const zk::Session& session, Duration connect_timeout,
                    const std::function<bool()>& is_done) {
  // While connected, the ZooKeeper client's own timeout detects an unresponsive server.
  while (!is_done()) {
    if (!loop.RunUntil([&] { return is_done() || session.connected(); }, connect_timeout)) {
      throw Error(ExitCode::kUnreachable,
                  fmt::format("cannot reach ZooKeeper at {}; {}", session.options().address,
                              DiagnoseConnection(*session.selector())));
    }
    loop.RunUntil([&] { return is_done() || !session.connected(); });
  }
}

void RequireNotCorrupt(const Dataset& dataset) {
  if (dataset.corrupt_znodes.empty()) return;
  ThrowInvalidInput("{}: {}", dataset.corrupt_znodes.begin()->first,
                    dataset.corrupt_znodes.begin()->second);
}

BlockingClient::BlockingClient(const zk::SessionOptions& options)
    // An ensemble accepts no clients during its leader election.
    : connect_timeout_(!options.address.contains(',') ? kConnectTimeout
                                                      : std::max(kConnectTimeout, options.timeout)),
      session_(loop_, InstallAclProvider(options)),
      mirror_(session_, [this] { changed_ = true; }) {}

zk::SessionOptions BlockingClient::InstallAclProvider(zk::SessionOptions options) {
  if (options.get_acl)
    options.get_acl = [this](const std::string& path) { return GetExpectedAcl(path); };
  return options;
}

zk::Acl BlockingClient::GetExpectedAcl(const std::string& path) const {
  const std::string name = GetDatasetName(path);
  const std::optional<Spec>& spec =
      pending_spec_ && pending_spec_->dataset == name ? pending_spec_ : mirror_.dataset(name).spec;
  const std::string adopted_version = mirror_.GetText(paths::BuildPath(paths::kReleases, name));
  return MakeAcl(session_.options().login.value(), path,
                 {spec && spec->queue_order, adopted_version});
}

const FleetMirror& BlockingClient::Synchronize() {
  AwaitCondition([&] { return mirror_.znodes().is_synchronized(); });
  if (const auto& denied = mirror_.znodes().unreadable(); !denied.empty()) {
    ThrowUnreadableZnode(*denied.begin());
  }
  return mirror_;
}

void BlockingClient::RequireDatasetExists(const std::string& name) {
  Subscribe(paths::kSpecs, 1);
  const Dataset& dataset = Synchronize().dataset(name);
  if (dataset.spec || !dataset.corrupt_znodes.empty()) return;
  const std::set<std::string>& known = mirror_.znodes().GetChildren(std::string(paths::kSpecs));
  ThrowInvalidInput("{}{}", DescribeUnknownName("dataset", name, {known.begin(), known.end()}),
                    known.empty() ? "; create it with `lockstep apply SPEC.json`" : "");
}

const Dataset& BlockingClient::RequireDataset(const std::string& name, ReadPurpose purpose) {
  SubscribeToStatus(mirror_, CheckDatasetName(name), purpose);
  ValidateRoutePages(name);
  RequireDatasetExists(name);
  const Dataset& dataset = mirror_.dataset(name);
  RequireNotCorrupt(dataset);
  return dataset;
}

// A corrupt route page stops the leader. Each swap rewrites a page several times, so reading all
// pages every kRoutePageCheckInterval costs ZooKeeper far less than watching them.
void BlockingClient::ValidateRoutePages(const std::string& name) {
  if (loop_.Now() < next_page_check_times_[name]) return;
  const zk::Mirror& znodes = Synchronize().znodes();
  const std::string routes = paths::BuildPath(paths::kRoutes, name);
  std::map<std::string, zk::Reply> pages;
  size_t request_count = 0;
  Lifetime lifetime;
  for (const std::string& service : znodes.GetChildren(routes)) {
    for (const std::string& page : znodes.GetChildren(paths::BuildPath(routes, service))) {
      const std::string path = paths::BuildPath(routes, service, page);
      session_.Get(path, nullptr, lifetime.Guard([&pages, path](zk::Reply reply) {
        pages[path] = std::move(reply);
      }));
      ++request_count;
    }
  }
  AwaitCondition([&] { return pages.size() == request_count; });
  for (const auto& [path, reply] : pages) {
    if (reply.code >= zk::Code::kTooLarge) ThrowUnreadableZnode(path);
    try {
      if (reply.ok()) Decode<RoutePage>(reply.znode.data);
    } catch (const Error& error) {
      ThrowInvalidInput("{}: {}", path, error.what());
    }
  }
  next_page_check_times_[name] = loop_.Now() + kRoutePageCheckInterval;
}

DatasetStatus BlockingClient::ReadStatus(const std::string& name) {
  return ReadDatasetStatus(Synchronize(), name, loop_.WallTimeNow());
}

HistoryReport BlockingClient::ReadHistoryReport(const std::string& name) {
  const std::string timings_path = paths::BuildPath(paths::kTimings, name);
  Subscribe(paths::BuildPath(paths::kHistory, name));
  Subscribe(timings_path, 1);
  HistoryReport report{Synchronize().DecodeHistory(name)};
  for (const std::string& id : mirror_.znodes().GetChildren(timings_path)) {
    const std::string path = paths::BuildPath(timings_path, id);
    try {
      report.timings.emplace(id, Decode<Timings>(mirror_.GetText(path)));
    } catch (const Error& error) {
      log::Warn("{}: {}", path, error.what());
    }
  }
  return report;
}

bool BlockingClient::WriteWithRetry(const std::function<std::optional<zk::Reply>()>& write,
                                    const std::string& operation) {
  RequireRole(session_.options(), {zk::Role::kOperator});
  for (int retry_count = 0;; ++retry_count) {
    Synchronize();
    const std::optional<zk::Reply> reply = write();
    if (!reply) return retry_count > 0;
    if (reply->ok()) return true;
    if (reply->code < zk::Code::kTooLarge && retry_count < kMaxWriteRetries) continue;
    const std::string target = reply->path.empty() ? "to ZooKeeper" : reply->path;
    ThrowFailure("cannot {}: {}", operation.empty() ? "write " + target : operation,
                 zk::DescribeCode(reply->code));
  }
}

bool BlockingClient::CommitWithRetry(const std::function<void(Transaction&)>& build) {
  return WriteWithRetry([&]() -> std::optional<zk::Reply> {
    Transaction writes(mirror_);
    build(writes);
    if (writes.empty()) return std::nullopt;
    return AwaitReply(
        [&](const auto& done) { session_.Commit(std::move(writes).TakeOps(), done); });
  });
}

void BlockingClient::CreatePath(std::string_view path) {
  const auto request = [&](const auto& done) { session_.CreatePath(std::string(path), done); };
  WriteWithRetry([&] { return AwaitReply(request); }, fmt::format("create {}", path));
}

void BlockingClient::AwaitChange(Duration timeout) {
  loop_.RunUntil([&] { return std::exchange(changed_, false) || loop_.interrupted(); }, timeout);
}

void BlockingClient::AwaitCondition(const std::function<bool()>& done) {
  AwaitZooKeeper(loop_, session_, connect_timeout_, [&] { return done() || loop_.interrupted(); });
}

zk::Reply BlockingClient::AwaitReply(const std::function<void(zk::ReplyCallback)>& request) {
  const auto reply = std::make_shared<std::optional<zk::Reply>>();
  request([reply](zk::Reply received) { *reply = std::move(received); });
  AwaitCondition([&] { return reply->has_value(); });
  return reply->value();
}

}  // namespace lockstep
