// `pause`, `resume` and `node`, which commit the changes of operator_actions.h.
#include <algorithm>

#include "common/base/text.h"
#include "common/routing/names.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/dataset_writes.h"
#include "coordinator/cli/operator_actions.h"
#include "coordinator/client/blocking_client.h"
#include "coordinator/client/console.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

// Calls `mutate` on each dataset and commits those to which it adds events, in one transaction and
// at most once. Returns the new events.
std::vector<Event> UpdateDatasets(BlockingClient& client, const std::vector<std::string>& datasets,
                                  const std::function<void(DatasetUpdate&)>& mutate) {
  for (const std::string& name : datasets)
    client.Subscribe(paths::BuildPath(paths::kHistory, name));
  for (const std::string& name : datasets) client.RequireDataset(name);
  const Attribution attribution = MakeUserAttribution();
  std::vector<Event> new_events;
  // Detects a commit whose reply was lost. Repeating a `resume` would end a second hold.
  const auto is_committed = [&](const std::string& name) {
    try {
      const History history = client.mirror().DecodeHistory(name);
      return std::ranges::contains(history.events, attribution, &Event::attribution);
    } catch (const Error&) {
      return false;
    }
  };
  client.CommitWithRetry([&](Transaction& writes) {
    if (!new_events.empty() && std::ranges::any_of(datasets, is_committed)) return;
    new_events.clear();
    for (const std::string& name : datasets) {
      DatasetUpdate dataset{client.RequireDataset(name), attribution};
      mutate(dataset);
      if (!dataset.new_events.empty()) AddDatasetWrites(writes, name, dataset);
      new_events.append_range(dataset.new_events);
    }
  });
  return new_events;
}

NodeRef ParseNodeRef(const std::string& id) {
  const std::vector<std::string> parts = Split(id, '/');
  if (parts.size() != 2) ThrowInvalidInput("{} is not SERVICE/NODE", Quote(id));
  return {CheckServiceName(parts[0]), CheckName("node", parts[1])};
}

// Operates on one node in every dataset that it belongs to.
class NodeCommand {
 public:
  NodeCommand(const zk::SessionOptions& zookeeper, const std::string& id)
      : ref_(ParseNodeRef(id)), client_(zookeeper) {
    client_.Subscribe(paths::kSpecs, 1);
    const std::set<std::string> all_datasets =
        client_.Synchronize().znodes().GetChildren(std::string(paths::kSpecs));
    for (const std::string& dataset : all_datasets)
      SubscribeToStatus(client_.mirror(), dataset, ReadPurpose::kCommand);
    const FleetMirror& mirror = client_.Synchronize();
    std::vector<std::string> known_nodes;
    for (const std::string& dataset : all_datasets) {
      if (mirror.znodes().Find(GetNodePath(paths::kNodes, dataset))) datasets_.push_back(dataset);
      for (const auto& [name, service] : mirror.dataset(dataset).services) {
        for (const auto& [node, record] : service.nodes)
          known_nodes.push_back(MakeNodeId(name, node));
      }
    }
    if (datasets_.empty()) ThrowInvalidInput("{}", DescribeUnknownName("node", id, known_nodes));
  }

  // Returns true if `action` changed any dataset.
  template <typename Action, typename... Args>
  bool ApplyAction(Action action, Args... args) {
    const auto on_node = [&](DatasetUpdate& dataset) { action(dataset, ref_, args...); };
    return !UpdateDatasets(client_, datasets_, on_node).empty();
  }

  // Waits until the node is closed in every dataset, and so is safe for maintenance.
  ExitCode AwaitClosed() {
    client_.PrepareForLongWait();
    for (;; client_.AwaitChange(std::chrono::seconds(1))) {
      client_.Synchronize();
      if (client_.loop().interrupted()) return ExitCode::kInterrupted;
      if (std::ranges::all_of(datasets_, [&](const auto& name) { return IsClosed(name); })) break;
    }
    Print(fmt::format("{} is drained\n", ref_.id()));
    return ExitCode::kSuccess;
  }

  void RemoveNode() {
    for (const std::string& dataset : datasets_) {
      client_.Subscribe(GetNodePath(paths::kVersionLabels, dataset));
      client_.Subscribe(GetNodePath(paths::kUpdating, dataset));
      client_.Subscribe(paths::BuildPath(paths::kHistory, dataset));
    }
    const Event event{EventKind::kNode, MakeUserAttribution(), "removed " + ref_.id(), {ref_.id()}};
    client_.CommitWithRetry([&](Transaction& writes) {
      for (const std::string& dataset : datasets_) {
        if (writes.Find(GetNodePath(paths::kPresence, dataset)))
          ThrowInvalidInput("{} has a live agent, which would join again; stop it first",
                            ref_.id());
        if (writes.Find(GetNodePath(paths::kNodes, dataset))) writes.RecordEvents(dataset, {event});
        writes.RemoveNode(dataset, ref_.service, ref_.node);
        writes.DeleteIfUnchanged(GetNodePath(paths::kUpdating, dataset));
      }
    });
    Print(fmt::format("{} is removed from {}\n", ref_.id(), Join(datasets_, ", ")));
  }

