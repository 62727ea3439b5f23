"""Measures how the data's size affects the agent's memory and the time that a node is closed."""

import json
from collections import defaultdict

from fleet import DATASET, run_fleet
from metrics import Metric, Settings, make_metric
from origins import GIB, MIB, Origin, mutate_files, run_shell, write_files
from processes import read_peak_rss_mib, reset_peak_rss

DATA_SIZES = {"1 MiB": (1, MIB), "10 GiB": (1, 10 * GIB), "200,000 files": (200_000, GIB)}
CLOSED_PHASES = ("drain", "reload", "health", "undrain")


def read_closed_ms(origin: Origin) -> float:
    """Returns how long the node was closed in the last rollout, as the agent measured it."""
    events = json.loads(origin.fleet.run_lockstep("history", DATASET, "--json"))["events"]
    [phases] = [event for event in events if "node_seconds" in event][-1]["node_seconds"].values()
    return 1000 * float(sum(phases.get(phase, 0) for phase in CLOSED_PHASES))


def measure(settings: Settings) -> list[Metric]:
    readings: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    with run_fleet(settings.build_dir / "bin") as fleet:
        origin = Origin(fleet)
        for size_label, (file_count, total_bytes) in DATA_SIZES.items():
            paths = write_files(origin.root / "data", file_count, total_bytes)
            for _ in range(settings.round_count):
                origin.clear_node_data()
                for kind in ("whole", "delta"):
                    if kind == "delta":
                        mutate_files(paths)
                    origin.pack("data")
                    run_shell("sync -f .", origin.root)
                    reset_peak_rss(origin.agent_pid)
                    name = f"{size_label}, {kind}"
                    readings[f"{name}: rollout", "ms", ""].append(1000 * origin.roll_out("data"))
                    readings[f"{name}: peak memory", "MiB", "100 or less"].append(
                        read_peak_rss_mib(origin.agent_pid))
                    readings[f"{name}: closed", "ms", "as for 1 MiB"].append(read_closed_ms(origin))
                    origin.check_same_content("data")
            run_shell("rm -r data", origin.root)
    return [make_metric(label, unit, values, target)
            for (label, unit, target), values in readings.items()]
