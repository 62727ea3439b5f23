"""Injects faults, and reverts each after its duration."""

import collections
import concurrent.futures
import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import endless_stream
import fail_static
import failover
import phase_kills
from deployment import Deployment, LogTail
from ensemble import SERVERS, SYNC_LIMIT_TICKS, TICK_SECONDS
from fleet import get_agent_name
from load import Load
from rollout_driver import RolloutDriver
from schedule import LONG_HANG_SECONDS_RANGE, Action, Fault

RESET_INTERVAL_SECONDS = 0.25
SERVICE_ACTIONS = (Action.HANG_SERVICE, Action.ENDLESS_STREAM)


class Injector:
    def __init__(self, deployment: Deployment, load: Load, rollout_driver: RolloutDriver) -> None:
        self.seconds_to_next_grant: list[float] = []
        # For each long hang, whether a health check detected it. None runs during a swap.
        self.long_hangs_detected: list[bool] = []
        # By (victim, phase): the kills that were scheduled for it, and those that hit it.
        self.scheduled_kill_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self.actual_kill_counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._kill_counts_lock = threading.Lock()
        self._deployment = deployment
        self._fleet = deployment.fleet
        self._ensemble = deployment.ensemble
        self._load = load
        self._rollout_driver = rollout_driver
        self._cancelled = threading.Event()

    def run(self, episode: list[Fault], roles: dict[str, str]) -> set[str]:
        """Injects and reverts the faults. Returns the members that they cut off from ZooKeeper."""
        logs = {member: LogTail(self._fleet.get_log_path(get_agent_name(member)))
                for member in self._deployment.members}
        episode = [fault for fault in episode if fault.action not in SERVICE_ACTIONS]
        if not episode:
            return set()
        if len(episode) == 1:
            # Run it on the main thread, so that a signal can interrupt its long waits.
            affected_processes = self._inject(episode[0], roles)
        else:
            affected_processes = self._inject_concurrently(episode, roles)
        return {member for member, log in logs.items()
                if get_agent_name(member) in affected_processes or "lost ZooKeeper" in log.read()}

    @contextlib.contextmanager
    def run_service_faults(self, episode: list[Fault]) -> Iterator[None]:
        """Runs the SERVICE_ACTIONS faults concurrently with the `with` block, then joins them."""
        with concurrent.futures.ThreadPoolExecutor(len(episode)) as pool:
            futures = [pool.submit(self._inject_into_service, fault)
                       for fault in episode if fault.action in SERVICE_ACTIONS]
            try:
                yield
            except BaseException:
                self._cancelled.set()
                raise
            for future in futures:
                future.result()

    def _inject_into_service(self, fault: Fault) -> None:
        self._cancelled.wait(fault.start_delay_seconds)
        if fault.action is Action.ENDLESS_STREAM:
            return endless_stream.receive_until_closed(self._deployment, self._load)
        node = fault.targets[0]
        log = LogTail(self._fleet.get_log_path(get_agent_name(node)))
        if self._deployment.is_blue_green:
            self._freeze_service_processes(node, fault.seconds)
        else:
            self._freeze(node, fault.seconds)
        if fault.seconds >= LONG_HANG_SECONDS_RANGE[0]:
            self.long_hangs_detected.append("the health hook got no answer" in log.read())

    def _inject_concurrently(self, episode: list[Fault], roles: dict[str, str]) -> set[str]:
        with concurrent.futures.ThreadPoolExecutor(len(episode)) as pool:
            try:
                return set().union(*pool.map(lambda fault: self._inject(fault, roles), episode))
            except BaseException:
                self._cancelled.set()
                raise

    def _inject(self, fault: Fault, roles: dict[str, str]) -> set[str]:
        """Returns the affected processes: the targets, and the clients of targeted servers."""
        targets = [roles.get(target) or get_agent_name(target) for target in fault.targets]
        self._cancelled.wait(fault.start_delay_seconds)
        if fault.action is Action.FAILOVER:
            with self._rollout_driver.restrict_to_rollouts():
                self.seconds_to_next_grant += failover.measure_failover(self._deployment, *targets)
            return set()
        if fault.kill_case:
            self._kill_in_phase(fault.targets[0], *fault.kill_case, fault.seconds)
            return set(targets) if fault.kill_case[0] is phase_kills.Victim.AGENT else set()
        affected_processes = set(targets).union(*map(self._ensemble.get_clients, targets))
        match fault.action:
            case Action.KILL:
                with self._kill_and_restart(targets):
                    self._cancelled.wait(fault.seconds)
            case Action.FREEZE:
                self._freeze(targets[0], fault.seconds)
            case Action.PARTITION:
                self._partition(targets[0], SERVERS, fault.seconds)
            case Action.PARTITION_PAIR:
                self._partition(targets[0], (targets[1],), fault.seconds)
            case Action.RESET_CONNECTIONS:
                self._reset_repeatedly(targets[0], fault.seconds)
            case Action.RESTART_WITHOUT_ZOOKEEPER:
                with self._tolerate_process_faults(), self._kill_and_restart(list(SERVERS)):
                    with self._load.pause():
                        fail_static.check_restart_without_zookeeper(self._deployment,
                                                                    fault.targets[0])
                    self._load.wait_for_more_responses()
                    self._cancelled.wait(fault.seconds)
        return affected_processes

    def _tolerate_process_faults(self) -> contextlib.AbstractContextManager[None]:
        """With --exec, a fault in a service process may fail the rollout that started it."""
        return (self._rollout_driver.tolerate_failed_rollouts() if self._deployment.is_blue_green
                else contextlib.nullcontext())

    def _kill_in_phase(self, node: str, victim: phase_kills.Victim, phase: str,
                       seconds: float) -> None:
        is_agent = victim is phase_kills.Victim.AGENT
        with contextlib.nullcontext() if is_agent else self._tolerate_process_faults():
            actual_phase = phase_kills.kill_in_phase(self._deployment.mesh, node, victim, phase,
                                                     seconds, self._cancelled)
        with self._kill_counts_lock:
            self.scheduled_kill_counts[victim, phase] += 1
            self.actual_kill_counts[victim, actual_phase] += 1

    def _freeze_service_processes(self, node: str, seconds: float) -> None:
        processes = self._fleet.list_service_processes(node)
        with self._tolerate_process_faults():
            for process in processes:
                process.send_signal(signal.SIGSTOP)
            self._cancelled.wait(seconds)
            for process in processes:
                process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _kill_and_restart(self, targets: list[str]) -> Iterator[None]:
        for target in targets:
            self._fleet.kill(target)
        yield
        for target in targets:
            self._fleet.restart(target)

    def _freeze(self, process: str, seconds: float) -> None:
        self._fleet.send_signal(process, signal.SIGSTOP)
        self._cancelled.wait(seconds)
        self._fleet.send_signal(process, signal.SIGCONT)

    def _partition(self, target: str, servers: tuple[str, ...], seconds: float) -> None:
        relays = self._ensemble.get_relays(target, servers)
        for relay in relays:
            relay.partition()
        self._cancelled.wait(seconds)
        if target in SERVERS and servers == SERVERS and seconds > SYNC_LIMIT_TICKS * TICK_SECONDS:
            # If the server keeps serving, its traffic has bypassed the relays.
            self._fleet.wait_until(lambda: self._cancelled.is_set() or not self._ensemble.get_mode(
                target), f"{target} has lost its quorum")
        for relay in relays:
            relay.heal()

    def _reset_repeatedly(self, target: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._cancelled.is_set():
            for relay in self._ensemble.get_relays(target):
                relay.reset_connections()
            self._cancelled.wait(RESET_INTERVAL_SECONDS)
