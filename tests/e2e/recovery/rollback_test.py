"""A rollback selects different content that nodes can fetch, and no canary skips its check."""

import concurrent.futures
import json
import os
import shutil
import signal
import time

from data_fleet import DataFleetTest
from fleet import DATASET

FAIL_ON_BAD_CONTENT = ("--reload", '! grep -q bad "$LOCKSTEP_DATA_PATH/content"')


class Rollback(DataFleetTest):
    def roll_out_until_t1_is_removed(self, nodes):
        for version in ("T2", "T3", "T4"):
            self.roll_out(version)
        self.wait_until(lambda: all(
            sorted(os.listdir(self.directory / node / DATASET / "versions")) == ["T3", "T4"]
            for node in nodes), "retention has removed the others")

    def test_a_rollback_to_unavailable_data_changes_nothing(self):
        nodes = ["a1", "a2", "b1"]
        self.deploy(nodes, *FAIL_ON_BAD_CONTENT)
        self.roll_out_until_t1_is_removed(nodes)
        shutil.rmtree(self.directory / "sources/T1/b")
        self.assert_exits(1, "cannot fetch T1", "rollback", DATASET, "--to", "T1")
        self.wait_for_state("steady")
        status = self.get_status()
        self.assertEqual((status["stable"], status["pinned"]), ("T4", None))
        self.assertIn("the rollback to T1 failed", self.fleet.run_lockstep("status"))

        self.assert_exits(1, "T4 is live", "rollout", DATASET, "--from", self.create_source("bad"))
        self.assert_exits(0, "T4 is live", "rollback", DATASET)
        self.assert_exits(0, "T3 is live", "rollback", DATASET)

    def test_a_partial_rollback_does_not_change_the_stable_version(self):
        self.deploy(["a1", "a2", "a3"], min_capacity="60%")
        self.roll_out_until_t1_is_removed(["a1", "a2", "a3"])
        shutil.move(self.directory / "sources/T1/a",
                    self.directory / "a1" / DATASET / "versions/T1")
        self.assert_exits(1, "stopped on the way to T1", "rollback", DATASET, "--to", "T1")
        self.assertEqual([self.read_content("a1"), self.get_status()["stable"]], ["T1", "T4"])
        self.assert_exits(0, "T4 is live", "rollback", DATASET, "--to", "T4")

    def test_a_rollback_accepts_a_source_that_has_moved(self):
        self.deploy(["a1"])
        self.roll_out_until_t1_is_removed(["a1"])
        backup = (self.directory / "sources/T1").rename(self.directory / "backup")
        arguments = ["rollback", DATASET, "--to", "T1"]
        self.assert_exits(1, f"lockstep rollback {DATASET} --to T1 --from SOURCE", *arguments)
        self.assert_exits(2, "other content", *arguments, "--from", self.directory / "sources/T2")
        self.assert_exits(0, "T1 is live", *arguments, "--from", backup)

    def test_a_failed_rollback_that_interrupted_a_rollout_keeps_its_pin(self):
        self.deploy(["a1"], "--verify", '[ "$LOCKSTEP_VERSION" != T5 ] || sleep 600')
        self.roll_out_until_t1_is_removed(["a1"])
        shutil.rmtree(self.directory / "sources/T1")
        self.roll_out("T5", "--detach")
        self.wait_for_state("rolling out")
        self.assert_exits(1, "is T4, and the dataset is pinned", "rollback", DATASET, "--to", "T1")

    def test_status_does_not_report_a_running_rollback_as_finished(self):
        block_file = self.directory / "block"
        self.deploy(["a1", "a2"], "--verify", f"while [ -e {block_file} ]; do sleep 0.05; done",
                    steps=[{"to": 1, "hold": "manual"}])
        self.roll_out("T2", "--detach")
        self.wait_for_state("holding")
        block_file.touch()
        self.fleet.run_lockstep("rollback", DATASET, "--detach")
        self.wait_for_state("rolling back")
        self.assertIn("still served by a/a", self.fleet.run_lockstep("status"))
        self.assertNotIn("rolled back", self.fleet.run_lockstep("status", "--json"))
        block_file.unlink()
        self.wait_for_state("steady")
        self.assertIn("T2 was rolled back", self.fleet.run_lockstep("status"))

    def test_a_plain_rollback_skips_identical_content(self):
        self.deploy(["a1"])
        self.roll_out("T2", content="regression")
        self.roll_out("T3", content="regression")
        self.fleet.run_lockstep("rollout", DATASET, "--version", "T4")
        self.wait_until(lambda: not (self.directory / "a1" / DATASET / "versions/T2").exists(),
                        "retention has run")
        shutil.rmtree(self.directory / "sources")
        self.assert_exits(0, "T1 is live", "rollback", DATASET)

    def test_versions_without_data_are_not_skipped(self):
        self.fleet.start_dev_coordinator({"services": {"a": {}}, "min_capacity": "0%"})
        self.start_node("a1")
        for version in ("T1", "T2", "T3"):
            self.fleet.run_lockstep("rollout", DATASET, "--version", version)
        self.assert_exits(0, "T2 is live", "rollback", DATASET)

    def test_changed_files_get_newer_modification_times(self):
        def get_modification_times():
            return [(self.fleet.get_current_link("a1") / name).stat().st_mtime_ns
                    for name in (".", "content", "shared")]

        self.deploy(["a1"])
        for version in ("T2", "T3"):
            (self.create_source(version) / "a/shared").write_text("unchanged")
            self.roll_out(version)
        # Simulates a clock that was set back after the rollout.
        os.utime(self.fleet.get_current_link("a1") / "content", (time.time() + 3600,) * 2)
        before = get_modification_times()
        self.fleet.run_lockstep("rollback", DATASET)
        after = get_modification_times()
        self.assertEqual([new > old for old, new in zip(before, after)], [True, True, False])

    def test_concurrent_commands_choose_different_labels(self):
        self.deploy(["a1"])
        self.fleet.run_lockstep("pause", DATASET)
        sources = [self.create_source(f"source-{index}") for index in range(6)]
        with concurrent.futures.ThreadPoolExecutor(len(sources)) as pool:
            list(pool.map(lambda source: self.fleet.run_lockstep(
                "rollout", DATASET, "--from", source, "--detach"), sources))
        history = json.dumps(json.loads(self.fleet.run_lockstep("history", DATASET, "--json")))
        self.assertEqual(history.count("asked for the rollout of 2"), len(sources))
        self.assertEqual(history.count("was asked for later"), len(sources) - 1)


