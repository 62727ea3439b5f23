"""A chain of services whose agents run as event loops, many to a process."""

import dataclasses
import json
import time

from fleet import DATASET, Fleet
from metrics import Settings
from processes import (raise_open_file_limit, read_cpu_seconds, read_proc_field,
                       read_zookeeper_counters)

TIMEOUT_SECONDS = 900


@dataclasses.dataclass(frozen=True)
class RolloutCost:
    """The resources that one rollout used."""

    seconds: float
    request_count: int  # Requests to ZooKeeper.
    io_bytes: int  # Bytes that ZooKeeper read and wrote, on sockets and disk.
    cpu_seconds: dict[str, float]  # By process: ZooKeeper, the coordinator and the agents.


class InProcessFleet:
    """With several layers, the nodes have routes. `leader_name` names the coordinator."""

    def __init__(self, settings: Settings, fleet: Fleet, layer_count: int, nodes_per_layer: int, *,
                 agents_per_connection: int = 1, reload_ms: int = 0,
                 swap_mode: str = "drain") -> None:
        raise_open_file_limit()
        self.fleet = fleet
        self.node_count = layer_count * nodes_per_layer
        self._services = [chr(ord("a") + layer) for layer in range(layer_count)]
        self._swap_mode = swap_mode
        self._rollout_count = 0
        self._agent_pids: list[int] = []
        self._zookeeper_pid = fleet.start_zookeeper()
        self.leader_name = "leader"
        fleet.start_coordinator(self.leader_name)
        self.set_max_parallel("100%")
        for service in self._services:
            self._agent_pids.append(fleet.start(
                service, settings.build_dir / "tests/in_process_agents", fleet.zookeeper_address,
                service, 1, nodes_per_layer, agents_per_connection,
                reload_ms, "routed" if layer_count > 1 else "unrouted", swap_mode))
        fleet.wait_until(lambda: self.count_nodes()["total"] == self.node_count,
                         "all have joined", 1)
        self.roll_out()

    def set_max_parallel(self, max_parallel: object) -> None:
        callees = [[service] for service in self._services[1:]] + [[]]
        self.fleet.apply_spec({"swap": self._swap_mode, "services": {
            service: {"calls": calls, "max_parallel": max_parallel}
            for service, calls in zip(self._services, callees, strict=True)}})

    def count_nodes(self) -> dict[str, int]:
        services = json.loads(
            self.fleet.run_lockstep("status", "--json"))["datasets"][0]["services"]
        nodes = [node for service in services for node in service["nodes"]]
        return {"total": len(nodes),
                "updated": sum(node["state"] == "serving" and node["version"] == self.version
                               for node in nodes)}

    @property
    def version(self) -> str:
        return f"v{self._rollout_count}"

    def start_rollout(self, *flags: str) -> None:
        self._rollout_count += 1
        self.fleet.run_lockstep("rollout", DATASET, "--version", self.version, *flags)

    def wait_for_log(self, text: str, offset: int = 0, process: str = "") -> None:
        """Reads the log of `process`, or else the leader's, from `offset`."""
        process = process or self.leader_name
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with self.fleet.get_log_path(process).open() as log:
            log.seek(offset)
            log_text = ""
            while text not in (log_text := log_text[-len(text):] + log.read()):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"timed out waiting for {process} to log '{text}'")
                time.sleep(0.005)

    def wait_for_finish(self) -> None:
        self.wait_for_log(f"{self.version} finished")

    def check_all_updated(self) -> None:
        if self.count_nodes()["updated"] != self.node_count:
            raise RuntimeError(f"not every node serves {self.version}")

    def roll_out(self) -> RolloutCost:
        """Runs a detached rollout, and returns its cost. The leader measures the duration."""
        before = self._read_counters()
        self.start_rollout("--detach")
        self.wait_for_finish()
        after = self._read_counters()
        self.check_all_updated()
        events = json.loads(self.fleet.run_lockstep("history", DATASET, "--json"))["events"]
        cpu_seconds = {process: total_seconds - before.cpu_seconds[process]
                       for process, total_seconds in after.cpu_seconds.items()}
        return RolloutCost(events[-1]["seconds"], after.request_count - before.request_count,
                           after.io_bytes - before.io_bytes, cpu_seconds)

    def roll_back(self) -> float:
        """Returns the seconds from the command until no gate gives `version` a share."""
        if len(self.fleet.get_standbys()) != self.node_count:
            raise RuntimeError("not every node has retained the previous version")
        log_offsets = {service: self.fleet.get_log_path(service).stat().st_size
                       for service in self._services}
        start_time = time.perf_counter()
        self.fleet.run_lockstep("rollback", DATASET, "--detach")
        for service, offset in log_offsets.items():
            self.wait_for_log(f"no gate gives {self.version} a share", offset, service)
        seconds = time.perf_counter() - start_time
        self.fleet.wait_for_unload()
        self.fleet.run_lockstep("resume", DATASET, "--unpin")
        return seconds

    def _read_counters(self) -> RolloutCost:
        return RolloutCost(0, read_zookeeper_counters(self.fleet)["packets_received"],
                           sum(read_proc_field(self._zookeeper_pid, "io", field)
                               for field in ("rchar", "wchar")),
                           {"ZooKeeper": read_cpu_seconds(self._zookeeper_pid),
                            "coordinator": read_cpu_seconds(self.fleet.get_pid(self.leader_name)),
                            "agents": sum(map(read_cpu_seconds, self._agent_pids))})
