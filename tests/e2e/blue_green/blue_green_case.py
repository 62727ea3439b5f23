"""The base class of the blue-green tests."""

import contextlib
import json

from build_paths import PROGRAMS_DIR
from fleet import DATASET, run_fleet
from http_transport import VERSION_HEADER, Client
from load import CLIENT_PROFILES, ClientProfile, Load
from mesh import Layer, Loader, Mesh
from process_test_case import ProcessTestCase

BLUE_GREEN_SPEC = {"swap": "blue-green", "min_capacity": "100%"}
STREAM_PROFILE = ClientProfile(b"", keeps_alive=True, interval_seconds=0.02, message_count=3)


def make_exec_layers(*replica_counts):
    return [Layer(name, count, loader=Loader.EXEC) for name, count in zip("abc", replica_counts)]


class BlueGreenTestCase(ProcessTestCase):
    def create_mesh(self, layers):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.mesh = Mesh(self.fleet, layers)

    def start_mesh(self, layers, spec=None):
        self.create_mesh(layers)
        self.mesh.start({**BLUE_GREEN_SPEC, **(spec or {})})

    @contextlib.contextmanager
    def run_checked_load(self):
        """Sends small requests, 1 MB POSTs and streams. None may fail, mix or execute twice."""
        with Load(self.mesh, [*CLIENT_PROFILES, STREAM_PROFILE]) as load:
            load.wait_for_version(self.mesh.versions[-1])
            yield load
        print(f"{len(self.mesh.versions) - 1} rollouts, {load.stream_count} streams, "
              f"{load.format_summary()}")
        self.assertEqual(load.failures[:5], [])
        self.assertEqual(load.mixed_responses[:5], [])
        self.assertEqual(self.mesh.find_mixed_requests()[:5], [])
        self.assertEqual(load.find_duplicate_executions()[:5], [])

    def roll_out_under_load(self, rollout_count):
        """Returns the lowest capacity of each rollout."""
        capacities = []
        with self.run_checked_load() as load:
            for _ in range(rollout_count):
                version = self.mesh.roll_out()
                load.wait_for_version(version)
                capacities += [event["lowest_capacity"] for event in self.read_history()
                               if (event["event"], event["version"]) == ("finish", version)]
        return capacities

    def start_rollout(self):
        version, source = self.mesh.create_version()
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source,
                                "--detach")

    def end_retention(self):
        spec = json.loads((self.fleet.directory / "spec.json").read_text())
        self.fleet.apply_spec({**spec, "retain_previous": "1s"})

    def wait_for_status(self, key, expected):
        self.fleet.wait_until(lambda: self.fleet.get_dataset_status()[key] == expected,
                              f"the dataset's {key} is {expected}", poll_seconds=0.05)

    def read_history(self):
        return json.loads(self.fleet.run_lockstep("history", DATASET, "--json"))["events"]

    def list_journal_entries(self, event):
        """Returns (node, subject) for each `event` in the journal."""
        return [(node, subject) for node, entry_event, subject in self.mesh.read_journal()
                if entry_event == event]

    def request_version(self, pinned_version=None):
        """Sends one request to the gateway, and returns the version that every hop used."""
        with contextlib.closing(Client(self.mesh.gateway_port)) as client:
            if pinned_version:
                client.headers[VERSION_HEADER] = f"{DATASET}={pinned_version}"
            (version,) = {version for hop in client.call("probe") for version in hop["versions"]}
        return version

    def assert_process_versions(self, *expected):
        """Asserts that each node has one process for each version in `expected`, and no other."""
        self.assertEqual(
            {node: sorted(process.version for process in self.fleet.list_service_processes(node))
             for node in self.mesh.nodes},
            dict.fromkeys(self.mesh.nodes, list(expected)))
