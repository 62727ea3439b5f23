"""Measures the coordinator's CPU time for one small rollout beside 100 and 1,000 idle datasets."""

import contextlib
from collections.abc import Iterator

from kazoo.client import KazooClient  # type: ignore

from fleet import Fleet, run_fleet
from in_process_fleet import InProcessFleet
from metrics import Metric, Settings, compute_ratios

SMALL_DATASET_COUNT, LARGE_DATASET_COUNT = 100, 1000
NODE_COUNT = 10
TEMPLATE_DATASET = "unused0"  # InProcessFleet requires that its own dataset sorts first.
BATCH_SIZE = 100  # Datasets per transaction.


def read_template(client: KazooClient, parent: str = "") -> Iterator[tuple[str, bytes]]:
    """Yields the path and data of each znode of TEMPLATE_DATASET, parents first."""
    for child in client.get_children(parent or "/"):
        path = f"{parent}/{child}"
        if TEMPLATE_DATASET in path:
            yield path, client.get(path)[0] or b""
        yield from read_template(client, path)


def create_idle_datasets(fleet: Fleet, count: int) -> None:
    """Applies one dataset and copies its znodes, since `count` commands would take minutes."""
    fleet.apply_spec({"dataset": TEMPLATE_DATASET, "services": {TEMPLATE_DATASET: {}}})
    with contextlib.ExitStack() as cleanup:
        client = KazooClient(fleet.zookeeper_address)
        client.start()
        cleanup.callback(client.close)
        cleanup.callback(client.stop)
        znodes = list(read_template(client))
        for batch_start in range(1, count, BATCH_SIZE):
            transaction = client.transaction()
            for index in range(batch_start, min(batch_start + BATCH_SIZE, count)):
                name = f"unused{index}"
                for path, data in znodes:
                    transaction.create(path.replace(TEMPLATE_DATASET, name),
                                       data.replace(TEMPLATE_DATASET.encode(), name.encode()))
            if any(isinstance(result, Exception) for result in transaction.commit()):
                raise RuntimeError(f"cannot copy the znodes of dataset {TEMPLATE_DATASET}")


def set_up_fleet(settings: Settings, fleet: Fleet, idle_count: int) -> InProcessFleet:
    agents = InProcessFleet(settings, fleet, 1, NODE_COUNT)
    agents.set_max_parallel(1)
    create_idle_datasets(fleet, idle_count)
    agents.roll_out()  # The coordinator may still be reading the new datasets.
    if "cannot reconcile" in fleet.read_log(agents.leader_name):
        raise RuntimeError("the coordinator cannot reconcile the idle datasets")
    return agents


def measure(settings: Settings) -> list[Metric]:
    small_cpu_ms: list[float] = []
    large_cpu_ms: list[float] = []
    programs_dir = settings.build_dir / "bin"
    with run_fleet(programs_dir) as small_fleet, run_fleet(programs_dir) as large_fleet:
        cases = [(set_up_fleet(settings, small_fleet, SMALL_DATASET_COUNT), small_cpu_ms),
                 (set_up_fleet(settings, large_fleet, LARGE_DATASET_COUNT), large_cpu_ms)]
        for _ in range(settings.round_count):
            for agents, cpu_times in cases:
                cpu_times.append(1000 * agents.roll_out().cpu_seconds["coordinator"])
    return [
        Metric("cpu_small", f"coordinator CPU, {SMALL_DATASET_COUNT:,} idle datasets", "ms",
               small_cpu_ms),
        Metric("cpu_large", f"coordinator CPU, {LARGE_DATASET_COUNT:,} idle datasets", "ms",
               large_cpu_ms),
        Metric("cpu_ratio", "large / small", "times", compute_ratios(large_cpu_ms, small_cpu_ms),
               "1.2 or less")]
