"""The --http endpoints of the coordinator and the agent."""

import json
import os
import re
import socket
import subprocess
import unittest
from pathlib import Path

from build_paths import BUILD_DIR, PROGRAMS_DIR
from fleet import DATASET, HOST, send_http_request, run_fleet
from monitored_fleet import SERVICES, prepare_rollout, start_http_coordinator, start_services

PROMTOOL_PATH = BUILD_DIR / "tools/prometheus/promtool"
RULES_PATH = Path(__file__).parents[3] / "packaging/prometheus/lockstep.rules.yml"


def format_motion_metric(motion):
    return f'lockstep_rollout_motion{{dataset="{DATASET}",motion="{motion}"}} 1'


class Ports(unittest.TestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.fleet.start_zookeeper()
        self.leader_port = start_http_coordinator(self.fleet, "leader")
        self.agent_ports = start_services(self.fleet)

    def wait_for_metric(self, port, line):
        """Returns the first scrape that has the line, which promtool must accept."""
        scrapes = []

        def has_metric():
            scrapes.append(send_http_request(port, "/metrics")[1])
            return line in scrapes[-1].splitlines()

        self.fleet.wait_until(has_metric, f"the metrics have {line}", 0.05)
        subprocess.run([PROMTOOL_PATH, "check", "metrics"], input=scrapes[-1], text=True,
                       check=True)
        return scrapes[-1]

    def test_metrics_follow_the_fleet(self):
        fleet = self.fleet
        standby_port = start_http_coordinator(fleet, "standby")
        self.assertIn("lockstep_leader 0",
                      self.wait_for_metric(standby_port, "lockstep_coordinators 2"))
        self.wait_for_metric(self.leader_port, "lockstep_leader 1")
        scrape = self.wait_for_metric(self.leader_port, format_motion_metric("idle"))
        for name in re.findall(r"\blockstep_\w+", RULES_PATH.read_text()):
            self.assertIn(f"# TYPE {name} gauge", scrape)

        spec = {"services": SERVICES, "on_failure": "pause", "min_capacity": "0%",
                "absent_grace": "1s"}
        fleet.apply_spec(spec | {"steps": [{"to": 1, "hold": "manual"}]})
        fleet.run_lockstep(*prepare_rollout(fleet, "v2"), "--detach")
        self.assertIn(f'lockstep_nodes_done{{dataset="{DATASET}",service="b"}} 1',
                      self.wait_for_metric(standby_port, format_motion_metric("parked")))
        fleet.run_lockstep("resume", DATASET)
        self.wait_for_metric(standby_port, format_motion_metric("idle"))

        fleet.apply_spec(spec)
        fleet.kill("a2-agent")
        fleet.run_lockstep(*prepare_rollout(fleet, "v3"))
        scrape = self.wait_for_metric(
            standby_port, f'lockstep_nodes_left_behind{{dataset="{DATASET}",service="a"}} 1')
        self.assertIn(f'lockstep_nodes_left_behind{{dataset="{DATASET}",service="b"}} 0', scrape)
        labels = f'dataset="{DATASET}",service="a",node="a1"'
        scrape = self.wait_for_metric(self.agent_ports["a1"],
                                      f"lockstep_agent_serving{{{labels}}} 1")
        self.assertIn(f'lockstep_agent_data_info{{{labels},version="v3"}} 1', scrape)
        self.assertIn(f"lockstep_agent_outdated{{{labels}}} 0", scrape)

        self.assertEqual(fleet.try_lockstep(*prepare_rollout(fleet, "v4", "no good")).returncode, 1)
        self.wait_for_metric(standby_port, format_motion_metric("blocked"))
        scrapes = (send_http_request(self.agent_ports["b1"], "/metrics")[1]
                   + send_http_request(self.agent_ports["b2"], "/metrics")[1])
        self.assertEqual(sorted(re.findall(r"lockstep_agent_failed{.*} (\d)", scrapes)), ["0", "1"])

        fleet.kill("zookeeper")
        for port in (self.leader_port, self.agent_ports["a1"]):
            self.wait_for_metric(port, "lockstep_zookeeper_connected 0")
            self.assertEqual(send_http_request(port, "/healthz")[:2],
                             (200, "ok, but waiting for ZooKeeper\n"))
        self.wait_for_metric(self.leader_port, "lockstep_leader 0")
        fleet.wait_until(
            lambda: "lockstep_nodes" not in send_http_request(self.leader_port, "/metrics")[1],
            "no stale metrics are left")

    def test_bad_clients_are_rejected_and_block_nothing(self):
        fleet, port = self.fleet, self.leader_port
        for daemon_port, path in [(port, "/"), (port, "/api/update"), (port, "/api/tree"),
                                  (port, "/metrics"), (self.agent_ports["a1"], "/metrics")]:
            for host, status in [("localhost:9", 200), ("[::1]", 200), ("example.com", 403),
                                 ("localhost.example.com", 403), ("127.0.0.1.example.com", 403)]:
                self.assertEqual(send_http_request(daemon_port, path, headers={"Host": host})[0],
                                 status, (path, host))
            self.assertEqual(send_http_request(daemon_port, path, "POST")[0], 405)
        self.assertEqual(send_http_request(self.agent_ports["a1"], "/ready", "OPTIONS",
                                           {"Host": "pool"})[0], 200)
        self.assertEqual(send_http_request(port, "/../etc/passwd")[0], 404)
        self.assertIn("default-src 'none'",
                      send_http_request(port, "/")[2]["Content-Security-Policy"])
        for query in ("dataset=%ff%00&node=%", "node=a", "node=a/&have=,,:", "&&=&%zz"):
            self.assertIn("head", json.loads(send_http_request(port, f"/api/update?{query}")[1]))

        presence_path = f"/lockstep/presence/{DATASET}/a/a1"
        [token] = re.findall(r'"token":"([^"]+)"', fleet.run_lockstep("tree", presence_path))
        open_query = "&".join(f"open={presence_path.rsplit('/', depth)[0]}" for depth in range(5))
        fleet.wait_until(
            lambda: presence_path in send_http_request(port, f"/api/tree?{open_query}")[1],
            "the znode is in the tree")
        tree = send_http_request(port, f"/api/tree?{open_query}")[1]
        self.assertIn(r'\"token\":\"(hidden)\"', tree)
        self.assertNotIn(token, tree)

        # Exceed the server's connection limit with idle, partial, unread and invalid requests.
        for payload in [b"", b"GET / HT", b"GET /api/update HTTP/1.1\r\n\r\n", b"\xff" * 999] * 100:
            self.enterContext(socket.create_connection((HOST, port))).sendall(payload)
        fleet.run_lockstep(*prepare_rollout(fleet, "v2"))
        fleet.wait_until(lambda: send_http_request(port, "/healthz")[:2] == (200, "ok\n"),
                         "the coordinator is healthy")
        self.assertLess(len(os.listdir(f"/proc/{fleet.get_pid('leader')}/fd")), 300)

        result = fleet.try_lockstep("serve", "--http", port)
        self.assertEqual(result.returncode, 2)
        self.assertIn(f"--http: cannot listen on {HOST}:{port}", result.stderr)
