"""How the benchmarks sum up what they have timed."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil


def median_s(act: Callable[[], object], times: int) -> float:
    """Times each call by itself. The garbage collector stays on, as it is in real use."""
    return statistics.median(timeit.repeat(act, setup="gc.enable()", number=1, repeat=times))


def spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 3) for name, value in figures.items()}


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"median": round(1000 * cuts[49], 2), "p99": round(1000 * cuts[98], 2)}


def peak_mb(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
