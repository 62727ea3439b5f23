"""Measures the SDK's CPU time for one request, with routing_bench.cc."""

import json
import subprocess

from metrics import Metric, Settings, compute_percentages


def _measure_nanoseconds(settings: Settings) -> dict[str, float]:
    report = subprocess.run([settings.build_dir / "tests/routing_bench", "--benchmark_format=json"],
                            check=True, capture_output=True).stdout
    runs = json.loads(report)["benchmarks"]
    for run in runs:
        if run.get("error_occurred"):
            raise RuntimeError(f"{run['name']}: {run['error_message']}")
    return {run["name"]: run["cpu_time"] for run in runs}


def measure(settings: Settings) -> list[Metric]:
    rounds = [_measure_nanoseconds(settings) for _ in range(settings.round_count)]
    one_thread, two_threads, unshared = (
        [times[name] for times in rounds]
        for name in ("Shared/threads:1", "Shared/threads:2", "PerThread/threads:2"))
    return [
        Metric("sdk_one_thread", "SDK entry and pick, 1 thread", "ns", one_thread, "at most 100"),
        Metric("sdk_two_threads", "SDK entry and pick, 2 threads", "ns", two_threads,
               "at most 100"),
        Metric("sdk_thread_ratio", "  2 threads / 1 thread", "%",
               compute_percentages(two_threads, one_thread), "at most 100"),
        Metric("sdk_apart", "Control: 2 threads that share nothing", "ns", unshared),
    ]
