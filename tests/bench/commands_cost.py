"""Measures each command's run time on a small fleet, and an idle agent's memory and traffic."""

import os
import time
from collections import defaultdict

from fleet import DATASET, HOST, Fleet, get_agent_name, run_fleet
from metrics import Metric, Settings, time_call
from processes import count_zookeeper_operations, read_rss_mib

NODES = ("a-1", "a-2", "b-1", "b-2")
WARM_UP_ROUNDS = 10
IDLE_SECONDS = 15


def measure_idle(fleet: Fleet) -> list[Metric]:
    time.sleep(1)  # Wait for the cleanup that follows a rollout.
    before = count_zookeeper_operations(fleet)
    time.sleep(IDLE_SECONDS)
    rss_mib = [read_rss_mib(fleet.get_pid(get_agent_name(node))) for node in NODES]
    return [Metric("idle_memory", "an idle agent's memory", "MiB", rss_mib, "20 or less"),
            Metric("idle_traffic", f"ZooKeeper's reads and writes in {IDLE_SECONDS} idle seconds",
                   "", [count_zookeeper_operations(fleet) - before], "0")]


def measure(settings: Settings) -> list[Metric]:
    times: dict[str, list[float]] = defaultdict(list)
    with run_fleet(settings.build_dir / "bin") as fleet:
        fleet.start_dev_coordinator({"services": {"a": {"calls": ["b"]}, "b": {}}})
        for node in NODES:
            fleet.start_agent(node, "--service", node[0],
                              "--address", f"{HOST}:{fleet.reserve_port()}")
        fleet.wait_for_agents()
        fleet.run_lockstep("rollout", DATASET)
        for round_index in range(WARM_UP_ROUNDS + settings.round_count):
            source = fleet.directory / f"source{round_index}"
            for service in "ab":
                (source / service).mkdir(parents=True)
                (source / service / "data").write_bytes(os.urandom(1 << 20))
            commands: dict[str, list[object]] = {
                "--version": [], "pack": [source], "apply": [fleet.directory / "spec.json"],
                "plan": [DATASET], "rollout": [DATASET, "--from", source], "status": [],
                "rollback": [DATASET], "resume": [DATASET], "history": [DATASET], "tree": [],
                "node drain": ["a/a-1"], "node resume": ["a/a-1"], "lock": ["work", "--", "true"]}
            for command, arguments in commands.items():
                times[command].append(
                    1000 * time_call(lambda: fleet.run_lockstep(*command.split(), *arguments)))
        return [Metric(command.strip("-").replace(" ", "_"), f"lockstep {command}", "ms",
                       durations[WARM_UP_ROUNDS:])
                for command, durations in times.items()] + measure_idle(fleet)
