"""Real agents that fetch from each other.

Tests that count the origin's bytes set max_fetching, or a node might try it on a busy machine.
"""

import shutil
import signal

from fleet import DATASET, HOST, get_agent_name
from peer_fleet import MIB, PIECE_BYTES, PeerFleetTest, describe_tree, make_bytes

LARGE_FILE = make_bytes(3 * PIECE_BYTES)
MAX_OVERHEAD_BYTES = 100_000  # Manifests and chunk records.


class StalledTransferTest(PeerFleetTest):
    def start_stalled_rollout(self):
        """Returns when every node has the first piece of T2, and the origin withholds the rest."""
        self.expected_tree = describe_tree(self.publish("T2", {"large": LARGE_FILE}))
        self.withheld_offset = PIECE_BYTES
        self.start_rollout("T2", "--detach")
        self.wait_until_fetched(PIECE_BYTES)


class Forwarding(StalledTransferTest):
    def test_forwards_before_the_fetch_is_complete_and_reads_the_origin_once(self):
        self.deploy_peers(4, max_fetching=1)
        self.start_stalled_rollout()
        root, *others = self.get_chain()
        expected_bytes = {"origin": PIECE_BYTES, "peers": 3 * PIECE_BYTES}
        self.wait_until(lambda: self.get_status()["bytes_fetched"] == expected_bytes,
                        "status has the bytes")
        self.assertEqual([self.read_record("nodes", node)["fetch_permit"]
                          for node in (root, *others)], ["T2", "", "", ""])
        self.release.set()
        self.assert_delivered("T2", self.expected_tree)
        self.assertLess(sum(self.origin_bytes), len(LARGE_FILE) + MAX_OVERHEAD_BYTES)
        self.wait_for_state("steady")
        self.assertIn("fetched 24.0 MiB from the origin and 72.0 MiB from peers",
                      self.fleet.run_lockstep("status"))
        self.assertNotIn("peer_plan", self.read_record("nodes", root))

    def test_only_changed_chunks_cross_any_link(self):
        self.deploy_peers(3, max_fetching=1)
        self.publish("T2", {"large": LARGE_FILE, "same": make_bytes(MIB, 2)})
        self.assertIn("fetched 25.0 MiB from the origin and 50.0 MiB from peers",
                      self.start_rollout("T2"))
        changed = LARGE_FILE[:MIB] + b"inserted" + LARGE_FILE[MIB:]
        source = self.publish("T3", {"large": changed, "same": make_bytes(MIB, 2)})
        self.origin_bytes.clear()
        self.start_rollout("T3")
        self.assert_delivered("T3", describe_tree(source))
        fetched = self.get_status()["bytes_fetched"]
        self.assertTrue(0 < fetched["origin"] < MIB / 2, fetched)
        self.assertEqual(fetched["peers"], 2 * fetched["origin"])
        self.assertLess(sum(self.origin_bytes), fetched["origin"] + MAX_OVERHEAD_BYTES)

    def test_works_in_queue_order_and_beside_a_node_without_peers(self):
        self.deploy_peers(2, order="queue", max_fetching=1)
        self.fleet.start_agent("a3", "--service", "a")
        self.fleet.wait_for_agents()
        self.wait_until_serving("a3", "T1")
        source = self.publish("T2", {"file": make_bytes(MIB)})
        self.assertIn("2.0 MiB from the origin and 1.0 MiB from peers", self.start_rollout("T2"))
        self.assert_delivered("T2", describe_tree(source), ["a1", "a2", "a3"])

    def test_reads_the_origin_if_no_leader_assigns_a_peer(self):
        self.deploy_peers(1)
        self.fleet.send_signal("coordinator", signal.SIGSTOP)
        self.start_node("a2")
        self.wait_until(self.get_version_path("a2", "T1").exists, "a2 has T1")
        self.assertEqual(self.get_fetched_bytes("a2"), {"origin": 2, "peers": 0})


