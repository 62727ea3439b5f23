"""The settings and results of a benchmark case, and their text format."""

import dataclasses
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Settings:
    build_dir: Path
    round_count: int
    seconds: int
    scenario_names: list[str]  # Empty selects all of the case's scenarios.
    seed: int


@dataclasses.dataclass(frozen=True)
class Metric:
    key: str
    label: str
    unit: str
    values: list[float]  # One for each round.
    target: str = ""
    decimal_count: int = 1  # In the table, for values below 1,000.

    def as_json(self) -> dict[str, object]:
        return {"unit": self.unit, "median": statistics.median(self.values),
                "min": min(self.values), "max": max(self.values), "rounds": self.values,
                "target": self.target or None}


def make_metric(label: str, unit: str, values: list[float], target: str = "") -> Metric:
    """Returns a metric whose key is derived from `label`."""
    return Metric(re.sub(r"\W+", "_", label).lower(), label, unit, values, target)


def time_call(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compute_ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    """Divides round by round, so that a change in the machine's speed cancels out."""
    return [numerator / denominator
            for numerator, denominator in zip(numerators, denominators, strict=True)]


def compute_percentages(numerators: list[float], denominators: list[float]) -> list[float]:
    return [100 * ratio for ratio in compute_ratios(numerators, denominators)]


def format_table(metrics: list[Metric]) -> str:
    width = max(len(metric.label) for metric in metrics)
    lines = [f"{'':{width}} {'median':>9} {'min':>9} {'max':>9}  {'':6} target"]
    for metric in metrics:
        summary = (statistics.median(metric.values), min(metric.values), max(metric.values))
        numbers = " ".join(f"{value:9,.{0 if value >= 1000 else metric.decimal_count}f}"
                           for value in summary)
        lines.append(f"{metric.label:{width}} {numbers}  {metric.unit:6} {metric.target}".rstrip())
    return "\n".join(lines)
