"""Layers of unmodified servers behind sidecars, each layer calling the next, and a gateway."""

import collections
import dataclasses
import enum
import importlib
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fleet import DATASET, HOST, Fleet, format_call_port, is_listening

GATEWAY = "front"
# A node behind a slow link needs dozens of round trips for one rollout.
ROLLOUT_TIMEOUT_SECONDS = 400
# Errors are still compared, but neither a verdict nor a busy machine's latency delays a rollout.
NO_WAIT_ANALYSIS = {"max_wait": "0s", "max_latency_ratio": 1000}


class Loader(enum.StrEnum):
    """The agent flag through which a server gets a version."""

    RELOAD = enum.auto()
    EXEC = enum.auto()
    LOAD = enum.auto()  # With --unload.


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    replica_count: int
    shard_count: int = 0
    # The number of replicas whose reload hook is a command that returns before they reload.
    async_reload_count: int = 0
    async_reload_seconds: float = 0.1  # Less than the default --settle-time.
    loader: Loader = Loader.RELOAD
    server_flags: Sequence[object] = ()
    spec: Mapping[str, object] = dataclasses.field(default_factory=dict)  # Of its service.

    @property
    def service_ids(self) -> list[str]:
        """The ids of the layer's services: "NAME@SHARD" for each shard, or else "NAME"."""
        return [f"{self.name}@{shard}" for shard in range(self.shard_count)] or [self.name]


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    service_id: str
    callees: list[str]
    gate_port: int
    server_port: int
    admin_port: int
    reload_delay_seconds: float = 0  # From the return of its reload hook to the reload.
    loader: Loader = Loader.RELOAD  # With EXEC, `server_port` and `admin_port` are unused.
    server_flags: Sequence[object] = ()


