"""Measures both kinds of lock against Curator's mutex, alternately, on one warmed-up ZooKeeper."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

from fleet import Fleet, run_fleet
from line_servers import QueryFunction, build_curator_command, run_line_server
from metrics import Metric, Settings
from processes import raise_open_file_limit, read_zookeeper_counters

CONTENDER_COUNTS = (2, 16, 64, 500)
MIN_CONTENDERS_FOR_TARGET = 16
WARM_UP_SECONDS = 10  # For each variant: both ZooKeeper and Curator run on a JVM.


@dataclasses.dataclass(frozen=True)
class LockResult:
    hand_offs_per_second: float
    notifications_per_hand_off: float
    longest_wait_ms: float


def count_watch_notifications(fleet: Fleet) -> int:
    counts = [count for name, count in read_zookeeper_counters(fleet).items()
              if re.fullmatch(r"sum_node_\w+_watch_count", name)]
    if not counts:
        raise RuntimeError("ZooKeeper does not report the watches that it has fired")
    return sum(counts)


class LockBenchmark:
    """The client of a benchmark process, which runs one lock measurement for each query."""

    def __init__(self, name: str, query: QueryFunction, fleet: Fleet) -> None:
        self.name = name
        self._query = query
        self._fleet = fleet
        self._run_ids = itertools.count()

    def run(self, contender_count: int, seconds: int) -> LockResult:
        before = count_watch_notifications(self._fleet)
        hand_off_count, nanoseconds, longest_wait_ns = self._query(
            f"/locks/{self.name}{next(self._run_ids)} {contender_count} {1000 * seconds}")
        return LockResult(1e9 * hand_off_count / nanoseconds,
                          (count_watch_notifications(self._fleet) - before) / hand_off_count,
                          longest_wait_ns / 1e6)


def build_metrics(contender_count: int, results: dict[str, list[LockResult]]) -> Iterator[Metric]:
    def build_metric(variant: str, key: str, label: str, unit: str, values: list[float],
                     target: str = "") -> Metric:
        has_target = variant == "sequential" and contender_count >= MIN_CONTENDERS_FOR_TARGET
        return Metric(f"{variant}_{contender_count}_{key}",
                      f"{contender_count:3} {variant}: {label}", unit,
                      values, target if has_target else "")

    for variant, runs in results.items():
        yield build_metric(variant, "hand_offs", "hand-offs", "/s",
                           [run.hand_offs_per_second for run in runs])
        if variant != "curator":
            ratios = [lockstep_run.hand_offs_per_second / curator_run.hand_offs_per_second
                      for lockstep_run, curator_run in zip(runs, results["curator"], strict=True)]
            yield build_metric(variant, "ratio", "hand-offs / Curator's", "times", ratios,
                               "2 or more")
        yield build_metric(variant, "notifications", "notifications a hand-off", "",
                           [run.notifications_per_hand_off for run in runs], "1")
        yield build_metric(variant, "longest_wait", "longest wait", "ms",
                           [run.longest_wait_ms for run in runs])


def measure(settings: Settings) -> list[Metric]:
    raise_open_file_limit()
    metrics: list[Metric] = []
    with run_fleet(settings.build_dir / "bin") as fleet, contextlib.ExitStack() as cleanup:
        fleet.start_dev_coordinator({"services": {"idle": {}}})
        commands = {"curator": build_curator_command(fleet, "mutex")}
        for kind in ("sequential", "exclusive"):
            commands[kind] = [settings.build_dir / "tests/lock_bench", fleet.zookeeper_address,
                              kind]
        variants = [LockBenchmark(name, cleanup.enter_context(run_line_server(command)), fleet)
                    for name, command in commands.items()]
        for variant in variants:
            variant.run(MIN_CONTENDERS_FOR_TARGET, WARM_UP_SECONDS)

        for contender_count in CONTENDER_COUNTS:
            results: dict[str, list[LockResult]] = {variant.name: [] for variant in variants}
            for _ in range(settings.round_count):
                for variant in variants:
                    results[variant.name].append(variant.run(contender_count, settings.seconds))
            metrics += build_metrics(contender_count, results)
    return metrics
