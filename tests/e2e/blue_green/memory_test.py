"""A node whose cgroup has memory for only one copy of its service."""

from blue_green_case import BLUE_GREEN_SPEC, BlueGreenTestCase
from fleet import DATASET
from memory_cgroup import create_memory_cgroup
from mesh import Layer, Loader
from process_table import ProcessCountMonitor

RESIDENT_BYTES = 256 << 20
LIMIT_BYTES = 448 << 20  # The agent, its supervisor and HAProxy are in the cgroup too.
LIMITED_NODE = "a-1"


class MemoryLimit(BlueGreenTestCase):
    def start_limited_mesh(self, replica_count, min_capacity):
        self.cgroup = self.enterContext(create_memory_cgroup(LIMIT_BYTES))
        self.create_mesh([Layer("a", replica_count, loader=Loader.EXEC,
                                server_flags=["--resident-bytes", RESIDENT_BYTES])])
        self.mesh.agent_launchers[LIMITED_NODE] = self.cgroup.launcher
        self.mesh.start({**BLUE_GREEN_SPEC, "min_capacity": min_capacity})

    def assert_status_gives_the_reason(self):
        status = self.fleet.run_lockstep("status", DATASET)
        self.assertRegex(status, rf"{LIMITED_NODE}\b.*drain")
        self.assertIn("memory", status)

    def test_the_node_drains_instead(self):
        self.start_limited_mesh(2, "50%")
        with ProcessCountMonitor(self.fleet.directory, self.mesh.nodes) as monitor:
            self.assertEqual(self.roll_out_under_load(1), [0.5])
        self.assertEqual(monitor.peak_counts, {LIMITED_NODE: 1, "a-2": 2})
        self.assertEqual(self.cgroup.count_oom_kills(), 0)
        self.assert_status_gives_the_reason()
        self.assertIn(f"the swap drained on a/{LIMITED_NODE}",
                      self.fleet.run_lockstep("history", DATASET))

    def test_a_full_floor_blocks_the_rollout_until_a_copy_fits(self):
        self.start_limited_mesh(1, "100%")
        (serving_process,) = self.fleet.list_service_processes(LIMITED_NODE)
        with self.run_checked_load() as load:
            self.start_rollout()
            self.fleet.wait_until(
                lambda: any("memory" in blocker["reason"]
                            for blocker in self.fleet.get_dataset_status()["holds"]),
                "status says that memory blocks the rollout", poll_seconds=0.1)
            self.assert_status_gives_the_reason()
            load.wait_for_more_responses()
            self.assertEqual(self.fleet.list_service_processes(LIMITED_NODE), [serving_process])

            self.cgroup.set_limit(3 * LIMIT_BYTES)
            self.wait_for_status("stable", "T1")
            load.wait_for_version("T1")
        self.assertTrue(serving_process.is_running())
        self.assertEqual(self.cgroup.count_oom_kills(), 0)
