"""Finds the supervisors and service processes that the agents of one fleet run for --exec."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

SAMPLE_INTERVAL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Process:
    pid: int
    parent_pid: int
    start_ticks: int  # Distinguishes it from a later process with the same pid.
    is_agent_program: bool
    environment: dict[str, str] = dataclasses.field(compare=False, repr=False)

    @property
    def is_service(self) -> bool:
        return not self.is_agent_program and self.environment.get("PORT") != os.environ.get("PORT")

    @property
    def version(self) -> str:
        return self.environment["LOCKSTEP_VERSION"]

    def uses_directory(self, directory: Path) -> bool:
        return any(value.startswith(f"{directory}/") for value in self.environment.values())

    def is_running(self) -> bool:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, _, start_ticks = _read_stat(self.pid)
            return state != "Z" and start_ticks == self.start_ticks
        return False

    def send_signal(self, signal_number: int) -> None:
        """Does nothing if the process has exited."""
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(self.pid)) as pidfd:
            if self.is_running():
                signal.pidfd_send_signal(pidfd.fileno(), signal_number)


def list_processes(directory: Path) -> list[Process]:
    """Returns the agents, supervisors and services whose arguments name a path in `directory`."""
    processes = []
    for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if bytes(directory) + b"/" in Path(f"/proc/{pid}/cmdline").read_bytes():
                processes.append(_read_process(pid))
    return [process for process in processes if process.is_agent_program or process.is_service]


class ProcessCountMonitor:
    """Samples the number of service processes of each node, for the duration of a `with` block."""

    def __init__(self, directory: Path, nodes: Iterable[str]) -> None:
        self.peak_counts = dict.fromkeys(nodes, 0)
        self._directory = directory
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._sample_counts)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _sample_counts(self) -> None:
        while not self._stop_requested.wait(SAMPLE_INTERVAL_SECONDS):
            processes = list_processes(self._directory)
            for node, peak_count in self.peak_counts.items():
                count = sum(process.is_service and process.uses_directory(self._directory / node)
                            for process in processes)
                self.peak_counts[node] = max(peak_count, count)


def _read_process(pid: int) -> Process:
    _, parent_pid, start_ticks = _read_stat(pid)
    variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return Process(pid, parent_pid, start_ticks,
                   Path(f"/proc/{pid}/exe").readlink().name.startswith("lockstep-agent"),
                   dict(variable.partition("=")[::2] for variable in variables))


def _read_stat(pid: int) -> tuple[str, int, int]:
    """Returns the state, the parent's pid and the start time in clock ticks."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return fields[0], int(fields[1]), int(fields[19])
