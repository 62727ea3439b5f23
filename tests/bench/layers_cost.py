"""Measures a rollout over three routed layers against the same schedule with zero overhead."""

import subprocess

from fleet import run_fleet
from in_process_fleet import InProcessFleet
from metrics import Metric, Settings

LAYER_COUNT = 3
NODES_PER_LAYER = 100
RELOAD_MS = 200
WARM_UP_ROLLOUTS = 4


def measure(settings: Settings) -> list[Metric]:
    metrics: list[Metric] = []
    with run_fleet(settings.build_dir / "bin") as fleet:
        agents = InProcessFleet(settings, fleet, LAYER_COUNT, NODES_PER_LAYER, reload_ms=RELOAD_MS)
        agents.set_max_parallel(10)
        for _ in range(WARM_UP_ROLLOUTS):
            agents.roll_out()
        for parallelism in (1, 10):
            agents.set_max_parallel(parallelism)
            ideal_ms = int(subprocess.check_output([
                settings.build_dir / "tests/ideal_schedule", fleet.directory / "spec.json",
                str(NODES_PER_LAYER), str(RELOAD_MS)]))
            costs = [agents.roll_out() for _ in range(settings.round_count)]
            label = f"{parallelism:2} a layer at a time:"
            metrics += [
                Metric(f"lockstep_{parallelism}", f"{label} Lockstep", "ms",
                       [1000 * cost.seconds for cost in costs]),
                Metric(f"ideal_{parallelism}", f"{label} reloads alone", "ms", [ideal_ms]),
                Metric(f"overhead_{parallelism}", f"{label} overhead", "%",
                       [100 * (1000 * cost.seconds / ideal_ms - 1) for cost in costs],
                       "10 or less"),
                Metric(f"cpu_{parallelism}", f"{label} CPU of all programs", "ms",
                       [1000 * sum(cost.cpu_seconds.values()) for cost in costs])]
    return metrics