class Canaries(DataFleetTest):
    def replace_coordinator(self, old_name, new_name, *flags):
        self.fleet.start_coordinator(new_name, *flags)
        self.fleet.wait_for_log(new_name, "connected to ZooKeeper")
        if old_name:
            self.fleet.send_signal(old_name, signal.SIGTERM)
            self.fleet.reap(old_name)
            self.fleet.wait_for_log(new_name, "leading")

    def wait_for_missing_check(self):
        self.wait_until(lambda: "no_check" in [hold["rule"] for hold in self.get_status()["holds"]],
                        "the hold waits for a check")

    def test_a_leader_without_a_check_passes_no_canary(self):
        self.fleet.start_zookeeper()
        self.services = {"a": {}}
        self.fleet.apply_spec({"services": self.services, "steps": [{"to": 1, "hold": "0s"}]})
        self.replace_coordinator(None, "first")
        for node in ("a1", "a2"):
            self.start_node(node)
        self.fleet.wait_for_agents()
        self.roll_out("T1")

        self.replace_coordinator(None, "checking", "--check", "true")
        self.wait_until(lambda: "1 standing by" in self.fleet.run_lockstep("status"),
                        "the second coordinator is a standby")
        self.roll_out("T2", "--detach")
        self.wait_for_missing_check()
        self.fleet.send_signal("first", signal.SIGTERM)
        self.fleet.reap("first")
        self.wait_for_state("steady")

        self.replace_coordinator("checking", "third")
        self.roll_out("T3", "--detach")
        self.wait_for_missing_check()
        self.assertEqual(self.get_status()["stable"], "T2")
        self.replace_coordinator("third", "fourth", "--no-check")
        self.wait_for_state("steady")
        self.assertEqual(self.get_status()["stable"], "T3")
