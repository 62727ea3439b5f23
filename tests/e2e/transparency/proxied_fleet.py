"""One service behind gates and a gateway, for tests that compare them with direct access."""

import contextlib
import http.client
import socket

from build_paths import PROGRAMS_DIR
from fleet import DATASET, HOST, TIMEOUT_SECONDS, run_fleet
from process_test_case import ProcessTestCase


class ProxiedFleetTest(ProcessTestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))

    def start_proxies(self, backend_ports, *agent_flags, protocol="http"):
        """Starts a node for each of `backend_ports`. Sets `gate_ports` and `gateway_port`."""
        fleet = self.fleet
        fleet.start_dev_coordinator({"services": {"a": {"protocol": protocol}},
                                     "min_capacity": "0%"})
        self.gate_ports = [fleet.reserve_port() for _ in backend_ports]
        for index, (gate_port, backend_port) in enumerate(zip(self.gate_ports, backend_ports)):
            fleet.start_agent(f"a{index}", "--service", "a", "--address", f"{HOST}:{gate_port}",
                              "--backend", backend_port, *agent_flags)
        fleet.wait_for_agents()
        fleet.run_lockstep("rollout", DATASET, "--version", "T1")
        self.gateway_port = fleet.reserve_port()
        fleet.start_agent("gateway", "--gateway", "--call", f"a={self.gateway_port}")
        fleet.wait_until(lambda: self.count_gateway_routes() == len(backend_ports),
                         "the gateway has every route")

    def count_gateway_routes(self):
        path = self.fleet.directory / "gateway/.lockstep/haproxy/admin.sock"
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as admin_socket:
            admin_socket.connect(str(path))
            admin_socket.sendall(b"show stat -1 4 -1\n")
            with admin_socket.makefile() as rows:
                return sum(row.startswith("call0_lane0") and ",MAINT," not in row for row in rows)
        return 0

    def connect(self, port, **options):
        connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS, **options)
        self.addCleanup(connection.close)
        connection.connect()
        connection.auto_open = False
        return connection
