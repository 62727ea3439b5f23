"""The result of a drill, as text and as JSON."""

import collections
import dataclasses
import statistics

import failover
from deployment import LAYERS
from failure_classification import FailureClass
from phase_kills import PHASES, Victim

MAX_EXAMPLES = 10
MIN_SAMPLES = 10
MIN_SCHEDULED_KILLS = 3  # For one victim and phase. A single kill may miss its phase.
MAX_PROCESSES_PER_NODE = 2


@dataclasses.dataclass
class BlueGreenReport:
    """The kill counts are keyed by (victim, phase)."""

    scheduled_kill_counts: collections.Counter[tuple[str, str]]
    actual_kill_counts: collections.Counter[tuple[str, str]]
    peak_process_counts: dict[str, int]  # By node.
    remaining_process_count: int | None = None  # After the agents have left.

    @property
    def violations(self) -> list[str]:
        return [*(f"untested: no kill of the {victim} hit the phase {phase}"
                  for (victim, phase), count in self.scheduled_kill_counts.items()
                  if count >= MIN_SCHEDULED_KILLS and not self.actual_kill_counts[victim, phase]),
                *(f"{node} had {count} service processes at once"
                  for node, count in self.peak_process_counts.items()
                  if count > MAX_PROCESSES_PER_NODE),
                *([f"{self.remaining_process_count} processes remained after the agents left"]
                  if self.remaining_process_count else [])]

    def as_json(self) -> dict[str, object]:
        return {"kills_by_phase": {victim: {phase: self.actual_kill_counts[victim, phase]
                                            for phase in PHASES} for victim in Victim},
                "peak_processes_per_node": max(self.peak_process_counts.values()),
                "processes_after_leaving": self.remaining_process_count}

    def format_lines(self) -> list[str]:
        remaining_count = self.remaining_process_count
        return [f"{'Kills by standby phase':22}" + "".join(f"{phase:>10}" for phase in PHASES),
                *(f"  {victim:20}" + "".join(f"{self.actual_kill_counts[victim, phase]:10}"
                                             for phase in PHASES) for victim in Victim),
                f"Most service processes on one node: {max(self.peak_process_counts.values())}",
                "Processes after the agents left: "
                f"{'not measured' if remaining_count is None else remaining_count}", ""]


