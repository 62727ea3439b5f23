#include "agent/statistics/statistics_reporter.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/model/records.h"
#include "common/storage/paths.h"

namespace lockstep {

StatisticsReporter::StatisticsReporter(Loop& loop, zk::Client& client, RequestMonitor& monitor,
                                       NodeName name)
    : loop_(loop),
      client_(client),
      monitor_(monitor),
      name_(std::move(name)),
      path_(paths::BuildPath(paths::kStatistics, name_.dataset,
                             GetStatisticsZnodeName(name_.service, name_.node))) {}

void StatisticsReporter::SetReportedVersion(const std::string& rollout, const std::string& version,
                                            Duration warm_up) {
  if (rollout == rollout_ && (rollout.empty() || version == version_)) return;
  rollout_ = rollout;
  version_ = version;
  if (!rollout.empty())
    return reports_.Start(
        SendReports({rollout, name_.service, version, loop_.WallTimeNow()}, warm_up));
  reports_ = {};
  znode_exists_ = false;
  client_.Commit({zk::Op::Delete(path_)}, [](const zk::Reply& /*reply*/) {});
}

Coroutine<> StatisticsReporter::SendReports(NodeStatistics report, Duration warm_up) {
  co_await monitor_.Refresh();
  RequestCounts previous = GetCounts(report.version);
  std::optional<Instant> warm_up_end_time;  // The warm-up begins with the first request.
  std::optional<NodeStatistics> written;
  for (int64_t session_id = 0;;) {
    const RequestCounts total = GetCounts(report.version);
    const RequestCounts increase = total.GetIncreaseSince(std::exchange(previous, total));
    if (!warm_up_end_time && increase.request_count() > 0) warm_up_end_time = loop_.Now() + warm_up;
    report.counts += increase;
    if (warm_up_end_time && loop_.Now() >= *warm_up_end_time) report.warm_counts += increase;
    report.recent_request_count = monitor_.GetRecentCount();
    // The znode is ephemeral.
    if (std::exchange(session_id, client_.session_id()) != client_.session_id()) written.reset();
    if (written != report && co_await WriteReport(Encode(report))) written = report;
    co_await Sleep(loop_, GetTimeToNextReport(loop_.WallTimeNow()));
    co_await monitor_.Refresh();
  }
}

Coroutine<bool> StatisticsReporter::WriteReport(std::string text) {
  if (!client_.connected()) co_return false;
  const zk::Op op = znode_exists_ ? zk::Op::Set(path_, text)
                                  : zk::Op::Create(path_, text, zk::Op::Mode::kEphemeral);
  const zk::Reply reply = co_await AwaitCallback<zk::Reply>([&](zk::ReplyCallback done) {
    client_.Commit({op}, std::move(done));
    return nullptr;
  });
  znode_exists_ = reply.code != zk::Code::kNoNode;
  co_return reply.ok();
}

RequestCounts StatisticsReporter::GetCounts(const std::string& version) const {
  const auto& traffic = monitor_.GetTraffic(name_.dataset);
  const auto found = std::ranges::find(traffic, version, &RequestMonitor::VersionTraffic::version);
  return found == traffic.end() ? RequestCounts() : found->counts;
}

}  // namespace lockstep
