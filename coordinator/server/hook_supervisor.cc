#include "coordinator/server/hook_supervisor.h"

#include <charconv>
#include <deque>
#include <ranges>
#include <utility>

#include "common/base/error.h"
#include "common/model/canary_steps.h"
#include "common/runtime/log.h"
#include "common/runtime/system_hook_runner.h"
#include "common/storage/paths.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

constexpr Duration kAlertEvaluationInterval = std::chrono::seconds(2);
// Keeps the HTTP header within common server limits.
constexpr size_t kMaxCanaryListBytes = 4000;
// With a backoff of 1, 2, 4... seconds, about two minutes in total.
constexpr int kMaxNotifyAttempts = 8;
// Older events are skipped, as when --notify is enabled again after a long time.
constexpr Duration kMaxEventAge = std::chrono::hours(1);

// What the parts of one dataset's HookSupervisor share.
struct HookContext : LeaderContext {
  Loop& loop;
  std::optional<SystemHookRunner> runner;  // Set if there is a hook.

  // Keeps `timer` non-null for `interval`, and then calls `request_pass`, so that the leader
  // reconciles the dataset again.
  void StartThrottle(Subscription& timer, Duration interval) const {
    timer = loop.RunAfter(interval, [this, &timer] {
      timer = nullptr;
      request_pass();
    });
  }
};

std::string FormatCanaryList(const Dataset& dataset) {
  std::string list;
  for (const std::string& id : FindCanaries(dataset)) {
    if (list.size() + id.size() > kMaxCanaryListBytes) break;
    list += (list.empty() ? "" : " ") + id;
  }
  return list;
}

