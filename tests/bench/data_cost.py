"""Measures full and delta fetches of 1 GiB against `curl | openssl | tar` and rsync."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable

from fleet import run_fleet
from metrics import Metric, Settings, compute_ratios, time_call
from origins import GIB, Origin, mutate_files, run_shell, write_files

VARIANT_LABELS = {"lockstep": "lockstep, packed directory",
                  "lockstep_tar": "lockstep, tar",
                  "pipeline": "curl | openssl | tar, then sync",
                  "rsync": "rsync, then sync",
                  "disk": "the disk alone: dd, then sync",
                  "pack": "lockstep pack",
                  "lockstep_delta": "delta: lockstep",
                  "rsync_delta": "delta: rsync, then sync"}


def measure_transfers(origin: Origin, rsync_url: str, file_count: int,
                      round_count: int) -> list[Metric]:
    root, output_dir = origin.root, origin.fleet.directory / "out"
    paths = write_files(root / "v2", file_count, GIB)
    shutil.copytree(root / "v2", root / "v1")
    mutate_files(paths)
    digest = run_shell("tar -cf v1.tar -C v1 .; openssl dgst -sha256 -r v1.tar", root).split()[0]
    origin.pack("v1.tar")
    origin.pack("v2")
    times: dict[str, list[float]] = defaultdict(list)
    traffic_percentages: dict[str, list[float]] = defaultdict(list)

    def time_after_sync(variant: str, action: Callable[[], object]) -> None:
        run_shell("sync -f .", root)
        times[variant].append(time_call(action))

    def run_baseline(variant: str, script: str, clear_output: bool = True) -> str:
        if clear_output:
            run_shell(
                f"rm -rf {output_dir} {output_dir}.*; mkdir {output_dir}; "
                f"mkfifo {output_dir}.pipe", root)
        outputs: list[str] = []
        time_after_sync(variant,
                        lambda: outputs.append(run_shell(script + "; sync -f .", output_dir)))
        return outputs[0]

    for _ in range(round_count):
        time_after_sync("pack", lambda: origin.pack("v1"))
        run_baseline("disk", "dd if=/dev/zero of=zeros bs=1M count=1024")
        run_baseline(
            "pipeline", f"openssl dgst -sha256 -r <{output_dir}.pipe >{output_dir}.sum & "
            f"curl --noproxy '*' -fsS {origin.url}/v1.tar | tee {output_dir}.pipe | tar -x; "
            f"wait $!; grep -q {digest} {output_dir}.sum")
        origin.check_same_content("v1", output_dir)
        for variant, name in (("lockstep_tar", "v1.tar"), ("lockstep", "v1")):
            origin.clear_node_data()
            time_after_sync(variant, lambda: origin.roll_out(name))
            origin.check_same_content("v1")
        transferred_bytes = origin.measure_traffic(
            lambda: time_after_sync("lockstep_delta", lambda: origin.roll_out("v2")))
        origin.check_same_content("v2")
        traffic_percentages["lockstep"].append(100 * transferred_bytes / GIB)
        rsync_command = "rsync -a --stats --no-h --exclude lockstep.manifest"
        run_baseline("rsync", f"{rsync_command} {rsync_url}/v1/ .")
        stats = run_baseline("rsync_delta", f"{rsync_command} {rsync_url}/v2/ .",
                             clear_output=False)
        origin.check_same_content("v2", output_dir)
        transferred_bytes = sum(
            map(int, re.findall(r"Total bytes (?:sent|received): (\d+)", stats)))
        traffic_percentages["rsync"].append(100 * transferred_bytes / GIB)
    run_shell(f"rm -rf v1 v2 v1.tar* {output_dir}", root)

    def compute_speedup(baseline_variant: str, lockstep_variant: str) -> list[float]:
        return compute_ratios(times[baseline_variant], times[lockstep_variant])

    metrics = [(key, label, "ms", [1000 * duration for duration in times[key]], "")
               for key, label in VARIANT_LABELS.items()]
    metrics += [
        ("pipeline_ratio", "pipeline / lockstep", "times", compute_speedup("pipeline", "lockstep"),
         "2"),
        ("rsync_ratio", "rsync / lockstep", "times", compute_speedup("rsync", "lockstep"), ""),
        ("delta_ratio", "delta: rsync / lockstep", "times",
         compute_speedup("rsync_delta", "lockstep_delta"), ""),
        ("lockstep_traffic", "delta: lockstep's traffic", "%", traffic_percentages["lockstep"],
         "4 or less"),
        ("rsync_traffic", "delta: rsync's traffic", "%", traffic_percentages["rsync"], "")]
    return [Metric(f"{key}_{file_count}", f"{file_count:,} files: {label}", unit, values, target)
            for key, label, unit, values, target in metrics]


def measure(settings: Settings) -> list[Metric]:
    with run_fleet(settings.build_dir / "bin") as fleet:
        origin = Origin(fleet)
        rsync_url = origin.start_rsync()
        return [metric for file_count in (4, 20_000)
                for metric in measure_transfers(origin, rsync_url, file_count,
                                                settings.round_count)]
