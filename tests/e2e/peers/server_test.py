"""What an agent's peer port gives to a client, and what it refuses."""

import http.client
import os
import socket
import subprocess

from build_paths import PROGRAMS_DIR
from fleet import HOST, TIMEOUT_SECONDS, send_http_request
from peer_fleet import MIB, PeerFleetTest, make_bytes


class Server(PeerFleetTest):
    def setUp(self):
        super().setUp()
        self.deploy_peers(1, keep=1)
        self.port = self.peer_ports["a1"]
        offer = self.read_record("presence", "a1")["peer_offer"]
        self.headers = {"Authorization": f"Bearer {offer['token']}"}
        self.part_id, = offer["parts"]

    def get(self, resource, headers=None, method="GET"):
        return send_http_request(self.port, f"/{self.part_id}/{resource}", method,
                                 self.headers if headers is None else headers)[:2]

    def connect(self):
        return self.enterContext(socket.create_connection((HOST, self.port), TIMEOUT_SECONDS))

    def test_needs_the_token(self):
        token = self.headers["Authorization"]
        self.assertEqual(self.get("files/content?offset=0&bytes=2"), (200, "T1"))
        for headers in ({}, *({"Authorization": text} for text in
                              ("Bearer ", token[:-1], token[:-1] + "x", token + "0"))):
            for resource in ("files/content?offset=0&bytes=2", "manifest", "status"):
                self.assertEqual(self.get(resource, headers), (403, ""))

    def test_reads_only_regular_files_inside_a_version(self):
        version = self.get_version_path("a1", "T1")
        (version / "link").symlink_to("../../state.json")
        (version / "parent").symlink_to("../..")
        os.mkfifo(version / "pipe")
        for path, expected_status in (
                ("../../state.json", 400), ("%2e%2e/%2E%2E%2Fstate.json", 400), ("content%00", 400),
                (f"{version}/content", 400), ("", 400), ("link", 404), ("parent/state.json", 404),
                ("pipe", 404), ("missing", 404)):
            self.assertEqual(self.get(f"files/{path}?offset=0&bytes=1"), (expected_status, ""),
                             path)
        self.assertEqual(self.get("files/content?offset=2&bytes=1"), (404, ""))
        self.assertEqual(self.get("files/content?offset=0&bytes=1", method="DELETE"), (400, ""))

    def test_limits_requests_and_connections(self):
        with self.assertRaises(ConnectionError):
            self.get("status", {**self.headers, "Padding": "x" * 20_000})
        idle_connections = [self.connect() for _ in range(200)]
        self.assertEqual(self.get("status"), (200, "0"))
        self.assertLess(len(os.listdir(f"/proc/{self.fleet.get_pid('a1-agent')}/fd")), 170)
        for connection in idle_connections:
            self.assertEqual(connection.recv(1), b"")

    def test_retention_waits_for_a_transfer(self):
        content = make_bytes(32 * MIB)
        self.publish("T2", {"large": content, "small": b"small"})
        self.start_rollout("T2")
        self.part_id = self.read_record("nodes", "a1")["digest"]
        connection = http.client.HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)
        self.addCleanup(connection.close)
        connection.request("GET", f"/{self.part_id}/files/large?offset=0&bytes={len(content)}",
                           headers=self.headers)
        response = connection.getresponse()
        for version in ("T3", "T4", "T5"):
            self.roll_out(version)
        self.wait_until(lambda: not self.get_version_path("a1", "T3").exists(), "T3 is removed")
        self.assertEqual(self.get("files/small?offset=0&bytes=5"), (200, "small"))
        self.assertTrue(response.read() == content)
        self.wait_until(lambda: not self.get_version_path("a1", "T2").exists(), "T2 is removed")
        self.assertEqual(self.get("status"), (404, ""))

    def test_bad_flags_exit_2(self):
        for flags, expected_text in (
                (["--peer-address", f"{HOST}:{self.port}"], "--peer-address: cannot listen on"),
                (["--peer-address", "0.0.0.0:7000"], "give this machine's own address"),
                (["--peer-address", "7000"], "is not an address"),
                (["--peer-address", f"{HOST}:7000", "--http", "7000"], "each needs its own port"),
                (["--peer-address", f"{HOST}:7000", "--gateway"], "takes no --peer-address"),
                (["--max-upload-bandwidth", "1MB/s"], "needs --peer-address")):
            result = subprocess.run(
                [PROGRAMS_DIR / "lockstep-agent", "--zk", self.fleet.zookeeper_address, "--dataset",
                 "index", "--service", "a", "--data-dir", self.directory / "other", *flags],
                capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
            self.assertEqual(result.returncode, 2, result.stderr)
            self.assertIn(expected_text, result.stderr)
