"""Three ZooKeeper servers on loopback, with a relay on every link to or between them."""

import contextlib
import itertools
import re
import socket

from fleet import HOST, Fleet
from relay import Relay

SERVERS = ("zookeeper-1", "zookeeper-2", "zookeeper-3")
TICK_SECONDS = 0.5
SYNC_LIMIT_TICKS = 6
CLASS_PATH = "/usr/share/java/slf4j-simple.jar:/usr/share/java/zookeeper.jar"


class Ensemble:
    def __init__(self, fleet: Fleet, cleanup: contextlib.ExitStack) -> None:
        self._fleet = fleet
        self._cleanup = cleanup
        self._client_ports = {server: fleet.reserve_port() for server in SERVERS}
        self._peer_ports = {server: (fleet.reserve_port(), fleet.reserve_port())
                            for server in SERVERS}
        self._relays: dict[tuple[str, str], list[Relay]] = {}  # Keyed by (client, server).
        self.address = ",".join(f"{HOST}:{port}" for port in self._client_ports.values())

    def start(self) -> None:
        for caller, server in itertools.permutations(SERVERS, 2):
            self._relays[caller, server] = [self._start_relay(port, (_get_relay_host(caller), port))
                                            for port in self._peer_ports[server]]
        for server in SERVERS:
            self._start_server(server)
        self._fleet.wait_until(self.list_servers_leader_first, "the ensemble serves")

    def create_client_relays(self, program: str) -> str:
        """Creates a relay from `program` to each server, and returns its --zk address."""
        for server, port in self._client_ports.items():
            self._relays[program, server] = [self._start_relay(port, (HOST, 0))]
        return ",".join(f"{HOST}:{self._relays[program, server][0].port}" for server in SERVERS)

    def get_relays(self, endpoint: str, peers: tuple[str, ...] = SERVERS) -> list[Relay]:
        """Returns the relays between `endpoint` and `peers`, in both directions."""
        return [relay for peer in peers for pair in ((endpoint, peer), (peer, endpoint))
                for relay in self._relays.get(pair, [])]

    def get_clients(self, server: str) -> set[str]:
        return {caller for (caller, callee), relays in self._relays.items()
                if callee == server and caller not in SERVERS and relays[0].has_clients}

    def get_mode(self, server: str) -> str:
        """Returns "leader", "follower", or "" if `server` is not serving."""
        try:
            with socket.create_connection((HOST, self._client_ports[server]),
                                          timeout=1) as connection:
                connection.sendall(b"srvr")
                with connection.makefile() as reply:
                    return "".join(re.findall(r"^Mode: (\w+)", reply.read(), re.MULTILINE))
        except OSError:
            return ""

    def list_servers_leader_first(self) -> list[str]:
        """Returns the leader and then its two followers, or [] unless all three are serving."""
        modes = {server: self.get_mode(server) for server in SERVERS}
        if sorted(modes.values()) != ["follower", "follower", "leader"]:
            return []
        return sorted(SERVERS, key=lambda server: modes[server] != "leader")

    def find_diverged_servers(self) -> list[str]:
        """Returns the servers that have logged a digest mismatch with the ensemble."""
        return [server for server in SERVERS
                if "digest mismatch" in self._fleet.read_log(server)]

    def _start_relay(self, port: int, address: tuple[str, int]) -> Relay:
        return self._cleanup.enter_context(contextlib.closing(Relay(port, address)))

    def _start_server(self, server: str) -> None:
        directory = self._fleet.directory / server
        directory.mkdir()
        (directory / "myid").write_text(str(SERVERS.index(server) + 1))
        # Servers exchange their addresses, so all need the same configuration. A separate hosts
        # file for each server resolves the peers' names to that server's relays.
        (directory / "hosts").write_text(f"{HOST} localhost {socket.gethostname()}\n" + "".join(
            f"{HOST if peer == server else _get_relay_host(server)} {peer}\n" for peer in SERVERS))
        (directory / "zoo.cfg").write_text("\n".join([
            f"tickTime={round(1000 * TICK_SECONDS)}", "initLimit=10",
            f"syncLimit={SYNC_LIMIT_TICKS}", f"dataDir={directory}", f"clientPortAddress={HOST}",
            f"clientPort={self._client_ports[server]}", "maxClientCnxns=0",
            "admin.enableServer=false", "4lw.commands.whitelist=srvr",
            *(f"server.{number}={peer}:{quorum_port}:{election_port}"
              for number, (peer, (quorum_port, election_port))
              in enumerate(self._peer_ports.items(), 1))]))
        self._fleet.start(
            server, "java", "-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
            "-XX:-UsePerfData", f"-Djdk.net.hosts.file={directory / 'hosts'}",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-Dzookeeper.preAllocSize=4096",
            "-Dzookeeper.jmx.log4j.disable=true",
            # After a partition, a server would otherwise take up to a minute to reconnect.
            "-Dzookeeper.fastleader.maxNotificationInterval=1000",
            "-cp", CLASS_PATH, "org.apache.zookeeper.server.quorum.QuorumPeerMain",
            directory / "zoo.cfg")


def _get_relay_host(server: str) -> str:
    return f"127.0.{SERVERS.index(server) + 1}.1"
