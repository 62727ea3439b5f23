"""Upgrades a running fleet of the released programs under load, as docs/operate.md describes."""

import concurrent.futures
import contextlib
import threading

from build_paths import PROGRAMS_DIR, RELEASED_PROGRAMS_DIR
from load import Load
from released_fleet import ONE_LAYER, TWO_LAYERS, ReleasedFleetTest


class LiveUpgrade(ReleasedFleetTest):
    def test_http(self):
        self.start_released_fleet(TWO_LAYERS)
        self.upgrade_between_rollouts("HTTP, coordinated order")

    def test_queue_order(self):
        self.start_released_fleet(ONE_LAYER, {"order": "queue"})
        self.upgrade_between_rollouts("HTTP, queue order")

    def test_grpc(self):
        self.start_released_fleet(TWO_LAYERS, protocol="grpc", gate_host="localhost")
        self.upgrade_between_rollouts("gRPC, host names")

    def test_http_during_rollouts(self):
        self.start_released_fleet(TWO_LAYERS, gate_host="localhost")
        self.upgrade_during_rollouts("HTTP, host names, during rollouts")

    def test_grpc_during_rollouts(self):
        self.start_released_fleet(TWO_LAYERS, protocol="grpc")
        self.upgrade_during_rollouts("gRPC, during rollouts")

    def upgrade_between_rollouts(self, title):
        with self.run_checked_load(title) as load:
            for name in self.coordinators:
                self.upgrade_coordinator(name)
            self.fleet.set_programs_dir(PROGRAMS_DIR)
            load.wait_for_version(self.mesh.roll_out())  # No agent is upgraded yet.
            for index, node in enumerate(self.agents):
                self.upgrade_agent(node, load)
                if index == len(self.agents) // 2:
                    load.wait_for_version(self.mesh.roll_out())  # Some agents are new.
            load.wait_for_version(self.mesh.roll_out())

            self.fleet.set_programs_dir(RELEASED_PROGRAMS_DIR)
            load.wait_for_version(self.mesh.roll_out())  # The released command, on the new fleet.
            self.downgrade_agent("a-1")
            load.wait_for_version(self.mesh.roll_out())

    def upgrade_during_rollouts(self, title):
        with self.run_checked_load(title) as load, self.roll_out_continuously():
            for name in self.coordinators:
                self.upgrade_coordinator(name)
            for node in self.agents:
                self.upgrade_agent(node, load)

    def upgrade_agent(self, node, load):
        self.replaced_pids.append(self.replace_haproxy(node))
        self.fleet.wait_for_agents()
        load.wait_for_more_responses()

    def downgrade_agent(self, node):
        """The released agent stops HAProxy by SIGUSR1 alone, so the node is drained first."""
        node_id = f"{self.mesh.nodes[node].service_id}/{node}"
        self.fleet.run_lockstep("node", "drain", node_id)
        self.replaced_pids.append(self.replace_haproxy(node, RELEASED_PROGRAMS_DIR))
        self.fleet.wait_for_agents()
        self.fleet.run_lockstep("node", "resume", node_id)
        self.fleet.wait_until(lambda: self.get_node_status(node)["serving"], f"{node} serves")

    @contextlib.contextmanager
    def run_checked_load(self, title):
        """Runs load until every replaced HAProxy has exited, then prints and checks its counts."""
        self.replaced_pids = []
        with Load(self.mesh) as load:
            load.wait_for_version(self.mesh.versions[-1])
            yield load
            self.wait_for_exit(*self.replaced_pids)
            load.wait_for_version(self.mesh.versions[-1])
            load.wait_for_more_responses()
        print(f"{title}: {len(self.replaced_pids)} HAProxy replacements, "
              f"{len(self.mesh.versions) - 1} rollouts, {load.request_count} requests, "
              f"{len(load.failures)} failed, {len(load.mixed_responses)} mixed", flush=True)
        self.assertEqual(load.failures[:5], [])
        self.assertEqual(load.mixed_responses[:5], [])
        self.assertEqual(load.find_duplicate_executions()[:5], [])
        self.assertEqual(self.get_status()["updated"], self.mesh.versions[-1])

    @contextlib.contextmanager
    def roll_out_continuously(self):
        stop_requested = threading.Event()

        def run_rollouts():
            while not stop_requested.is_set():
                self.mesh.roll_out()

        with concurrent.futures.ThreadPoolExecutor() as executor:
            rollouts_future = executor.submit(run_rollouts)
            try:
                self.wait_for_state("rolling out")
                yield
            finally:
                stop_requested.set()
            rollouts_future.result()
