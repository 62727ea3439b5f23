"""Recovery after a node is renamed, or its data directory is copied, deleted or corrupted."""

import os
import shutil
import signal
import subprocess
import sys
import unittest
from pathlib import Path

from data_fleet import DataFleetTest
from fleet import DATASET, HOST, get_agent_name, send_http_request, is_listening

NOBODY_ID = 65534


class Identity(DataFleetTest):
    def create_foreign_data_directory(self, version, content):
        """Creates the data directory a9 from a node of another fleet, with a later rollout."""
        original_address = self.fleet.zookeeper_address
        self.fleet.zookeeper_address += f"/{version}-{content}"
        self.fleet.apply_spec(self.spec)
        self.fleet.start_coordinator(f"coordinator-{version}-{content}")
        self.start_node("a9")
        source = self.create_source("staging", content)
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source)
        self.stop_node("a9")
        self.fleet.zookeeper_address = original_address

    def test_a_directory_from_another_fleet_gets_this_fleets_data(self):
        reload_log = self.directory / "reloads"
        self.deploy(["a1"])
        for version, content, reload_count in (("T1", "other", 1), ("T7", "T7", 1),
                                               ("T1", "T1", 0)):
            with self.subTest(version=version, content=content):
                self.create_foreign_data_directory(version, content)
                reload_log.write_text("")
                self.start_node("a9", "--reload", f"echo >>{reload_log}")
                self.wait_until_serving("a9", "T1")
                self.assertEqual(self.get_status()["state"], "steady")
                self.assertEqual(len(reload_log.read_text()), reload_count)
                self.stop_node("a9")
                self.fleet.run_lockstep("node", "remove", "a/a9")
                shutil.rmtree(self.directory / "a9")

    def wipe_zookeeper(self):
        self.fleet.zookeeper_address += "/wiped"
        self.fleet.start_coordinator("second-coordinator")
        self.fleet.apply_spec(self.spec)

    def test_a_wiped_zookeeper_allows_a_drain_and_refuses_an_empty_source(self):
        self.deploy(["a1", "a2"])
        empty_source = self.directory / "empty"
        (empty_source / "a").mkdir(parents=True)
        for node in ("a1", "a2"):
            self.stop_node(node)
        self.wipe_zookeeper()
        # No node has reconnected, so the command cannot know that they have files.
        self.fleet.run_lockstep("rollout", DATASET, "--version", "T2", "--from", empty_source,
                                "--detach")
        for node in ("a1", "a2"):
            self.fleet.restart(get_agent_name(node))
        self.fleet.wait_for_agents()
        self.wait_for_state("restored")
        self.assert_exits(2, "has no files", "rollout", DATASET, "--from", empty_source)

        self.assert_exits(0, "a/a1 is drained", "node", "drain", "a/a1")
        self.assertEqual([node["serving"] for node in self.get_nodes().values()], [False, True])
        self.assertEqual([self.read_content("a1"), self.read_content("a2")], ["T1", "T1"])

    def test_a_renamed_node_replaces_its_record_and_a_copy_does_not(self):
        self.deploy(["a1", "a2", "a3"])
        self.fleet.run_lockstep("node", "drain", "a/a2")
        for node in ("a2", "a3"):
            self.stop_node(node)
        shutil.copytree(self.directory / "a3", self.directory / "a-copy", symlinks=True,
                        ignore=shutil.ignore_patterns("*.sock"))
        self.start_node("a-copy")
        self.wait_until_serving("a-copy", "T1")
        (self.directory / "a2").rename(self.directory / "a-renamed")
        self.start_node("a-renamed")
        self.wait_until(lambda: "a2" not in self.get_nodes(), "the old name has gone")
        nodes = self.get_nodes()
        self.assertCountEqual(nodes, ["a1", "a3", "a-copy", "a-renamed"])
        self.assertEqual(nodes["a-renamed"]["state"], "drained")
        self.assertIn("a/a2 is now a/a-renamed", self.fleet.run_lockstep("history", DATASET))


