"""The resource usage and limits of processes, from Linux and from ZooKeeper's counters."""

import ctypes
import os
import re
import resource
import socket
import time
from pathlib import Path

from fleet import HOST, Fleet


def read_proc_field(pid: int, file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[0])


def read_cpu_seconds(pid: int) -> float:
    """Includes threads that have exited. /proc has a resolution of only 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"process {pid}: {os.strerror(error)}")
    return time.clock_gettime(clock.value)


def read_rss_mib(pid: int) -> float:
    return read_proc_field(pid, "status", "VmRSS") / 1024


def read_peak_rss_mib(pid: int) -> float:
    """The peak since the process started, or since reset_peak_rss()."""
    return read_proc_field(pid, "status", "VmHWM") / 1024


def reset_peak_rss(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def count_descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def raise_open_file_limit() -> None:
    """Each ZooKeeper session uses several file descriptors."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def read_zookeeper_counters(fleet: Fleet, timeout_seconds: float | None = None) -> dict[str, int]:
    """Returns the server's `mntr` counters, which are independent of the client under test."""
    with (socket.create_connection((HOST, fleet.zookeeper_port), timeout_seconds) as connection,
          connection.makefile() as reply):
        connection.sendall(b"mntr")
        return {name: int(count)
                for name, count in re.findall(r"^zk_(\w+)\t(\d+)$", reply.read(), re.MULTILINE)}


def count_zookeeper_operations(fleet: Fleet) -> int:
    """Sums ZooKeeper's per-namespace read and write counters, which exclude pings."""
    counts = [count for name, count in read_zookeeper_counters(fleet).items()
              if name.startswith("cnt_") and name.endswith("_per_namespace")]
    if not any(counts):
        raise RuntimeError("ZooKeeper does not report its reads and writes")
    return sum(counts)
