"""Compares 10,000 routed nodes in five layers with 1,000, and times commands and failovers."""

import time
from collections.abc import Callable, Iterator

from fleet import DATASET, is_listening, run_fleet
from in_process_fleet import InProcessFleet, RolloutCost
from metrics import Metric, Settings, time_call
from processes import read_peak_rss_mib

LAYER_COUNT = 5
SMALL_NODE_COUNT, LARGE_NODE_COUNT = 1000, 10_000
MAX_PARALLEL = "10%"
AGENTS_PER_CONNECTION = 10
WARM_UP_ROLLOUTS = 2  # For the small fleet. The large fleet's first rollout warms up its server.


def measure_takeover(agents: InProcessFleet, successor: str) -> float:
    """Returns the seconds from a standby's election to its first grant, during a rollout."""
    fleet = agents.fleet
    fleet.start_coordinator(successor)
    fleet.wait_for_log(successor, "standing")
    log_offset = fleet.get_log_path(agents.leader_name).stat().st_size
    agents.start_rollout("--detach")
    agents.wait_for_log("has a slot", log_offset)
    fleet.kill(agents.leader_name)
    agents.leader_name = successor
    agents.wait_for_log("leading")
    election_time = time.perf_counter()
    agents.wait_for_log("has a slot")
    return time.perf_counter() - election_time


def measure_reconnect(agents: InProcessFleet) -> float:
    """Returns the seconds from restarting a killed ZooKeeper to the next grant."""
    fleet = agents.fleet
    fleet.kill("zookeeper")
    fleet.wait_until(lambda: not is_listening(fleet.zookeeper_port), "ZooKeeper has ended")
    log_offset = fleet.get_log_path(agents.leader_name).stat().st_size
    fleet.restart("zookeeper")
    return time_call(lambda: agents.wait_for_log("has a slot", log_offset))


def compare_per_node_costs(key: str, unit: str, small_costs: list[RolloutCost],
                           large_costs: list[RolloutCost],
                           get_value: Callable[[RolloutCost], float]) -> Iterator[Metric]:
    small_per_node = [get_value(cost) / SMALL_NODE_COUNT for cost in small_costs]
    large_per_node = [get_value(cost) / LARGE_NODE_COUNT for cost in large_costs]
    yield Metric(f"{key}_small", f"{key} a node, of {SMALL_NODE_COUNT:,}", unit, small_per_node)
    yield Metric(f"{key}_large", f"{key} a node, of {LARGE_NODE_COUNT:,}", unit, large_per_node)
    yield Metric(f"{key}_ratio", f"{key} a node, large / small", "times",
                 [large_value / small_value
                  for small_value, large_value in zip(small_per_node, large_per_node, strict=True)],
                 "1.5 or less")


def measure(settings: Settings) -> list[Metric]:
    def time_command(*arguments: str) -> list[float]:
        return [1000 * time_call(lambda: fleet.run_lockstep(*arguments)) for _ in range(5)]

    with run_fleet(settings.build_dir / "bin") as fleet:
        agents = InProcessFleet(settings, fleet, LAYER_COUNT, SMALL_NODE_COUNT // LAYER_COUNT,
                                agents_per_connection=AGENTS_PER_CONNECTION)
        agents.set_max_parallel(MAX_PARALLEL)
        small_costs = [agents.roll_out()
                       for _ in range(WARM_UP_ROLLOUTS + settings.round_count)][WARM_UP_ROLLOUTS:]

    with run_fleet(settings.build_dir / "bin") as fleet:
        agents = InProcessFleet(settings, fleet, LAYER_COUNT, LARGE_NODE_COUNT // LAYER_COUNT,
                                agents_per_connection=AGENTS_PER_CONNECTION)
        agents.set_max_parallel(MAX_PARALLEL)
        large_costs = [agents.roll_out() for _ in range(settings.round_count)]
        peak_rss_mib = read_peak_rss_mib(fleet.get_pid(agents.leader_name))
        metrics = [
            *compare_per_node_costs("time", "ms", small_costs, large_costs,
                                    lambda cost: 1000 * cost.seconds),
            *compare_per_node_costs("requests", "", small_costs, large_costs,
                                    lambda cost: cost.request_count),
            *compare_per_node_costs("bytes", "KiB", small_costs, large_costs,
                                    lambda cost: cost.io_bytes / 1024),
            Metric("memory", "the coordinator's peak memory", "MiB", [peak_rss_mib], "under 200"),
            Metric("status", "lockstep status", "ms", time_command("status"), "1,000 or less"),
            Metric("plan", "lockstep plan", "ms", time_command("plan", DATASET), "1,000 or less"),
            Metric("history", "lockstep history", "ms", time_command("history", DATASET)),
            Metric("takeover", "from a standby's election to its first grant", "ms",
                   [1000 * measure_takeover(agents, "standby")], "1,000 or less"),
            Metric("reconnect", "from ZooKeeper's restart to the next grant", "ms",
                   [1000 * measure_reconnect(agents)]),
            Metric("status_busy", "lockstep status, in mid-rollout", "ms",
                   [1000 * time_call(lambda: fleet.run_lockstep("status"))])]
        agents.wait_for_finish()
        agents.check_all_updated()
    return metrics
