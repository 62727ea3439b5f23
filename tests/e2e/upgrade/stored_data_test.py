"""The new programs open the znodes and data directories that the released programs left."""

import contextlib
import itertools
import json
import os
import re

from kazoo.client import KazooClient
from kazoo.exceptions import NoNodeError

from build_paths import PROGRAMS_DIR
from fleet import DATASET, TIMEOUT_SECONDS, get_agent_name
from load import Load
from mesh import GATEWAY
from released_fleet import ONE_LAYER, TWO_LAYERS, ReleasedFleetTest

TRAFFIC_SPLIT_PATH = f"/lockstep/splits/{DATASET}"
IDLE_STATES = {"serving", "drained", "failed", "closed"}

# ZooKeeper's own subtree, and the chroot of the process that runs the server.
IGNORED_ZNODES = {"/zookeeper", "/unused"}

# What a restart changes with the released programs too, as patterns for the paths of find_losses.
# A node that has the target on disk verifies it again, and times that as its fetch.
REMEASURED_PATHS = re.compile(r"/lockstep/nodes/\S+ times phases fetch$")
# A node saves the epoch ("serial") some time after a rollout, and reports it when it next joins.
INCREASING_PATHS = re.compile(r"(/lockstep/nodes/\S+|/state\.json) serial$")
# A blocker is recorded only after some seconds. The state table ("legend") grows during a rollout.
APPEND_ONLY_PATHS = re.compile(r"(history\S* events|overlay legend)$")


def parse_value(data):
    """Returns a JSON object as a dict, and any other value as text."""
    text = (data or b"").decode()
    return json.loads(text) if text.startswith("{") else text


