"""A fleet whose agents have --peer-address, and an origin that counts and can withhold bytes."""

import json
import random
import re
import shutil
import threading

from kazoo.client import KazooClient

from data_fleet import DataFleetTest
from fleet import DATASET, HOST, TIMEOUT_SECONDS, get_agent_name, send_http_request
from origin import Origin

MIB = 1 << 20
PIECE_BYTES = 8 * MIB


def make_bytes(size, seed=1):
    return random.Random(seed).randbytes(size)


def describe_tree(root):
    return {str(path.relative_to(root)): path.readlink() if path.is_symlink()
            else (path.stat().st_mode, path.is_file() and path.read_bytes())
            for path in root.rglob("*") if path.name != "lockstep.manifest"}


class PeerFleetTest(DataFleetTest):
    def setUp(self):
        super().setUp()
        self.peer_ports = {}
        self.http_ports = {}
        self.origin = self.enterContext(Origin(self.directory / "origin"))
        self.origin.override_response = self.record_request
        self.origin_bytes = []
        self.withheld_offset = None  # Requests from this offset on wait for `release`.
        self.release = threading.Event()
        self.addCleanup(self.release.set)

    def record_request(self, path, request, body):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        size = len(body or b"")
        first_byte, end = (int(match[1]), min(int(match[2]) + 1, size)) if match else (0, size)
        if self.withheld_offset is not None and first_byte >= self.withheld_offset:
            self.release.wait(TIMEOUT_SECONDS)
        self.origin_bytes.append(end - first_byte)

    def deploy_peers(self, node_count, *agent_flags, **spec):
        self.nodes = [f"a{number}" for number in range(1, node_count + 1)]
        self.deploy(self.nodes, *agent_flags, max_size_change=False, **spec)

    def start_node(self, node, *flags):
        self.peer_ports[node] = self.fleet.reserve_port()
        self.http_ports[node] = self.fleet.reserve_port()
        super().start_node(node, "--peer-address", f"{HOST}:{self.peer_ports[node]}",
                           "--http", self.http_ports[node], *flags)

    def publish(self, version, files):
        """Writes and packs a directory at the origin. Returns its path."""
        source = self.origin.root / version
        source.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_bytes(content)
        self.fleet.run_lockstep("pack", source)
        return source

    def start_rollout(self, version, *flags, name=None):
        """Returns the command's output."""
        result = self.fleet.try_lockstep("rollout", DATASET, "--version", version, "--from",
                                         f"a={self.origin.url}/{name or version}", *flags)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def remove_origin(self):
        shutil.rmtree(self.origin.root)

    def get_version_path(self, node, version):
        return self.directory / node / DATASET / "versions" / version

    def assert_delivered(self, version, expected_tree, nodes=None):
        for node in nodes or self.nodes:
            path = self.get_version_path(node, version)
            self.wait_until(path.exists, f"{node} has {version}")
            self.assertTrue(describe_tree(path) == expected_tree, f"{node} has other content")

    def get_fetched_bytes(self, node):
        """Returns the totals since the agent started, by "origin" and "peers"."""
        metrics = send_http_request(self.http_ports[node], "/metrics")[1]
        return {origin: float(value) for origin, value in re.findall(
            r'(?m)^lockstep_agent_fetched_bytes_total{.*from="(\w+)"} (\S+)$', metrics)}

    def wait_until_fetched(self, size):
        for node in self.nodes:
            self.wait_until(lambda: sum(self.get_fetched_bytes(node).values()) >= size,
                            f"{node} has fetched {size} bytes")

    def read_record(self, kind, node, dataset=DATASET):
        if not hasattr(self, "zookeeper"):
            self.zookeeper = KazooClient(self.fleet.zookeeper_address)
            self.zookeeper.start(TIMEOUT_SECONDS)
            self.addCleanup(self.zookeeper.stop)
        return json.loads(self.zookeeper.get(f"/lockstep/{kind}/{dataset}/a/{node}")[0])

    def get_chain(self):
        """Returns the nodes of a fetch in progress, starting with the reader of the origin."""
        return sorted(self.nodes, key=lambda node: len(
            self.read_record("nodes", node)["peer_plan"]["upstreams"]))

    def read_agent_log(self, node):
        return self.fleet.read_log(get_agent_name(node))
