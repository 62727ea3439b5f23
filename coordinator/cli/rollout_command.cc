// `rollout` and `rollback`: read the sources, submit the request, and print its progress.
#include <algorithm>

#include "common/base/identity.h"
#include "common/base/text.h"
#include "common/model/restore_detection.h"
#include "common/routing/names.h"
#include "common/scheduler/stop_conditions.h"
#include "common/storage/zookeeper_options.h"
#include "coordinator/acl/acl_updater.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/dataset_writes.h"
#include "coordinator/cli/rollback_target.h"
#include "coordinator/cli/rollout_request.h"
#include "coordinator/cli/size_change.h"
#include "coordinator/cli/source_scanner.h"
#include "coordinator/client/console.h"
#include "coordinator/status/progress_reporter.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

Rollout MakeRolloutFromArgs(const RolloutArgs& args) {
  CheckDatasetName(args.dataset);
  Rollout rollout = ParseRolloutLimits(args.limits);
  if (args.version) rollout.version = CheckVersion(*args.version);
  rollout.id = GenerateRandomId();
  rollout.requested = MakeUserAttribution();
  rollout.preempt = args.preempt;
  return rollout;
}

std::optional<Release> ReadRelease(BlockingClient& client, const std::string& dataset,
                                   const std::string& version) {
  if (version.empty()) return std::nullopt;
  client.Subscribe(paths::BuildPath(paths::kReleases, dataset, version));
  const auto& releases = client.RequireDataset(dataset).releases;
  const auto found = releases.find(version);
  return found == releases.end() ? std::nullopt : std::optional(found->second);
}

const std::set<std::string>& ListReleases(BlockingClient& client, const std::string& dataset) {
  const std::string path = paths::BuildPath(paths::kReleases, dataset);
  client.mirror().znodes().Subscribe(path, 0, zk::Mirror::LeafMode::kChildNames);
  return client.Synchronize().znodes().GetChildren(path);
}

// Returns the dataset with the release of its size baseline, which can change during each read.
const Dataset& ReadDatasetWithSizeBaseline(BlockingClient& client, const std::string& name,
                                           const Rollout& rollout) {
  for (std::string subscribed_version;;) {
    const Dataset& dataset = client.RequireDataset(name);
    const std::string version = GetSizeBaselineVersion(dataset, rollout);
    if (version.empty() || version == subscribed_version) return dataset;
    client.Subscribe(paths::BuildPath(paths::kReleases, name, version));
    subscribed_version = version;
  }
}

// The time of the request, with a suffix if that label is `published` already.
std::string GenerateVersionLabel(const Rollout& rollout, const std::set<std::string>& published) {
  const std::string time = FormatTime(rollout.requested.time, "%Y%m%dT%H%M%SZ");
  std::string label = time;
  for (int suffix = 2; published.contains(label); ++suffix)
    label = fmt::format("{}.{}", time, suffix);
  return label;
}