class Mesh:
    """Nodes are named "a-1", or "a0-1" in shard 0. Versions are "T0", "T1" and so on."""

    def __init__(self, fleet: Fleet, layers: list[Layer], protocol: str = "http",
                 gate_host: str = HOST, reconnect: bool = False) -> None:
        """`gate_host` is the host of each --address. `reconnect` is passed to every Client."""
        self.fleet = fleet
        self.reconnect = reconnect
        self.call_ports: dict[str, dict[str, int]] = {}  # By node, then by callee.
        self.agent_launchers: dict[str, Sequence[object]] = {}  # By node; see Fleet.start_agent().
        self._gate_host = gate_host
        self.transport = importlib.import_module(f"{protocol}_transport")
        self.service_ids = [service_id for layer in layers for service_id in layer.service_ids]
        self.gateway_port = fleet.reserve_port()
        self.versions: list[str] = []
        self.nodes: dict[str, Node] = {}
        self.service_specs: dict[str, object] = {}
        self._protocol = protocol
        self._journal_path = fleet.directory / "journal"
        self._version_log_path = fleet.directory / "versions.log"
        for layer, next_layer in zip(layers, [*layers[1:], None]):
            service: dict[str, object] = {"protocol": protocol,
                                          "calls": [next_layer.name] if next_layer else [],
                                          **layer.spec}
            self.service_specs[layer.name] = service | ({"shards": layer.shard_count}
                                                        if layer.shard_count else {})
            for service_id in layer.service_ids:
                for replica in range(1, layer.replica_count + 1):
                    name = f"{service_id.replace('@', '')}-{replica}"
                    self.nodes[name] = Node(
                        name, service_id, next_layer.service_ids if next_layer else [],
                        gate_port=fleet.reserve_port(), server_port=fleet.reserve_port(),
                        admin_port=fleet.reserve_port(),
                        reload_delay_seconds=(layer.async_reload_seconds
                                              if replica <= layer.async_reload_count else 0),
                        loader=layer.loader, server_flags=layer.server_flags)

    def start(self, spec: Mapping[str, object] | None = None,
              agent_flags: Mapping[str, Sequence[object]] | None = None,
              bypass_targets: Mapping[str, str] | None = None) -> None:
        """Starts ZooKeeper and a coordinator, and then the nodes."""
        # Long enough that withdraw_timeout never expires, even on a busy machine.
        self.fleet.start_dev_coordinator(
            {"services": self.service_specs, "withdraw_timeout": "5m", "analysis": NO_WAIT_ANALYSIS,
             **(spec or {})})
        self.start_nodes(agent_flags or {}, bypass_targets or {})

    def start_nodes(self, agent_flags: Mapping[str, Sequence[object]],
                    bypass_targets: Mapping[str, str]) -> None:
        """Returns once the gateway serves T0.

        `agent_flags` has extra flags by node. `bypass_targets` maps a node to the one whose server
        it calls directly, bypassing both sidecars.
        """
        for node in self.nodes.values():
            self.start_node(node, agent_flags.get(node.name, []),
                            self.nodes.get(bypass_targets.get(node.name, "")))
        self.fleet.start_agent(GATEWAY, "--gateway", "--call",
                               f"{self.service_ids[0]}={self.gateway_port}",
                               *agent_flags.get(GATEWAY, []))
        self.fleet.wait_until(lambda: all(is_listening(node.admin_port)
                                          for node in self.nodes.values()
                                          if node.loader is not Loader.EXEC),
                              "every server listens")
        self.fleet.wait_for_agents()
        self.roll_out()
        self._wait_for_routes()

    def start_node(self, node: Node, agent_flags: Sequence[object] = (),
                   bypass_target: Node | None = None) -> None:
        self.nodes[node.name] = node
        if node.loader is Loader.EXEC:
            server_flags: list[object] = ["--exec", self._format_exec_command(node)]
        else:
            call_ports = {callee: self.fleet.reserve_port() for callee in node.callees}
            self.call_ports[node.name] = call_ports
            self._start_server(
                node, [bypass_target.server_port] if bypass_target else call_ports.values())
            server_flags = self._build_server_flags(node, call_ports)
        service, _, shard = node.service_id.partition("@")
        self.fleet.start_agent(
            node.name, "--service", service, "--address", f"{self._gate_host}:{node.gate_port}",
            *(["--shard", shard] if shard else []), *server_flags, *agent_flags,
            launcher=self.agent_launchers.get(node.name, ()))

    def create_version(self) -> tuple[str, Path]:
        """Writes the next version's data, and returns its label and source directory."""
        version = f"T{len(self.versions)}"
        source = self.fleet.directory / "sources" / version
        for service_id in self.service_ids:
            (source / service_id).mkdir(parents=True)
            (source / service_id / "data").write_text(f"{service_id} {version}")
        self.versions.append(version)
        return version, source

    def roll_out(self) -> str:
        """Rolls out the next version, and returns it."""
        version, source = self.create_version()
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source,
                                timeout=ROLLOUT_TIMEOUT_SECONDS)
        return version

    def read_journal(self) -> list[tuple[str, ...]]:
        """Returns (node, event, subject) for every request and hook on the servers, in order."""
        return [tuple(line.split()) for line in self._journal_path.read_text().splitlines()]

    def read_version_log(self) -> list[tuple[str, ...]]:
        """Returns (request id, node, version) for every use of a version by a request."""
        return [tuple(line.split()) for line in self._version_log_path.read_text().splitlines()]

    def find_mixed_requests(self) -> list[str]:
        """Returns the requests whose servers used two versions, even if no client saw them."""
        hops: dict[str, set[tuple[str, str]]] = collections.defaultdict(set)
        for request_id, node, version in self.read_version_log():
            # The messages of a stream are one request.
            if request_id.startswith("load-"):
                hops[request_id.partition(".")[0]].add((node, version))
        return [f"{request_id}: {sorted(node_versions)}"
                for request_id, node_versions in hops.items()
                if len({version for _, version in node_versions}) > 1]

    def append_to_journal(self, actor: str, event: str, subject: str) -> None:
        """Records an event from outside the servers, in order with theirs."""
        with self._journal_path.open("a") as journal:
            journal.write(f"{actor} {event} {subject}\n")

    def _build_server_command(self, node: Node) -> list[object]:
        return [sys.executable, "-B", Path(__file__).with_name("server.py"), "--name", node.name,
                "--protocol", self._protocol, "--loader", node.loader,
                "--journal", self._journal_path, "--version-log", self._version_log_path,
                *(["--reconnect"] if self.reconnect else []), *node.server_flags]

    def _format_exec_command(self, node: Node) -> str:
        return " ".join(["exec", shlex.join(map(str, self._build_server_command(node))),
                         '--port "$PORT" --data "$LOCKSTEP_DATA_PATH/data" --call',
                         *map(format_call_port, node.callees)])

    def _start_server(self, node: Node, call_ports: Iterable[int]) -> None:
        self.fleet.start(node.name, *self._build_server_command(node),
                         "--port", node.server_port, "--admin-port", node.admin_port,
                         "--data", self.fleet.get_current_link(node.name) / "data",
                         "--reload-delay", node.reload_delay_seconds, "--call", *call_ports)

    def _build_server_flags(self, node: Node, call_ports: dict[str, int]) -> list[object]:
        """Returns the agent's flags for a server that the agent does not run."""
        flags: list[object] = ["--backend", node.server_port]
        data_hooks = ["load", "unload"] if node.loader is Loader.LOAD else ["reload"]
        # The drain and undrain hooks wait for nothing; they only leave a line in the journal.
        for hook in ("drain", *data_hooks, "undrain"):
            url = f"http://{HOST}:{node.admin_port}/{hook}"
            is_command = hook == "reload" and node.reload_delay_seconds > 0
            flags += [f"--{hook}", f"curl --noproxy '*' -fsS {url}" if is_command else url]
        for callee, port in call_ports.items():
            flags += ["--call", f"{callee}={port}"]
        return flags

    # The first rollout finishes when the nodes serve, just before their callers get the routes.
    def _wait_for_routes(self) -> None:
        unseen_nodes = set(self.nodes)

        def have_all_nodes_responded() -> bool:
            client = self.transport.Client(self.gateway_port)
            try:
                unseen_nodes.difference_update(hop["node"] for hop in client.call("warm-up"))
            except Exception:
                unseen_nodes.update(self.nodes)
            finally:
                client.close()
            return not unseen_nodes

        self.fleet.wait_until(have_all_nodes_responded, "every node has responded")
