"""What happens to the connections that an HAProxy had accepted before it was replaced."""

import concurrent.futures
import contextlib
import http.client
import json
import os
from pathlib import Path

import grpc_transport
from build_paths import PROGRAMS_DIR, RELEASED_PROGRAMS_DIR
from fleet import DATASET, HOST, TIMEOUT_SECONDS, get_agent_name, send_http_request
from mesh import GATEWAY
from relay import Relay
from released_fleet import TWO_LAYERS, ReleasedFleetTest, is_running

BODY = b"body"


def list_peer_ports(pid, port):
    """Returns the remote port of each socket of `pid` on the local `port`."""
    descriptor_targets = set()
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                descriptor_targets.add(os.readlink(descriptor))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [int(row[2].split(":")[1], 16) for row in rows
            if row[1].endswith(f":{port:04X}") and f"socket:[{row[9]}]" in descriptor_targets]


class HaproxyReplacement(ReleasedFleetTest):
    def test_accepted_connections_are_served(self):
        self.start_released_fleet(TWO_LAYERS)
        for node in (GATEWAY, "a-1"):
            with self.subTest("from the release", node=node):
                self.check_accepted_connections(node, lambda: self.replace_haproxy(node))
        with self.subTest("after a change of settings"):
            self.check_accepted_connections(GATEWAY, lambda: self.replace_haproxy(
                GATEWAY, PROGRAMS_DIR, "--call", f"b={self.fleet.reserve_port()}"))

    def test_host_names_without_zookeeper(self):
        self.start_released_fleet(TWO_LAYERS, gate_host="localhost")
        # Nothing listens on this port.
        self.fleet.zookeeper_address = f"{HOST}:{self.fleet.reserve_port()}"
        for node in (GATEWAY, "a-1"):
            with self.subTest(node=node):
                self.check_accepted_connections(node, lambda: self.replace_haproxy(node))

    def test_a_grpc_call_in_transit_is_served(self):
        self.start_released_fleet(TWO_LAYERS, protocol="grpc")
        port = self.mesh.gateway_port
        upload = self.start_upload(GATEWAY, port)  # Keeps idle connections from timing out.
        probe = self.connect(GATEWAY, port)
        executor = self.enterContext(concurrent.futures.ThreadPoolExecutor())
        relay = self.enterContext(contextlib.closing(Relay(port)))
        client = self.enterContext(contextlib.closing(grpc_transport.Client(relay.port)))
        client.call("before")
        relay.partition()
        call = executor.submit(client.call, "in-transit")
        old_pid = self.replace_haproxy(GATEWAY)
        self.wait_until_stopping(probe)
        relay.heal()
        self.assertEqual([hop["service_id"] for hop in call.result()], ["a", "b"])
        upload.close()
        self.wait_for_exit(old_pid)

    def test_routing_continues_after_sigusr1(self):
        # That signal is how a leaving agent, and a released one, stop HAProxy.
        self.start_released_fleet(TWO_LAYERS)
        self.wait_for_exit(self.replace_haproxy(GATEWAY))
        connection = self.connect(GATEWAY, self.mesh.gateway_port)
        probe = self.connect(GATEWAY, self.mesh.gateway_port)
        self.replace_haproxy(GATEWAY, RELEASED_PROGRAMS_DIR)
        self.wait_until_stopping(probe)
        connection.request("GET", "/late")
        self.assert_served(connection)

    def test_new_routes_apply_while_the_old_haproxy_has_a_request(self):
        self.start_released_fleet(TWO_LAYERS)
        upload = self.start_upload(GATEWAY, self.mesh.gateway_port)
        old_pid = self.replace_haproxy(GATEWAY)
        self.fleet.wait_for_agents()
        self.fleet.run_lockstep("node", "drain", "a/a-1", "--detach")

        def get_first_hop():
            return json.loads(send_http_request(self.mesh.gateway_port, "/probe")[1])[0]["node"]

        self.fleet.wait_until(lambda: {get_first_hop() for _ in range(8)} == {"a-2"},
                              "the new HAProxy avoids a-1")
        # The old HAProxy may still send the upload to a-1, so the withdrawal must stay open.
        self.assertTrue(is_running(old_pid))
        self.assertFalse(self.has_drained("a-1"))
        upload.send(BODY)
        self.assert_served(upload)
        self.fleet.wait_until(lambda: self.has_drained("a-1"), "a-1 has drained")

    def test_a_drain_waits_for_the_old_haproxy_across_an_agent_crash(self):
        self.start_released_fleet(TWO_LAYERS)
        upload = self.start_upload("b-1", self.mesh.nodes["b-1"].gate_port)
        old_pid = self.replace_haproxy("b-1")
        self.fleet.wait_for_agents()
        self.fleet.kill(get_agent_name("b-1"))
        self.fleet.restart(get_agent_name("b-1"))
        self.fleet.run_lockstep("node", "drain", "b/b-1", "--detach")
        self.fleet.wait_until(
            lambda: self.get_node_status("b-1")["activity"] == "draining"
            or self.has_drained("b-1"),
            "b-1 is draining", poll_seconds=0.05)
        self.assertFalse(self.has_drained("b-1"))
        upload.send(BODY)
        self.assert_served(upload)
        self.fleet.wait_until(lambda: self.has_drained("b-1"), "b-1 has drained")
        self.assertFalse(is_running(old_pid))

    def test_the_new_haproxy_dies_while_the_old_one_holds_the_ports(self):
        self.start_released_fleet(TWO_LAYERS)
        upload = self.start_upload("a-1", self.mesh.nodes["a-1"].gate_port)
        self.replace_haproxy("a-1")
        self.fleet.wait_for_agents()
        start_count = self.count_log_lines(get_agent_name("a-1"), "started HAProxy")
        self.fleet.kill_haproxy("a-1")
        upload.close()
        self.fleet.wait_until(
            lambda: self.count_log_lines(get_agent_name("a-1"), "started HAProxy") > start_count,
            "a third HAProxy runs")
        self.assertEqual(send_http_request(self.mesh.nodes["a-1"].gate_port, "/after")[0], 200)

    def check_accepted_connections(self, node, replace_haproxy):
        """Opens connections to each port of `node`, calls `replace_haproxy`, then uses them."""
        ports = ([self.mesh.gateway_port] if node == GATEWAY else
                 [self.mesh.call_ports[node]["b"], self.mesh.nodes[node].gate_port])
        # Until its body arrives, this also keeps the idle connections from timing out.
        upload = self.start_upload(node, ports[0])
        unused_connections = [self.connect(node, port) for port in ports]
        probes = [self.connect(node, port) for port in ports]
        reused_connections = [self.connect(node, port) for port in ports * 2]
        for connection in reused_connections:
            connection.request("GET", "/before")
            self.assert_served(connection)

        old_pid = replace_haproxy()
        for port, probe in zip(ports, probes):
            self.wait_until_stopping(probe)
            self.assertEqual(send_http_request(port, "/new-connection")[0], 200)
        # The other half stays idle, and must not keep the old HAProxy running.
        for connection in unused_connections + reused_connections[:len(ports)]:
            connection.request("GET", "/after")
            self.assert_served(connection)
            self.assertIsNone(connection.sock, "the response lacks Connection: close")
        upload.send(BODY)
        self.assert_served(upload)
        self.wait_for_exit(old_pid)
        self.assertEqual(self.count_log_lines(get_agent_name(node), "killing"), 0)

    def connect(self, node, port):
        """Returns a connection that the current HAProxy of `node` has accepted."""
        connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)
        self.addCleanup(connection.close)
        connection.connect()
        connection.auto_open = False
        pid = self.fleet.get_haproxy_pid(node)
        client_port = connection.sock.getsockname()[1]
        self.fleet.wait_until(lambda: client_port in list_peer_ports(pid, port),
                              "HAProxy has accepted the connection")
        return connection

    def start_upload(self, node, port):
        """Sends the headers of a POST. The caller completes it with send(BODY)."""
        connection = self.connect(node, port)
        connection.request("POST", "/upload", headers={
            "Content-Length": str(len(BODY)), "Lockstep-Version": f"{DATASET}=T0"})
        return connection

    def wait_until_stopping(self, probe):
        """Sends requests on the connection `probe` until its HAProxy ends the keep-alive."""
        def is_closed():
            try:
                # Gates refuse this version, so the service's protocol does not matter.
                probe.request("GET", "/probe", headers={"Lockstep-Version": f"{DATASET}=unknown"})
                probe.getresponse().read()
            except ConnectionError:
                return True
            return probe.sock is None

        self.fleet.wait_until(is_closed, "the old HAProxy is stopping")

    def has_drained(self, node):
        return any(entry[:2] == (node, "drain") for entry in self.mesh.read_journal())

    def assert_served(self, connection):
        response = connection.getresponse()
        body = response.read().decode()
        self.assertEqual(response.status, 200, body)
        self.assertEqual({version for hop in json.loads(body) for version in hop["versions"]},
                         {"T0"})
