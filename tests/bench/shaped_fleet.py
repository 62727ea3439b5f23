"""One service on a shaped network: an agent on each host, and nginx on the origin.

ZooKeeper, the coordinator and the commands run at the bridge's address, which has no limit.
"""

import concurrent.futures
import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ensemble import CLASS_PATH
from fleet import DATASET, HOST, Fleet, get_agent_name, send_http_request
from nginx import start_nginx
from processes import read_zookeeper_counters
from shaped_network import BRIDGE_ADDRESS, Host, Network

PEER_PORT = 7400
HTTP_PORT = 7401
POLL_SECONDS = 0.02
HEALTH_PROBE_INTERVAL_SECONDS = 0.05


def start_zookeeper(fleet: Fleet) -> None:
    """Listens on every address of the private namespace; `serve --dev` is for loopback only."""
    directory = fleet.directory / "zookeeper"
    directory.mkdir()
    (directory / "hosts").write_text(f"{HOST} localhost {os.uname().nodename}\n")
    (directory / "zoo.cfg").write_text(
        f"tickTime=500\ndataDir={directory}\nclientPort={fleet.zookeeper_port}\n"
        "maxClientCnxns=0\nadmin.enableServer=false\n4lw.commands.whitelist=srvr,mntr\n")
    fleet.start("zookeeper", "java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:-UsePerfData",
                f"-Djdk.net.hosts.file={directory / 'hosts'}", "-Dzookeeper.preAllocSize=4096",
                "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", CLASS_PATH,
                "org.apache.zookeeper.server.ZooKeeperServerMain", directory / "zoo.cfg")

    def is_serving() -> bool:
        # A server that is starting may accept a connection and never close it.
        with contextlib.suppress(OSError):
            return bool(read_zookeeper_counters(fleet, timeout_seconds=0.5))
        return False

    fleet.wait_until(is_serving, "ZooKeeper serves")
    fleet.zookeeper_address = f"{BRIDGE_ADDRESS}:{fleet.zookeeper_port}"


def hash_files(directory: Path) -> dict[Path, str]:
    """Returns the SHA-256 of each file except the manifest, keyed by relative path."""
    digests = {}
    for path in directory.rglob("*"):
        if path.is_file() and path.name != "lockstep.manifest":
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            digests[path.relative_to(directory)] = digest.hexdigest()
    return digests


class ShapedFleet:
    """nginx serves `origin_root` at `origin_url`. Only the agent of `probed_host` has --http."""

    def __init__(self, fleet: Fleet, network: Network, probed_host: Host) -> None:
        self.fleet = fleet
        self.network = network
        self.probed_host = probed_host
        self.origin_root = fleet.directory / "www"
        self.origin_root.mkdir()
        # A proxy from the environment would be unreachable from the private namespaces.
        os.environ["no_proxy"] = "*"
        with network.origin.enter_namespace():
            start_nginx(fleet, "access_log off; sendfile on;",
                        f"listen {network.origin.address}:80; root {self.origin_root};")
        self.origin_url = f"http://{network.origin.address}"
        start_zookeeper(fleet)
        fleet.start_coordinator("coordinator")
        fleet.apply_spec({"services": {"a": {"max_parallel": "100%"}}, "min_capacity": "0%"},
                         "--insecure")
        for host in network.hosts:
            flags = ["--service", "a", "--peer-address", f"{host.address}:{PEER_PORT}"]
            if network.zone_link_devices:
                flags += ["--zone", f"zone{host.zone_index}"]
            if host == probed_host:
                flags += ["--http", str(HTTP_PORT)]
            fleet.start_agent(host.name, *flags, launcher=host.launcher)
        fleet.wait_for_agents()

    def get_agent_pid(self, host: Host) -> int:
        return self.fleet.get_pid(get_agent_name(host.name))

    def kill_agent(self, host: Host) -> None:
        self.fleet.kill(get_agent_name(host.name))

    def start_rollout(self, version: str, source_name: str) -> None:
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--detach",
                                "--allow-size-change",
                                "--from", f"a={self.origin_url}/{source_name}")

    def wait_for_data(self, version: str, hosts: Iterable[Host]) -> None:
        for host in hosts:
            self.fleet.wait_until(self._get_version_directory(version, host).exists,
                                  f"{host.name} has {version}", POLL_SECONDS)

    def wait_for_finish(self, version: str) -> None:
        self.fleet.wait_for_log("coordinator", f"{version} finished")

    def verify_data(self, version: str, hosts: list[Host]) -> None:
        """Compares the copies on `hosts` with the directory `version` in `origin_root`."""
        directories = [self._get_version_directory(version, host) for host in hosts]
        expected_digests = hash_files(self.origin_root / version)
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as executor:
            for directory, digests in zip(directories, executor.map(hash_files, directories)):
                if differences := digests.items() ^ expected_digests.items():
                    raise RuntimeError(f"{directory / min(differences)[0]} is missing, unexpected "
                                       "or has a different SHA-256 than at the origin")

    @contextlib.contextmanager
    def probe_health(self) -> Iterator[list[float]]:
        """Yields a list that collects the latencies of /healthz, in seconds, until the block ends.

        The requests use the loopback device of `probed_host`, so they do not queue on its link.
        """
        latencies: list[float] = []
        stop_requested = threading.Event()

        def send_probes() -> None:
            with self.probed_host.enter_namespace():
                while not latencies or not stop_requested.wait(HEALTH_PROBE_INTERVAL_SECONDS):
                    start_time = time.perf_counter()
                    status, body, _ = send_http_request(HTTP_PORT, "/healthz")
                    latencies.append(time.perf_counter() - start_time)
                    if status != 200:
                        raise RuntimeError(
                            f"/healthz of {self.probed_host.name} returned {status}: {body}")

        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            probes = executor.submit(send_probes)
            try:
                yield latencies
            finally:
                stop_requested.set()
            probes.result()

    def _get_version_directory(self, version: str, host: Host) -> Path:
        return self.fleet.directory / host.name / DATASET / "versions" / version
