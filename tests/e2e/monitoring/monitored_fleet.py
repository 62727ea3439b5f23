"""A fleet whose daemons have --http ports, with real agents or many fake ones."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from kazoo.client import KazooClient  # type: ignore

from fleet import DATASET, HOST, Fleet, is_listening

# Blocks while the file hang-VERSION exists. If the data has a file "error", prints it and fails.
RELOAD_HOOK = (
    'while [ -e "{directory}/hang-$LOCKSTEP_VERSION" ]; do sleep 0.05; done; '
    'if [ -e "$LOCKSTEP_DATA_PATH/error" ]; then cat "$LOCKSTEP_DATA_PATH/error"; exit 1; fi')
# Lets the session of a killed daemon expire quickly.
SHORT_SESSION_FLAGS = ("--session-timeout", "5s")
SERVICES: dict[str, dict[str, object]] = {"a": {"calls": ["b"]}, "b": {}}
NODES = ("a1", "a2", "b1", "b2")


def start_http_coordinator(fleet: Fleet, name: str) -> int:
    """Starts a coordinator, and returns its --http port."""
    port = fleet.reserve_port()
    fleet.start_coordinator(name, "--http", port, *SHORT_SESSION_FLAGS)
    fleet.wait_until(lambda: is_listening(port), f"{name} listens")
    return port


def start_services(fleet: Fleet) -> dict[str, int]:
    """Starts services a -> b on v1, with two agents each. Returns the agents' --http ports."""
    fleet.apply_spec({"services": SERVICES})
    ports = {node: fleet.reserve_port() for node in NODES}
    for node, port in ports.items():
        fleet.start_agent(node, "--service", node[0], "--http", port, *SHORT_SESSION_FLAGS,
                          "--address", f"{HOST}:{fleet.reserve_port()}",
                          "--reload", RELOAD_HOOK.format(directory=fleet.directory))
    fleet.wait_for_agents()
    fleet.run_lockstep(*prepare_rollout(fleet, "v1"))
    return ports


def prepare_rollout(fleet: Fleet, version: str, error_message: str = "") -> list[object]:
    """Writes the data and returns the rollout's arguments. b fails with any `error_message`."""
    source = fleet.directory / "sources" / version
    for service in SERVICES:
        (source / service).mkdir(parents=True)
        (source / service / "data").write_text(version)
    if error_message:
        (source / "b" / "error").write_text(error_message)
    return ["rollout", DATASET, "--version", version, "--from", source]


class FakeAgents:
    """Writes the znodes of agents that do not exist, as copies of a real agent's records."""

    def __init__(self, client: Any, record: dict[str, object], presence: dict[str, object]) -> None:
        self._client = client
        self._record = record
        self._presence = presence

    def add_nodes(self, service: str, names: list[str]) -> None:
        for start in range(0, len(names), 250):
            transaction = self._client.transaction()
            for name in names[start:start + 250]:
                node_path = f"{DATASET}/{service}/{name}"
                transaction.create(f"/data/{node_path}", b"v1")
                transaction.create(f"/lockstep/nodes/{node_path}",
                                   json.dumps(self._record).encode())
                transaction.create(f"/lockstep/presence/{node_path}",
                                   json.dumps(self._presence).encode(), ephemeral=True)
            for result in transaction.commit():
                if isinstance(result, Exception):
                    raise result

    def update_record(self, node: str, znode_kind: str = "nodes", **fields: object) -> None:
        """`node` is SERVICE/NAME."""
        record = self._record if znode_kind == "nodes" else self._presence
        self._client.set(f"/lockstep/{znode_kind}/{DATASET}/{node}",
                         json.dumps(record | fields).encode())


@contextlib.contextmanager
def run_fake_agents(fleet: Fleet, node_count: int) -> Iterator[FakeAgents]:
    """Grows each service to `node_count` / 2 nodes, such as a-0007. Needs start_services()."""
    client = KazooClient(fleet.zookeeper_address, timeout=120)
    client.start()
    try:
        record, presence = (json.loads(client.get(f"/lockstep/{znode_kind}/{DATASET}/a/a1")[0])
                            for znode_kind in ("nodes", "presence"))
        fake_agents = FakeAgents(client, record, presence)
        for service in SERVICES:
            fake_agents.add_nodes(service,
                                  [f"{service}-{index:04}" for index in range(node_count // 2 - 2)])
        yield fake_agents
    finally:
        client.stop()
        client.close()
