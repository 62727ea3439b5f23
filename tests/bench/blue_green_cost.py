"""Measures a rollback to a retained version against a draining rollback, and at 1,000 nodes."""

import concurrent.futures
import threading
import time

from fleet import DATASET, run_fleet, send_http_request
from in_process_fleet import InProcessFleet
from metrics import Metric, Settings, compute_ratios, make_metric
from scripted_fleet import Behavior, ScriptedFleet

SERVICES, REPLICA_COUNT = "abc", 10
START_SECONDS = 2
MAX_PARALLEL = "10%"
REQUEST_INTERVAL_SECONDS = 0.01
# The load continues for this many responses after the command exits, and all must be good.
TRAILING_RESPONSE_COUNT = 100
IN_PROCESS_NODE_COUNT = 1000
WARM_UP_ROUNDS = 2  # For the in-process fleet, because ZooKeeper runs on a JVM.


def request_version(chain: ScriptedFleet) -> str:
    status, body, headers = send_http_request(chain.gateway_port, "/")
    if status != 200:
        raise RuntimeError(f"the gateway returned {status} {body!r}; expected 200")
    return str(headers["Lockstep-Version"]).removeprefix(f"{DATASET}=")


def time_rollback(chain: ScriptedFleet, swap_mode: str) -> float:
    """Returns the seconds from the start of `rollback` to the last response on the bad version."""
    fleet = chain.fleet
    chain.apply_spec({"swap": swap_mode, "analysis": False})
    fleet.run_lockstep(*chain.prepare_rollout_command(Behavior()), "--max-parallel", "100%",
                       "--min-capacity", "0%")
    bad_version = chain.latest_version
    fleet.wait_until(lambda: send_http_request(chain.gateway_port, "/")[0] == 200,
                     "the gateway has routes")
    responses: list[tuple[float, str]] = []  # The time and the version of each.
    stop_requested = threading.Event()

    def send_load() -> None:
        while not stop_requested.wait(REQUEST_INTERVAL_SECONDS):
            version = request_version(chain)
            responses.append((time.perf_counter(), version))

    def wait_for_responses() -> None:
        expected_count = len(responses) + TRAILING_RESPONSE_COUNT
        fleet.wait_until(lambda: load.done() or len(responses) >= expected_count,
                         f"{TRAILING_RESPONSE_COUNT} more responses arrive")

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        load = pool.submit(send_load)
        try:
            wait_for_responses()
            start_time = time.perf_counter()
            fleet.run_lockstep("rollback", DATASET, "--max-parallel", MAX_PARALLEL)
            wait_for_responses()
        finally:
            stop_requested.set()
        load.result()
    if any(version == bad_version for _, version in responses[-TRAILING_RESPONSE_COUNT // 2:]):
        raise RuntimeError(f"{bad_version} still responds after the rollback has finished")
    fleet.run_lockstep("resume", DATASET, "--unpin")
    fleet.wait_for_unload()
    # The measurement cannot resolve less than one request interval.
    return max(REQUEST_INTERVAL_SECONDS,
               *(response_time - start_time
                 for response_time, version in responses if version == bad_version))


def measure_real_nodes(settings: Settings) -> list[Metric]:
    with run_fleet(settings.build_dir / "bin") as fleet:
        fleet.start_zookeeper()
        fleet.start_coordinator("leader")
        chain = ScriptedFleet(fleet, SERVICES, REPLICA_COUNT, exec_start_seconds=START_SECONDS)
        rollback_ms: dict[str, list[float]] = {"blue-green": [], "drain": []}
        for swap_mode in [*rollback_ms] * settings.round_count:
            rollback_ms[swap_mode].append(1000 * time_rollback(chain, swap_mode))
    label = f"{len(SERVICES) * REPLICA_COUNT} nodes:"
    return [make_metric(f"{label} blue-green rollback", "ms", rollback_ms["blue-green"],
                        "under 500"),
            make_metric(f"{label} draining rollback", "ms", rollback_ms["drain"]),
            make_metric(f"{label} draining / blue-green", "times",
                        compute_ratios(rollback_ms["drain"], rollback_ms["blue-green"]),
                        "20 or more")]


def measure_in_process_agents(settings: Settings) -> list[Metric]:
    rollback_ms = []
    with run_fleet(settings.build_dir / "bin") as fleet:
        agents = InProcessFleet(settings, fleet, 1, IN_PROCESS_NODE_COUNT, swap_mode="blue-green")
        for _ in range(WARM_UP_ROUNDS + settings.round_count):
            agents.roll_out()
            rollback_ms.append(1000 * agents.roll_back())
    return [make_metric(f"{IN_PROCESS_NODE_COUNT} in-process agents: blue-green rollback", "ms",
                        rollback_ms[WARM_UP_ROUNDS:], "under 1,000")]
