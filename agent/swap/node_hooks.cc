#include "agent/swap/node_hooks.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/routing/names.h"

namespace lockstep {

std::string NodeName::label() const { return dataset + " " + MakeLogSubject("").node; }

log::Subject NodeName::MakeLogSubject(std::string version) const {
  return {dataset, fmt::format("{}/{}", service.empty() ? "gateway" : service, node),
          std::move(version)};
}

Coroutine<HookResult> NodeHooks::CallHook(Hook hook, HookContext context, Duration timeout) {
  if (!HasHook(hook)) co_return {};
  const std::string service = StripShardSuffix(name_.service);
  HookCall call{
      std::string(GetHookName(hook)),
      settings_.actions.at(hook),
      timeout,
      {{"DATASET", name_.dataset},
       {"SERVICE", service},
       {"SHARD", name_.service.substr(std::min(service.size() + 1, name_.service.size()))},
       {"NODE", name_.node},
       {"VERSION", context.version},
       {"PREVIOUS_VERSION", context.previous_version},
       {"DATA_PATH", context.data_path}}};
  if (hook == Hook::kFetch) call.variables["SOURCE"] = context.source;
  call.use_get = hook == Hook::kHealth;
  if (call.use_get && context.expects_version && !settings_.health_expect.empty()) {
    call.expected_output = settings_.health_expect;
    call.expected_output.replace(call.expected_output.find(kVersionPlaceholder),
                                 kVersionPlaceholder.size(), context.version);
  }
  HookResult result = co_await AwaitCallback<HookResult>(
      [&](auto done) { return runner_.Run(call, std::move(done)); });
  wake_();
  co_return result;
}

}  // namespace lockstep