@dataclasses.dataclass
class Report:
    seed: int
    seconds: float = 0
    fault_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    overlapping_fault_count: int = 0
    command_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    request_count: int = 0  # Includes each message of a stream.
    stream_count: int = 0
    abandoned_count: int = 0
    abandoned_by_service: dict[str, int] = dataclasses.field(default_factory=dict)
    long_hangs_detected: list[bool] = dataclasses.field(default_factory=list)
    failures: dict[FailureClass, list[str]] = dataclasses.field(
        default_factory=lambda: {failure_class: [] for failure_class in FailureClass})
    mixed_responses: list[str] = dataclasses.field(default_factory=list)
    mixed_at_services: list[str] = dataclasses.field(default_factory=list)
    duplicate_executions: list[str] = dataclasses.field(default_factory=list)
    seconds_to_next_grant: list[float] = dataclasses.field(default_factory=list)
    converged_version: str = ""
    abort_reason: str = ""
    blue_green: BlueGreenReport | None = None

    @property
    def violations(self) -> list[str]:
        return [*([f"stopped: {self.abort_reason}"] if self.abort_reason else []),
                *(f"untested: no abandoned request reached {layer.name}" for layer in LAYERS
                  if self.abandoned_count >= MIN_SAMPLES
                  and layer.name not in self.abandoned_by_service),
                *(["no health check found a hung service"]
                  if len(self.long_hangs_detected) >= MIN_SAMPLES
                  and not any(self.long_hangs_detected) else []),
                *(self.blue_green.violations if self.blue_green else []),
                *(f"mixed: {example}" for example in self.mixed_responses[:MAX_EXAMPLES]),
                *(f"mixed at the services: {example}"
                  for example in self.mixed_at_services[:MAX_EXAMPLES]),
                *(f"executed twice: {example}"
                  for example in self.duplicate_executions[:MAX_EXAMPLES]),
                *(f"failed: {example}"
                  for example in self.failures[FailureClass.VIOLATION][:MAX_EXAMPLES])]

    @property
    def passed(self) -> bool:
        return bool(self.converged_version) and not self.violations

    def as_json(self) -> dict[str, object]:
        return {"seed": self.seed, "seconds": round(self.seconds), "passed": self.passed,
                "faults": self.fault_counts.total(),
                "faults_by_kind": dict(sorted(self.fault_counts.items())),
                "faults_overlapping": self.overlapping_fault_count, "commands": self.command_counts,
                "requests": self.request_count, "streams": self.stream_count,
                "abandoned_requests": self.abandoned_count,
                "abandoned_by_layer": self.abandoned_by_service,
                "long_hangs": len(self.long_hangs_detected),
                "long_hangs_detected": sum(self.long_hangs_detected),
                "mixed_at_services": len(self.mixed_at_services),
                **{failure_class.value: len(descriptions)
                   for failure_class, descriptions in self.failures.items()},
                "mixed": len(self.mixed_responses),
                "executed_twice": len(self.duplicate_executions),
                "seconds_to_next_grant": [round(seconds, 3)
                                          for seconds in self.seconds_to_next_grant],
                "next_grant_limit_seconds": failover.MAX_FAILOVER_SECONDS,
                **(self.blue_green.as_json() if self.blue_green else {}),
                "converged": bool(self.converged_version), "broken": self.violations,
                "failures": {failure_class.value: descriptions
                             for failure_class, descriptions in self.failures.items()}}

    def as_text(self) -> str:
        def format_rows(counts: dict[str, int]) -> list[str]:
            return [f"{count:9,}  {label}" for label, count in counts.items()] + [""]

        return "\n".join([
            f"Seed {self.seed}, {self.seconds:.0f} s", "",
            f"Faults injected: {self.fault_counts.total()} "
            f"({self.overlapping_fault_count} overlapped others)",
            *format_rows(dict(sorted(self.fault_counts.items()))),
            "Commands", *format_rows(dict(sorted(self.command_counts.items()))),
            f"Requests: {self.request_count:,}, including the messages of "
            f"{self.stream_count:,} streams; {self.abandoned_count:,} more were abandoned",
            *format_rows({"mixed responses": len(self.mixed_responses),
                          "mixed at the services": len(self.mixed_at_services),
                          "executed twice": len(self.duplicate_executions),
                          "failed": len(self.failures[FailureClass.VIOLATION]),
                          "failed, excepted: from a cut-off caller, and could not be retried":
                              len(self.failures[FailureClass.NOT_RETRIABLE]),
                          "failed, excepted: admitted by a cut-off node whose callees had left its "
                          "version": len(self.failures[FailureClass.STALE_CALLER]),
                          **({"failed, excepted: a killed process had it, or alone could serve it":
                              len(self.failures[FailureClass.KILLED_PROCESS])}
                             if self.blue_green else {})}),
            *(self.blue_green.format_lines() if self.blue_green else []),
            f"Long hangs that a health check found: {sum(self.long_hangs_detected)} of "
            f"{len(self.long_hangs_detected)}",
            self._format_failover_times(),
            f"Converged: yes, on {self.converged_version}" if self.converged_version
            else "Converged: no",
            *self.violations, "All invariants held." if self.passed else "The drill failed."])

    def _format_failover_times(self) -> str:
        times = self.seconds_to_next_grant
        if not times:
            return "Next grant after the leading coordinator's death: not measured"
        within_limit_count = sum(seconds <= failover.MAX_FAILOVER_SECONDS for seconds in times)
        return (f"Next grant after the leading coordinator's death: {min(times):.2f} to "
                f"{max(times):.2f} s, median {statistics.median(times):.2f} s\n"
                f"  {within_limit_count} of {len(times)} within {failover.MAX_FAILOVER_SECONDS} s: "
                "the session timeout, one tick and one second")