class SourceKinds(PeerFleetTest):
    def create_tree(self, seed):
        source = self.origin.root / f"tree{seed}"
        (source / "empty directory").mkdir(parents=True)
        for name in ("100% a?b#c", "größe", *(f"small{index}" for index in range(40))):
            (source / name).write_bytes(make_bytes(20_000, f"{seed}{name}"))
        (source / "empty").touch()
        (source / "größe").chmod(0o750)
        return source

    def assert_fetched_once(self, version, source):
        self.assert_delivered(version, describe_tree(source))
        fetched = self.get_status()["bytes_fetched"]
        self.assertTrue(800_000 < fetched["origin"] < 1_000_000, fetched)
        self.assertGreater(fetched["peers"], 1_600_000)

    def test_directories(self):
        self.deploy_peers(3, max_fetching=1)
        packed = self.create_tree(1)
        (packed / "link").symlink_to("empty")
        self.fleet.run_lockstep("pack", packed)
        self.start_rollout("T2", name=packed.name)
        self.assert_fetched_once("T2", packed)

        without_manifest = self.create_tree(2)
        self.fleet.run_lockstep("rollout", DATASET, "--version", "T3",
                                "--from", f"a={without_manifest}")
        self.assert_fetched_once("T3", without_manifest)

    def test_a_single_file(self):
        self.deploy_peers(3, max_fetching=1)
        file = self.origin.root / "single" / "model.bin"
        file.parent.mkdir(parents=True)
        file.write_bytes(make_bytes(900_000))
        self.fleet.run_lockstep("pack", file)
        self.start_rollout("T2", name="single/model.bin")
        file.with_name("model.bin.lockstep").unlink()
        self.assert_fetched_once("T2", file.parent)

    def test_archives_also_reach_a_joiner_without_the_origin(self):
        self.deploy_peers(3, max_fetching=1)
        for version, archive_format in (("T2", "gztar"), ("T3", "zip")):
            source = self.create_tree(version)
            archive = shutil.make_archive(str(source), archive_format, source)
            self.fleet.run_lockstep("pack", archive)
            self.start_rollout(version, name=archive.rsplit("/", 1)[1])
            self.assert_fetched_once(version, source)
        expected_tree = describe_tree(source)
        self.remove_origin()
        self.start_node("a4")
        self.assert_delivered("T3", expected_tree, ["a4"])


class OriginGone(PeerFleetTest):
    def test_a_joiner_and_its_rollback_fetch_from_restarted_peers(self):
        self.deploy_peers(2)
        old_tree = describe_tree(self.publish("T2", {"large": LARGE_FILE}))
        self.start_rollout("T2")
        new_tree = describe_tree(self.publish("T3", {"large": LARGE_FILE + b"appended"}))
        self.start_rollout("T3")
        self.remove_origin()
        for node in self.nodes:
            self.stop_node(node)
            self.start_node(node)
            self.fleet.wait_for_log(get_agent_name(node), "joined", count=2)
        self.wait_for_state("steady")

        self.start_node("a3")
        self.assert_delivered("T3", new_tree, ["a3"])
        self.wait_until(lambda: self.get_nodes()["a3"]["serving"], "a3 serves")
        self.fleet.run_lockstep("rollback", DATASET)
        self.assert_delivered("T2", old_tree, ["a3"])
        fetched = self.get_fetched_bytes("a3")
        self.assertEqual(fetched["origin"], 0)
        self.assertLess(fetched["peers"], len(LARGE_FILE) + MAX_OVERHEAD_BYTES)

    def test_versions_that_differ_only_in_their_modes_are_told_apart(self):
        self.deploy_peers(1)
        for version, mode in (("T2", 0o644), ("T3", 0o755)):
            source = self.publish(version, {"file": b"same"})
            (source / "file").chmod(mode)
            self.fleet.run_lockstep("pack", source)
            self.start_rollout(version)
        expected_tree = describe_tree(source)
        self.remove_origin()
        self.start_node("a2")
        self.assert_delivered("T3", expected_tree, ["a2"])

    def test_a_fetch_that_retries_the_origin_changes_to_a_returning_holder(self):
        self.deploy_peers(1)
        expected_tree = describe_tree(self.publish("T2", {"file": make_bytes(MIB)}))
        self.start_rollout("T2")
        self.stop_node("a1")
        self.origin.override_response = lambda path, request, body: (503, {}, b"")
        self.start_node("a2")
        self.fleet.wait_for_log(get_agent_name("a2"), "status 503")
        self.start_node("a1")
        self.assert_delivered("T2", expected_tree, ["a2"])


