"""Hosts in network namespaces, on bandwidth-limited links to private bridges. It needs root.

No namespace has a name or a route out of the network, so no packet leaves the machine, and the
kernel removes every device when the last process exits.
"""

import contextlib
import ctypes
import dataclasses
import ipaddress
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

CLONE_NEWNET = 0x40000000
THREAD_NAMESPACE_PATH = "/proc/thread-self/ns/net"
BRIDGE_ADDRESS = "10.77.0.1"
FIRST_HOST_ADDRESS = ipaddress.IPv4Address("10.77.1.1")
PREFIX_LENGTH = 16
ZONE_LINK_DEVICES = ("zonelink0", "zonelink1")  # The two ends of the link between the bridges.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Byte counts, including packet headers, from the side of the link opposite the bridge."""

    sent_bytes: int
    received_bytes: int


def _call_libc(function_name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function_name)(*arguments) != 0:
        error = ctypes.get_errno()
        raise OSError(error, f"{function_name}(CLONE_NEWNET): {os.strerror(error)}")


@contextlib.contextmanager
def _enter_namespace(path: str | None = None) -> Iterator[None]:
    """Moves the calling thread into the network namespace at `path`, or else into a new one."""
    with open(THREAD_NAMESPACE_PATH) as previous_namespace:
        if path is None:
            _call_libc("unshare", CLONE_NEWNET)
        else:
            with open(path) as namespace:
                _call_libc("setns", namespace.fileno(), CLONE_NEWNET)
        try:
            yield
        finally:
            _call_libc("setns", previous_namespace.fileno(), CLONE_NEWNET)


def _run_command(command: list[str], input_lines: Iterable[str] = ()) -> str:
    result = subprocess.run(command, input="".join(f"{line}\n" for line in input_lines),
                            capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def _run_ip_commands(commands: Iterable[str]) -> None:
    _run_command(["ip", "-batch", "-"], commands)


def _limit_egress(device: str, rate_mbit: float | None) -> None:
    qdisc = "pfifo" if rate_mbit is None else f"tbf rate {rate_mbit}mbit burst 128kb latency 20ms"
    _run_command(f"tc qdisc replace dev {device} root {qdisc}".split())


def _format_mac_address(address: str) -> str:
    return "02:00:" + ipaddress.IPv4Address(address).packed.hex(":")


def _format_neighbor_commands(device: str, addresses: list[str]) -> list[str]:
    """Permanent entries do not count towards gc_thresh3, whose default fits only 32 hosts."""
    return [f"neighbor add {address} lladdr {_format_mac_address(address)} dev {device} "
            "nud permanent" for address in addresses]


@dataclasses.dataclass(frozen=True)
class Host:
    name: str  # Also the name of the bridge's end of the host's link.
    address: str
    zone_index: int
    namespace_path: str

    @property
    def launcher(self) -> list[str]:
        """A command prefix that execs its arguments on this host."""
        return ["nsenter", f"--net={self.namespace_path}"]

    def enter_namespace(self) -> contextlib.AbstractContextManager[None]:
        """Moves the calling thread to this host for the duration of a `with` block."""
        return _enter_namespace(self.namespace_path)

    def limit_bandwidth(self, rate_mbit: float | None) -> None:
        """Limits upload and download to `rate_mbit` each. None removes the limits."""
        _limit_egress(self.name, rate_mbit)
        with self.enter_namespace():
            _limit_egress("eth0", rate_mbit)

    def corrupt_responses(self, port: int) -> None:
        """Overwrites 4 bytes in each packet of over 1,400 bytes that this host sends from `port`.

        The bytes are 1,024 bytes into the TCP segment, after any HTTP header. The receiver accepts
        them, because a veth device neither computes nor verifies TCP checksums.
        """
        with self.enter_namespace():
            _run_command(["nft", "-f", "-"], [
                "add table ip faults",
                "add chain ip faults output { type filter hook output priority 0; }",
                f"add rule ip faults output tcp sport {port} meta length > 1400 "
                f"@th,{8 * 1024},32 set 0xdeadbeef counter"])

    def count_corrupted_packets(self) -> int:
        """Requires an earlier call to corrupt_responses()."""
        with self.enter_namespace():
            table = _run_command(["nft", "list", "table", "ip", "faults"])
        return int(re.findall(r"counter packets (\d+)", table)[0])


@dataclasses.dataclass(frozen=True)
class Network:
    """Create one with create_network(), and use it on the same thread."""

    origin: Host
    hosts: list[Host]
    zone_link_devices: tuple[str, ...]  # Empty if there is one zone.

    def limit_bandwidth(self, rate_mbit: float) -> None:
        """Limits every link to `rate_mbit` in each direction."""
        for host in (self.origin, *self.hosts):
            host.limit_bandwidth(rate_mbit)
        for device in self.zone_link_devices:
            _limit_egress(device, rate_mbit)

    def read_traffic(self, baseline: dict[str, Traffic] | None = None) -> dict[str, Traffic]:
        """Returns the traffic since `baseline`, keyed by host name or zone link device."""
        traffic = {}
        for line in Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]:
            device, *counters = line.replace(":", " ").split()
            start = baseline[device] if baseline else Traffic(0, 0)
            traffic[device] = Traffic(int(counters[0]) - start.sent_bytes,
                                      int(counters[8]) - start.received_bytes)
        return traffic


def _connect_hosts(hosts: list[Host], zone_count: int) -> None:
    addresses = [host.address for host in hosts]
    commands = ["link set lo up"]
    commands += [f"link add bridge{index} up type bridge" for index in range(zone_count)]
    commands += [f"link set bridge0 address {_format_mac_address(BRIDGE_ADDRESS)}",
                 f"address add {BRIDGE_ADDRESS}/{PREFIX_LENGTH} dev bridge0"]
    if zone_count > 1:
        commands.append("link add {} type veth peer name {}".format(*ZONE_LINK_DEVICES))
        commands += [f"link set {device} master bridge{index} up"
                     for index, device in enumerate(ZONE_LINK_DEVICES)]
    for host in hosts:
        commands += [f"link add {host.name} type veth peer name eth0 netns {host.namespace_path}",
                     f"link set {host.name} master bridge{host.zone_index} up"]
    _run_ip_commands(commands + _format_neighbor_commands("bridge0", addresses))
    for host in hosts:
        with host.enter_namespace():
            _run_ip_commands([
                "link set lo up", f"link set eth0 address {_format_mac_address(host.address)} up",
                f"address add {host.address}/{PREFIX_LENGTH} dev eth0",
                *_format_neighbor_commands("eth0", [BRIDGE_ADDRESS, *addresses])])


@contextlib.contextmanager
def create_network(host_count: int, has_two_zones: bool) -> Iterator[Network]:
    """Creates an origin and `host_count` hosts, whose links are not yet limited.

    Inside the `with` block, the calling thread and the processes that it starts are in the
    bridges' namespace, at BRIDGE_ADDRESS. That address and the origin are in zone 0.
    """
    zone_count = 2 if has_two_zones else 1
    with _enter_namespace(), contextlib.ExitStack() as cleanup:
        hosts = []
        for index in range(host_count + 1):
            with _enter_namespace():
                namespace = cleanup.enter_context(open(THREAD_NAMESPACE_PATH))
            hosts.append(Host(f"host{index}", str(FIRST_HOST_ADDRESS + index), index % zone_count,
                              f"/proc/{os.getpid()}/fd/{namespace.fileno()}"))
        _connect_hosts(hosts, zone_count)
        yield Network(hosts[0], hosts[1:], ZONE_LINK_DEVICES if has_two_zones else ())
