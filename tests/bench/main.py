"""Runs one benchmark case for scripts/bench, which has checked the arguments."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import analysis_cost
import blue_green_cost
import cache_cost
import commands_cost
import dashboard_cost
import data_cost
import fleet_cost
import idle_cost
import layers_cost
import lock_cost
import peers_cost
import rollout_cost
import scale_cost
import sdk_cost
import sidecar_cost
import size_cost
import soak
import topologies_cost
from metrics import Settings, format_table

CASES = {"locks": [lock_cost.measure], "rollout": [rollout_cost.measure],
         "routing": [sdk_cost.measure, sidecar_cost.measure],
         "data": [data_cost.measure], "size": [size_cost.measure], "soak": [soak.measure],
         "cache": [cache_cost.measure], "dashboard": [dashboard_cost.measure],
         "fleet": [fleet_cost.measure], "layers": [layers_cost.measure],
         "scale": [scale_cost.measure], "commands": [commands_cost.measure],
         "shapes": [topologies_cost.measure], "idle": [idle_cost.measure],
         "analysis": [analysis_cost.measure], "peers": [peers_cost.measure],
         "blue-green": [blue_green_cost.measure_real_nodes,
                        blue_green_cost.measure_in_process_agents]}


def get_processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return os.uname().machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("scenario_names", nargs="*")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    settings = Settings(options.build, options.rounds, options.seconds, options.scenario_names,
                        options.seed)
    core_count, load_average = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    metrics = [metric for measure in CASES[options.case] for metric in measure(settings)]
    if options.json:
        print(json.dumps({
            "case": options.case,
            "machine": {"processor": get_processor_name(), "cores": core_count,
                        "load_before": load_average},
            "figures": {metric.key: metric.as_json() for metric in metrics}}, indent=2))
    else:
        print(f"{get_processor_name()}, {core_count} cores, load {load_average:.1f} before; "
              f"{settings.round_count} rounds\n")
        print(format_table(metrics))


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
