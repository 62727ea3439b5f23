"""Measures peer transfer on bandwidth-limited links against one copy and a libtorrent swarm.

Every round has a new network and a new fleet, which serves BASE_VERSION and then fetches
TARGET_VERSION. One copy is a download with curl of as many bytes as a node lacks.
"""

import contextlib
import dataclasses
import random
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fleet import run_fleet
from line_servers import QueryFunction, run_line_server
from metrics import Metric, Settings, make_metric, time_call
from origins import MIB, mutate_files, run_shell, write_files
from processes import (count_zookeeper_operations, read_peak_rss_mib, read_zookeeper_counters,
                       reset_peak_rss)
from shaped_fleet import PEER_PORT, POLL_SECONDS, ShapedFleet
from shaped_network import Host, Traffic, create_network

BASE_VERSION = "v1"
TARGET_VERSION = "v2"
SLOW_LINK_FACTOR = 10


@dataclasses.dataclass(frozen=True)
class Scenario:
    host_count: int = 16
    rate_mbit: int = 100
    total_bytes: int = 64 * MIB
    file_count: int = 1
    is_delta: bool = False
    is_archive: bool = False
    has_two_zones: bool = False
    has_faults: bool = False
    runs_libtorrent: bool = False  # Requires a file_count of 1.
    time_target: str = ""
    origin_target: str = ""

    @property
    def source_name(self) -> str:
        return f"{TARGET_VERSION}.tar" if self.is_archive else TARGET_VERSION


SCENARIOS = {
    "64mib": Scenario(runs_libtorrent=True, time_target="1.25 or less",
                      origin_target="1.2 or less"),
    "256mib": Scenario(total_bytes=256 * MIB, runs_libtorrent=True, time_target="1.25 or less",
                       origin_target="1.2 or less"),
    "48-hosts": Scenario(host_count=48, rate_mbit=20, total_bytes=32 * MIB, runs_libtorrent=True,
                         time_target="1.35 or less"),
    "small-files": Scenario(file_count=5000),
    "delta": Scenario(total_bytes=256 * MIB, is_delta=True),
    "zones": Scenario(has_two_zones=True),
    "archive": Scenario(file_count=64, is_archive=True),
    "faults": Scenario(has_faults=True, time_target="2 or less"),
}


class Reading(NamedTuple):
    label: str
    unit: str
    value: float
    target: str = ""


class Copy(NamedTuple):
    """One download over one link."""

    byte_count: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Victims:
    killed: list[Host]
    slow: list[Host]
    corrupting: list[Host]