class DeletedData(DataFleetTest):
    def deploy_with_sidecar(self):
        backend_port, self.gate_port = self.fleet.reserve_port(), self.fleet.reserve_port()
        self.fleet.start("service", sys.executable, "-m", "http.server", "--bind", HOST,
                         "--directory", self.fleet.get_current_link("a1"), backend_port)
        self.wait_until(lambda: is_listening(backend_port), "the service listens")
        self.reload_log = self.directory / "reloads"
        self.deploy(["a1"], "--address", f"{HOST}:{self.gate_port}", "--backend", backend_port,
                    "--reload", f"echo >>{self.reload_log}", "--settle-time", "0")

    def wait_for_response(self, content):
        def is_served():
            try:
                return send_http_request(self.gate_port, "/content")[:2] == (200, content)
            except OSError:
                return False

        self.wait_until_serving("a1", content)
        self.wait_until(is_served, f"the gate serves {content}")

    def test_a_running_agent_restores_deleted_data_without_a_reload(self):
        self.deploy_with_sidecar()
        for path in (f"a1/{DATASET}/current", f"a1/{DATASET}/versions", "a1"):
            with self.subTest(path):
                subprocess.run(["rm", "-rf", self.directory / path], check=False)
                self.wait_for_response("T1")
        self.assertEqual(len(self.reload_log.read_text()), 1)
        self.roll_out("T2")
        self.wait_for_response("T2")
        self.fleet.kill(get_agent_name("a1"))
        self.fleet.restart(get_agent_name("a1"))
        self.roll_out("T3")
        self.wait_for_response("T3")

    def test_a_new_agent_waits_for_the_old_session_and_stops_the_old_haproxy(self):
        self.deploy_with_sidecar()
        self.fleet.kill(get_agent_name("a1"))
        shutil.rmtree(self.directory / "a1")
        self.fleet.restart(get_agent_name("a1"))
        self.wait_for_response("T1")
        self.assertIn("whose directory was deleted",
                      self.fleet.read_log(get_agent_name("a1")))

    def test_a_renamed_directory_releases_its_ports(self):
        self.deploy_with_sidecar()
        self.stop_node("a1")
        (self.directory / "a1").rename(self.directory / "a1.old")
        self.fleet.restart(get_agent_name("a1"))
        self.wait_for_response("T1")

    def test_a_node_restores_its_old_version_during_a_canary_hold(self):
        self.deploy(["a1", "a2", "a3"], steps=[{"to": 1, "hold": "manual"}])
        self.roll_out("T2", "--detach")
        self.wait_for_state("holding")
        node = next(node for node in ("a1", "a2") if self.read_content(node) == "T1")
        subprocess.run(["rm", "-rf", self.directory / node / DATASET], check=False)
        self.wait_until_serving(node, "T1")
        self.fleet.run_lockstep("resume", DATASET)
        self.wait_until_serving(node, "T2")

    def test_a_joining_node_retries_a_failed_fetch(self):
        self.deploy(["a1"], max_fetching=1)
        (self.directory / "sources").rename(self.directory / "unmounted")
        self.start_node("a2")
        self.wait_until(lambda: self.get_nodes().get("a2", {}).get("state") == "failed", "a2 fails")
        (self.directory / "unmounted").rename(self.directory / "sources")
        self.wait_until_serving("a2", "T1")


