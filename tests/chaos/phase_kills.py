"""Kills an agent, a supervisor or a service process in a chosen phase of a blue-green swap."""

import contextlib
import enum
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from failure_classification import PROCESS_KILLED, PROCESS_REPLACED
from fleet import Fleet, get_agent_name
from mesh import Mesh
from process_table import Process

# The standby's phases. "retained" is "open" for the previous version, after the promotion.
PHASES = ("none", "loading", "closed", "opening", "open", "retained", "draining", "unloading")
# After this long, the kill happens in any phase: another fault may block the rollout.
PHASE_TIMEOUT_SECONDS = 30
PHASE_POLL_SECONDS = 0.002  # Some phases last only a few milliseconds.
PROCESS_POLL_SECONDS = 0.05
# From the start of a replacement process until its gate and its callers use it.
REPLACEMENT_SECONDS = 3


class Victim(enum.StrEnum):
    AGENT = "agent"
    SERVING_PROCESS = "serving process"
    SERVING_SUPERVISOR = "serving supervisor"
    STANDBY_PROCESS = "standby process"
    STANDBY_SUPERVISOR = "standby supervisor"

    @property
    def is_standby(self) -> bool:
        return self in (Victim.STANDBY_PROCESS, Victim.STANDBY_SUPERVISOR)


KILL_CASES = [(victim, phase) for victim in Victim for phase in PHASES
              if not (victim.is_standby and phase == "none")]


def kill_in_phase(mesh: Mesh, node: str, victim: Victim, phase: str, seconds: float,
                  cancelled: threading.Event) -> str:
    """Returns the phase of the kill after the recovery. An agent restarts after `seconds`."""
    fleet, agent = mesh.fleet, get_agent_name(node)
    deadline = time.monotonic() + PHASE_TIMEOUT_SECONDS
    actual_phase = ""

    def is_due(state: Any) -> bool:
        return _get_phase(state) == phase or time.monotonic() > deadline or cancelled.is_set()

    def try_kill() -> bool:
        nonlocal actual_phase
        if not is_due(fleet.read_local_state(node)):
            return False
        # A stopped agent cannot leave the phase before the kill.
        fleet.send_signal(agent, signal.SIGSTOP)
        state = fleet.read_local_state(node)
        actual_phase = _get_phase(state)
        if is_due(state) and victim is Victim.AGENT:
            fleet.kill(agent)
            cancelled.wait(seconds)
            fleet.restart(agent)
            return True
        if is_due(state) and (found := _find_victim(fleet, node, victim, state)):
            process, service_process = found
            with record_outage(mesh, node, [service_process]):
                process.send_signal(signal.SIGKILL)
                fleet.send_signal(agent, signal.SIGCONT)
            return True
        fleet.send_signal(agent, signal.SIGCONT)
        return cancelled.wait(PROCESS_POLL_SECONDS)

    fleet.wait_until(try_kill, f"the {victim} of {node} is killed", PHASE_POLL_SECONDS)
    return actual_phase


@contextlib.contextmanager
def record_outage(mesh: Mesh, node: str, processes: list[Process]) -> Iterator[None]:
    """Journals that the block kills `processes` or their supervisors, and awaits replacements."""
    fleet = mesh.fleet

    def is_replaced() -> bool:
        state = fleet.read_local_state(node)
        # The agent restarts no version that it has yet to load or no longer needs.
        required_versions = {state["version"]} if state["door"] in ("opening", "serving") else set()
        if required_versions and _get_phase(state) in ("opening", "open", "retained"):
            required_versions.add(_get_standby_version(state))
        running_versions = {process.version for process in fleet.list_service_processes(node)
                            if _find_supervisor(fleet, process)}
        return (not any(process.is_running() for process in processes)
                and required_versions <= running_versions)

    for process in processes:
        mesh.append_to_journal(node, PROCESS_KILLED, process.version)
    yield
    fleet.wait_until(is_replaced, f"{node} has replaced or unloaded its killed processes",
                     PROCESS_POLL_SECONDS)
    time.sleep(REPLACEMENT_SECONDS)
    for process in processes:
        mesh.append_to_journal(node, PROCESS_REPLACED, process.version)


def _get_standby_version(state: Any) -> str:
    return str(state.get("standby", {}).get("version", ""))


def _get_phase(state: Any) -> str:
    phase = str(state.get("standby", {}).get("phase", "none"))
    is_retained = phase == "open" and _get_standby_version(state) == state["previous"]
    return "retained" if is_retained else phase


def _find_supervisor(fleet: Fleet, service_process: Process) -> Process | None:
    return next((process for process in fleet.list_exec_processes()
                 if process.pid == service_process.parent_pid), None)


def _find_victim(fleet: Fleet, node: str, victim: Victim,
                 state: Any) -> tuple[Process, Process] | None:
    """Returns the process to kill and the service process that is affected, if both exist."""
    version = _get_standby_version(state) if victim.is_standby else state["version"]
    for process in fleet.list_service_processes(node):
        if process.version != version:
            continue
        if victim in (Victim.SERVING_PROCESS, Victim.STANDBY_PROCESS):
            return process, process
        if supervisor := _find_supervisor(fleet, process):
            return supervisor, process
    return None
