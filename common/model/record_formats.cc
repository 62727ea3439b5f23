// The stored form of every record in ZooKeeper. The strings here are stored data, so they never
// change with the C++ names beside them. docs/internals.md has the rules for changing a format.
#include <array>
#include <utility>

#include "common/base/text.h"
#include "common/model/artifact_format.h"
#include "common/model/record_checks.h"
#include "common/model/records.h"
#include "common/model/standby_format.h"
#include "common/routing/routing_format.h"

namespace lockstep {

constexpr auto GetStoredNames(EventKind /*value*/) {
  return std::array{"start", "hold", "failure", "finish", "apply", "request",
                    "drop",  "step", "pause",   "resume", "node"};
}

constexpr auto GetStoredNames(FetchStage /*value*/) {
  return std::array{"checking", "queued", "transferring", "hook", "no_room"};
}

constexpr auto GetStoredNames(Outcome /*value*/) {
  return std::array{"finished", "failed", "rolled back", "replaced", "refused"};
}

constexpr auto GetStoredNames(Verdict /*value*/) {
  return std::array{"pending", "no worse", "inconclusive", "worse"};
}

constexpr auto GetStoredNames(Phase /*value*/) {
  return std::array{"closed", "serving", "draining"};
}

// Commands print these enums by their stored names.
std::string_view ToString(EventKind kind) {
  return GetStoredNames(kind).at(std::to_underlying(kind));
}
std::string_view ToString(FetchStage stage) {
  return GetStoredNames(stage).at(std::to_underlying(stage));
}
std::string_view ToString(Outcome outcome) {
  return GetStoredNames(outcome).at(std::to_underlying(outcome));
}
std::string_view ToString(Phase phase) {
  return GetStoredNames(phase).at(std::to_underlying(phase));
}
std::string_view ToString(StandbyPhase phase) {
  return GetStoredNames(phase).at(std::to_underlying(phase));
}
std::string_view ToString(Verdict verdict) {
  return GetStoredNames(verdict).at(std::to_underlying(verdict));
}

void MapSwapMode(stored::FieldWriter& fields, SwapMode mode) {
  fields.Required("hot", mode == SwapMode::kHot);
  fields.Optional("blue_green", mode == SwapMode::kBlueGreen, false);
}

void MapSwapMode(stored::FieldReader& fields, SwapMode& mode) {
  bool is_hot = false;
  fields.Required("hot", is_hot);
  bool is_blue_green = false;
  fields.Optional("blue_green", is_blue_green, false);
  mode = is_hot ? SwapMode::kHot : SwapMode::kDrain;
  if (is_blue_green) mode = SwapMode::kBlueGreen;
}

void MapFields(auto& fields, NodeCount& count) {
  fields.Required("nodes", count.nodes);
  fields.Required("fraction", count.fraction);
}

void MapFields(auto& fields, ServiceSpec& service) {
  fields.Required("calls", service.calls);
  fields.Required("max_parallel", service.max_parallel);
  fields.Required("protocol", service.protocol);
  fields.Required("data", service.has_data);
  fields.Optional("blue_green", service.blue_green, std::nullopt);
}

void MapFields(auto& fields, CanaryStep& step) {
  fields.Required("to", step.to);
  fields.Required("hold", step.hold);
  fields.Optional("traffic", step.traffic, std::nullopt);
}

void MapFields(auto& fields, Ratio& ratio) { fields.Required("thousandths", ratio.thousandths); }

void MapFields(auto& fields, AnalysisSettings& settings) {
  fields.Required("max_error_ratio", settings.max_error_ratio);
  fields.Required("max_latency_ratio", settings.max_latency_ratio);
  fields.Required("min_requests", settings.min_requests);
  fields.Required("max_wait", settings.max_wait);
  fields.Required("warm_up", settings.warm_up);
  fields.Required("hold_if_inconclusive", settings.hold_if_inconclusive);
}

void MapFields(auto& fields, SizeChangeLimits& limits) {
  fields.Required("shrink", limits.shrink);
  fields.Required("growth", limits.growth);
}

// The list is derived from the other fields. It stops a program that is too old for the spec, which
// would otherwise ignore the settings that it does not know.
void MapRequiredCapabilities(stored::FieldWriter& fields, const Spec& spec) {
  fields.Optional("requires", GetRequiredCapabilities(spec), {});
}

void MapRequiredCapabilities(stored::FieldReader& fields, const Spec& /*spec*/) {
  std::set<std::string> names;
  fields.Optional("requires", names, {});
  const std::set<std::string> known = Capabilities::ForThisProgram().GetNames();
  for (const std::string& name : names) {
    if (!known.contains(name))
      throw TooNewError(fmt::format(
          "it requires the capability {}, which this program lacks; upgrade it", Quote(name)));
  }
}

void MapFields(auto& fields, Spec& spec) {
  MapRequiredCapabilities(fields, spec);
  fields.Required("dataset", spec.dataset);
  fields.Required("services", spec.services);
  fields.Required("min_capacity", spec.min_capacity);
  fields.Required("withdraw_timeout", spec.withdraw_timeout);
  fields.Required("drain_timeout", spec.drain_timeout);
  fields.Required("swap_timeout", spec.swap_timeout);
  fields.Required("absent_grace", spec.absent_grace);
  fields.Required("drain_delay", spec.drain_delay);
  MapSwapMode(fields, spec.swap_mode);
  fields.Required("observe", spec.observe_only);
  fields.Required("cut_streams", spec.cut_streams);
  fields.Required("steps", spec.steps);
  fields.Required("max_failures", spec.max_failures);
  fields.Required("pause_on_failure", spec.pause_on_failure);
  fields.Required("fetch_timeout", spec.fetch_timeout);
  fields.Required("forget_after", spec.forget_after);
  fields.Required("windows", spec.windows);
  fields.Required("queued", spec.queue_order);
  fields.Required("exclusive", spec.exclusive_lock);
  fields.Required("keep", spec.kept_version_count);
  fields.Required("max_fetching", spec.max_fetching);
  fields.Required("subset", spec.subset_size);
  fields.Optional("abort_grace", spec.abort_grace, std::nullopt);
  fields.Optional("analysis", spec.analysis, AnalysisSettings());
  fields.Optional("max_size_change", spec.max_size_change, SizeChangeLimits());
  fields.Optional("retain_previous", spec.retain_previous, kDefaultRetention);
}

void MapFields(auto& fields, Release& release) { fields.Required("parts", release.artifacts); }

void MapFields(auto& fields, Attribution& attribution) {
  fields.Required("by", attribution.actor);
  fields.Required("at", attribution.time);
}

void MapFields(auto& fields, Failure& failure) {
  fields.Required("version", failure.version);
  fields.Required("message", failure.message);
  fields.Required("output", failure.output);
  fields.Required("excused", failure.ignored);
  fields.Required("noted", failure.recorded);
  fields.Optional("retryable", failure.retryable, false);
}

void MapFields(auto& fields, CanaryHold& hold) {
  fields.Required("since", hold.since);
  fields.Required("over", hold.expired);
  fields.Optional("elapsed", hold.elapsed, Duration::zero());
}

void MapFields(auto& fields, Analysis& analysis) {
  fields.Required("verdict", analysis.verdict);
  fields.Required("evidence", analysis.evidence);
  fields.Required("accepted", analysis.is_accepted);
}

void MapFields(auto& fields, Rollout& rollout) {
  fields.Required("id", rollout.id);
  fields.Required("version", rollout.version);
  fields.Required("rollback", rollout.rollback);
  fields.Required("requested", rollout.requested);
  fields.Required("min_capacity", rollout.min_capacity);
  fields.Required("max_parallel", rollout.max_parallel);
  fields.Required("now", rollout.preempt);
  fields.Required("inherits", rollout.inherited_version);
  fields.Required("serial", rollout.epoch);
  fields.Required("started", rollout.started);
  fields.Required("follows", rollout.previous_epoch);
  fields.Required("step", rollout.step);
  fields.Required("hold", rollout.hold);
  fields.Required("check_failure", rollout.check_failure);
  fields.Required("broken", rollout.already_dirty_nodes);
  fields.Required("casualties", rollout.nodes_lost_after_swap);
  fields.Required("stalled", rollout.stalled);
  fields.Optional("awaiting_check", rollout.awaiting_check, false);
  fields.Optional("took_over", rollout.preempted_active, false);
  fields.Optional("fallback", rollout.fallback_version, "");
  fields.Optional("analysis", rollout.analysis, std::nullopt);
}

void MapFields(auto& fields, RolloutResult& result) {
  fields.Required("id", result.id);
  fields.Required("version", result.version);
  fields.Required("outcome", result.outcome);
  fields.Required("reason", result.reason);
  fields.Required("rollback", result.rollback);
  fields.Required("output", result.output);
  fields.Optional("analysis", result.analysis, std::nullopt);
}

void MapFields(auto& fields, Rollouts& rollouts) {
  fields.Required("active", rollouts.active);
  fields.Required("waiting", rollouts.waiting);
  fields.Required("good", rollouts.good_versions);
  fields.Required("ended", rollouts.results);
  fields.Required("lacking", rollouts.missing_artifacts);
  fields.Required("bad", rollouts.bad_versions);
  fields.Required("updated", rollouts.updated_version);
  fields.Required("paused", rollouts.paused);
  fields.Required("pinned", rollouts.pinned);
  fields.Required("serial", rollouts.epoch);
  fields.Optional("fleet_id", rollouts.fleet_id, "");
  fields.Optional("check_required", rollouts.check_required, false);
  fields.Optional("duplicates", rollouts.duplicates, {});
  fields.Optional("gate_weights", rollouts.gate_weights, {});
}

void MapFields(auto& fields, RolloutSummary& result) {
  fields.Required("outcome", result.outcome);
  fields.Required("took", result.duration);
  fields.Required("lowest_capacity", result.lowest_capacity);
}

void MapFields(auto& fields, Event& event) {
  fields.Required("kind", event.kind);
  fields.Required("signature", event.attribution);
  fields.Required("text", event.text);
  fields.Required("nodes", event.nodes);
  fields.Required("output", event.output);
  fields.Required("rollout", event.rollout);
  fields.Required("version", event.version);
  fields.Required("rule", event.rule);
  fields.Required("result", event.result);
  fields.Required("number", event.number);
}

void MapFields(auto& fields, History& history) { fields.Required("events", history.events); }

void MapFields(auto& fields, MeanDurations& means) {
  fields.Required("staging", means.staging);
  fields.Required("swap", means.swap);
}

void MapFields(auto& fields, Timings& timings) {
  fields.Required("nodes", timings.nodes);
  fields.Required("services", timings.services);
}

void MapFields(auto& fields, Slot& slot) {
  fields.Required("version", slot.version);
  fields.Required("permits", slot.lock_permits);
  fields.Required("started", slot.started);
  MapSwapMode(fields, slot.mode);
  fields.Required("own", slot.self_granted);
}

void MapFields(auto& fields, SlotQuota& quota) {
  fields.Required("version", quota.version);
  fields.Required("open", quota.remaining_count);
}

void MapFields(auto& fields, Withdrawal& withdrawal) {
  fields.Required("round", withdrawal.round);
  fields.Required("cleared", withdrawal.complete);
}

void MapFields(auto& fields, FetchedBytes& bytes) {
  fields.Required("origin", bytes.from_origin);
  fields.Required("peers", bytes.from_peers);
}

void MapFields(auto& fields, PeerEndpoint& endpoint) {
  fields.Required("address", endpoint.address);
  fields.Required("token", endpoint.token);
}

void MapFields(auto& fields, PeerOffer& offer) {
  MapFields(fields, offer.endpoint);
  fields.Required("parts", offer.part_ids);
}

void MapFields(auto& fields, PeerRequest& request) {
  fields.Required("part", request.part_id);
  fields.Required("max_chain_length", request.max_chain_length);
  fields.Required("needs_origin", request.needs_origin);
  fields.Required("bypassed", request.bypassed_addresses);
}

void MapFields(auto& fields, PeerPlan& plan) {
  fields.Required("part", plan.part_id);
  fields.Required("upstreams", plan.upstreams);
}

void MapFields(auto& fields, NodeTimes& times) {
  fields.Required("rollout", times.rollout);
  fields.Required("phases", times.phases);
  fields.Optional("cut_requests", times.cut_request_count, 0);
  fields.Optional("abort_grace_capped", times.abort_grace_capped, false);
  fields.Optional("fetched", times.fetched, {});
}

void MapFields(auto& fields, NodeRecord& node) {
  fields.Required("address", node.address);
  fields.Required("version", node.version);
  fields.Required("digest", node.digest);
  fields.Required("staged", node.staged);
  fields.Required("phase", node.phase);
  fields.Required("dirty", node.dirty);
  fields.Required("activity", node.activity);
  fields.Required("shut", node.unavailable);
  fields.Required("leaving", node.leaving);
  fields.Required("adopted", node.adopted);
  fields.Required("zone", node.zone);
  fields.Required("times", node.times);
  fields.Required("serial", node.epoch);
  fields.Required("permit", node.allowed_version);
  fields.Required("lost", node.lost);
  fields.Required("detour", node.fallback_version);
  fields.Required("invitation", node.lock_permits);
  fields.Required("drained", node.drained);
  fields.Required("slot", node.slot);
  fields.Required("withdrawal", node.withdrawal);
  fields.Required("failure", node.failure);
  fields.Required("fetch_permit", node.fetch_permit);
  fields.Optional("service_down", node.service_down, false);
  fields.Optional("data_missing", node.data_missing, false);
  fields.Optional("down_before_swap", node.down_before_swap, false);
  fields.Optional("recent_abort", node.recent_abort, false);
  fields.Optional("directory", node.data_directory_id, "");
  fields.Optional("verify_request", node.verify_request, 0);
  fields.Optional("counts_requests", node.counts_requests, false);
  fields.Optional("sampled", node.sampled, false);
  fields.Optional("standby", node.standby, {});
  fields.Optional("allowed_standby", node.allowed_standby, "");
  fields.Optional("unload_version", node.unload_version, "");
  fields.Optional("needs_drain", node.needs_drain, false);
  fields.Optional("drain_reason", node.drain_reason, "");
  fields.Optional("peer_plan", node.peer_plan, std::nullopt);
}

void MapFields(stored::FieldWriter& fields, const RequestCounts& counts) {
  fields.Required("latency_buckets", counts.latency_buckets);
  fields.Required("errors", counts.error_count);
}

void MapFields(stored::FieldReader& fields, RequestCounts& counts) {
  std::vector<uint64_t> latency_buckets;
  fields.Required("latency_buckets", latency_buckets);
  if (latency_buckets.size() != kLatencyBucketCount)
    ThrowFailure("latency_buckets: expected {} counts", kLatencyBucketCount);
  std::ranges::copy(latency_buckets, counts.latency_buckets.begin());
  fields.Required("errors", counts.error_count);
}

void MapFields(auto& fields, NodeStatistics& statistics) {
  fields.Required("rollout", statistics.rollout);
  fields.Required("service", statistics.service);
  fields.Required("version", statistics.version);
  fields.Required("since", statistics.since);
  fields.Required("counts", statistics.counts);
  fields.Required("warm_counts", statistics.warm_counts);
  fields.Required("recent_requests", statistics.recent_request_count);
}

void MapFields(auto& fields, AckEndpoint& endpoint) {
  fields.Required("address", endpoint.address);
  fields.Required("token", endpoint.token);
}

void MapFields(auto& fields, AckBatch& batch) {
  fields.Required("round", batch.round);
  fields.Required("callers", batch.callers);
}

void MapFields(auto& fields, FetchProgress& fetch) {
  fields.Required("version", fetch.version);
  fields.Required("stage", fetch.stage);
  fields.Required("done", fetch.done_bytes);
  fields.Required("total", fetch.total_bytes);
  fields.Required("rate", fetch.bytes_per_second);
  fields.Required("trouble", fetch.last_error);
  fields.Optional("fetched", fetch.fetched, {});
  fields.Optional("peer_request", fetch.peer_request, std::nullopt);
}

void MapFields(auto& fields, Presence& presence) {
  fields.Required("folder", presence.data_directory_id);
  fields.Required("where", presence.location);
  fields.Required("calls", presence.calls);
  fields.Required("acks", presence.acks);
  fields.Required("inbox", presence.ack_endpoint);
  fields.Required("relayed", presence.ack_batch);
  fields.Required("unstamped", presence.unversioned_request_count);
  fields.Required("fetch", presence.fetch);
  fields.Optional("peer_offer", presence.peer_offer, std::nullopt);
  fields.Optional("capabilities", presence.capabilities, Capabilities::ForFirstRelease());
}

void MapFields(auto& fields, RouteEntry& route) {
  fields.Required("address", route.address);
  fields.Required("version", route.version);
  fields.Required("state", route.state);
  fields.Optional("standby", route.standby_version, "");
}

void MapFields(auto& fields, RoutePage& page) { fields.Required("nodes", page.nodes); }

void MapFields(auto& fields, Paging& paging) {
  fields.Required("pages", paging.page_count);
  fields.Required("reach", paging.subscribed_page_count);
}

void MapFields(auto& fields, AckRound& round) {
  fields.Required("number", round.number);
  fields.Required("versions", round.versions);
  fields.Required("collector", round.collector);
  fields.Required("inbox", round.ack_endpoint);
  fields.Required("expected", round.expected_ack_count);
  fields.Required("paging", round.paging);
}

void MapFields(auto& fields, OverlayEntry& entry) {
  fields.Required("version", entry.version);
  fields.Required("state", entry.state);
  fields.Optional("standby", entry.standby_version, "");
}

void MapFields(auto& fields, RouteOverlay& overlay) {
  fields.Required("legend", overlay.state_table);
  fields.Required("strips", overlay.page_states);
}

void MapFields(auto& fields, RoutesHeader& header) {
  fields.Required("round", header.round);
  fields.Required("overlay", header.overlay);
}

void MapFields(auto& fields, TrafficLimit& limit) {
  fields.Required("version", limit.version);
  fields.Required("share", limit.fraction);
}

void MapFields(auto& fields, TrafficSplit& split) {
  fields.Required("shares", split.shares);
  fields.Required("lowest_capacity", split.lowest_capacity);
  fields.Optional("available_services", split.available_services, {});
  fields.Optional("limit", split.limit, std::nullopt);
  fields.Optional("capacity_shares", split.capacity_shares, {});
}

template <typename Record>
const StoredFormat& GetFormat();

template <typename Record>
std::string Encode(const Record& record) {
  return EncodeDocument(record, GetFormat<Record>());
}

template <typename Record>
Record Decode(std::string_view text) {
  auto record = DecodeDocument<Record>(text, GetFormat<Record>());
  WithErrorContext("damaged", [&] { CheckRecord(record); });
  return record;
}

// The arguments after `Record` initialize its StoredFormat.
#define LOCKSTEP_RECORD(Record, ...)                                \
  template <>                                                       \
  const StoredFormat& GetFormat<Record>() {                         \
    static constexpr StoredFormat format{__VA_ARGS__};              \
    static_assert(format.number == 1 || format.upgrade != nullptr); \
    return format;                                                  \
  }                                                                 \
  template std::string Encode(const Record&);                       \
  template Record Decode<Record>(std::string_view);

LOCKSTEP_RECORD(Spec, .number = 1)
LOCKSTEP_RECORD(Release, .number = 1)
LOCKSTEP_RECORD(Rollouts, .number = 1)
LOCKSTEP_RECORD(History, .number = 1)
LOCKSTEP_RECORD(Timings, .number = 1)
LOCKSTEP_RECORD(NodeRecord, .number = 1)
LOCKSTEP_RECORD(NodeStatistics, .number = 1)
LOCKSTEP_RECORD(SlotQuota, .number = 1)
LOCKSTEP_RECORD(Presence, .number = 1)
LOCKSTEP_RECORD(RoutePage, .number = 1)
LOCKSTEP_RECORD(RoutesHeader, .number = 1)
LOCKSTEP_RECORD(TrafficSplit, .number = 1)

}  // namespace lockstep