class Faults(StalledTransferTest):
    def test_the_reader_of_the_origin_and_another_peer_die(self):
        self.deploy_peers(5, max_fetching=1, absent_grace="1s")
        self.start_stalled_rollout()
        chain = self.get_chain()
        for node in (chain[0], chain[2]):
            self.fleet.kill(get_agent_name(node))
            self.nodes.remove(node)
        self.release.set()
        self.assert_delivered("T2", self.expected_tree)
        readers = [node for node in self.nodes if self.get_fetched_bytes(node)["origin"] > MIB]
        self.assertEqual(readers, [chain[1]])

    def test_the_next_node_takes_over_if_the_first_cannot_reach_the_origin(self):
        self.deploy_peers(1)
        self.stop_node("a1")
        unreachable_proxy = f"http_proxy=http://{HOST}:{self.fleet.reserve_port()}"
        self.fleet.start_agent("a1", "--service", "a", "--stall-timeout", "1s", "--peer-address",
                               f"{HOST}:{self.fleet.reserve_port()}",
                               launcher=["env", "no_proxy=", "NO_PROXY=", unreachable_proxy])
        expected_tree = describe_tree(self.publish("T2", {"file": make_bytes(MIB)}))
        self.start_rollout("T2", "--detach")
        self.fleet.wait_for_log(get_agent_name("a1"), "trying again")
        self.start_node("a2")
        self.assert_delivered("T2", expected_tree, ["a2", "a1"])

    def test_a_peer_freezes(self):
        self.deploy_peers(3, "--session-timeout", "40s", max_fetching=1)
        self.start_stalled_rollout()
        _, frozen, last = self.get_chain()
        self.fleet.send_signal(get_agent_name(frozen), signal.SIGSTOP)
        self.release.set()
        self.assert_delivered("T2", self.expected_tree, [last])
        self.assertEqual(self.get_fetched_bytes(last)["origin"], 0)
        self.assertNotEqual(self.get_nodes()[frozen]["state"], "absent")
        self.fleet.send_signal(get_agent_name(frozen), signal.SIGCONT)
        self.assert_delivered("T2", self.expected_tree)

    def test_only_the_peer_with_wrong_bytes_is_excluded(self):
        self.deploy_peers(1)
        expected_tree = describe_tree(self.publish("T2", {"large": LARGE_FILE}))
        self.start_rollout("T2")
        self.stop_node("a1")
        with (self.get_version_path("a1", "T2") / "large").open("r+b") as file:
            file.seek(2 * PIECE_BYTES + 100)
            file.write(b"wrong")
        # The limit keeps the first joiner from finishing before the others have started.
        self.start_node("a1", "--max-upload-bandwidth", "12MB/s")
        self.fleet.wait_for_log(get_agent_name("a1"), "joined", count=2)
        self.withheld_offset = 0
        joiners = ["a2", "a3", "a4"]
        for node in joiners:
            self.start_node(node)

        def read_logs():
            return "".join(map(self.read_agent_log, joiners))

        self.wait_until(lambda: "sent wrong bytes" in read_logs(), "a joiner excludes a peer")
        self.release.set()
        self.assert_delivered("T2", expected_tree, joiners)
        for line in read_logs().splitlines():
            if "sent wrong bytes" in line:
                self.assertIn(f"{HOST}:{self.peer_ports['a1']} ", line)

    def test_an_altered_origin_fails_the_rollout_and_reaches_no_node(self):
        self.deploy_peers(3)
        source = self.publish("T2", {"large": LARGE_FILE})
        (source / "large").write_bytes(b"wrong" + LARGE_FILE[5:])
        self.assert_exits(1, "has been altered since it was published", "rollout", DATASET,
                          "--version", "T2", "--from", f"a={self.origin.url}/T2")
        for node in self.nodes:
            self.assertFalse(self.get_version_path(node, "T2").exists())
            self.assertNotIn("sent wrong bytes", self.read_agent_log(node))


class Limits(PeerFleetTest):
    def test_a_node_leaves_a_peer_whose_uploads_are_limited(self):
        self.deploy_peers(1, "--max-upload-bandwidth", "20kB/s")
        expected_tree = describe_tree(self.publish("T2", {"large": LARGE_FILE}))
        self.start_rollout("T2")
        self.start_node("a2")
        self.assert_delivered("T2", expected_tree, ["a2"])
        self.assertTrue(0 < self.get_fetched_bytes("a2")["peers"] < 2 * MIB)

    def test_max_bandwidth_limits_downloads_from_peers(self):
        self.deploy_peers(1)
        self.publish("T2", {"large": LARGE_FILE})
        self.start_rollout("T2")
        self.remove_origin()
        self.start_node("a2", "--max-bandwidth", "100kB/s")
        self.fleet.wait_for_agents()
        self.wait_until(lambda: (self.get_nodes()["a2"]["fetch"] or {}).get("bytes_done"),
                        "a2 reports its progress")
        self.assertLess(self.get_nodes()["a2"]["fetch"]["bytes_per_second"], 500_000)
