"""Continuously runs rollouts, rollbacks, and rollouts of corrupt data that must roll back."""

import collections
import concurrent.futures
import contextlib
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from fleet import DATASET
from mesh import Mesh

# Error messages that an injected fault may cause, by exit code. Any other error fails the drill.
TOLERATED_ERRORS = {1: ("left or vanished after taking it",),
                    2: ("cannot roll", "has no earlier version",
                        "has been asked for and has not started"),
                    3: ("ZooKeeper",)}
# The cause of a rollout that failed because a service process was killed or hung.
PROCESS_FAULT_ERROR = re.compile("the ((re)?load|health) hook|the analysis found|service is down")
RETRY_SECONDS = 0.25


class RolloutDriver:
    """Runs commands on a background thread for the duration of a `with` block."""

    def __init__(self, mesh: Mesh, seed: int) -> None:
        self.outcome_counts: collections.Counter[str] = collections.Counter()
        self._mesh = mesh
        self._rng = random.Random(seed)
        self._last_finished_index = 0  # The index in `mesh.versions` of the last finished rollout.
        self._stop_requested = threading.Event()
        self._allows_rollbacks = True
        # The end time of each fault in a service process. It is infinite while the fault lasts.
        self._process_fault_end_times: dict[object, float] = {}
        self._operation_start_time = 0.0

    def __enter__(self) -> Self:
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self._future = self._pool.submit(self._run_operations)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self._stop_requested.set()
        # After an exception, the running command may never exit.
        self._pool.shutdown(wait=False)
        if not exception_type:
            self._future.result()

    def wait_for_progress(self) -> None:
        """Waits until a rollout that starts after this call has finished."""
        next_index = len(self._mesh.versions)
        self._mesh.fleet.wait_until(
            lambda: self._future.done() or self._last_finished_index >= next_index,
            "a rollout finishes after the faults")
        if self._future.done():
            self._future.result()

    @contextlib.contextmanager
    def restrict_to_rollouts(self) -> Iterator[None]:
        self._allows_rollbacks = False
        self.wait_for_progress()
        yield
        self._allows_rollbacks = True

    @contextlib.contextmanager
    def tolerate_failed_rollouts(self) -> Iterator[None]:
        """Tolerates PROCESS_FAULT_ERROR from the commands that overlap the `with` block."""
        key = object()
        self._process_fault_end_times[key] = float("inf")
        yield
        self._process_fault_end_times[key] = time.monotonic()

    def _run_operations(self) -> None:
        while not self._stop_requested.is_set():
            operations: list[Callable[[], None]] = [self._roll_out] * 7
            if self._allows_rollbacks:
                operations += [self._roll_back, self._start_and_roll_back,
                               self._roll_out_corrupt_data]
            self._operation_start_time = time.monotonic()
            self._rng.choice(operations)()

    def _roll_out(self) -> None:
        version, source = self._mesh.create_version()
        if self._run_command("rollouts", "rollout", "--version", version, "--from", source):
            self._last_finished_index = self._mesh.versions.index(version)

    def _roll_back(self, counter_label: str = "rollbacks") -> None:
        self._run_command(counter_label, "rollback")
        # A rollback that lost its ZooKeeper connection may still have pinned the dataset.
        while not self._run_command("", "resume", "--unpin"):
            if self._stop_requested.is_set():
                return

    def _start_and_roll_back(self) -> None:
        version, source = self._mesh.create_version()
        if self._run_command("", "rollout", "--version", version, "--from", source, "--detach"):
            self._stop_requested.wait(self._rng.uniform(0, 0.3))
            self._roll_back("rollbacks of a rollout just begun")

    def _roll_out_corrupt_data(self) -> None:
        version, source = self._mesh.create_version()
        (source / self._rng.choice(self._mesh.service_ids) / "data").write_text("unreadable")
        result = self._mesh.fleet.try_lockstep("rollout", DATASET, "--version", version,
                                               "--from", source)
        is_rejected = result.returncode == 1 and re.search("the (re)?load hook", result.stderr)
        if is_rejected and "lost ZooKeeper" in result.stderr:
            self.outcome_counts["commands that a fault made exit 1"] += 1
        elif is_rejected and "was rolled back" in result.stderr:
            self.outcome_counts["bad versions rolled back unasked"] += 1
        else:
            self._check_tolerated_error(result.args, result.returncode, result.stderr)

    def _run_command(self, counter_label: str, subcommand: str, *flags: object) -> bool:
        result = self._mesh.fleet.try_lockstep(subcommand, DATASET, *flags)
        if result.returncode != 0:
            self._check_tolerated_error(result.args, result.returncode, result.stderr)
        elif counter_label:
            self.outcome_counts[counter_label] += 1
        return result.returncode == 0

    def _check_tolerated_error(self, command: list[str], exit_code: int, message: str) -> None:
        overlaps_process_fault = any(end_time > self._operation_start_time for end_time
                                     in self._process_fault_end_times.copy().values())
        if not (any(fragment in message for fragment in TOLERATED_ERRORS.get(exit_code, ()))
                or (exit_code == 1 and overlaps_process_fault
                    and PROCESS_FAULT_ERROR.search(message))):
            raise RuntimeError(f"lockstep {' '.join(command[1:])} exited {exit_code}: {message}")
        self.outcome_counts[f"commands that a fault made exit {exit_code}"] += 1
        self._stop_requested.wait(RETRY_SECONDS)