std::optional<int64_t> ParseCursor(const std::string& text) {
  int64_t number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

// Adds a history event, which `serve --notify` delivers, when a rollout needs operator action.
class BlockedAlert {
 public:
  explicit BlockedAlert(HookContext& context) : context_(context) {}

  // Adds an event to `desired` if the first blocker is actionable, had the same rule at
  // the previous evaluation, and has not been reported yet.
  void RaiseIfBlocked(DatasetUpdate& desired) {
    const Rollouts& rollouts = context_.mirror.dataset(context_.dataset).rollouts;
    const std::optional<Rollout>& rollout = rollouts.active ? rollouts.active : rollouts.waiting;
    if (!rollout) last_rule_.reset();
    if (!rollout || throttle_timer_) return;
    context_.StartThrottle(throttle_timer_, kAlertEvaluationInterval);

    const StatusContext status_context{context_.mirror.GetOverlappingDatasets(context_.dataset),
                                       context_.loop.WallTimeNow()};
    const DatasetStatus status =
        SummarizeDataset(context_.mirror.fleet(), context_.dataset, status_context);
    std::optional<std::string_view> rule;
    if (!status.blockers.empty() && status.blockers.front().is_actionable())
      rule = status.blockers.front().rule();
    const bool has_progressed =
        std::exchange(last_done_count_, status.done_count).value_or(status.done_count) <
        status.done_count;
    if (has_progressed || !rule) last_progress_time_ = status_context.wall_time;
    if (std::exchange(last_rule_, rule) != rule || !rule) return;
    const Blocker& blocker = status.blockers.front();
    // A canary hold already gets an event when it begins.
    if (blocker.reason == BlockerReason::kManualHold) return;
    if (WasRaised(rollout->id, *rule)) return;
    const std::string text = fmt::format("{} is held: {}. To go on: {}", rollout->title(),
                                         blocker.message, blocker.suggested_action);
    desired.AddEvent(*rollout, EventKind::kHold, text, blocker.nodes).rule = *rule;
  }

 private:
  // Considers only the events since the rollout last progressed or was resumed.
  [[nodiscard]] bool WasRaised(const std::string& rollout_id, std::string_view rule) const {
    try {
      const History history = context_.mirror.DecodeHistory(context_.dataset);
      for (const Event& earlier_event : std::views::reverse(history.events)) {
        if (earlier_event.attribution.time < last_progress_time_ ||
            earlier_event.kind == EventKind::kResume)
          break;
        if (earlier_event.rollout == rollout_id && earlier_event.rule == rule) return true;
      }
      return false;
    } catch (const Error&) {
      return true;
    }
  }

  HookContext& context_;
  std::optional<std::string_view> last_rule_;  // At the previous evaluation.
  std::optional<int> last_done_count_;
  WallTime last_progress_time_;  // When an evaluation last found progress or no blocker.
  Subscription throttle_timer_;
};

// Runs the `serve --check` hook during a canary hold: at its start, at intervals, and at its end.
class CheckHookScheduler {
 public:
  CheckHookScheduler(HookContext& context, HookCall call, Duration interval)
      : context_(context), call_(std::move(call)), interval_(interval) {}

  // Returns the report of the last completed run.
  const std::optional<CheckReport>& RunIfDue(const Dataset& dataset) {
    const std::optional<CheckSubject> subject = GetCheckSubject(dataset.rollouts);
    if (!subject) {
      run_ = nullptr;
      running_ = false;
      last_report_.reset();
      return last_report_;
    }
    // A failure is retained until it has been stored in ZooKeeper.
    const bool has_failed =
        last_report_ && last_report_->failure && last_report_->subject.IsSameHold(*subject);
    if (running_ || has_failed ||
        (throttle_timer_ && last_report_ && last_report_->subject == subject))
      return last_report_;

    const std::string version = dataset.rollouts.target();
    call_.variables = {{"DATASET", dataset.spec->dataset},
                       {"VERSION", version},
                       {"PREVIOUS_VERSION", dataset.rollouts.stable()},
                       {"STEP", std::to_string(subject->step + 1)},
                       {"CANARIES", FormatCanaryList(dataset)}};
    call_.use_get = true;
    running_ = true;
    run_ = context_.runner->Run(call_, [this, version, subject](const HookResult& result) {
      running_ = false;
      last_report_ = CheckReport{*subject};
      if (!result.error_message.empty())
        last_report_->failure = {version, "the check hook " + result.error_message, result.output};
      context_.StartThrottle(throttle_timer_, interval_);
      context_.request_pass();
    });
    return last_report_;
  }

 private:
  HookContext& context_;
  HookCall call_;
  const Duration interval_;
  std::optional<CheckReport> last_report_;
  bool running_ = false;
  Subscription run_;
  Subscription throttle_timer_;
};

// Delivers each start, hold, failure and finish in a dataset's history to `serve --notify`, in
// order. Its cursor is stored in ZooKeeper, so a change of leader may repeat an event but loses
// none. Drops an event after kMaxNotifyAttempts failed deliveries.
class EventNotifier {
 public:
  EventNotifier(HookContext& context, HookCall call) : context_(context), call_(std::move(call)) {}

  // Requires a synchronized mirror. Never blocks a rollout.
  void ProcessEvents() {
    ReadHistory();
    SaveCursor();
    if (!sending_ && !unsent_events_.empty()) SendNextEvent();
  }

 private:
  void ReadHistory() {
    const zk::Znode* znode =
        context_.mirror.znodes().Find(paths::BuildPath(paths::kHistory, context_.dataset));
    const int64_t current_zxid = znode ? znode->modify_zxid : 0;
    if (std::exchange(history_zxid_, current_zxid) == current_zxid) return;
    try {
      const History history = context_.mirror.DecodeHistory(context_.dataset);
      // Event numbers restart at 1 if the history was deleted.
      if (last_event_number_ > history.last_number()) last_event_number_ = 0;
      for (const Event& event : history.events) {
        const bool is_new = last_event_number_ && event.number > *last_event_number_ &&
                            event.attribution.time + kMaxEventAge > context_.loop.WallTimeNow();
        if (is_new && event.kind <= EventKind::kFinish && unsent_events_.size() < kMaxEvents) {
          unsent_events_.push_back(event);
        }
      }
      last_event_number_ = history.last_number();
    } catch (const Error& error) {
      log::Warn({.dataset = context_.dataset}, "--notify cannot read the history: {}",
                error.what());
    }
  }

  void SendNextEvent() {
    const Event& event = unsent_events_.front();
    call_.variables = {{"DATASET", context_.dataset},
                       {"VERSION", event.version},
                       {"EVENT", std::string(ToString(event.kind))}};
    call_.json_input = FormatEventJson(context_.dataset, event);
    sending_ = true;
    run_ = context_.runner->Run(call_, [this](const HookResult& result) { OnSent(result); });
  }

  void OnSent(const HookResult& result) {
    if (!result.error_message.empty()) {
      const bool should_retry = ++attempt_count_ < kMaxNotifyAttempts;
      const Event& event = unsent_events_.front();
      log::Warn({context_.dataset, "", event.version}, "the notify hook {}; {} event {}{}",
                result.error_message, should_retry ? "retrying" : "dropping", event.number,
                result.output.empty() ? "" : "\n" + result.output);
      if (should_retry) {
        retry_timer_ = context_.loop.RunAfter(std::chrono::seconds(1 << (attempt_count_ - 1)),
                                              [this] { SendNextEvent(); });
        return;
      }
    }
    unsent_events_.pop_front();
    attempt_count_ = 0;
    sending_ = false;
    context_.request_pass();
  }

  void SaveCursor() {
    if (saving_ || !last_event_number_) return;
    const std::string cursor = std::to_string(
        unsent_events_.empty() ? *last_event_number_ : unsent_events_.front().number - 1);
    if (cursor == context_.mirror.GetText(cursor_path_)) return;
    saving_ = true;
    context_.election.Commit({context_.mirror.MakePutOp(cursor_path_, cursor)},
                             lifetime_.Guard([this](const zk::Reply& reply) {
                               saving_ = false;
                               if (reply.ok()) context_.request_pass();
                             }));
  }

  HookContext& context_;
  HookCall call_;
  const std::string cursor_path_ = paths::BuildPath(paths::kNotified, context_.dataset);
  // As of the last read of the history: its last modification, and its last event.
  int64_t history_zxid_ = -1;
  std::optional<int64_t> last_event_number_ = ParseCursor(context_.mirror.GetText(cursor_path_));
  std::deque<Event> unsent_events_;
  int attempt_count_ = 0;
  bool sending_ = false;
  bool saving_ = false;
  Subscription run_;
  Subscription retry_timer_;
  Lifetime lifetime_;
};

class HookSupervisor final : public LeaderExtension {
 public:
  HookSupervisor(Loop& loop, const LeaderHookSettings& settings, const LeaderContext& context)
      : context_{context, loop} {
    // Without hooks `log_directory` is empty, and the dataset name alone must not become the path.
    if (!settings.check && !settings.notify) return;
    context_.runner.emplace(loop, settings.log_directory / context_.dataset,
                            [secrets = settings.secrets] { return secrets; });
    // Unlike an agent's hooks, these call external monitoring and chat services, so allow a proxy.
    const auto make_call = [&](const char* name, const std::string& action) {
      return HookCall{
          .name = name, .action = action, .timeout = settings.hook_timeout, .may_use_proxy = true};
    };
    if (settings.check) {
      check_scheduler_.emplace(context_, make_call("check", *settings.check),
                               settings.check_interval);
    }
    if (settings.notify) notifier_.emplace(context_, make_call("notify", *settings.notify));
  }

  void BeforeDecision(const Dataset& stored, CheckState& checks) override {
    if (notifier_) notifier_->ProcessEvents();
    if (!check_scheduler_) return;
    checks.leader_has_check = true;
    checks.last_report = check_scheduler_->RunIfDue(stored);
  }

  void AfterDecision(DatasetUpdate& desired) override { blocked_alert_.RaiseIfBlocked(desired); }

 private:
  HookContext context_;
  BlockedAlert blocked_alert_{context_};
  std::optional<CheckHookScheduler> check_scheduler_;
  std::optional<EventNotifier> notifier_;
};

}  // namespace

LeaderExtensionFactory MakeHookSupervisorFactory(Loop& loop, LeaderHookSettings settings) {
  return [&loop, owned_settings = std::move(settings)](const LeaderContext& context) {
    return std::make_unique<HookSupervisor>(loop, owned_settings, context);
  };
}

}  // namespace lockstep
