"""The logs, readiness notifications and restarts of the coordinator and the agent."""

import concurrent.futures
import contextlib
import http.client
import http.server
import json
import os
import re
import resource
import signal
import socket
import subprocess
import threading
import unittest
import unittest.mock
from pathlib import Path

from build_paths import PROGRAMS_DIR
from fleet import HOST, TIMEOUT_SECONDS, send_http_request, is_listening, run_fleet, wait_until
from process_test_case import ProcessTestCase

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
UNIT_PATH = Path(__file__).parents[3] / "packaging/systemd/lockstep-agent@.service"
RESTART_SIGNAL = signal.Signals[
    re.findall(r"(?m)^RestartKillSignal=(\w+)", UNIT_PATH.read_text())[0]]


def read_or_empty(path):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return path.read_text().strip()
    return ""


class DaemonTest(ProcessTestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))

    def stop_process(self, name, signal_number=signal.SIGTERM):
        self.fleet.send_signal(name, signal_number)
        self.assertEqual(self.fleet.reap(name), 0, self.fleet.read_log(name))


class Logs(DaemonTest):
    def read_log_entries(self, name):
        entries = [json.loads(line) for line in self.fleet.read_log(name).splitlines()]
        for entry in entries:
            self.assertRegex(entry.pop("time"), f"^{TIMESTAMP_PATTERN}$")
            self.assertIn(entry["level"], ("info", "warning", "error"))
        return entries

    def test_lines_have_context_and_hook_output_cannot_forge_one(self):
        fleet = self.fleet
        forged_lines = (b"2027-01-01T00:00:00.000Z info    FORGED", b'"}\n{"message":"FORGED"}',
                        b"<0>FORGED")
        line_breaks = (b"\n", b"\r", b"\x0b", b"\x1b[1G", "\x85".encode(), "\u2028".encode(),
                       b"\xff\n")
        (fleet.directory / "output").write_bytes(
            b"".join(line_break + forged_line for line_break in line_breaks
                     for forged_line in forged_lines))
        hook = f'test "$LOCKSTEP_VERSION" = T1 || {{ cat {fleet.directory}/output; exit 1; }}'
        config_path = fleet.directory / "a2.json"
        config_path.write_text('{"log_format": "json"}')

        fleet.start_coordinator("coordinator", "--dev", "--log-format", "json", "--notify", hook)
        self.fleet.wait_for_log("coordinator", "leading")
        fleet.apply_spec({"services": {"a": {}}})
        fleet.start_agent("a1", "--service", "a", "--verify", hook)
        fleet.start_agent("a2", "--service", "a", "--verify", hook, "--config", config_path)
        fleet.wait_for_agents()
        fleet.run_lockstep("rollout", "index", "--version", "T1")
        fleet.apply_spec({"services": {"a": {}}, "on_failure": "pause"})
        fleet.run_lockstep("rollout", "index", "--version", "T2", "--detach")
        for name in ("a1-agent", "a2-agent", "coordinator"):
            self.fleet.wait_for_log(name, "FORGED")
            self.stop_process(name)

        text = self.fleet.read_log("a1-agent")
        self.assertRegex(text, f"(?m)^{TIMESTAMP_PATTERN} info    index a/a1 T1: serving T1$")
        self.assertRegex(text,
                         f"(?m)^{TIMESTAMP_PATTERN} warning index a/a1 T2: the verify hook exited")
        self.assertNotIn("\x1b", text)
        for line in text.splitlines():
            self.assertRegex(
                line, r"^  \| " if "FORGED" in line else rf"^  \| |^{TIMESTAMP_PATTERN} .* a/a1")

        context_fields = {"level": "info", "dataset": "index", "node": "a/a2", "version": "T1"}
        agent_entries, coordinator_entries = (self.read_log_entries("a2-agent"),
                                              self.read_log_entries("coordinator"))
        self.assertIn({**context_fields, "message": "serving T1"}, agent_entries)
        self.assertEqual({(entry["dataset"], entry["node"]) for entry in agent_entries},
                         {("index", "a/a2")})
        self.assertIn({**context_fields, "message": "has a slot for T1"}, coordinator_entries)
        for entry in agent_entries + coordinator_entries:
            if "FORGED" in entry["message"]:
                self.assertRegex(entry["message"], "^the (verify|notify) hook exited with 1")
                self.assertEqual((entry["level"], entry["version"]), ("warning", "T2"))

    def test_an_unreachable_zookeeper_logs_one_warning(self):
        # A host name with an empty label fails to resolve without a DNS query.
        for name, address in (("refused", self.fleet.zookeeper_address),
                              ("unresolved", "no..such:2181")):
            flags = ("--zk", address, "--log-format", "json", "--session-timeout", "100ms")
            self.fleet.start_coordinator(name, *flags)
            self.fleet.start_agent(name, "--service", "a", *flags)
            for program in (name, f"{name}-agent"):
                self.fleet.wait_for_log(program, "waiting for ZooKeeper")
                self.stop_process(program)
                warnings = [entry["message"] for entry in self.read_log_entries(program)
                            if entry["level"] != "info"]
                self.assertEqual(warnings, [f"waiting for ZooKeeper at {address}"])

    def test_a_fatal_error_is_logged_as_json(self):
        self.fleet.start_agent("a1", "--service", "a", "--log-format", "json", "--call",
                               f"b={self.fleet.reserve_port()}", "--haproxy", "/nonexistent")
        self.assertEqual(self.fleet.reap("a1-agent"), 2)
        last_entry = self.read_log_entries("a1-agent")[-1]
        self.assertEqual((last_entry["level"], last_entry["node"]), ("error", "a/a1"))
        self.assertIn("cannot run /nonexistent", last_entry["message"])

    def test_an_unknown_format_is_refused(self):
        for command in (["lockstep", "serve"], ["lockstep-agent"]):
            result = subprocess.run([PROGRAMS_DIR / command[0], *command[1:], "--log-format", "xml",
                                     "--zk", self.fleet.zookeeper_address],
                                    capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
            self.assertEqual(result.returncode, 2)
            self.assertIn('--log-format: "xml" is neither "text" nor "json"', result.stderr)


class Readiness(DaemonTest):
    """ZooKeeper is down throughout: a machine must boot without it."""

    def setUp(self):
        super().setUp()
        self.notify_socket = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.notify_socket.bind(str(self.fleet.directory / "notify"))
        self.notify_socket.settimeout(TIMEOUT_SECONDS)
        self.enterContext(unittest.mock.patch.dict(
            os.environ, NOTIFY_SOCKET=self.notify_socket.getsockname()))

    def test_a_coordinator_notifies_readiness(self):
        self.fleet.start_coordinator("coordinator")
        self.assertEqual(self.notify_socket.recv(100), b"READY=1")

    def test_an_agent_is_ready_once_its_sidecar_listens(self):
        port = self.fleet.reserve_port()
        self.fleet.start_agent("a1", "--service", "a", "--call", f"b={port}")
        self.assertEqual(self.notify_socket.recv(100), b"READY=1")
        self.assertTrue(is_listening(port))

    def test_an_agent_whose_sidecar_cannot_start_is_never_ready(self):
        with socket.create_server((HOST, 0)) as occupied_socket:
            self.fleet.start_agent("a1", "--service", "a", "--call",
                                   f"b={occupied_socket.getsockname()[1]}")
            self.assertEqual(self.fleet.reap("a1-agent"), 2)
        self.notify_socket.setblocking(False)
        self.assertRaises(BlockingIOError, self.notify_socket.recv, 100)


class ServiceHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/slow":
            self.server.slow_request_started.set()
            self.server.slow_request_released.wait(TIMEOUT_SECONDS)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def send_request(connection, path="/"):
    connection.request("GET", path)
    with connection.getresponse() as reply:
        reply.read()
        return reply.status, reply.getheader("Lockstep-Version")


def send_on_new_connection(port, path="/"):
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        return send_request(connection, path)


class Restarts(DaemonTest):
    EXPECTED_RESPONSE = (200, "index=T1")

    def setUp(self):
        super().setUp()
        fleet = self.fleet
        self.pool = self.enterContext(concurrent.futures.ThreadPoolExecutor())
        self.service_server = self.enterContext(
            http.server.ThreadingHTTPServer((HOST, 0), ServiceHandler))
        self.service_server.handle_error = lambda *_: None  # HAProxy resets its idle connections.
        self.service_server.slow_request_started, self.service_server.slow_request_released = (
            threading.Event(), threading.Event())
        self.pool.submit(self.service_server.serve_forever)
        self.addCleanup(self.service_server.shutdown)
        self.addCleanup(self.service_server.slow_request_released.set)
        self.gate_port, self.gateway_port = fleet.reserve_port(), fleet.reserve_port()
        self.http_ports = {node: fleet.reserve_port() for node in ("a1", "front")}
        self.agent_flags = ("--service", "a", "--address", f"{HOST}:{self.gate_port}",
                            "--backend", self.service_server.server_port, "--leave-on-exit",
                            "--http", self.http_ports["a1"])
        fleet.start_dev_coordinator({"services": {"a": {}}, "min_capacity": "0%"})
        fleet.start_agent("a1", *self.agent_flags)
        fleet.start_agent("front", "--gateway", "--call", f"a={self.gateway_port}",
                          "--http", self.http_ports["front"])
        fleet.wait_for_agents()
        fleet.run_lockstep("rollout", "index", "--version", "T1")
        fleet.wait_until(
            lambda: send_on_new_connection(self.gateway_port) == self.EXPECTED_RESPONSE,
            "the gateway has a route")

    @contextlib.contextmanager
    def run_traffic(self, send_batch):
        """Yields a function that waits for 50 more responses. Each must be EXPECTED_RESPONSE."""
        responses, stop_requested = [], threading.Event()

        def send_requests():
            while not stop_requested.is_set():
                for response in send_batch():
                    self.assertEqual(response, self.EXPECTED_RESPONSE)
                    responses.append(response)

        def wait_for_more_responses():
            expected_count = len(responses) + 50
            wait_until(lambda: len(responses) >= expected_count or load_future.done(),
                       "more requests succeed")
            self.assertFalse(load_future.done(), "a request failed")

        load_future = self.pool.submit(send_requests)
        try:
            wait_for_more_responses()
            yield wait_for_more_responses
            wait_for_more_responses()
        finally:
            stop_requested.set()
            load_future.result()

    def test_a_restart_fails_no_request_and_drops_no_connection(self):
        haproxy_pids = {node: self.fleet.get_haproxy_pid(node) for node in ("a1", "front")}
        persistent_connection = http.client.HTTPConnection(HOST, self.gateway_port)
        self.addCleanup(persistent_connection.close)
        persistent_connection.connect()
        persistent_connection.auto_open = False
        with self.run_traffic(
                lambda: (send_request(persistent_connection),
                         send_on_new_connection(self.gateway_port))) as wait_for_more_responses:
            for node, signal_number in (("a1", RESTART_SIGNAL), ("front", signal.SIGTERM)):
                self.stop_process(f"{node}-agent", signal_number)
                wait_for_more_responses()
                self.fleet.restart(f"{node}-agent")
                self.fleet.wait_for_log(f"{node}-agent", "joined", count=2)
        self.assertEqual({node: self.fleet.get_haproxy_pid(node) for node in haproxy_pids},
                         haproxy_pids)

        self.stop_process("a1-agent")
        self.assertFalse(is_listening(self.gate_port),
                         "SIGTERM did not make the node leave the fleet")

    def test_the_ready_endpoint_succeeds_across_restarts(self):
        def check_ready():
            for port in self.http_ports.values():
                self.assertEqual(send_http_request(port, "/ready")[:2], (200, "ready\n"))
            return [send_on_new_connection(self.gateway_port)]

        with self.run_traffic(check_ready) as wait_for_more_responses:
            for node, port in self.http_ports.items():
                name = f"{node}-agent"
                # The second restart replaces HAProxy.
                for join_count, flags in ((2, ()), (3, ("--proxy-threads", 2))):
                    self.stop_process(name, RESTART_SIGNAL)
                    wait_for_more_responses()
                    self.assertEqual(send_http_request(port, "/healthz")[0], 503)
                    self.fleet.restart_with_programs(name, PROGRAMS_DIR, *flags)
                    self.fleet.wait_for_log(name, "joined", count=join_count)
                    self.fleet.wait_until(lambda: send_http_request(port, "/metrics")[0] == 200,
                                          "HAProxy forwards to the new agent")

        port = self.http_ports["a1"]
        self.assertEqual(send_http_request(port, "/metrics", headers={"Host": "other.example"})[0],
                         403)
        self.assertEqual(send_http_request(port, "/other")[0], 404)
        self.fleet.run_lockstep("node", "drain", "a/a1", "--force")
        self.fleet.kill("a1-agent")
        self.assertEqual(send_http_request(port, "/ready")[0], 503)

    def test_a_replaced_haproxy_is_killed_after_drain_timeout(self):
        self.fleet.apply_spec({"services": {"a": {}}, "min_capacity": "0%", "drain_timeout": "1s"})
        slow_response = self.pool.submit(send_on_new_connection, self.gateway_port, "/slow")
        self.assertTrue(self.service_server.slow_request_started.wait(TIMEOUT_SECONDS))
        self.stop_process("front-agent", RESTART_SIGNAL)
        self.fleet.restart_with_programs("front-agent", PROGRAMS_DIR, "--proxy-threads", 2)
        self.fleet.wait_for_log("front-agent", "still has connections after drain_timeout (1s)")
        self.assertRaises(ConnectionError, slow_response.result)

    def test_agent_and_haproxy_survive_descriptor_exhaustion(self):
        haproxy_pid, agent_pid = self.fleet.get_haproxy_pid("a1"), self.fleet.get_pid("a1-agent")
        limits = resource.prlimit(agent_pid, resource.RLIMIT_NOFILE)

        def read_status():
            return self.fleet.run_lockstep("status")

        with self.run_traffic(lambda: [send_on_new_connection(self.gate_port)]):
            resource.prlimit(agent_pid, resource.RLIMIT_NOFILE, (3, limits[1]))
            self.fleet.wait_until(lambda: "no file descriptor left" in read_status(),
                                  "status gives the reason", poll_seconds=0.1)
            self.fleet.wait_for_log("a1-agent", "cannot probe the service", count=2)
            resource.prlimit(agent_pid, resource.RLIMIT_NOFILE, limits)
            self.fleet.wait_until(lambda: "no file descriptor left" not in read_status(),
                                  "the node has recovered", poll_seconds=0.1)
        self.fleet.run_lockstep("rollout", "index", "--version", "T2")
        self.assertEqual(self.fleet.get_haproxy_pid("a1"), haproxy_pid)

    def test_a_new_configuration_for_haproxy_refuses_no_connection(self):
        old_pid = self.fleet.get_haproxy_pid("a1")
        with self.run_traffic(
                lambda: [send_on_new_connection(self.gate_port)]) as wait_for_more_responses:
            slow_response = self.pool.submit(send_on_new_connection, self.gate_port, "/slow")
            self.assertTrue(self.service_server.slow_request_started.wait(TIMEOUT_SECONDS))
            self.stop_process("a1-agent", RESTART_SIGNAL)
            self.fleet.start_agent("a1", *self.agent_flags, "--proxy-threads", 2)
            pid_file = self.fleet.directory / "a1/.lockstep/haproxy/haproxy.pid"
            wait_until(lambda: read_or_empty(pid_file) not in ("", str(old_pid)),
                       "a new HAProxy runs")
            wait_for_more_responses()
            self.service_server.slow_request_released.set()
            self.assertEqual(slow_response.result(), self.EXPECTED_RESPONSE)
            self.fleet.wait_for_log("a1-agent", "joined", count=2)
        wait_until(lambda: not read_or_empty(Path(f"/proc/{old_pid}/cmdline")),
                   "the old HAProxy has exited")
        self.fleet.run_lockstep("rollout", "index", "--version", "T2")
        self.assertEqual(send_on_new_connection(self.gate_port), (200, "index=T2"))
