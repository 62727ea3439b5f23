"""A chain of scripted services behind sidecars and a gateway, for the analysis of live traffic."""

import dataclasses
import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet import DATASET, HOST, Fleet, format_call_port, is_listening

SERVICE_SCRIPT = Path(__file__).with_name("scripted_service.py")
SERVE_COMMAND = [sys.executable, "-B", str(SERVICE_SCRIPT), "serve"]


@dataclasses.dataclass(frozen=True)
class Behavior:
    """What the last service of the chain does on one version. The others only forward."""

    error_rate: float = 0
    latency_seconds: float = 0
    error_kind: str = "status"


class ScriptedFleet:
    """Each letter of `services` is a service that calls the next. Nodes are "a1", "a2" and so on.

    Starts on version T0, which has `behavior`. The caller must have started a coordinator.
    Unless `exec_start_seconds` is None, the agents run the services with --exec, and each process
    sleeps for that long before it listens.
    """

    def __init__(self, fleet: Fleet, services: str, replica_count: int,
                 behavior: Behavior = Behavior(), spec: Mapping[str, object] | None = None,
                 exec_start_seconds: float | None = None) -> None:
        self.fleet = fleet
        self.http_ports: dict[str, int] = {}
        self.latest_version = ""
        self._services = services
        self._version_count = 0
        self._exec_start_seconds = exec_start_seconds
        self._backend_ports: list[int] = []
        self.gateway_port = fleet.reserve_port()
        self.apply_spec(spec or {})
        for index, service in enumerate(services):
            for replica in range(1, replica_count + 1):
                self._start_node(service, f"{service}{replica}", services[index + 1:index + 2])
        fleet.start_agent("front", "--gateway", "--call", f"{services[0]}={self.gateway_port}")
        fleet.wait_until(lambda: all(map(is_listening, self._backend_ports)),
                         "every service listens")
        fleet.wait_for_agents()
        fleet.run_lockstep(*self.prepare_rollout_command(behavior))

    def apply_spec(self, spec: Mapping[str, object]) -> None:
        self.fleet.apply_spec({**spec, "services": {
            service: {"calls": list(self._services[index + 1:index + 2])}
            for index, service in enumerate(self._services)}})

    def start_load(self, requests_per_second: int) -> None:
        """Returns once every node has had a request."""
        self.fleet.start("load", sys.executable, "-B", SERVICE_SCRIPT, "load", self.gateway_port,
                         requests_per_second)
        self.fleet.wait_until(
            lambda: len(self.get_first_request_times(self.latest_version)) == len(self.http_ports),
            "every node has had a request")

    def prepare_rollout_command(self, behavior: Behavior) -> list[object]:
        """Writes the data of the next version."""
        self.latest_version = f"T{self._version_count}"
        self._version_count += 1
        source = self.fleet.directory / "sources" / self.latest_version
        for service in self._services:
            data = dataclasses.asdict(behavior if service == self._services[-1] else Behavior())
            (source / service).mkdir(parents=True)
            (source / service / "data").write_text(
                json.dumps({"version": self.latest_version, **data}))
        return ["rollout", DATASET, "--version", self.latest_version, "--from", source]

    def try_rollout(self, behavior: Behavior) -> subprocess.CompletedProcess[str]:
        return self.fleet.try_lockstep(*self.prepare_rollout_command(behavior))

    def get_first_request_times(self, version: str) -> dict[str, float]:
        """Returns a Unix time for each node that has had a request on `version`."""
        return {path.stem: float(line.split()[1]) for path in self.fleet.directory.glob("*.journal")
                for line in path.read_text().splitlines() if line.split()[0] == version}

    def get_status(self) -> Any:
        return self.fleet.get_dataset_status()

    def _start_node(self, service: str, node: str, callee: str) -> None:
        self.http_ports[node] = self.fleet.reserve_port()
        journal_path = self.fleet.directory / f"{node}.journal"
        if self._exec_start_seconds is None:
            flags = self._start_service(node, journal_path, callee)
        else:
            flags = ["--exec", " ".join([
                f"sleep {self._exec_start_seconds}; exec", shlex.join(SERVE_COMMAND),
                '"$PORT" "$LOCKSTEP_DATA_PATH/data"', shlex.quote(str(journal_path)),
                format_call_port(callee) if callee else ""])]
        self.fleet.start_agent(node, "--service", service,
                               "--address", f"{HOST}:{self.fleet.reserve_port()}",
                               "--http", self.http_ports[node], *flags)

    def _start_service(self, node: str, journal_path: Path, callee: str) -> list[object]:
        """Returns the agent's flags for the service."""
        port, call_port = self.fleet.reserve_port(), self.fleet.reserve_port()
        self._backend_ports.append(port)
        self.fleet.start(node, *SERVE_COMMAND, port, self.fleet.get_current_link(node) / "data",
                         journal_path, *([call_port] if callee else []))
        return ["--backend", port, "--reload", f"http://{HOST}:{port}/reload",
                *(["--call", f"{callee}={call_port}"] if callee else [])]
