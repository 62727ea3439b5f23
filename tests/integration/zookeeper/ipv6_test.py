"""The programs reach ZooKeeper from a host that has no IPv4 address but that of loopback."""

import subprocess
import sys
import unittest

from build_paths import PROGRAMS_DIR

# Runs in the new network namespace. Exits 0 once the program has sent a handshake to the listener.
LISTENER_SCRIPT = """
import socket, subprocess, sys
with socket.create_server(("fd00::1", 2181), family=socket.AF_INET6) as listener:
    listener.settimeout(45)
    with subprocess.Popen([sys.argv[1], "serve", "--zk", "[fd00::1]:2181"]) as program:
        try:
            assert listener.accept()[0].recv(4)
        finally:
            program.kill()
"""


class Ipv6OnlyHost(unittest.TestCase):
    def test_connects(self):
        setup_script = 'ip link set lo up && ip address add fd00::1/64 dev lo nodad && exec "$@"'
        result = subprocess.run(
            ["unshare", "--map-root-user", "--net", "sh", "-c", setup_script, "sh",
             sys.executable, "-c", LISTENER_SCRIPT, PROGRAMS_DIR / "lockstep"],
            capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
