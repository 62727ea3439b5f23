"""Measures how soon the analysis of live traffic rolls back a bad version, and its false alarms."""

import contextlib
import threading
import time
from collections.abc import Iterator

from fleet import run_fleet
from metrics import Metric, Settings, make_metric, time_call
from scripted_fleet import Behavior, ScriptedFleet

SERVICES, REPLICA_COUNT = "abc", 3
LATENCY_SECONDS = 0.005
WARM_UP_SECONDS = 10
GOOD_ROLLOUTS_PER_ROUND = 10


@contextlib.contextmanager
def run_chain(settings: Settings, behavior: Behavior) -> Iterator[ScriptedFleet]:
    with run_fleet(settings.build_dir / "bin") as fleet:
        fleet.start_zookeeper()
        fleet.start_coordinator("leader")
        yield ScriptedFleet(fleet, SERVICES, REPLICA_COUNT, behavior)


def time_detection(chain: ScriptedFleet, behavior: Behavior) -> float:
    """Returns the seconds from the first request on a new version to the start of its rollback."""
    rollback_count = chain.fleet.read_log("leader").count("rolling back to")
    rollout = threading.Thread(target=chain.try_rollout, args=(behavior,))
    rollout.start()
    chain.fleet.wait_for_log("leader", "rolling back to", rollback_count + 1)
    rollback_time = time.time()
    rollout.join()
    first_request_times = chain.get_first_request_times(chain.latest_version)
    if len(first_request_times) != len(SERVICES):
        raise RuntimeError(f"the bad version reached {sorted(first_request_times)}")
    return rollback_time - min(first_request_times.values())


def start_load(chain: ScriptedFleet, requests_per_second: int) -> None:
    chain.start_load(requests_per_second)
    time.sleep(1)  # The stable version needs recent requests.


def measure(settings: Settings) -> list[Metric]:
    rounds = range(settings.round_count)
    stable = Behavior(0.005, LATENCY_SECONDS)
    no_traffic_rollout_ms: dict[bool, list[float]] = {True: [], False: []}
    with run_chain(settings, stable) as chain:
        for is_enabled in [True, False] * (3 * settings.round_count):
            chain.apply_spec({"analysis": is_enabled})
            command = chain.prepare_rollout_command(stable)
            no_traffic_rollout_ms[is_enabled].append(
                1000 * time_call(lambda: chain.fleet.run_lockstep(*command)))
        chain.apply_spec({})
        start_load(chain, 200)
        errors = [time_detection(chain, Behavior(0.3, LATENCY_SECONDS)) for _ in rounds]
        latency = [time_detection(chain, Behavior(0.005, 10 * LATENCY_SECONDS)) - WARM_UP_SECONDS
                   for _ in rounds]
    with run_chain(settings, stable) as chain:
        chain.apply_spec({"steps": [{"to": 1, "hold": "1m"}]})
        start_load(chain, 100 * REPLICA_COUNT)
        hold_detection_seconds = [time_detection(chain, Behavior(0.05, LATENCY_SECONDS))
                                  for _ in rounds]
    flaky_behavior = Behavior(0.03, LATENCY_SECONDS)
    with run_chain(settings, flaky_behavior) as chain:
        start_load(chain, 600)
        failures = [float(sum(chain.try_rollout(flaky_behavior).returncode != 0
                              for _ in range(GOOD_ROLLOUTS_PER_ROUND))) for _ in rounds]
    return [make_metric("30% errors: first request to rollback", "s", errors, "3 or less"),
            make_metric("10 times the latency: end of warm_up to rollback", "s", latency,
                        "3 or less"),
            make_metric("5% errors in a hold: first request to rollback", "s",
                        hold_detection_seconds, "15 or less"),
            make_metric(f"3% errors on both: failures in {GOOD_ROLLOUTS_PER_ROUND} rollouts", "",
                        failures, "0"),
            make_metric("no traffic: rollout with analysis", "ms", no_traffic_rollout_ms[True]),
            make_metric("no traffic: rollout without analysis", "ms", no_traffic_rollout_ms[False])]
