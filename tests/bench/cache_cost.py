"""Measures cache hit throughput, waiter latency, and stale reads after a Redis takeover."""

import statistics
import subprocess
import time

from caches import Cluster, Memcached, Redis
from metrics import Metric, Settings, compute_percentages
from sandbox import create_sandbox
from worker import Worker

DEFAULT_NODE_TIMEOUT_MS = 15_000
MAX_TAKEOVER_ROUNDS = 3


def _run_rounds(settings: Settings, benchmark: str, url: str,
                key: str = "") -> list[list[list[float]]]:
    """Runs cache_bench.cc. Returns each round's values for the baseline, then for the library."""
    command = [str(settings.build_dir / "tests/cache_bench"), benchmark, url, str(settings.seconds),
               key]
    outputs = [subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
               for _ in range(settings.round_count)]
    return [[[float(field) for field in lines[variant_index].split()] for lines in outputs]
            for variant_index in (0, 1)]


def _measure_hits(settings: Settings, name: str, baseline_name: str, url: str,
                  key: str = "key") -> list[Metric]:
    baseline_values, library_values = (
        [values[0] for values in variant_rounds]
        for variant_rounds in _run_rounds(settings, "hits", url, key))
    key_prefix = name.lower().replace(" ", "_")
    return [Metric(f"{key_prefix}_bare", f"{name}: GETs by {baseline_name}", "/s", baseline_values),
            Metric(f"{key_prefix}_hits", f"{name}: strong hits", "/s", library_values),
            Metric(f"{key_prefix}_hit_ratio", "  hits / GETs", "%",
                   compute_percentages(library_values, baseline_values), "at least 90")]


def _measure_waiters(settings: Settings, name: str, url: str) -> list[Metric]:
    polling_values, library_values = ([statistics.quantiles(values, n=100)[-1]
                                       for values in variant_rounds]
                                      for variant_rounds in _run_rounds(settings, "waiters", url))
    return [
        Metric(f"{name.lower()}_waiters", f"{name}: waiters' lateness, p99", "ms", library_values,
               "at most 10"),
        Metric(f"{name.lower()}_polled", "  with a lock polled every 100 ms", "ms", polling_values)]


def _measure_stale_read_window(settings: Settings) -> tuple[float, float]:
    """Returns how many ms after a takeover a plain client and the library read the old primary."""
    with create_sandbox(settings.build_dir) as sandbox:
        cluster = Cluster(sandbox, DEFAULT_NODE_TIMEOUT_MS)
        old_primary, key = cluster.primaries[0], cluster.primaries[0].find_hash_tag()
        reader = Worker(sandbox, cache=cluster.url)
        reader("spawn", 1, ["last_hit", key])
        sandbox.fleet.wait_until(lambda: reader.get_counter("hits"), "the reader has hits")
        cluster.partition_bus()
        takeover_time = time.monotonic_ns()
        cluster.force_takeover()
        last_hit_time = reader.join()[0]
        sandbox.fleet.wait_until(lambda: not old_primary.serves_key(key), "the old primary refuses")
        return ((time.monotonic_ns() - takeover_time) / 1e6,
                max(0, last_hit_time - takeover_time) / 1e6)


def measure(settings: Settings) -> list[Metric]:
    with create_sandbox(settings.build_dir) as sandbox:
        standalone, memcached = Redis(sandbox), Memcached(sandbox)
        metrics = [*_measure_hits(settings, "Redis", "hiredis", standalone.url),
                   *_measure_hits(settings, "memcached", "libmemcached", memcached.url),
                   *_measure_waiters(settings, "Redis", standalone.url),
                   *_measure_waiters(settings, "memcached", memcached.url)]
        primary = Cluster(sandbox).primaries[0]
        metrics += _measure_hits(settings, "Redis Cluster", "hiredis", primary.url,
                                 primary.find_hash_tag())
    baseline_values, library_values = zip(
        *(_measure_stale_read_window(settings)
          for _ in range(min(MAX_TAKEOVER_ROUNDS, settings.round_count))))
    return [*metrics,
            Metric("deposed_window", "Hits from a deposed primary go on for", "ms",
                   list(library_values)),
            Metric("deposed_window_bare", "  a bare client's GETs", "ms", list(baseline_values))]