// `is_new_label` is false if the label has been published before, which fixes its content.
Release ReadSources(const Dataset& dataset, const std::map<std::string, Source>& sources,
                    const RolloutArgs& args, const std::optional<Release>& base_release,
                    bool is_new_label, Console& console) {
  const SourceOptions options{
      .strip_components = WithErrorContext(
          "--strip-components",
          [&] { return ParseInteger(args.strip_components.value_or("0"), 0, kMaxDirectoryDepth); }),
      .follow_symlinks = args.follow_symlinks,
      .skip_apple_metadata = IsSupportedByAllAgents(dataset, Capability::kSourceOptions)};
  Release release = MakeReleaseWithSameData(*dataset.spec, std::nullopt);
  SourceScanner scanner([&](const std::string& message) { console.Log(message); }, options);
  bool has_archive = false;
  bool is_unchanged = true;
  std::string cached_source;
  for (const auto& [service, source] : sources) {
    const Artifact& artifact = release.artifacts[service] = scanner.Scan(source);
    const Artifact previous = base_release && base_release->artifacts.contains(service)
                                  ? base_release->artifacts.at(service)
                                  : Artifact();
    has_archive = has_archive || artifact.source_type == SourceType::kArchive;
    if (is_new_label) RejectEmptiedArtifact(dataset, service, artifact, previous);
    is_unchanged = is_unchanged && artifact.digest == previous.digest;
    if (is_new_label && artifact.source == previous.source && scanner.WasCached(artifact)) {
      cached_source = artifact.source;
      console.Log(fmt::format("note: a cache answered for {}, which was rolled out before",
                              artifact.source));
    }
    if (artifact.has_manifest && artifact.digest == previous.digest) {
      console.Log(fmt::format("note: by its manifest, {} has the content that {} has now",
                              artifact.location(), service));
    }
    if (artifact.location() == previous.location() && artifact.digest != previous.digest) {
      console.Log(
          fmt::format("note: {} was overwritten, so a node that joins from now on cannot roll "
                      "back; a new directory for each version avoids that",
                      artifact.location()));
    }
    console.Log(fmt::format("{}: {}, {}, from {}", service,
                            FormatCount(artifact.file_count, "file"),
                            FormatBytes(artifact.total_bytes), artifact.location()));
  }
  if (is_unchanged && !cached_source.empty()) {
    ThrowInvalidInput(
        "--from: a cache answered for {} with the content that is live, which may be stale. Purge "
        "the cache, or use a new location for each version. To roll out the same data again, leave "
        "out --from",
        cached_source);
  }
  if (options.strip_components > 0 && !has_archive)
    ThrowInvalidInput("--strip-components is for archives, and no source is one");
  RequireAgentsSupportSources(dataset, release);
  return release;
}

// If nodes are ahead of ZooKeeper, its state is stale and must not select the data.
void RequireNoNodesAhead(const Dataset& dataset, const char* required_flag) {
  const std::vector<std::string> ahead = FindNodesWithNewerEpoch(dataset);
  if (ahead.empty()) return;
  ThrowInvalidInput(
      "ZooKeeper has no record of the last swaps of {}, so give {}; see `lockstep status {}`",
      FormatTruncatedList(ahead), required_flag, dataset.spec->dataset);
}

std::string FormatRolloutResult(const std::string& dataset, const RolloutResult& result) {
  return fmt::format("{}: {}{}", dataset, result.text(),
                     result.output.empty() ? "" : "\n" + Indent(result.output, "  | "));
}

[[noreturn]] void ThrowStopped(const DatasetStatus& status) {
  std::string message =
      fmt::format("{}: stopped on the way to {}, with {} of {} nodes done", status.name,
                  status.target, status.done_count, status.node_count);
  if (const std::string failures = FormatFailures(status); !failures.empty()) {
    message += "\n" + failures;
  }
  for (const Blocker& blocker : status.blockers) {
    if (blocker.is_actionable()) message += "\n" + FormatBlocker(blocker);
  }
  ThrowFailure("{}", message);
}

std::string FormatSuccessSummary(const DatasetStatus& status, const RolloutResult& result,
                                 std::optional<double> lowest_capacity,
                                 std::chrono::duration<double> elapsed) {
  std::string text =
      fmt::format("{}: {} is live after {:.1f}s", status.name, result.version, elapsed.count());
  if (status.target != result.version) return text;
  text += ", on " + FormatCount(status.done_count, "node");
  if (lowest_capacity) text += "; lowest capacity seen " + FormatPercent(*lowest_capacity);
  if (!result.reason.empty()) {
    text += "; " + result.reason;
  } else if (status.done_count < status.node_count) {
    text += fmt::format("; {} will catch up on returning", status.node_count - status.done_count);
  }
  if (const std::string failures = FormatFailures(status); !failures.empty())
    text += "\n" + failures;
  return text;
}

