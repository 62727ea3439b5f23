"""A gRPC call that reaches its deadline is an abort, whichever side ends it."""

import concurrent.futures
import contextlib
import socket
import time

import grpc

from fleet import HOST, TIMEOUT_SECONDS
from proxied_fleet import ProxiedFleetTest


def respond(message, context):
    """Unless `message` is empty, completes the call just before its deadline."""
    context.send_initial_metadata([])
    if message:
        time.sleep(context.time_remaining() * 0.95)
    return b""


class Deadlines(ProxiedFleetTest):
    def get_abort_time(self):
        with socket.socket(socket.AF_UNIX) as admin_socket:
            admin_socket.connect(str(self.fleet.directory / "a0/.lockstep/haproxy/admin.sock"))
            admin_socket.sendall(b"get var proc.abort_time\n")
            with admin_socket.makefile() as response:
                return int(response.read().partition("<")[2].partition(">")[0])

    def test_a_call_that_the_service_ends_at_its_deadline(self):
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [
            grpc.method_handlers_generic_handler(
                "test.Slow", {"Ask": grpc.unary_unary_rpc_method_handler(respond)})])
        backend_port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        self.addCleanup(server.stop, None)
        self.start_proxies([backend_port], protocol="grpc")
        channel = self.enterContext(contextlib.closing(grpc.insecure_channel(
            f"ipv4:{HOST}:{self.gate_ports[0]}", [("grpc.enable_http_proxy", 0)])))
        call = channel.unary_unary("/test.Slow/Ask")

        for timeout in (None, 20.5, TIMEOUT_SECONDS, 3600, 10 ** 8):
            call(b"", timeout=timeout)
        self.fleet.run_lockstep("rollout", "index")  # Its drain reads HAProxy's counters.
        self.assertEqual(self.get_abort_time(), 0)

        with contextlib.suppress(grpc.RpcError):
            call(b"late", timeout=2)
        self.fleet.wait_until(self.get_abort_time, "the abort is recorded")
