"""A mesh that starts on the released programs, and the steps that upgrade it."""

import contextlib
import json
import signal
from pathlib import Path

from build_paths import PROGRAMS_DIR, RELEASED_PROGRAMS_DIR
from fleet import DATASET, HOST, get_agent_name, run_fleet
from mesh import GATEWAY, Layer, Mesh
from process_test_case import ProcessTestCase

TWO_LAYERS = [Layer("a", 2), Layer("b", 2)]
ONE_LAYER = [Layer("a", 3)]
COORDINATORS = ["coordinator-1", "coordinator-2"]


def is_running(pid):
    """False for a zombie too, whose command line is empty."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


class ReleasedFleetTest(ProcessTestCase):
    def start_released_fleet(self, layers, spec=None, protocol="http", gate_host=HOST):
        """Returns once the gateway serves T0. Queue order gets no coordinator."""
        self.assertTrue((RELEASED_PROGRAMS_DIR / "lockstep").exists(),
                        f"{RELEASED_PROGRAMS_DIR} is missing; run scripts/upgrade-test to build it")
        self.fleet = self.enterContext(run_fleet(RELEASED_PROGRAMS_DIR))
        self.mesh = Mesh(self.fleet, layers, protocol, gate_host, reconnect=True)
        self.agents = [*self.mesh.nodes, GATEWAY]
        # Long enough that these timeouts never expire, even on a busy machine.
        self.spec = {"services": self.mesh.service_specs, "withdraw_timeout": "5m",
                     "absent_grace": "5m", **(spec or {})}
        self.coordinators = [] if self.spec.get("order") == "queue" else COORDINATORS
        self.fleet.start_zookeeper()
        for name in self.coordinators:
            self.fleet.start_coordinator(name)
        self.fleet.apply_spec(self.spec)
        self.mesh.start_nodes({}, {})

    def run_json_command(self, command):
        return json.loads(self.fleet.run_lockstep(command, DATASET, "--json"))

    def get_status(self):
        return self.run_json_command("status")["datasets"][0]

    def get_node_status(self, node):
        return next(entry for service in self.get_status()["services"]
                    for entry in service["nodes"] if entry["name"] == node)

    def wait_for_state(self, expected):
        self.fleet.wait_until(lambda: self.get_status()["state"] == expected,
                              f"the dataset's state is {expected}", poll_seconds=0.05)

    def wait_for_coordinators(self):
        self.fleet.wait_until(
            lambda: len(self.run_json_command("status")["coordinators"]) == len(self.coordinators),
            "every coordinator is in the election")

    def count_log_lines(self, name, text):
        return self.fleet.read_log(name).count(text)

    def stop_process(self, name, signal_number=signal.SIGTERM):
        self.fleet.send_signal(name, signal_number)
        self.assertEqual(self.fleet.reap(name), 0, self.fleet.read_log(name))

    def upgrade_coordinator(self, name):
        self.stop_process(name)
        self.fleet.restart_with_programs(name, PROGRAMS_DIR)
        self.wait_for_coordinators()

    def restart_agent(self, node, programs_dir, *extra_flags):
        """Restarts as the systemd unit does. Returns whether the agent replaced its HAProxy."""
        name = get_agent_name(node)
        old_pid = self.fleet.get_haproxy_pid(node)
        takeover_count = self.count_log_lines(name, "took over")

        def is_replaced():
            # HAProxy deletes the pid file, then creates and fills it.
            with contextlib.suppress(FileNotFoundError, ValueError):
                return self.fleet.get_haproxy_pid(node) != old_pid
            return False

        self.stop_process(name, signal.SIGUSR2)
        self.fleet.restart_with_programs(name, programs_dir, *extra_flags)
        self.fleet.wait_until(
            lambda: is_replaced() or self.count_log_lines(name, "took over") > takeover_count,
            f"the agent of {node} has an HAProxy")
        return is_replaced()

    def replace_haproxy(self, node, programs_dir=PROGRAMS_DIR, *extra_flags):
        """Restarts the agent of `node` from `programs_dir`. Returns the old HAProxy's pid."""
        old_pid = self.fleet.get_haproxy_pid(node)
        if not self.restart_agent(node, programs_dir, *extra_flags):
            # Both programs write the same configuration, so force a different one.
            self.restart_agent(node, programs_dir, "--proxy-threads", 2)
        self.assertNotEqual(self.fleet.get_haproxy_pid(node), old_pid)
        return old_pid

    def wait_for_exit(self, *pids):
        self.fleet.wait_until(lambda: not any(map(is_running, pids)), f"pids {pids} have exited")
