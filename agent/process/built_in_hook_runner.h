// The HookRunner of one dataset with --exec or --load. It runs the hooks whose action is
// kBuiltInAction, and passes the others on, with the address of the service's process. Use it on
// the agent's loop only.
#pragma once

#include <memory>

#include "agent/process/memory.h"
#include "agent/process/service_runtime.h"
#include "common/runtime/coroutine.h"
#include "common/runtime/hook_runner.h"

namespace lockstep {

class BuiltInHookRunner final : public HookRunner {
 public:
  // `runtime` is null without --exec. Otherwise it must outlive this object.
  BuiltInHookRunner(Loop& loop, std::unique_ptr<HookRunner> user_hooks, ServiceRuntime* runtime)
      : loop_(loop), user_hooks_(std::move(user_hooks)), runtime_(runtime) {}

  [[nodiscard]] Subscription Run(const HookCall& call,
                                 std::function<void(HookResult)> done) override;

 private:
  Coroutine<> RunAndReport(HookCall call, std::function<void(HookResult)> done);
  Coroutine<HookResult> Dispatch(const HookCall& call);
  Coroutine<HookResult> CheckMemory(MemoryQuery query);
  Coroutine<HookResult> CheckHealth(HookCall call, std::optional<int> port);
  Coroutine<HookResult> RunUserHook(HookCall call, std::optional<int> port);

  Loop& loop_;
  const std::unique_ptr<HookRunner> user_hooks_;
  ServiceRuntime* const runtime_;
  const std::shared_ptr<MemoryCheck> memory_check_ = std::make_shared<MemoryCheck>();
};

}  // namespace lockstep
