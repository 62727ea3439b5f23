"""Locks on a real ensemble, whose follower is cut off from its peers but still answers clients."""

import contextlib
import signal
import unittest
from unittest import mock

from build_paths import PROGRAMS_DIR
from ensemble import SERVERS, Ensemble
from fleet import run_fleet


class IsolatedFollower(unittest.TestCase):
    def setUp(self):
        # As in Debian's configuration. The isolated follower then serves for longer than a lease.
        self.enterContext(mock.patch("ensemble.TICK_SECONDS", 2))
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.ensemble = Ensemble(self.fleet, self.enterContext(contextlib.ExitStack()))
        self.ensemble.start()

    def start_holder(self, name, lock_name, servers, session_timeout, script):
        self.fleet.start(name, PROGRAMS_DIR / "lockstep", "lock", lock_name, "--zk", servers,
                         "--session-timeout", session_timeout, "--", "sh", "-c", script)

    def test_a_holder_reconnects_or_exits_before_its_successor_starts(self):
        leader, follower, _ = self.ensemble.list_servers_leader_first()
        addresses = dict(zip(SERVERS, self.ensemble.address.split(",")))
        pid_file = self.fleet.directory / "single_server.pid"
        self.start_holder("single_server", "x", addresses[follower], "4s",
                          f"trap '' TERM; echo $$ >{pid_file}; echo holding; exec sleep 600")
        self.fleet.wait_for_log("single_server", "holding")

        # Its links to the other two servers are cut at first, so it connects to that follower.
        servers = self.ensemble.create_client_relays("multi_server")
        other_relays = self.ensemble.get_relays(
            "multi_server", tuple(server for server in SERVERS if server != follower))
        for relay in other_relays:
            relay.partition()
        self.start_holder("multi_server", "y", servers, "10s", "echo holding; exec sleep 600")
        self.fleet.wait_for_log("multi_server", "holding")
        for relay in other_relays:
            relay.heal()

        for relay in self.ensemble.get_relays(follower):
            relay.partition()
        successor_result = self.fleet.try_lockstep("lock", "x", "--zk", addresses[leader], "--",
                                                   "sh", "-c", f"! kill -0 $(cat {pid_file})")
        self.assertEqual(successor_result.returncode, 0, "the first command outlived its lock")
        self.assertEqual(self.fleet.reap("single_server"), 3)

        contender_result = self.fleet.try_lockstep("lock", "y", "--zk", addresses[leader],
                                                   "--timeout", "6s", "--", "true")
        self.assertIn("did not get the lock y", contender_result.stderr)
        self.fleet.send_signal("multi_server", signal.SIGTERM)
        self.assertEqual(self.fleet.reap("multi_server"), 128 + signal.SIGTERM)
