"""A fleet of agents with no services, for tests of what is on their disks and in ZooKeeper."""

import json
import signal

from build_paths import PROGRAMS_DIR
from fleet import DATASET, get_agent_name, run_fleet
from process_test_case import ProcessTestCase


class DataFleetTest(ProcessTestCase):
    """Nodes are named after their service, as "a1". Each service's data has a file `content`."""

    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.directory = self.fleet.directory

    def deploy(self, nodes, *agent_flags, **spec):
        """Starts a coordinator and `nodes`, and rolls out T1. Service a calls any service b."""
        has_callee = any(node.startswith("b") for node in nodes)
        self.services = {"a": {"calls": ["b"]}, "b": {}} if has_callee else {"a": {}}
        self.spec = {"services": self.services, "min_capacity": "0%", **spec}
        self.fleet.start_dev_coordinator(self.spec)
        for node in nodes:
            self.start_node(node, *agent_flags)
        self.fleet.wait_for_agents()
        self.roll_out("T1")

    def start_node(self, node, *flags):
        defaults = {"--missing-timeout": "0s", "--session-timeout": "3s"}
        default_flags = [word for default in defaults.items() if default[0] not in flags
                         for word in default]
        self.fleet.start_agent(node, "--service", node[0], *default_flags, *flags)

    def stop_node(self, node):
        self.fleet.send_signal(get_agent_name(node), signal.SIGTERM)
        self.fleet.reap(get_agent_name(node))

    def create_source(self, version, content=None):
        source = self.directory / "sources" / version
        for service in self.services:
            (source / service).mkdir(parents=True, exist_ok=True)
            (source / service / "content").write_text(content or version)
        return source

    def roll_out(self, version, *flags, content=None):
        return self.fleet.run_lockstep("rollout", DATASET, "--version", version,
                                       "--from", self.create_source(version, content), *flags)

    def assert_exits(self, expected_code, expected_text, *arguments):
        result = self.fleet.try_lockstep(*arguments)
        output = result.stdout + result.stderr
        self.assertEqual(result.returncode, expected_code, output)
        self.assertIn(expected_text, output)

    def get_status(self):
        return json.loads(self.fleet.run_lockstep("status", DATASET, "--json"))["datasets"][0]

    def get_nodes(self):
        return {node["name"]: node for service in self.get_status()["services"]
                for node in service["nodes"]}

    def read_content(self, node, file_name="content"):
        path = self.fleet.get_current_link(node) / file_name
        return path.read_text() if path.exists() else None

    def wait_until(self, condition, description):
        self.fleet.wait_until(condition, description, poll_seconds=0.05)

    def wait_for_state(self, state):
        self.wait_until(lambda: self.get_status()["state"] == state, f"the dataset is {state}")

    def wait_until_serving(self, node, content):
        self.wait_until(lambda: self.read_content(node) == content
                        and self.get_nodes().get(node, {}).get("state") == "serving",
                        f"{node} serves {content}")