void LogResultDetails(Console& console, const DatasetStatus& status, const RolloutResult& result) {
  if (status.fetched.from_peers > 0 && status.target == result.version)
    console.Log(status.name + ": fetched " + status.fetched.text());
  if (result.analysis) console.Log(status.name + ": " + result.analysis->Describe(result.version));
  for (const std::string& notice : FormatBlueGreenNotices(status))
    console.Log(status.name + ": " + notice);
}

const Rollouts& ReadRollouts(BlockingClient& client, const std::string& dataset) {
  try {
    return client.RequireDataset(dataset).rollouts;
  } catch (const Error& error) {
    if (error.code() != ExitCode::kUnreachable) throw;
    throw Error(error.code(),
                fmt::format("lost ZooKeeper; the rollout goes on when it is back, and "
                            "`lockstep status {}` shows how far it is",
                            dataset));
  }
}

// Returns the rollout's result, or nullopt if the user detached. Throws if the rollout has stopped.
std::optional<RolloutResult> ReportProgressUntilEnd(BlockingClient& client, Console& console,
                                                    const std::string& dataset,
                                                    const std::string& id, bool is_rollback) {
  AsioLoop& loop = client.loop();
  const Instant start = loop.Now();
  ProgressReporter progress(is_rollback);
  for (;;) {
    const Rollouts& rollouts = ReadRollouts(client, dataset);
    if (loop.interrupted()) {
      console.Log(fmt::format("detached; the rollout goes on. See `lockstep status {}`", dataset));
      return std::nullopt;
    }
    const Instant poll_time = loop.Now();
    const RolloutResult* result = rollouts.FindResult(id);
    const bool is_active = rollouts.active && rollouts.active->id == id;
    if (result && result->outcome != Outcome::kFinished) return *result;
    if (!rollouts.HasRollout(id)) {
      ThrowFailure("{0}: the rollout is no longer on record; see `lockstep status {0}`", dataset);
    }

    DatasetStatus status = client.ReadStatus(dataset);
    // While this rollout waits, or once the next has begun, node states concern another version.
    if (!is_active && !(result && result->version == status.target)) status.services.clear();
    console.SetFooter(is_active ? FormatProgressBars(status, console.width())
                                : std::vector<std::string>());
    for (const std::string& line : progress.CollectNewLines(status, poll_time)) console.Log(line);
    if (result) {
      LogResultDetails(console, status, *result);
      console.Log(
          FormatSuccessSummary(status, *result, progress.lowest_capacity(), poll_time - start));
      return *result;
    }
    if (is_active && status.state == DatasetState::kStopped) ThrowStopped(status);

    // Computing the status of a large fleet is slow, so limit it to a tenth of the elapsed time.
    const auto delay = std::chrono::duration_cast<Duration>((loop.Now() - poll_time) * 10);
    if (delay > Duration::zero()) loop.RunUntil([&] { return loop.interrupted(); }, delay);
    client.AwaitChange(Duration(250));
  }
}

// Returns if the rollout finishes or the user detaches. Throws Error for any other outcome.
ExitCode FollowRollout(BlockingClient& client, Console& console, const std::string& dataset,
                       const std::string& id, bool is_rollback) {
  client.PrepareForLongWait();
  const std::optional<RolloutResult> result =
      ReportProgressUntilEnd(client, console, dataset, id, is_rollback);
  if (!result) return ExitCode::kInterrupted;
  if (result->outcome == Outcome::kFinished) return ExitCode::kSuccess;

  // The calling script continues when this command exits, so wait for the automatic rollback.
  const bool is_rolled_back = result->outcome == Outcome::kRolledBack ||
                              (is_rollback && result->outcome == Outcome::kFailed);
  if (is_rolled_back && client.RequireDataset(dataset).rollouts.HasRollout(MakeRollbackId(id))) {
    console.Log(fmt::format("{}: {} failed, so it is being rolled back: {}", dataset,
                            result->version, result->reason));
    try {
      const std::optional<RolloutResult> rollback_result =
          ReportProgressUntilEnd(client, console, dataset, MakeRollbackId(id), true);
      if (rollback_result && rollback_result->outcome != Outcome::kFinished)
        console.Log(FormatRolloutResult(dataset, *rollback_result));
    } catch (const Error& error) {
      ThrowFailure("{}: {} failed, and its rollback did not finish: {}\n{}", dataset,
                   result->version, result->reason, error.what());
    }
  }
  if (is_rollback && result->outcome == Outcome::kFailed) {
    const Rollouts& rollouts = client.RequireDataset(dataset).rollouts;
    console.Log(fmt::format("{}: the target is {}, and the dataset is {}pinned", dataset,
                            rollouts.target(), rollouts.pinned ? "" : "not "));
  }
  const std::string message = FormatRolloutResult(dataset, *result);
  if (result->outcome == Outcome::kReplaced) throw Error(ExitCode::kRolloutReplaced, message);
  if (result->outcome == Outcome::kRefused) ThrowInvalidInput("{}", message);
  ThrowFailure("{}", message);
}