def choose_victims(scenario: Scenario, hosts: list[Host], seed: int) -> Victims:
    if not scenario.has_faults:
        return Victims([], [], [])
    slow, corrupting, *killed = random.Random(seed).sample(hosts, 2 + max(1, len(hosts) // 4))
    return Victims(killed, [slow], [corrupting])


def write_sources(scenario: Scenario, nodes: ShapedFleet) -> int:
    """Writes and packs both versions. Returns the bytes that a node with BASE_VERSION lacks."""
    root = nodes.origin_root
    paths = write_files(root / TARGET_VERSION, scenario.file_count, scenario.total_bytes)
    if scenario.is_delta:
        shutil.copytree(root / TARGET_VERSION, root / BASE_VERSION)
        missing_bytes = mutate_files(paths)
    else:
        (root / BASE_VERSION).mkdir()
        (root / BASE_VERSION / "empty").touch()
        if scenario.is_archive:
            run_shell(f"tar -cf {scenario.source_name} -C {TARGET_VERSION} .", root)
            paths = [root / scenario.source_name]
        missing_bytes = sum(path.stat().st_size for path in paths)
    for name in (BASE_VERSION, scenario.source_name):
        nodes.fleet.run_lockstep("pack", root / name)
    return missing_bytes


def measure_copy(nodes: ShapedFleet, byte_count: int) -> Copy:
    run_shell(f"truncate --size {byte_count} copy; sync -f .", nodes.origin_root)
    with nodes.network.hosts[0].enter_namespace():
        return Copy(byte_count, float(run_shell(
            f"curl -fsS -o /dev/null -w '%{{time_total}}' {nodes.origin_url}/copy",
            nodes.origin_root)))


def kill_in_mid_transfer(nodes: ShapedFleet, victims: list[Host], copy: Copy,
                         baseline: dict[str, Traffic]) -> None:
    """Kills the agents of `victims` once any host has received half a copy since `baseline`."""
    def has_half_copy() -> bool:
        traffic = nodes.network.read_traffic(baseline)
        return any(2 * traffic[host.name].received_bytes >= copy.byte_count
                   for host in nodes.network.hosts)

    nodes.fleet.wait_until(has_half_copy, "a host has received half a copy", POLL_SECONDS)
    for host in victims:
        nodes.kill_agent(host)


def describe_traffic(scenario: Scenario, nodes: ShapedFleet, traffic: dict[str, Traffic],
                     copy: Copy) -> Iterator[Reading]:
    origin_bytes = traffic[nodes.network.origin.name].sent_bytes
    yield Reading("origin sent", "copies", origin_bytes / copy.byte_count, scenario.origin_target)
    if scenario.is_delta:
        yield Reading("origin sent, in bytes", "MiB", origin_bytes / MIB)
        yield Reading("changed bytes (one copy)", "MiB", copy.byte_count / MIB)
    yield Reading("most received by a host", "copies", max(
        traffic[host.name].received_bytes for host in nodes.network.hosts) / copy.byte_count)
    if scenario.has_two_zones:
        yield Reading("crossed the zone link, in one direction", "copies", max(
            traffic[device].sent_bytes for device in nodes.network.zone_link_devices)
            / copy.byte_count, "about 1")


def read_request_counts(nodes: ShapedFleet) -> dict[str, int]:
    """Returns ZooKeeper's counts for all clients, including the coordinator, keyed by label.

    A transaction is one request, but may count as several operations.
    """
    return {"ZooKeeper requests a node, with pings":
            read_zookeeper_counters(nodes.fleet)["packets_received"],
            "ZooKeeper operations a node, without pings": count_zookeeper_operations(nodes.fleet)}


def measure_lockstep(scenario: Scenario, nodes: ShapedFleet, victims: Victims,
                     copy: Copy) -> Iterator[Reading]:
    """The timed part ends when every host that is neither killed nor slow has the data."""
    network = nodes.network
    survivors = [host for host in network.hosts if host not in victims.killed]
    for host in victims.slow:
        host.limit_bandwidth(scenario.rate_mbit / SLOW_LINK_FACTOR)
    for host in victims.corrupting:
        host.corrupt_responses(PEER_PORT)
    for host in survivors:
        reset_peak_rss(nodes.get_agent_pid(host))

    counts_before, baseline = read_request_counts(nodes), network.read_traffic()
    with nodes.probe_health() as health_latencies:
        start_time = time.perf_counter()
        nodes.start_rollout(TARGET_VERSION, scenario.source_name)
        if victims.killed:
            kill_in_mid_transfer(nodes, victims.killed, copy, baseline)
        nodes.wait_for_data(TARGET_VERSION, set(survivors) - set(victims.slow))
        seconds = time.perf_counter() - start_time
    traffic = network.read_traffic(baseline)

    for host in victims.slow:
        host.limit_bandwidth(None)
    nodes.wait_for_data(TARGET_VERSION, victims.slow)
    if not victims.killed:  # Otherwise the rollout waits for absent_grace.
        nodes.wait_for_finish(TARGET_VERSION)
    counts_after = read_request_counts(nodes)
    nodes.verify_data(TARGET_VERSION, survivors)

    yield Reading("Lockstep", "s", seconds)
    yield Reading("Lockstep / one copy", "times", seconds / copy.seconds, scenario.time_target)
    yield from describe_traffic(scenario, nodes, traffic, copy)
    yield Reading("largest peak memory of an agent", "MiB",
                  max(read_peak_rss_mib(nodes.get_agent_pid(host)) for host in survivors),
                  "under 100")
    for label, count in counts_after.items():
        yield Reading(label, "", (count - counts_before[label]) / len(network.hosts))
    yield Reading("slowest /healthz", "ms", 1000 * max(health_latencies))
    for host in victims.corrupting:
        yield Reading("corrupted packets sent to peers", "", host.count_corrupted_packets(),
                      "above 0, or the fault had no effect")


def measure_libtorrent(nodes: ShapedFleet, copy: Copy) -> Iterator[Reading]:
    """libtorrent verifies every piece, but does not flush the file to disk."""
    network, directory = nodes.network, nodes.fleet.directory
    addresses = [host.address for host in (network.origin, *network.hosts)]
    source_path = nodes.origin_root / TARGET_VERSION / "f0"

    def send_requests(clients: list[QueryFunction], *requests: str) -> None:
        for request in requests:
            for query in clients:
                query(request)

    with contextlib.ExitStack() as cleanup:
        def start_client(host: Host, data_path: Path) -> QueryFunction:
            return cleanup.enter_context(run_line_server([
                *host.launcher, sys.executable, "-B", Path(__file__).with_name("torrent_client.py"),
                directory / "data.torrent", data_path, host.address,
                *addresses[:addresses.index(host.address)]]))

        send_requests([start_client(network.origin, source_path)], "prepare", "start", "wait")
        clients = [start_client(host, directory / "torrents" / host.name / source_path.name)
                   for host in network.hosts]
        send_requests(clients, "prepare")
        baseline = network.read_traffic()
        seconds = time_call(lambda: send_requests(clients, "start", "wait"))
        origin_bytes = network.read_traffic(baseline)[network.origin.name].sent_bytes
    yield Reading("libtorrent", "s", seconds)
    yield Reading("libtorrent / one copy", "times", seconds / copy.seconds)
    yield Reading("libtorrent's origin sent", "copies", origin_bytes / copy.byte_count)


def measure_round(settings: Settings, scenario: Scenario, seed: int) -> list[Reading]:
    with (create_network(scenario.host_count, scenario.has_two_zones) as network,
          run_fleet(settings.build_dir / "bin") as fleet):
        victims = choose_victims(scenario, network.hosts, seed)
        if scenario.has_faults:
            print(f"seed {seed}: " + "; ".join(
                f"{fault} {' '.join(host.name for host in hosts)}"
                for fault, hosts in vars(victims).items()), file=sys.stderr)
        nodes = ShapedFleet(fleet, network, next(
            host for host in network.hosts if host not in victims.killed + victims.slow))
        missing_bytes = write_sources(scenario, nodes)
        nodes.start_rollout(BASE_VERSION, BASE_VERSION)
        nodes.wait_for_finish(BASE_VERSION)
        network.limit_bandwidth(scenario.rate_mbit)
        copy = measure_copy(nodes, missing_bytes)
        readings = [Reading("one copy", "s", copy.seconds),
                    *measure_lockstep(scenario, nodes, victims, copy)]
        if scenario.runs_libtorrent:
            readings += measure_libtorrent(nodes, copy)
        return readings


def measure(settings: Settings) -> list[Metric]:
    readings: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for name in settings.scenario_names or SCENARIOS:
        for round_index in range(settings.round_count):
            print(f"{name}: round {round_index + 1} of {settings.round_count}", file=sys.stderr)
            for label, unit, value, target in measure_round(settings, SCENARIOS[name],
                                                            settings.seed + round_index):
                readings[f"{name}: {label}", unit, target].append(value)
    return [dataclasses.replace(make_metric(label, unit, values, target), decimal_count=2)
            for (label, unit, target), values in readings.items()]
