"""Measures a rollout over 1,000 in-process agents against 1,000 workers on Curator's semaphore."""

import itertools
from collections.abc import Iterator

from fleet import run_fleet
from in_process_fleet import InProcessFleet, RolloutCost
from line_servers import build_curator_command, run_line_server
from metrics import Metric, Settings

NODE_COUNT = 1000
TARGETS = {1: "above 1", 10: "2 or more", 100: "4 or more"}  # Keyed by max_parallel.
WARM_UP_ROLLOUTS = 4  # For Lockstep and Curator each: both ZooKeeper and Curator run on a JVM.


def build_metrics(parallelism: int, lockstep_costs: list[RolloutCost],
                  curator_seconds: list[float]) -> Iterator[Metric]:
    def build_metric(key: str, label: str, unit: str, values: list[float],
                     target: str = "") -> Metric:
        return Metric(f"{key}_{parallelism}", f"{parallelism:3} at a time: {label}", unit, values,
                      target)

    yield build_metric("lockstep", "Lockstep", "ms",
                       [1000 * cost.seconds for cost in lockstep_costs])
    yield build_metric("curator", "Curator", "ms",
                       [1000 * duration for duration in curator_seconds])
    yield build_metric("ratio", "Curator / Lockstep", "times",
                       [duration / cost.seconds
                        for duration, cost in zip(curator_seconds, lockstep_costs, strict=True)],
                       TARGETS[parallelism])
    yield build_metric("requests", "our requests a node", "",
                       [cost.request_count / NODE_COUNT for cost in lockstep_costs])
    for process in lockstep_costs[0].cpu_seconds:
        yield build_metric(f"cpu_{process.lower()}", f"CPU of {process}", "ms",
                           [1000 * cost.cpu_seconds[process] for cost in lockstep_costs])


def measure(settings: Settings) -> list[Metric]:
    metrics: list[Metric] = []
    znode_paths = (f"/peer{number}" for number in itertools.count())
    with run_fleet(settings.build_dir / "bin") as fleet:
        agents = InProcessFleet(settings, fleet, 1, NODE_COUNT)
        with run_line_server(build_curator_command(fleet, "rollout")) as query:
            def run_round(parallelism: int) -> tuple[RolloutCost, float]:
                agents.set_max_parallel(parallelism)
                return (agents.roll_out(),
                        query(f"{next(znode_paths)} {NODE_COUNT} {parallelism}")[0] / 1e9)

            for _ in range(WARM_UP_ROLLOUTS):
                run_round(10)
            for parallelism in TARGETS:
                rounds = [run_round(parallelism) for _ in range(settings.round_count)]
                metrics += build_metrics(parallelism, [result[0] for result in rounds],
                                         [result[1] for result in rounds])
    return metrics