 private:
  // Throws if the node is not going to close, or its closing cannot be confirmed.
  bool IsClosed(const std::string& dataset) {
    const ServiceState& service = client_.RequireDataset(dataset).service(ref_.service);
    const auto found = service.nodes.find(ref_.node);
    if (found == service.nodes.end()) return true;
    const NodeRecord& record = found->second;
    const std::string id = ref_.id();
    if (!record.drained) ThrowFailure("someone has resumed {} meanwhile", id);
    if (record.phase == Phase::kClosed && !record.slot && record.allowed_version.empty() &&
        !record.standby.may_have_requests())
      return true;
    if (record.failure && record.dirty) {
      ThrowFailure("{} is out of the routes, but may still have requests: {}", id,
                   record.failure->message);
    }
    if (GetLeaderName(client_.Synchronize(), dataset).empty()) {
      ThrowFailure("no coordinator is running for {}; {} will close once one is", dataset, id);
    }
    if (!service.present.contains(ref_.node) &&
        (record.is_withdrawal_complete() || record.phase != Phase::kServing)) {
      ThrowFailure(
          "{} is out of the routes, but its agent is absent, so its gate may still be open", id);
    }
    return false;
  }

  [[nodiscard]] std::string GetNodePath(std::string_view root, const std::string& dataset) const {
    return paths::BuildPath(root, dataset, ref_.service, ref_.node);
  }

  const NodeRef ref_;
  BlockingClient client_;
  std::vector<std::string> datasets_;
};

}  // namespace

ExitCode RunPause(const zk::SessionOptions& zookeeper, const std::string& dataset_name) {
  CheckDatasetName(dataset_name);
  BlockingClient client(zookeeper);
  const bool changed = !UpdateDatasets(client, {dataset_name}, PauseRollouts).empty();
  Print(fmt::format("{0}: {1}; no swap starts until `lockstep resume {0}`\n", dataset_name,
                    changed ? "paused" : "already paused"));
  const std::vector<std::string> swapping =
      client.RequireDataset(dataset_name).FindNodes([](const NodeRecord& record, bool /*present*/) {
        return record.has_started_slot();
      });
  if (!swapping.empty())
    Print(fmt::format("already swapping, to the end: {}\n", FormatTruncatedList(swapping)));
  return ExitCode::kSuccess;
}

ExitCode RunResume(const zk::SessionOptions& zookeeper, const std::string& dataset_name,
                   bool skip_step, bool unpin) {
  CheckDatasetName(dataset_name);
  BlockingClient client(zookeeper);
  const auto action = unpin ? UnpinDataset : ResumeRollouts;
  const std::vector<Event> new_events =
      UpdateDatasets(client, {dataset_name}, skip_step ? SkipStep : action);
  Print(fmt::format("{}: {}\n", dataset_name,
                    new_events.empty() ? "nothing to resume" : new_events.front().text));
  // `resume` clears one condition at a time, so print those that remain.
  const DatasetStatus status = client.ReadStatus(dataset_name);
  for (const Blocker& blocker : status.blockers) {
    if (blocker.is_actionable()) Print(FormatBlocker(blocker) + "\n");
  }
  if (status.pinned) Print(FormatPinNotice(status) + "\n");
  return ExitCode::kSuccess;
}

ExitCode RunNodeDrain(const zk::SessionOptions& zookeeper, const NodeArgs& args) {
  NodeCommand command(zookeeper, args.id);
  command.ApplyAction(DrainNode, args.force);
  Print(fmt::format("{0} is leaving service, until `lockstep node resume {0}`\n", args.id));
  return args.detach ? ExitCode::kSuccess : command.AwaitClosed();
}

ExitCode RunNodeResume(const zk::SessionOptions& zookeeper, const NodeArgs& args) {
  const bool changed = NodeCommand(zookeeper, args.id).ApplyAction(ResumeNode);
  Print(fmt::format("{} {}; see `lockstep status`\n", args.id,
                    changed ? "will catch up and serve again" : "was not drained"));
  return ExitCode::kSuccess;
}

ExitCode RunNodeRetry(const zk::SessionOptions& zookeeper, const NodeArgs& args) {
  if (!NodeCommand(zookeeper, args.id).ApplyAction(RetryNode)) {
    ThrowInvalidInput(
        "{} has not failed, so there is nothing to retry. Only an agent of 0.2 or later can verify "
        "its data, and not during a swap",
        args.id);
  }
  Print(fmt::format("{} will try again, and verify and repair its data; see `lockstep status`\n",
                    args.id));
  return ExitCode::kSuccess;
}

ExitCode RunNodeRemove(const zk::SessionOptions& zookeeper, const NodeArgs& args) {
  NodeCommand(zookeeper, args.id).RemoveNode();
  return ExitCode::kSuccess;
}

}  // namespace lockstep
