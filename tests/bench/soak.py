"""Checks 1,000 rollouts for resource leaks in the processes, in ZooKeeper and on disk."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fleet import DATASET, Fleet, get_agent_name, run_fleet
from mesh import GATEWAY, Layer, Mesh
from metrics import Metric, Settings, make_metric
from processes import count_descriptors, read_proc_field, read_zookeeper_counters

ROLLOUT_COUNT = 1000
WARM_UP_ROLLOUTS = 150  # Fills the history and the list of good versions.
DATA_BYTES = 64 << 10

Reading = tuple[str, str, float]  # Label, unit and value.


def sample_processes(label: str, pids: list[int]) -> Iterator[Reading]:
    yield f"{label}: memory", "KiB", sum(read_proc_field(pid, "status", "VmRSS") for pid in pids)
    yield f"{label}: threads", "", sum(read_proc_field(pid, "status", "Threads") for pid in pids)
    yield f"{label}: descriptors", "", sum(map(count_descriptors, pids))


def sample_zookeeper(fleet: Fleet) -> Iterator[Reading]:
    counts = read_zookeeper_counters(fleet)
    yield "ZooKeeper: znodes", "", counts["znode_count"]
    yield "ZooKeeper: watches", "", counts["watch_count"]
    yield "ZooKeeper: data", "KiB", counts["approximate_data_size"] / 1024


def sample_disks(directories: list[Path]) -> Iterator[Reading]:
    sizes = [path.lstat().st_size for directory in directories for path in directory.rglob("*")]
    yield "agents' disks: entries", "", len(sizes)
    yield "agents' disks: size", "KiB", sum(sizes) / 1024


def roll_out_random_data(mesh: Mesh) -> None:
    version, source = mesh.create_version()
    for service_id in mesh.service_ids:
        (source / service_id / "padding").write_bytes(os.urandom(DATA_BYTES))
    mesh.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source)


def sample_when_idle(mesh: Mesh) -> list[Reading]:
    """Polls until two samples are equal, because agents clean up after the command returns."""
    fleet, members = mesh.fleet, [*mesh.nodes, GATEWAY]
    samples: list[list[Reading]] = [[]]

    def is_idle() -> bool:
        try:
            samples.append([
                *sample_processes("coordinator", [fleet.get_pid("coordinator")]),
                *sample_processes(f"{len(members)} agents",
                                  [fleet.get_pid(get_agent_name(member)) for member in members]),
                *sample_processes(f"{len(members)} HAProxies",
                                  list(map(fleet.get_haproxy_pid, members))),
                *sample_zookeeper(fleet),
                *sample_disks([fleet.directory / member for member in members])])
        except FileNotFoundError:
            return False
        return samples[-1] == samples[-2]

    fleet.wait_until(is_idle, "the fleet is idle", poll_seconds=0.25)
    return samples[-1]


def measure(settings: Settings) -> list[Metric]:
    """Takes one sample before the rollouts, and one after each round's share of them."""
    readings: dict[tuple[str, str], list[float]] = defaultdict(list)
    with run_fleet(settings.build_dir / "bin") as fleet:
        mesh = Mesh(fleet, [Layer("a", 2), Layer("b", 2)])
        mesh.start()
        for round_index in range(settings.round_count + 1):
            while (len(mesh.versions)
                   < WARM_UP_ROLLOUTS + ROLLOUT_COUNT * round_index // settings.round_count):
                roll_out_random_data(mesh)
            for label, unit, value in sample_when_idle(mesh):
                readings[label, unit].append(value)
            print(f"read after {len(mesh.versions):,} rollouts", file=sys.stderr)
    return [make_metric(label, unit, values,
                        f"no growth (measured: {values[-1] - values[0]:+,.0f})")
            for (label, unit), values in readings.items()]