// Publishes the release and submits the rollout in one transaction, then follows its progress.
ExitCode PublishAndSubmit(BlockingClient& client, Console& console, const RolloutArgs& args,
                          Rollout rollout, const Release& release, DataOrigin data_origin) {
  std::string id = rollout.id;
  const std::string releases_path = paths::BuildPath(paths::kReleases, args.dataset);
  client.Subscribe(paths::BuildPath(paths::kHistory, args.dataset));
  client.CommitWithRetry([&](Transaction& writes) {
    const std::set<std::string>& published = ListReleases(client, args.dataset);
    DatasetUpdate dataset{args.allow_size_change
                              ? client.RequireDataset(args.dataset)
                              : ReadDatasetWithSizeBaseline(client, args.dataset, rollout)};
    if (dataset.rollouts.HasRollout(rollout.id)) return;
    // Another command may have taken the label while this one read its sources.
    if (!args.version && !rollout.rollback)
      rollout.version = GenerateVersionLabel(rollout, published);
    if (!dataset.releases.contains(rollout.version) ||
        dataset.releases.at(rollout.version) != release)
      writes.Put(paths::BuildPath(releases_path, rollout.version), Encode(release));
    AddRelease(dataset, rollout.version, release);
    if (!args.allow_size_change) RequireSizeChangeWithinLimits(dataset, rollout, release);
    id = SubmitRollout(dataset, rollout, release, data_origin);
    if (args.allow_size_change) dataset.new_events.back().text += ", with --allow-size-change";
    AddDatasetWrites(writes, args.dataset, dataset);
    // No race with other commands: each of them also writes the rollouts record conditionally.
    for (const std::string& unused_version : FindUnusedReleases(dataset, published))
      writes.Add(zk::Op::Delete(paths::BuildPath(releases_path, unused_version)));
  });
  RevokeAdoptionAclIfDue(client, args.dataset);

  const char* const verb = rollout.rollback ? "rolling back to" : "rolling out";
  console.Log(fmt::format("{}: {}{} {}", args.dataset, id == rollout.id ? "" : "already ", verb,
                          rollout.version));
  if (rollout.rollback) {
    console.Log(fmt::format("{0} is pinned: no rollout is accepted until `lockstep resume {0}`",
                            args.dataset));
  }
  const Dataset& dataset = client.RequireDataset(args.dataset);
  const auto counts_requests = [](const NodeRecord& record, bool /*present*/) {
    return record.counts_requests;
  };
  if (dataset.spec->queue_order && !rollout.rollback && !dataset.FindNodes(counts_requests).empty())
    console.Log("note: queue order has no analysis of live traffic");
  if (!args.detach) return FollowRollout(client, console, args.dataset, id, rollout.rollback);
  const DatasetStatus status = client.ReadStatus(args.dataset);
  for (const Blocker& blocker : status.blockers) {
    const bool is_queued = status.waiting && status.waiting->id == id &&
                           (blocker.reason == BlockerReason::kActiveRollout ||
                            blocker.reason == BlockerReason::kActiveRolloutPreemptible);
    if (is_queued || blocker.is_actionable()) console.Log(FormatBlocker(blocker));
  }
  return ExitCode::kSuccess;
}

}  // namespace