class CorruptData(DataFleetTest):
    @staticmethod
    def corrupt_keeping_metadata(path):
        """Keeps the size and the modification time."""
        before = path.stat()
        path.write_text("X" * before.st_size)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def test_a_staged_version_that_has_changed_is_fetched_again(self):
        reload_log = self.directory / "loads"
        nodes = ["a1", "a2", "a3", "a4"]
        self.deploy(nodes, "--reload",
                    f'echo "$(cat "$LOCKSTEP_DATA_PATH/content")" >>{reload_log}',
                    steps=[{"to": 1, "hold": "manual"}])
        self.roll_out("T2", "--detach")
        self.wait_for_state("holding")
        self.wait_until(lambda: all(node["state"] == "serving"
                                    for node in self.get_nodes().values()), "all have fetched T2")
        staged_directories = [self.directory / node / DATASET / "versions/T2" for node in nodes
                              if self.read_content(node) == "T1"]
        self.corrupt_keeping_metadata(staged_directories[0] / "content")
        (staged_directories[1] / "content").unlink()
        shutil.rmtree(staged_directories[2])
        self.fleet.run_lockstep("resume", DATASET)
        self.wait_for_state("steady")
        self.assertEqual(reload_log.read_text().splitlines(), ["T1"] * 4 + ["T2"] * 4)

    def test_a_verify_hook_that_alters_the_data_fails_the_node(self):
        self.deploy(["a1"], "--verify",
                    '[ "$LOCKSTEP_VERSION" = T1 ] || echo >>"$LOCKSTEP_DATA_PATH/content"')
        self.assert_exits(1, "must not alter its files", "rollout", DATASET, "--version", "T2",
                          "--from", self.create_source("T2"))
        self.assertEqual(self.read_content("a1"), "T1")

    def test_retry_repairs_the_served_version(self):
        reload_log = self.directory / "reloads"
        self.deploy(["a1"], "--reload", f"echo >>{reload_log}")
        (self.fleet.get_current_link("a1") / "cache").write_text("the service's own")
        self.fleet.run_lockstep("node", "retry", "a/a1")
        self.fleet.wait_for_log(get_agent_name("a1"), "T1 is intact")
        self.assertEqual(len(reload_log.read_text()), 1)

        self.corrupt_keeping_metadata(self.fleet.get_current_link("a1") / "content")
        self.fleet.run_lockstep("node", "retry", "a/a1")
        self.wait_until(lambda: len(reload_log.read_text()) == 2, "the service has reloaded")
        self.wait_until_serving("a1", "T1")

    def test_retry_repairs_data_from_a_fetch_hook(self):
        self.fleet.start_dev_coordinator({"services": {"a": {}}, "min_capacity": "0%"})
        self.start_node("a1", "--fetch", 'printf T1 >"$LOCKSTEP_DATA_PATH/content"')
        self.fleet.run_lockstep("rollout", DATASET, "--version", "T1")
        self.corrupt_keeping_metadata(self.fleet.get_current_link("a1") / "content")
        self.fleet.run_lockstep("node", "retry", "a/a1")
        self.wait_until_serving("a1", "T1")


class OtherProcesses(DataFleetTest):
    @unittest.skipUnless(os.geteuid() == 0, "running as a second user requires root")
    def test_files_of_another_user_block_neither_rollback_nor_retention(self):
        self.services = {"a": {}}
        self.fleet.start_dev_coordinator({"services": self.services, "min_capacity": "0%"})
        self.directory.chmod(0o755)
        agent_path = shutil.copy(self.fleet.get_program_path("lockstep-agent"), self.directory)
        (self.directory / "a1").mkdir()
        os.chown(self.directory / "a1", NOBODY_ID, NOBODY_ID)
        self.fleet.start(get_agent_name("a1"), "setpriv", f"--reuid={NOBODY_ID}",
                         f"--regid={NOBODY_ID}", "--clear-groups", agent_path, "--dataset", DATASET,
                         "--service", "a", "--node", "a1", "--data-dir", self.directory / "a1")
        for version in ("T1", "T2", "T3", "T4", "T5"):
            self.roll_out(version)
            cache_directory = self.fleet.get_current_link("a1") / "__pycache__"
            cache_directory.mkdir(mode=0o700)
            (cache_directory / "module.pyc").touch()
        shutil.rmtree(self.directory / "sources")
        self.assert_exits(0, "T4 is live", "rollback", DATASET)
        self.wait_until(lambda: len(list(self.directory.glob(f"a1/{DATASET}/versions/*"))) == 2,
                        "retention has removed the old versions")
        self.assertEqual(list(self.directory.glob(f"a1/{DATASET}/trash/**/content")), [])

    def test_a_new_agent_does_not_kill_children_of_a_finished_hook(self):
        pid_file = self.directory / "service.pid"
        self.deploy(["a1"], "--undrain", "true")
        self.stop_node("a1")

        # As under an init that is slow to reap: the shell is a zombie, and its group still runs.
        hook_pid_file = self.directory / "a1" / DATASET / "hooks/undrain.pid"
        shell = subprocess.Popen(
            ["sh", "-c", f"cat /proc/$$/stat /proc/sys/kernel/random/boot_id >{hook_pid_file}; "
             f"sleep 600 & echo $! >{pid_file}"], start_new_session=True)
        self.addCleanup(shell.wait)
        self.addCleanup(os.killpg, shell.pid, signal.SIGKILL)
        os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
        self.fleet.restart(get_agent_name("a1"))
        self.wait_until_serving("a1", "T1")
        self.assertIn("(sleep) S", Path(f"/proc/{int(pid_file.read_text())}/stat").read_text())
