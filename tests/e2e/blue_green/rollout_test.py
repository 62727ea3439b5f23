"""Blue-green rollouts of unmodified servers under load."""

import collections
import dataclasses

from blue_green_case import BLUE_GREEN_SPEC, BlueGreenTestCase, make_exec_layers
from fleet import DATASET, get_nodes_by_name
from mesh import Layer, Loader
from process_table import ProcessCountMonitor


class Rollout(BlueGreenTestCase):
    def test_one_node_layers_keep_full_capacity(self):
        self.start_mesh(make_exec_layers(1, 1, 1))
        with ProcessCountMonitor(self.fleet.directory, self.mesh.nodes) as monitor:
            self.assertEqual(self.roll_out_under_load(20), [1] * 20)
        self.assertEqual(monitor.peak_counts, dict.fromkeys(self.mesh.nodes, 2))
        self.assertCountEqual(self.list_journal_entries("start"),
                              [(node, version) for node in self.mesh.nodes
                               for version in self.mesh.versions])

    def test_a_mixed_dataset_rolls(self):
        self.start_mesh([Layer("a", 1, loader=Loader.EXEC), Layer("b", 4, spec={"swap": "drain"}),
                         Layer("c", 3, loader=Loader.EXEC, spec={"max_parallel": 3})],
                        {"min_capacity": "50%"})
        self.assertGreaterEqual(min(self.roll_out_under_load(20)), 0.5)
        drain_counts = collections.Counter(node for node, _ in self.list_journal_entries("drain"))
        self.assertEqual(drain_counts, {f"b-{replica}": 20 for replica in range(1, 5)})

    def test_shards_keep_full_capacity(self):
        self.start_mesh([*make_exec_layers(1), Layer("b", 1, shard_count=3, loader=Loader.EXEC)])
        self.assertEqual(self.roll_out_under_load(3), [1] * 3)

    def test_queue_order_keeps_full_capacity(self):
        self.create_mesh(make_exec_layers(3))
        self.fleet.start_zookeeper()
        self.fleet.apply_spec({"services": self.mesh.service_specs, "order": "queue",
                               **BLUE_GREEN_SPEC})
        self.mesh.start_nodes({}, {})
        self.assertEqual(self.roll_out_under_load(3), [1] * 3)
        self.assert_process_versions("T2", "T3")

    def test_one_process_holds_both_versions(self):
        self.start_mesh([Layer("a", 1, loader=Loader.LOAD), Layer("b", 2, loader=Loader.LOAD)])
        self.assertEqual(self.roll_out_under_load(3), [1] * 3)
        self.assertEqual([self.request_version("T2"), self.request_version()], ["T2", "T3"])
        self.end_retention()
        self.fleet.wait_for_unload()
        for node in self.mesh.nodes:
            self.assertEqual([f"{event} {version}" for actor, event, version
                              in self.mesh.read_journal()
                              if actor == node and event in ("load", "unload", "drain")],
                             ["load T0", "load T1", "unload T0", "load T2", "unload T1", "load T3",
                              "unload T2"])

    def test_a_draining_swap_restarts_the_process(self):
        self.start_mesh(make_exec_layers(2, 2), {"swap": "drain", "min_capacity": "50%"})
        with ProcessCountMonitor(self.fleet.directory, self.mesh.nodes) as monitor:
            self.assertEqual(self.roll_out_under_load(3), [0.5] * 3)
        self.assertEqual(monitor.peak_counts, dict.fromkeys(self.mesh.nodes, 1))
        self.assert_process_versions("T3")

    def test_a_version_that_fails_to_start_takes_no_request(self):
        self.start_mesh(make_exec_layers(1, 1))
        serving_processes = self.fleet.list_exec_processes()
        with self.run_checked_load() as load:
            version, source = self.mesh.create_version()
            (source / "a" / "data").write_text("unreadable")
            result = self.fleet.try_lockstep("rollout", DATASET, "--version", version,
                                             "--from", source)
            self.fleet.wait_for_unload()
            load.wait_for_more_responses()
        self.assertEqual(result.returncode, 1, result.stdout)
        self.assertIn("was rolled back", result.stderr)
        self.assertIn("ValueError", result.stdout + result.stderr)
        self.assertEqual({version for _, _, version in self.mesh.read_version_log()}, {"T0"})
        self.assert_process_versions("T0")
        self.assertTrue(all(process.is_running() for process in serving_processes))

    def test_steps_limit_the_traffic(self):
        self.start_mesh(make_exec_layers(1, 2),
                        {"steps": [{"to": 1, "traffic": "20%", "hold": "manual"}]})
        with self.run_checked_load() as load:
            self.start_rollout()
            self.wait_for_status("state", "holding")
            load.wait_for_version("T1")
            self.assertAlmostEqual(self.fleet.get_dataset_status()["traffic"]["T1"], 0.2, places=2)
            self.assertEqual(sorted(node[0] for node in self.fleet.get_standbys()), ["a", "b"])
            # The tolerance is more than five standard deviations.
            versions = [self.request_version() for _ in range(500)]
            self.assertAlmostEqual(versions.count("T1") / len(versions), 0.2, delta=0.1)
            self.fleet.run_lockstep("resume", DATASET)
            self.wait_for_status("stable", "T1")
            self.assertEqual({self.request_version() for _ in range(50)}, {"T1"})

    def test_a_joiner_loads_only_the_stable_version(self):
        self.start_mesh(make_exec_layers(1, 1))
        with self.run_checked_load() as load:
            load.wait_for_version(self.mesh.roll_out())
            self.mesh.start_node(dataclasses.replace(self.mesh.nodes["b-1"], name="b-2",
                                                     gate_port=self.fleet.reserve_port()))
            self.fleet.wait_until(lambda: "b-2" in dict(self.list_journal_entries("request")),
                                  "b-2 has had a request", poll_seconds=0.1)
            self.assertEqual([process.version
                              for process in self.fleet.list_service_processes("b-2")], ["T1"])
            self.assertEqual({self.request_version("T0") for _ in range(20)}, {"T0"})
            # b-2 must load T0, which the other nodes have retained.
            self.fleet.run_lockstep("rollback", DATASET)
            self.fleet.wait_for_unload()
        self.assert_process_versions("T0")
        self.assertEqual({(node["state"], node["version"]) for node
                          in get_nodes_by_name(self.fleet.get_dataset_status()).values()},
                         {("serving", "T0")})