ExitCode RunRollout(const zk::SessionOptions& zookeeper, const RolloutArgs& args) {
  RequireRole(zookeeper, {zk::Role::kOperator});
  Rollout rollout = MakeRolloutFromArgs(args);
  BlockingClient client(zookeeper);
  Console console;
  const Dataset dataset = client.RequireDataset(args.dataset);
  if (!args.version)
    rollout.version = GenerateVersionLabel(rollout, ListReleases(client, args.dataset));
  const auto published_release = ReadRelease(client, args.dataset, args.version.value_or(""));
  const std::string base_version = FindStopCause(dataset) && CanRollBack(dataset.rollouts)
                                       ? dataset.rollouts.GetFallbackVersion()
                                       : dataset.rollouts.target();
  const auto base_release = ReadRelease(client, args.dataset, base_version);
  if (args.sources.empty()) {
    // A dataset that has never had data cannot lose any, so it needs no --from.
    const auto has_data = [](const NodeRecord& record, bool /*present*/) {
      return IsNonEmptyArtifactDigest(record.digest);
    };
    if (!published_release && !dataset.FindNodes(has_data).empty())
      RequireNoNodesAhead(dataset, "--from");
    if (!published_release && !FindStopCause(dataset)) rollout.inherited_version = base_version;
    return PublishAndSubmit(client, console, args, rollout,
                            published_release
                                ? *published_release
                                : MakeReleaseWithSameData(*dataset.spec, base_release),
                            published_release ? DataOrigin::kExplicit : DataOrigin::kInferred);
  }

  const auto sources = ResolveSources(*dataset.spec, args.sources, args.manifests);
  // Reading large sources takes minutes, so first run the checks that do not need them.
  DatasetUpdate dry_run{dataset};
  SubmitRollout(dry_run, rollout, MakeReleaseWithSameData(*dataset.spec, base_release));
  const Release release =
      ReadSources(dataset, sources, args, base_release, !published_release, console);
  // After a ZooKeeper wipe, nodes that have files may not have reconnected, so an empty source
  // counts as DataOrigin::kInferred and cannot replace their data.
  const bool has_empty_source = std::ranges::any_of(sources, [&](const auto& source) {
    return release.artifacts.at(source.first).file_count == 0;
  });
  return PublishAndSubmit(client, console, args, rollout, release,
                          has_empty_source ? DataOrigin::kInferred : DataOrigin::kExplicit);
}

ExitCode RunRollback(const zk::SessionOptions& zookeeper, const RolloutArgs& args) {
  RequireRole(zookeeper, {zk::Role::kOperator});
  Rollout rollout = MakeRolloutFromArgs(args);
  rollout.rollback = true;
  BlockingClient client(zookeeper);
  Console console;
  // The request appends to the history, which is thus read concurrently with the dataset.
  client.Subscribe(paths::BuildPath(paths::kHistory, args.dataset));
  const Dataset dataset = client.RequireDataset(args.dataset);
  if (!args.version) {
    RequireNoNodesAhead(dataset, "--to");
    rollout.version = ReadRollbackTarget(client, args.dataset, rollout.requested.time);
  }
  auto release = ReadRelease(client, args.dataset, rollout.version);
  if (!release)
    ThrowInvalidInput("--to: {}", DescribeUnknownName("version", rollout.version,
                                                      dataset.rollouts.good_versions));
  if (!args.sources.empty()) {
    release = ReadSources(dataset, ResolveSources(*dataset.spec, args.sources, args.manifests),
                          args, release, /*is_new_label=*/false, console);
  }
  return PublishAndSubmit(client, console, args, rollout, *release,
                          args.version ? DataOrigin::kExplicit : DataOrigin::kInferred);
}

}  // namespace lockstep
