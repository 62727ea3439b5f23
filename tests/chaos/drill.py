"""Injects faults into a fleet under load. scripts/drill checks the arguments and runs this."""

import argparse
import collections
import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import convergence
import failure_classification
import schedule
from blue_green_classification import BlueGreenClassifier
from deployment import Deployment, LogTail
from fleet import Fleet, get_agent_name, run_fleet
from injector import Injector
from load import LARGE_BODY, ClientProfile, Load
from process_table import ProcessCountMonitor
from report import BlueGreenReport, Report
from request_kinds import ABANDONED_SUFFIX
from rollout_driver import RolloutDriver

CLIENT_PROFILES = [ClientProfile(b"", keeps_alive=True, interval_seconds=0.05),
                   ClientProfile(b"small enough to retry", keeps_alive=False, interval_seconds=0.1,
                                 is_concurrent=True),
                   ClientProfile(LARGE_BODY[:2 * failure_classification.HAPROXY_BUFFER_BYTES],
                                 keeps_alive=True, interval_seconds=0.1),
                   ClientProfile(b"", keeps_alive=True, interval_seconds=0.3, message_count=5),
                   ClientProfile(b"", keeps_alive=False, interval_seconds=2,
                                 abandons_requests=True)]
POLL_SECONDS = 0.1  # Each poll starts a process.
# An agent logs one of these when its node may have stopped serving a version.
SWAP_LOG_PATTERN = re.compile(r": swapping to |: loading \S+ beside |: unloaded ")


class Drill:
    def __init__(self, deployment: Deployment, seed: int) -> None:
        self._deployment = deployment
        self._mesh = deployment.mesh
        self._report = Report(seed)
        self._load = Load(self._mesh, CLIENT_PROFILES)
        self._rollout_driver = RolloutDriver(self._mesh, seed)
        self._injector = Injector(deployment, self._load, self._rollout_driver)
        self._partitioned_members: dict[str, set[str]] = {}
        self._process_monitor = ProcessCountMonitor(deployment.fleet.directory, self._mesh.nodes)
        if deployment.is_blue_green:
            self._report.blue_green = BlueGreenReport(self._injector.scheduled_kill_counts,
                                                      self._injector.actual_kill_counts,
                                                      self._process_monitor.peak_counts)

    def run(self, fault_count: int) -> Report:
        start_time = time.monotonic()
        self._deployment.start()
        blue_green = self._report.blue_green
        try:
            with self._load, contextlib.ExitStack() as monitors:
                if blue_green:
                    monitors.enter_context(self._process_monitor)
                with self._rollout_driver:
                    self._run_episodes(schedule.generate_episodes(
                        self._report.seed, fault_count, [*self._mesh.nodes],
                        self._deployment.is_blue_green))
                self._report.converged_version = convergence.wait_for_convergence(self._deployment,
                                                                                  self._load)
            if blue_green:
                blue_green.remaining_process_count = convergence.count_processes_after_leaving(
                    self._deployment)
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            self._report.abort_reason = str(error) + "".join(
                f"; {server} has lost transactions (its log reports a digest mismatch)"
                for server in self._deployment.ensemble.find_diverged_servers())
            status = self._deployment.fleet.try_lockstep("status")
            print(status.stdout + status.stderr, file=sys.stderr)
        self._report.seconds = time.monotonic() - start_time
        self._fill_report()
        return self._report

    def _run_episodes(self, episodes: list[list[schedule.Fault]]) -> None:
        for number, episode in enumerate(episodes, 1):
            roles = self._wait_for_recovery()
            print(f"{time.strftime('%T', time.gmtime())} episode {number} of {len(episodes)}: "
                  f"{'; '.join(map(str, episode))}", file=sys.stderr)
            self._mesh.append_to_journal("drill", failure_classification.EPISODE_BEGIN, str(number))
            logs = {node: LogTail(self._deployment.fleet.get_log_path(get_agent_name(node)))
                    for node in self._mesh.nodes}
            self._report.fault_counts.update(fault.kind for fault in episode)
            self._report.overlapping_fault_count += len(episode) if len(episode) > 1 else 0
            # Service and stream faults must cause no failures, so they do not extend the episode.
            with self._injector.run_service_faults(episode):
                self._partitioned_members[str(number)] = self._injector.run(episode, roles)
                self._wait_for_recovery()
                for node, log in logs.items():
                    if SWAP_LOG_PATTERN.search(log.read()):
                        self._mesh.append_to_journal(
                            "drill", failure_classification.SWAP_STARTED, node)
                self._mesh.append_to_journal("drill", failure_classification.EPISODE_END,
                                             str(number))
            self._rollout_driver.wait_for_progress()

    def _wait_for_recovery(self) -> dict[str, str]:
        """Waits until all servers serve and all processes connect. Maps each role to a name."""
        roles: dict[str, str] = {}

        def have_all_recovered() -> bool:
            servers = self._deployment.ensemble.list_servers_leader_first()
            coordinators = self._deployment.get_coordinators_if_recovered() if servers else []
            roles.update(zip(schedule.SERVER_ROLES, servers))
            roles.update(zip((schedule.LEADING_COORDINATOR, schedule.STANDBY_COORDINATOR),
                             coordinators))
            return bool(coordinators)

        self._deployment.fleet.wait_until(have_all_recovered,
                                          "every server and process has recovered", POLL_SECONDS)
        return roles

    def _create_classifier(self) -> failure_classification.FailureClassifier:
        arguments = (self._mesh.read_journal(), self._mesh.nodes, self._partitioned_members)
        if not self._deployment.is_blue_green:
            return failure_classification.FailureClassifier(*arguments)
        return BlueGreenClassifier(*arguments, {(node, request_id): version for request_id, node,
                                                version in self._mesh.read_version_log()})

    def _fill_report(self) -> None:
        report, load = self._report, self._load
        classifier = self._create_classifier()
        for failure in load.failures:
            failure_class, reason = classifier.classify(failure)
            report.failures[failure_class].append(f"{failure.request_id} {reason}: {failure.error}")
        report.request_count = load.request_count
        report.stream_count, report.abandoned_count = load.stream_count, load.abandoned_count
        report.abandoned_by_service = collections.Counter(
            self._mesh.nodes[node].service_id for node, event, subject in classifier.journal
            if event == "request" and subject.endswith(ABANDONED_SUFFIX))
        report.long_hangs_detected = self._injector.long_hangs_detected
        report.mixed_responses = load.mixed_responses
        report.mixed_at_services = self._mesh.find_mixed_requests()
        report.duplicate_executions = [f"{request} in {service_id}"
                                       for request, service_id in load.find_duplicate_executions()]
        report.command_counts = dict(self._rollout_driver.outcome_counts)
        report.seconds_to_next_grant = self._injector.seconds_to_next_grant


def save_logs(fleet: Fleet, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in [*fleet.directory.glob("*.log"), fleet.directory / "journal"]:
        shutil.copy(path, directory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--faults", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--logs", type=Path)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--blue-green", action="store_true")
    options = parser.parse_args()

    signal.signal(signal.SIGHUP, signal.default_int_handler)
    # The relays must outlive the processes, which close their sessions through them.
    with contextlib.ExitStack() as relays, run_fleet(options.programs) as fleet:
        deployment = Deployment(fleet, relays, options.blue_green)
        report = Drill(deployment, options.seed).run(options.faults)
        if options.logs:
            save_logs(fleet, options.logs)
        elif not report.passed:
            fleet.print_logs()
    print(json.dumps(report.as_json(), indent=2) if options.json else report.as_text())
    return 0 if report.passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        sys.exit(f"drill: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
