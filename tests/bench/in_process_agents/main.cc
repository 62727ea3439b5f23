// Runs many real agents in one process, with a real ZooKeeper and real UDP, but no disk.
//
// Usage: in_process_agents ZOOKEEPER_ADDRESS SERVICE FIRST_NODE_NUMBER LAST_NODE_NUMBER
//                          AGENTS_PER_SESSION MEAN_RELOAD_MS routed|unrouted drain|blue-green
//
// With "routed", each agent has an address, and so appears in the routes. With "blue-green", each
// has a load hook.
#include <list>

#include "agent/network/datagram_transport.h"
#include "common/base/error.h"
#include "common/runtime/log.h"
#include "common/runtime/program.h"
#include "tests/bench/in_process_agents/reload_time.h"
#include "tests/bench/in_process_agents/stub_platform.h"

namespace lockstep::bench {
namespace {

ExitCode RunAgents(const std::vector<std::string>& arguments) {
  if (arguments.size() != 8) ThrowInvalidInput("see the top of main.cc for its arguments");
  const std::string& service = arguments[1];
  const int first_node_number = ParseInteger(arguments[2], 1, kMaxNodes);
  const int last_node_number = ParseInteger(arguments[3], first_node_number, kMaxNodes);
  const int agents_per_session = ParseInteger(arguments[4], 1, kMaxNodes);
  const Duration mean_reload_time(ParseInteger(arguments[5], 0, 60'000));
  const bool is_routed = arguments[6] == "routed";
  const bool is_blue_green = arguments[7] == "blue-green";
  log::SetSink([](log::Level level, std::string_view line) {
    if (level == log::Level::kWarning) fmt::print(stderr, "{}\n", line);
  });

  AsioLoop loop;
  GateCounts gate_counts;
  std::list<zk::Session> sessions;
  std::vector<std::unique_ptr<DatagramTransport>> transports;
  std::list<Agent> agents;
  for (int node_number = first_node_number; node_number <= last_node_number; ++node_number) {
    if ((node_number - first_node_number) % agents_per_session == 0) {
      const zk::Session& session =
          sessions.emplace_back(loop, zk::SessionOptions{arguments[0], std::chrono::minutes(1)});
      loop.RunUntil([&] { return session.connected(); });
    }
    AgentConfig config{.service = service, .node = fmt::format("{}-{}", service, node_number)};
    HookSettings& hooks = config.datasets["index"].hooks;
    if (mean_reload_time > Duration::zero()) hooks.actions[Hook::kReload] = "wait";
    if (is_blue_green) hooks.actions[Hook::kLoad] = "wait";
    if (is_routed) config.address = fmt::format("127.0.0.1:{}", 10'000 + node_number);
    transports.push_back(
        MakeUdpTransport(loop, is_routed ? std::optional(Address{"127.0.0.1"}) : std::nullopt));
    const std::string node_id = MakeNodeId(service, config.node);
    agents.emplace_back(loop, sessions.back(), config,
                        MakeStubPlatform(loop, *transports.back(), gate_counts, node_id,
                                         GetReloadTime(node_id, mean_reload_time)));
  }
  loop.RunUntil([] { return false; });
  return ExitCode::kSuccess;
}

}  // namespace
}  // namespace lockstep::bench

int main(int argc, char** argv) {
  return lockstep::RunProgram("in_process_agents",
                              [&] { return lockstep::bench::RunAgents({argv + 1, argv + argc}); });
}
