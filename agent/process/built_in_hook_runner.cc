#include "agent/process/built_in_hook_runner.h"

#include "agent/process/hook_actions.h"

namespace lockstep {

Subscription BuiltInHookRunner::Run(const HookCall& call, std::function<void(HookResult)> done) {
  if (!runtime_ && call.action != kBuiltInAction) return user_hooks_->Run(call, std::move(done));
  const auto running = std::make_shared<Coroutine<>>();
  running->Start(RunAndReport(call, std::move(done)));
  return running;
}

Coroutine<> BuiltInHookRunner::RunAndReport(HookCall call, std::function<void(HookResult)> done) {
  // Run() never completes synchronously. The agent's pass also publishes its routing config first.
  co_await Sleep(loop_, Duration::zero());
  HookResult result;
  try {
    result = co_await Dispatch(call);
  } catch (const std::exception& error) {
    result.error_message = fmt::format("failed: {}", error.what());
  }
  done(std::move(result));
}

Coroutine<HookResult> BuiltInHookRunner::Dispatch(const HookCall& call) {
  const std::string& dataset = call.variables.at("DATASET");
  const std::string& version = call.variables.at("VERSION");
  const auto is_hook = [&](Hook hook) { return call.name == GetHookName(hook); };
  if (!runtime_) return CheckMemory({.target_paths = {call.variables.at("DATA_PATH")}});
  if (is_hook(Hook::kMemory)) return CheckMemory(runtime_->MakeMemoryQuery(dataset, version));
  if (is_hook(Hook::kReload)) return runtime_->Reload(dataset, version, call.timeout);
  if (is_hook(Hook::kLoad)) return runtime_->Load(dataset, version, call.timeout);
  if (is_hook(Hook::kUnload)) return runtime_->Unload(dataset, version);
  const std::optional<int> port = runtime_->FindPort({{dataset, version}});
  if (is_hook(Hook::kHealth)) return CheckHealth(call, port);
  // The VERSION of fetch, verify and drain is the target, which no process has yet.
  return RunUserHook(call, port ? port : runtime_->FindPrimaryPort());
}

Coroutine<HookResult> BuiltInHookRunner::CheckMemory(MemoryQuery query) {
  co_return co_await RunOnWorker(loop_, std::bind_front(&MemoryCheck::Run, memory_check_, query));
}

Coroutine<HookResult> BuiltInHookRunner::CheckHealth(HookCall call, std::optional<int> port) {
  if (!port && runtime_->AwaitsOtherDataset()) co_return {};
  if (!port) co_return {.error_message = "found no process for " + call.variables.at("VERSION")};
  const std::optional<bool> is_listening =
      co_await RunOnWorker(loop_, std::bind_front(IsPortListening, *port));
  if (!is_listening)
    co_return {.error_message = "could not create a socket", .is_conclusive = false};
  if (!*is_listening)
    co_return {.error_message = "found that the service does not listen on $PORT"};
  if (call.action == kBuiltInAction) co_return {};
  co_return co_await RunUserHook(std::move(call), port);
}

Coroutine<HookResult> BuiltInHookRunner::RunUserHook(HookCall call, std::optional<int> port) {
  const std::string backend = port ? FormatAddress(MakeLoopbackAddress(*port)) : "";
  if (!port && HasBackendPlaceholder(call.action)) {
    if (call.name == GetHookName(Hook::kDrain)) co_return {};
    co_return {.error_message = fmt::format("found no process for {}", kBackendPlaceholder)};
  }
  call.action = ReplaceBackendPlaceholder(std::move(call.action), backend);
  call.variables["BACKEND"] = backend;
  co_return co_await AwaitCallback<HookResult>(
      [&](auto done) { return user_hooks_->Run(call, std::move(done)); });
}

}  // namespace lockstep
