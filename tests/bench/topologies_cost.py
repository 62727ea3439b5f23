"""Times 64 agents as one service, as shards, in many datasets and on three ZooKeeper servers."""

import concurrent.futures
import contextlib
from collections.abc import Callable

from ensemble import Ensemble
from fleet import DATASET, HOST, Fleet, run_fleet
from metrics import Metric, Settings, time_call

GROUP_COUNT = 16
GROUP_SIZE = 4  # One of each group swaps at a time.
NODES = [(group, f"n{group}-{number}") for group in range(GROUP_COUNT)
         for number in range(GROUP_SIZE)]
WARM_UP_ROLLOUTS = 10


def set_up_one_service(fleet: Fleet) -> list[str]:
    fleet.apply_spec({"services": {"a": {"max_parallel": GROUP_COUNT}}})
    for _, node in NODES:
        fleet.start_agent(node, "--service", "a")
    return [DATASET]


def set_up_shards(fleet: Fleet) -> list[str]:
    """The first group calls the others."""
    fleet.apply_spec({"services": {"a": {"calls": ["b"]}, "b": {"shards": GROUP_COUNT - 1}}})
    for group, node in NODES:
        fleet.start_agent(node, "--address", f"{HOST}:{fleet.reserve_port()}", "--service",
                          *(["b", "--shard", str(group - 1)] if group else ["a"]))
    return [DATASET]


def set_up_datasets(fleet: Fleet) -> list[str]:
    for group in range(GROUP_COUNT):
        fleet.apply_spec({"dataset": f"d{group}", "services": {f"s{group}": {}}})
    for group, node in NODES:
        fleet.start_agent(node, "--service", f"s{group}", dataset=f"d{group}")
    return [f"d{group}" for group in range(GROUP_COUNT)]


def time_rollouts(settings: Settings, set_up: Callable[[Fleet], list[str]],
                  server_count: int = 1) -> list[float]:
    with run_fleet(settings.build_dir / "bin") as fleet, contextlib.ExitStack() as cleanup:
        if server_count == 1:
            fleet.start_zookeeper()
        else:
            ensemble = Ensemble(fleet, cleanup)
            ensemble.start()
            fleet.zookeeper_address = ensemble.address
        fleet.start_coordinator("coordinator")
        datasets = set_up(fleet)
        fleet.wait_for_agents()
        pool = cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(len(datasets)))

        def roll_out_all() -> None:
            list(pool.map(lambda dataset: fleet.run_lockstep("rollout", dataset), datasets))

        times = [1000 * time_call(roll_out_all)
                 for _ in range(WARM_UP_ROLLOUTS + settings.round_count)]
    return times[WARM_UP_ROLLOUTS:]


def measure(settings: Settings) -> list[Metric]:
    return [
        Metric("one_service", "one service", "ms", time_rollouts(settings, set_up_one_service)),
        Metric("shards", f"a caller and {GROUP_COUNT - 1} shards, with routes", "ms",
               time_rollouts(settings, set_up_shards)),
        Metric("datasets", f"{GROUP_COUNT} datasets at once", "ms",
               time_rollouts(settings, set_up_datasets)),
        Metric("ensemble", "one service, on three ZooKeeper servers", "ms",
               time_rollouts(settings, set_up_one_service, server_count=3))]
