"""The system under test: an ensemble, two coordinators, and three layers behind a gateway."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ensemble import Ensemble
from fleet import DATASET, HOST, Fleet, get_agent_name
from mesh import GATEWAY, Layer, Loader, Mesh

LAYERS = [Layer("a", 3, async_reload_count=1), Layer("b", 3, async_reload_count=1),
          Layer("c", 2, async_reload_count=1)]
# The stop delay makes the unloading phase long enough for a kill.
EXEC_LAYERS = [Layer(layer.name, layer.replica_count, loader=Loader.EXEC,
                     server_flags=["--stop-delay", 0.2]) for layer in LAYERS]
COORDINATORS = ("coordinator-1", "coordinator-2")
SESSION_TIMEOUT_SECONDS = 4
ABSENT_GRACE_SECONDS = 2
DRAIN_TIMEOUT_SECONDS = 16
# Long faults exceed these timeouts, and min_capacity lets a rollout continue without a node.
# abort_grace exceeds the abandoned work, and drain_timeout exceeds a service's hang.
SPEC = {"min_capacity": "30%", "withdraw_timeout": "3s", "absent_grace": f"{ABSENT_GRACE_SECONDS}s",
        "abort_grace": "3s", "drain_timeout": f"{DRAIN_TIMEOUT_SECONDS}s"}
# At 10% of the drill's traffic, every analysis lasts for max_wait.
BLUE_GREEN_SPEC = {"swap": "blue-green", "retain_previous": "5s",
                   "analysis": {"max_wait": "1s", "max_latency_ratio": 1000}}


class LogTail:
    """Reads the complete lines that are appended to a log after construction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size

    def read(self) -> str:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            lines, newline, _ = log.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        return (lines + newline).decode(errors="replace")


class Deployment:
    def __init__(self, fleet: Fleet, cleanup: contextlib.ExitStack, is_blue_green: bool) -> None:
        self.is_blue_green = is_blue_green
        self.fleet = fleet
        self.ensemble = Ensemble(fleet, cleanup)
        self.mesh = Mesh(fleet, EXEC_LAYERS if is_blue_green else LAYERS)
        self.members = [*self.mesh.nodes, GATEWAY]  # Each has an agent and a sidecar.

    def start(self) -> None:
        self.ensemble.start()
        self.fleet.zookeeper_address = self.ensemble.address
        self.fleet.apply_spec({"services": self.mesh.service_specs, **SPEC,
                               **(BLUE_GREEN_SPEC if self.is_blue_green else {})})
        for name in COORDINATORS:
            self.fleet.start_coordinator(name, *self._create_relays_and_flags(name))
        flags = {member: self._create_relays_and_flags(get_agent_name(member))
                 for member in self.members}
        for node in self.mesh.nodes.values():
            address = "{backend}" if self.is_blue_green else f"{HOST}:{node.admin_port}"
            flags[node.name] += ["--health", f"http://{address}/health",
                                 "--health-interval", "500ms",
                                 *(["--leave-on-exit"] if self.is_blue_green else [])]
        self.mesh.start_nodes(flags, bypass_targets={})

    def get_status(self) -> dict[str, Any]:
        """Returns the dataset's status with "coordinators" and "locks"; {} without ZooKeeper."""
        result = self.fleet.try_lockstep("status", DATASET, "--json")
        if result.returncode == 3:
            return {}
        if result.returncode != 0:
            raise RuntimeError(f"lockstep status exited {result.returncode}: {result.stderr}")
        status: dict[str, Any] = json.loads(result.stdout)
        status.update(status.pop("datasets")[0])
        status["nodes"] = [node for service in status["services"] for node in service["nodes"]]
        return status

    def get_coordinators_if_recovered(self) -> list[str]:
        """Returns the leader first, or [] unless exactly the expected processes have sessions."""
        # A session outlives its connection.
        if not all(map(self._is_connected, [*COORDINATORS, *map(get_agent_name, self.members)])):
            return []
        status = self.get_status()
        if not status or status["gateways"] != [GATEWAY] or any(
                node["state"] in ("absent", "lost") for node in status["nodes"]):
            return []
        names_by_pid_suffix = {f"{self.fleet.get_pid(name)})": name for name in COORDINATORS}
        election_order = [names_by_pid_suffix.get(candidate.split()[-1], "")
                          for candidate in status["coordinators"]]
        return election_order if sorted(election_order) == sorted(COORDINATORS) else []

    def read_routes(self, node: str) -> dict[str, Any]:
        return dict(json.loads((self.fleet.directory / node / "routes.json").read_text()))

    def _is_connected(self, program: str) -> bool:
        log = self.fleet.get_log_path(program).read_bytes()
        return (any(relay.has_clients for relay in self.ensemble.get_relays(program))
                and log.rfind(b"connected to ZooKeeper") > log.rfind(b"lost ZooKeeper"))

    def _create_relays_and_flags(self, program: str) -> list[str]:
        return ["--zk", self.ensemble.create_client_relays(program),
                "--session-timeout", f"{SESSION_TIMEOUT_SECONDS}s"]