def find_losses(old, new, path=""):
    """Describes each value in `old` that is missing or different in `new`, which may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [loss for key, value in old.items()
                for loss in (find_losses(value, new[key], f"{path} {key}") if key in new
                             else [f"{path} {key}: missing"])]
    if REMEASURED_PATHS.search(path) or (INCREASING_PATHS.search(path) and new >= old):
        return []
    if APPEND_ONLY_PATHS.search(path):
        new = new[:len(old)]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for index, pair in enumerate(zip(old, new))
                for loss in find_losses(*pair, f"{path}[{index}]")]
    return [] if old == new else [f"{path}: expected {old!r}, got {new!r}"]


def is_route_current(route, node):
    if not node["serving"]:
        return route["state"] == "withdrawn"
    return route["state"] == "serving" and route["versions"][DATASET] == node["version"]


def remove_derived_fields(path, document):
    """Removes the fields that a restart of the released programs recomputes differently."""
    if not isinstance(document, dict):
        return
    if path.startswith("/lockstep/nodes/") and document["staged"] == document["version"]:
        # An agent keeps it in memory, and does not stage the version that it has loaded.
        document["staged"] = ""
    if path.startswith("/lockstep/routes/") and "overlay" in document:
        # A new leader encodes it again. Each routes.json has its decoded content.
        del document["overlay"]["strips"]
    if path.endswith("/routes.json"):
        # Only a new leader updates the version in a withdrawn route.
        for route in itertools.chain(*document["routes"].values()):
            if route["state"] == "withdrawn":
                del route["versions"]


class StoredData(ReleasedFleetTest):
    def test_steady(self):
        self.start_released_fleet(TWO_LAYERS)
        self.mesh.roll_out()
        self.mesh.roll_out()
        self.fleet.run_lockstep("pause", DATASET)
        with self.restart_with_new_programs("steady", ["T1", "T2"]):
            self.fleet.run_lockstep("resume", DATASET)
            self.roll_back_to("T0")

    def test_canary_hold(self):
        self.start_released_fleet(TWO_LAYERS, {"steps": [{"to": 1, "hold": "manual"}]})
        version, source = self.mesh.create_version()
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source,
                                "--detach")
        self.wait_for_state("holding")
        with self.restart_with_new_programs("holding", ["T0", "T1"]):
            self.fleet.run_lockstep("resume", DATASET)
            self.wait_for_state("steady")
            self.assert_serves(version)
            self.roll_back_to("T0")
            self.fleet.apply_spec({**self.spec, "steps": []})

    def test_after_a_failure(self):
        self.start_released_fleet(TWO_LAYERS)
        self.mesh.roll_out()
        self.roll_out_corrupt_version()  # It is rolled back automatically.
        self.fleet.apply_spec({**self.spec, "on_failure": "pause"})
        self.roll_out_corrupt_version()
        with self.restart_with_new_programs("stopped", ["T0", "T1", "T3"]):
            states = {self.get_node_status(node)["state"] for node in self.mesh.nodes}
            self.assertIn("failed", states)
            self.roll_back_to("T1")
            self.roll_back_to("T0")

    def test_queue_order(self):
        self.start_released_fleet(ONE_LAYER, {"order": "queue"})
        self.mesh.roll_out()
        self.mesh.roll_out()
        self.wait_for_versions(["T1", "T2"])
        self.fleet.run_lockstep("rollback", DATASET)  # It pins the dataset.
        self.fleet.run_lockstep("node", "drain", "a/a-3")
        with self.restart_with_new_programs("catching up", ["T1", "T2"]):
            self.fleet.run_lockstep("node", "resume", "a/a-3")
            self.roll_back_to("T0")

    def test_the_comparison_detects_losses(self):
        old = {"znode": {"list": [{"field": 1}], "null": None}}
        self.assertEqual(find_losses(old, {"znode": {"list": [{"field": 1, "added": 2}],
                                                     "null": None}, "added": ""}), [])
        self.assertEqual(find_losses(old, {"znode": {"list": [{"field": 2}]}}),
                         [" znode list[0] field: expected 1, got 2", " znode null: missing"])
        self.assertEqual(len(find_losses(old, {"znode": {"list": [], "null": None}})), 1)

    @contextlib.contextmanager
    def restart_with_new_programs(self, expected_state, expected_versions):
        """Stops the released programs, starts the new ones, and checks that nothing is lost.

        First waits for `expected_state`, and until each node has just `expected_versions` on disk.
        The body of the `with` block runs against the new fleet, and a further rollout follows.
        """
        self.zookeeper_client = KazooClient(self.fleet.zookeeper_address)
        self.zookeeper_client.start(TIMEOUT_SECONDS)
        self.addCleanup(self.zookeeper_client.close)
        self.addCleanup(self.zookeeper_client.stop)
        self.wait_for_state(expected_state)
        self.wait_for_versions(expected_versions)
        self.fleet.wait_until(self.is_quiescent, "no node is fetching or swapping", 0.05)
        old_snapshot = self.take_snapshot()
        for name in [*self.coordinators, *map(get_agent_name, self.agents)]:
            self.stop_process(name)
        for node in self.agents:
            self.fleet.kill_haproxy(node)
        old_hook_calls = self.list_hook_calls()

        # Any fetch now fails, which changes the node's record.
        sources = self.fleet.directory / "sources"
        hidden_sources = sources.rename(sources.with_name("hidden-sources"))
        self.fleet.set_programs_dir(PROGRAMS_DIR)
        # Agents go first, or the leader would record the stopped fleet's capacity of 0.
        for node in self.agents:
            self.fleet.restart_with_programs(get_agent_name(node), PROGRAMS_DIR)
        self.fleet.wait_until(self.is_quiescent, "every agent has joined", 0.05)
        for name in self.coordinators:
            self.fleet.restart_with_programs(name, PROGRAMS_DIR)
        self.wait_for_coordinators()
        self.wait_for_no_losses(old_snapshot)
        self.assertEqual(self.list_hook_calls(), old_hook_calls)
        hidden_sources.rename(sources)

        yield
        self.fleet.run_lockstep("resume", DATASET, "--unpin")
        self.assert_serves(self.mesh.roll_out())
        history_path = f"/lockstep/history/{DATASET}"
        self.assertEqual(find_losses({history_path: old_snapshot["znodes"][history_path]},
                                     self.read_znodes(history_path)), [])

    def wait_for_versions(self, expected):
        directories = [self.fleet.directory / node / DATASET / name
                       for node in self.mesh.nodes for name in ("versions", "manifests")]
        self.fleet.wait_until(
            lambda: all(sorted(os.listdir(directory)) == expected for directory in directories),
            f"every node has the versions {expected} on disk")

    def wait_for_no_losses(self, old_snapshot):
        """Polls, because nodes report `staged` and get their routes some time after they join."""
        losses = []

        def has_no_losses():
            losses[:] = find_losses(old_snapshot, self.take_snapshot())
            return not losses

        with contextlib.suppress(TimeoutError):
            self.fleet.wait_until(has_no_losses, "nothing is lost", poll_seconds=0.1)
        self.assertEqual(losses, [])

    def is_quiescent(self):
        """Whether every agent is connected and idle, and every routes.json is up to date."""
        status = self.get_status()
        nodes = {node["name"]: node for service in status["services"] for node in service["nodes"]}
        routing_configs = {
            node: json.loads((self.fleet.directory / node / "routes.json").read_text())
            for node in self.agents}
        routes = [route for config in routing_configs.values()
                  for callee_routes in config["routes"].values()
                  for route in callee_routes]
        shares = self.read_znodes(TRAFFIC_SPLIT_PATH)[TRAFFIC_SPLIT_PATH]["shares"]
        return (status["gateways"] and routing_configs[GATEWAY]["shares"].get(DATASET) == shares
                and all(node["state"] in IDLE_STATES and not node["slot"]
                        for node in nodes.values())
                and all(is_route_current(route, nodes[route["node"]]) for route in routes))

    def take_snapshot(self):
        """Returns the persistent znodes, the agents' files and the commands' JSON output."""
        status = self.get_status()
        del status["steward"]  # Any agent may win the election.
        for blocker in status["holds"]:
            del blocker["reason"], blocker["remedy"]  # Their wording is not stored.
        plan = self.fleet.try_lockstep("plan", DATASET, "--json")
        znodes, files = self.read_znodes("/"), self.read_data_directories()
        for path, document in (znodes | files).items():
            remove_derived_fields(path, document)
        return {"znodes": znodes, "files": files, "status": status,
                "history": self.run_json_command("history"),
                "plan": [plan.returncode, parse_value(plan.stdout.encode())]}

    def read_znodes(self, path):
        try:
            data, stat = self.zookeeper_client.get(path)
            children = self.zookeeper_client.get_children(path)
        except NoNodeError:
            return {}
        if stat.ephemeralOwner or path in IGNORED_ZNODES:
            return {}
        znodes = {path: parse_value(data)}
        for child in children:
            znodes |= self.read_znodes(os.path.join(path, child))
        return znodes

    def read_data_directories(self):
        """Returns each stored file's content. Inode numbers reveal data that was written again."""
        files = {}
        for node in self.agents:
            directory = self.fleet.directory / node
            for pattern in ("routes.json", ".lockstep/identity.json", "*/state.json"):
                files |= {str(path): parse_value(path.read_bytes())
                          for path in directory.glob(pattern)}
            files |= {str(path): path.read_bytes() for path in directory.glob("*/manifests/*")}
            for path in directory.glob("*/versions/*/*"):
                stat = path.stat()
                files[str(path)] = [path.read_bytes(), stat.st_ino, stat.st_mtime_ns]
        return files | {f"{node} current": os.readlink(self.fleet.get_current_link(node))
                        for node in self.mesh.nodes}

    def list_hook_calls(self):
        return [entry for entry in self.mesh.read_journal() if entry[1] != "request"]

    def roll_out_corrupt_version(self):
        version, source = self.mesh.create_version()
        (source / "b/data").write_text("corrupt")
        result = self.fleet.try_lockstep("rollout", DATASET, "--version", version, "--from", source)
        self.assertEqual(result.returncode, 1, result.stderr)

    def roll_back_to(self, version):
        self.fleet.run_lockstep("rollback", DATASET, "--to", version)
        self.assert_serves(version)

    def assert_serves(self, version):
        self.assertEqual(self.get_status()["updated"], version)
        with Load(self.mesh) as load:
            load.wait_for_version(version)
        self.assertEqual(load.failures + load.mixed_responses, [])
