"""Requests that work directly also work through a gateway and a gate, and cannot reach hooks."""

import concurrent.futures
import contextlib
import http.server
import json
import signal
import socket
import subprocess
import threading
from pathlib import Path

import grpc

from fleet import DATASET, HOST, TIMEOUT_SECONDS, get_agent_name, send_http_request
from proxied_fleet import ProxiedFleetTest


class EchoHandler(http.server.BaseHTTPRequestHandler):
    """Responds with the request's headers, and records its target."""

    protocol_version = "HTTP/1.1"
    is_idle_timeout_due = False

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # An idle timeout that expires just as the next request arrives.
        if self.is_idle_timeout_due:
            self.close_connection = True
            return
        self.is_idle_timeout_due = self.path == "/then-time-out"
        self.server.request_targets.append(self.path)
        body = json.dumps(self.headers.items()).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_OPTIONS = do_GET


class EchoServer(http.server.ThreadingHTTPServer):
    request_queue_size = 1

    def __init__(self):
        super().__init__((HOST, 0), EchoHandler)
        self.request_targets = []

    def start_accepting(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """HAProxy resets its idle connections."""


def list_retransmitting_sockets(port):
    """Returns the local endpoints that have had to resend a SYN to `port` at least twice."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [row[1] for row in rows
            if row[2].endswith(f":{port:04X}") and row[3] == "02" and int(row[6], 16) >= 2]


def send_request(connection, target="/", body=None):
    connection.request("POST" if body else "GET", target, body)
    with connection.getresponse() as response:
        response.read()
        return response.status


class EchoServerTest(ProxiedFleetTest):
    def start_server(self):
        server = self.enterContext(EchoServer())
        server.start_accepting()
        self.addCleanup(server.shutdown)
        return server


class Connections(EchoServerTest):
    def test_a_burst_above_the_backlog_is_served(self):
        server = self.start_server()
        self.start_proxies([server.server_port])
        server.shutdown()
        executor = self.enterContext(concurrent.futures.ThreadPoolExecutor(8))
        futures = [executor.submit(send_http_request, self.gateway_port, f"/{index}")
                   for index in range(8)]
        self.fleet.wait_until(lambda: list_retransmitting_sockets(server.server_port)
                              or any(future.done() for future in futures), "a SYN is resent")
        server.socket.listen(128)
        server.start_accepting()
        self.assertEqual([future.result()[0] for future in futures], [200] * 8)
        self.assertCountEqual(server.request_targets, [f"/{index}" for index in range(8)])

    def test_a_connect_timeout_on_a_reused_connection_is_a_refusal(self):
        server = self.start_server()
        self.start_proxies([server.server_port])
        server.shutdown()
        self.addCleanup(server.start_accepting)
        for _ in range(4):
            backlog_filler = self.enterContext(socket.socket())
            backlog_filler.setblocking(False)
            backlog_filler.connect_ex((HOST, server.server_port))
        connections = {version_header: self.connect(self.gate_ports[0])
                       for version_header in ("index=T1", "*")}
        for version_header, connection in connections.items():
            connection.request("GET", "/", headers={"Lockstep-Version": "index=T0"})
            connection.getresponse().read()
            connection.request("POST", "/", b"body", {"Lockstep-Version": version_header})
        for connection in connections.values():
            self.assertEqual(connection.getresponse().status, 425)

    def test_an_idle_timeout_of_the_service_fails_no_other_client(self):
        server = self.start_server()
        self.start_proxies([server.server_port])
        for _ in range(10):
            self.assertEqual(send_request(self.connect(self.gateway_port), "/then-time-out", b"x"),
                             200)
        self.assertEqual(len(server.request_targets), 10)

    def test_the_service_receives_the_client_address(self):
        self.start_proxies([self.start_server().server_port])
        for port, expected in ((self.gate_ports[0], ["192.0.2.1", "127.0.0.7"]),
                               (self.gateway_port, ["192.0.2.1", "127.0.0.7", HOST])):
            connection = self.connect(port, source_address=("127.0.0.7", 0))
            connection.request("GET", "/", headers={"X-Forwarded-For": "192.0.2.1"})
            self.assertEqual([value for name, value in json.load(connection.getresponse())
                              if name == "x-forwarded-for"], expected)

    def test_no_proxy_delays_a_chunk(self):
        # The delay is the kernel's, for a send with MSG_MORE, so only a timing would show it.
        self.start_proxies([self.start_server().server_port])
        for node in ("a0", "gateway"):
            config = (self.fleet.directory / node / ".lockstep/haproxy/haproxy.cfg").read_text()
            self.assertIn("option http-no-delay", config.split("\ndefaults\n")[1].split("\n\n")[0])


class HookEndpoints(EchoServerTest):
    def get_response_status(self, port, target):
        with socket.create_connection((HOST, port), TIMEOUT_SECONDS) as connection:
            method = "OPTIONS" if target == "*" else "POST"
            connection.sendall(f"{method} {target} HTTP/1.1\r\nHost: admin\r\n\r\n".encode())
            with connection.makefile("rb") as response:
                return int(response.readline().split()[1])

    def test_no_url_encoding_reaches_a_hook(self):
        server, admin_server = self.start_server(), self.start_server()
        origin = f"http://localhost:{server.server_port}"
        unusual_path = "/it's%20%7B$HOME%7D%0A%23%22<a>(.*)"
        self.start_proxies(
            [server.server_port], "--reload", f"{origin}/admin/reload?token=1",
            "--drain", origin + unusual_path, "--undrain", f"{origin}/?action=undrain",
            "--health", f"{origin}/health",
            "--verify", f"http://{HOST}:{admin_server.server_port}/verify")
        denied_targets = [
            "/admin/reload", "/admin/reload/", "/admin/reload/now", "/admin/reload?a=b",
            "/ADMIN/Reload", "/%61dmin/%52eload", "/admin/%2572eload", "/admin%2Freload",
            "//admin///reload", "/./admin/%2e/reload", "/admin\\reload", "/admin;a=b/reload;c",
            "/x/../admin/y/z/%2e%2e/../reload", "/x/..;/admin/reload", "/%zz/../admin/reload",
            "/admin/reload%00", "//host/admin/reload", "http://admin/admin/reload",
            "/." * 20_000 + "/admin/reload", "/x/.." * 10_000 + "/admin/reload",
            unusual_path, "/?action=undrain", "/?a=b&%61ction=undrain&c"]
        allowed_targets = [
            "/", "*", "/health", "/verify", "/admin", "/admin/reloaded", "/x/admin/reload",
            "/admin/x/reload", "/?next=/admin/reload", "/x/../y", "/100%", "/it's",
            "/?action=search", "http://admin/reload", "/" + "x" * 50_000]
        for port in (self.gate_ports[0], self.gateway_port):
            server.request_targets.clear()
            self.assertEqual([target[:50] for target in denied_targets
                              if self.get_response_status(port, target) != 403], [])
            self.assertEqual([target for target in server.request_targets if target != "/health"],
                             [])
            self.assertEqual([target[:50] for target in allowed_targets
                              if self.get_response_status(port, target) != 200], [])

    def test_no_authority_hides_the_path_of_a_hook(self):
        server = self.start_server()
        self.start_proxies([server.server_port],
                           "--reload", f"http://{HOST}:{server.server_port}/admin/reload")
        server.request_targets.clear()
        for authority in ("x", "x?", "x#", "x/y?"):
            status = subprocess.run(
                ["curl", "-so", "/dev/null", "-w", "%{http_code}", "--http2-prior-knowledge",
                 "--noproxy", "*", "-H", f"Host: {authority}",
                 f"http://{HOST}:{self.gate_ports[0]}/admin/reload"], capture_output=True).stdout
            self.assertIn(status, (b"400", b"403"), authority)
        self.assertEqual(self.get_response_status(self.gate_ports[0], "http://x\\admin\\reload"),
                         400)
        self.assertEqual(server.request_targets, [])

    def test_hook_headers_are_removed(self):
        self.start_proxies([self.start_server().server_port])
        for version_header in ("index=T1", "*"):
            _, body, _ = send_http_request(self.gate_ports[0], "/", headers={
                "Lockstep-Version": version_header, "Lockstep-Hook-Version": "forged",
                "LOCKSTEP_HOOK_DATA_PATH": "forged", "X-Other": "kept"})
            self.assertNotIn("forged", body)
            self.assertIn("kept", body)


class Readiness(ProxiedFleetTest):
    def test_a_gateway_depends_only_on_its_services_and_their_callees(self):
        fleet = self.fleet
        fleet.start_dev_coordinator({"services": {"a": {"calls": ["b"]}, "b": {"calls": ["c"]},
                                                  "c": {}}, "min_capacity": "0%"})
        ready_ports = {service: fleet.reserve_port() for service in "ab"}
        for service in "abc":
            fleet.start_agent(service, "--service", service)
        for service, port in ready_ports.items():
            fleet.start_agent(f"gateway-{service}", "--gateway", "--service", service,
                              "--http", port)
        fleet.wait_for_agents()
        fleet.run_lockstep("rollout", DATASET)

        def wait_for_statuses(*expected):
            fleet.wait_until(
                lambda: expected == tuple(send_http_request(port, "/ready")[0]
                                          for port in ready_ports.values()),
                f"/ready is {expected}")

        wait_for_statuses(200, 200)
        fleet.run_lockstep("node", "drain", "a/a", "--force")
        wait_for_statuses(503, 200)
        fleet.run_lockstep("node", "drain", "c/c", "--force")
        wait_for_statuses(503, 503)


class Restarts(EchoServerTest):
    def test_a_replacement_that_fails_leaves_haproxy_serving(self):
        server = self.start_server()
        self.start_proxies([server.server_port])
        fleet, agent_name = self.fleet, get_agent_name("a0")
        pid = fleet.get_haproxy_pid("a0")
        fleet.send_signal(agent_name, signal.SIGTERM)
        fleet.reap(agent_name)
        programs_dir = fleet.get_program_path("lockstep").parent
        fleet.restart_with_programs(agent_name, programs_dir, "--http",
                                    self.start_server().server_port)
        self.assertEqual(fleet.reap(agent_name), 2)
        self.assertEqual(send_http_request(self.gateway_port, "/")[0], 200)

        fleet.restart_with_programs(agent_name, programs_dir)
        fleet.run_lockstep("rollout", DATASET)
        self.assertEqual(fleet.get_haproxy_pid("a0"), pid)


class Grpc(ProxiedFleetTest):
    GRPC_OPTIONS = [("grpc.max_metadata_size", 1 << 20), ("grpc.enable_http_proxy", 0)]

    def test_metadata_and_streams_pass(self):
        def echo_stream(requests, context):
            context.send_initial_metadata(
                [("seen-" + key, value) for key, value in context.invocation_metadata()])
            yield from requests

        handlers = grpc.method_handlers_generic_handler(
            "test.Echo", {"Stream": grpc.stream_stream_rpc_method_handler(echo_stream)})
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [handlers],
                             options=self.GRPC_OPTIONS)
        backend_port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        self.addCleanup(server.stop, None)
        self.start_proxies([backend_port], protocol="grpc")
        channel = self.enterContext(contextlib.closing(
            grpc.insecure_channel(f"ipv4:{HOST}:{self.gateway_port}", self.GRPC_OPTIONS)))
        metadata = [(f"key-{index}", "v" * 290) for index in range(200)]
        response_semaphore = threading.Semaphore(0)

        def generate_requests():
            for message in (b"first", b"second"):
                yield message
                response_semaphore.acquire(timeout=TIMEOUT_SECONDS)

        call = channel.stream_stream("/test.Echo/Stream")(
            generate_requests(), TIMEOUT_SECONDS, [*metadata, ("lockstep-hook-version", "T9")])
        responses = []
        for response in call:
            responses.append(response)
            response_semaphore.release()
        self.assertEqual(responses, [b"first", b"second"])
        echoed_metadata = {key.removeprefix("seen-"): value
                           for key, value in call.initial_metadata()}
        self.assertLessEqual(set(metadata), set(echoed_metadata.items()))
        self.assertIn("x-forwarded-for", echoed_metadata)
        self.assertNotIn("lockstep-hook-version", echoed_metadata)
