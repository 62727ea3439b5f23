"""`apply` refuses the first dataset of an unprotected tree on a non-loopback ensemble.

The module moves its process into private user, network and mount namespaces. Every address is on
that network namespace's loopback device, and host names resolve only through HOSTS.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from build_paths import PROGRAMS_DIR
from fleet import DATASET, TIMEOUT_SECONDS, is_listening, run_fleet
from process_test_case import ProcessTestCase

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x00020000, 0x10000000, 0x40000000
IPV4_ADDRESS = "192.0.2.1"
IPV6_ADDRESS = "fd00::1"
PORT = 2181
HOSTS = f"""
127.0.0.1 localhost {os.uname().nodename}
::1 localhost
127.0.1.1 local.test mixed.test
{IPV4_ADDRESS} remote.test mixed.test
"""
SPEC = {"services": {"a": {}}, "min_capacity": "0%"}


def setUpModule():
    id_maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1",
               "gid_map": f"0 {os.getegid()} 1"}
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "unshare(NEWUSER | NEWNET | NEWNS) failed")
    for name, text in id_maps.items():
        Path("/proc/self", name).write_text(text)
    subprocess.run(["ip", "-batch", "-"], check=True, text=True, input=(
        f"link set lo up\naddress add {IPV4_ADDRESS}/32 dev lo\n"
        f"address add {IPV6_ADDRESS}/128 dev lo nodad\n"))
    os.environ["RESOLV_MULTI"] = "on"  # Otherwise glibc returns only the first address of a name.
    for path, text in {"/etc/hosts": HOSTS, "/etc/nsswitch.conf": "hosts: files\n"}.items():
        with tempfile.NamedTemporaryFile("w", buffering=1) as file:
            file.write(text)
            subprocess.run(["mount", "--bind", file.name, path], check=True)


class SafeDefaults(ProcessTestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.enterContext(contextlib.chdir(self.fleet.directory))
        self.fleet.start_zookeeper()
        self.fleet.wait_for_log("zookeeper", "leading")
        # `serve --dev` listens only on 127.0.0.1, so HAProxy forwards the other addresses to it.
        Path("proxy.cfg").write_text(
            f"listen zookeeper\n bind :::{PORT} v4v6\n maxconn 100\n"
            f" server zookeeper {self.fleet.zookeeper_address}\n")
        self.fleet.start("proxy", shutil.which("haproxy") or "/usr/sbin/haproxy", "-f", "proxy.cfg")
        self.fleet.wait_until(lambda: is_listening(PORT), "the proxy listens")
        self.fleet.zookeeper_address = f"{IPV4_ADDRESS}:{PORT}/fleet"
        Path("spec.json").write_text(json.dumps({"dataset": DATASET, **SPEC}))

    def assert_created(self, *flags):
        self.assertIn("created", self.fleet.run_lockstep("apply", "spec.json", *flags))

    def assert_refused(self, expected_error, *flags):
        """Checks that `apply` exits 2 and changes no znode. Returns its standard error."""
        tree_command = ("tree", "/", "--zk", f"127.0.0.1:{PORT}")
        tree = self.fleet.run_lockstep(*tree_command)
        result = self.fleet.try_lockstep("apply", "spec.json", *flags)
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn(expected_error, result.stderr)
        self.assertEqual(self.fleet.run_lockstep(*tree_command), tree)
        return result.stderr

    def assert_commands_protect_tree(self, commands, address):
        environment = {"PATH": f"{PROGRAMS_DIR}:{os.environ['PATH']}"}
        subprocess.run(["sh", "-ec", "\n".join(commands)], env=environment, check=True,
                       stdout=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
        self.assert_created("--zk", address, "--zk-auth-file", "keys/operator.json")
        self.assertIn("are protected", self.fleet.try_lockstep("status", "--zk", address).stderr)

    def start_coordinator(self):
        self.fleet.start_coordinator("coordinator")
        self.fleet.wait_for_log("coordinator", "leading")

    def test_only_an_ensemble_that_is_entirely_on_loopback_is_exempt(self):
        for servers, expected_error in {
            IPV4_ADDRESS: f"{IPV4_ADDRESS} is not a loopback address",
            f"[{IPV6_ADDRESS}]": f"{IPV6_ADDRESS} is not a loopback address",
            f"[::ffff:{IPV4_ADDRESS}]": f"{IPV4_ADDRESS} is not a loopback address",
            f"127.0.0.1,{IPV4_ADDRESS}": f"{IPV4_ADDRESS} is not a loopback address",
            "remote.test/fleet": "remote.test is not a loopback address",
            "mixed.test": "mixed.test is not a loopback address",
            "localhost,unknown.test": "unknown.test does not resolve",
        }.items():
            with self.subTest(servers):
                self.assert_refused(expected_error, "--zk", servers)
        for index, servers in enumerate(
                ["127.0.0.2", "[::1]", "[::ffff:127.0.0.1]", "localhost", "local.test,[::1]"]):
            with self.subTest(servers):
                self.assert_created("--zk", f"{servers}/chroot{index}")
        self.assert_refused("--insecure")  # The datasets of other chroots do not count.

    def test_the_printed_commands_protect_an_empty_tree(self):
        address = f"[{IPV6_ADDRESS}]:{PORT}, {IPV4_ADDRESS}/nested/chroot"
        error = self.assert_refused("--insecure", "--zk", address)
        self.assert_commands_protect_tree(re.findall(r"^  (lockstep .*)", error, re.M), address)

    def test_the_printed_commands_protect_the_roots_that_a_coordinator_created(self):
        self.start_coordinator()
        error = self.assert_refused("--insecure")
        self.assert_commands_protect_tree(re.findall(r"^  (lockstep .*)", error, re.M),
                                          self.fleet.zookeeper_address)
        self.assertEqual(self.fleet.reap("coordinator"), 2)

    def test_an_operator_file_does_not_exempt_open_roots(self):
        self.start_coordinator()
        self.fleet.run_lockstep("access", "create", "keys")
        self.assert_refused("open to all", "--zk-auth-file", "keys/operator.json", "--insecure")
        error = self.assert_refused("open to all", "--zk-auth-file", "keys/operator.json")
        self.assert_commands_protect_tree(re.findall("`(.*)`", error), self.fleet.zookeeper_address)

    def test_an_operator_file_creates_a_protected_tree(self):
        self.assert_commands_protect_tree(["lockstep access create keys"],
                                          self.fleet.zookeeper_address)

    def test_an_open_tree_with_a_dataset_needs_no_flag(self):
        self.assert_created("--insecure")
        self.fleet.apply_spec({**SPEC, "on_failure": "pause"})
        self.fleet.apply_spec({"dataset": "second", "services": {"b": {}}})
        datasets = json.loads(self.fleet.run_lockstep("status", "--json"))["datasets"]
        self.assertEqual(len(datasets), 2)

    def test_a_fleet_without_passwords_recovers_from_a_wipe(self):
        Path("source").mkdir()
        Path("source/data").write_text("T1")
        rollout_command = ("rollout", DATASET, "--version", "T1", "--from", "a=source")
        self.fleet.start_coordinator("coordinator", "--session-timeout", "2s")
        self.assert_created("--insecure")
        self.fleet.start_agent("a1", "--service", "a", "--session-timeout", "2s")
        self.fleet.wait_for_agents()
        self.fleet.run_lockstep(*rollout_command)

        self.fleet.send_signal("zookeeper", signal.SIGTERM)
        self.fleet.reap("zookeeper")
        shutil.rmtree("zookeeper")
        self.fleet.restart("zookeeper")
        self.fleet.wait_for_log("coordinator", "leading", count=2)
        self.fleet.wait_for_log("zookeeper", "leading", count=2)
        self.fleet.wait_for_log("a1-agent", "connected to ZooKeeper", count=2)

        self.assert_refused("--insecure")
        self.assert_created("--insecure")
        self.fleet.wait_until(lambda: self.fleet.get_dataset_status()["state"] == "restored",
                              "the dataset is held as restored")
        self.fleet.run_lockstep(*rollout_command)
        self.assertEqual(self.fleet.get_dataset_status()["state"], "steady")
