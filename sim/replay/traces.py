"""Reads what workloads asked for and used: Bitbrains, Materna and Borg files, and a plain CSV."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fogorch.errors import InputError
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import IS_AMOUNT, Chart, level_of
from fogorch.learning.estimator.summaries import DAY, SAMPLE_S, Indices
from fogorch.spec.resources import AXES
from sim.replay.table import EmptyError, Table
from sim.replay.times import read_times

MAX_DAYS = 400
BORG_MACHINE = np.array([64, 256 * 2**30])
"""Borg's figures are shares of its largest machine, whose size is not published."""

_LARGEST = 1e18
_PLAIN = ("time", "cpu_cores", "memory_bytes")
_PLAIN_MORE = (
    "disk_bytes",
    "net_in_bytes_per_s",
    "net_out_bytes_per_s",
    "requested_cpu_cores",
    "requested_memory_bytes",
)
_BORG = ("time", "avg_cpu_usage", "avg_memory_usage", "cpu_limit", "memory_limit")
_ARCHIVE = (
    "CPU cores",
    "CPU capacity provisioned [MHZ]",
    "CPU usage [MHZ]",
    "CPU usage [%]",
    "Memory capacity provisioned [KB]",
    "Memory usage [KB]",
    "Network received throughput [KB/s]",
    "Network transmitted throughput [KB/s]",
)
_BITBRAINS, _MATERNA = ("Timestamp [ms]", *_ARCHIVE), ("Timestamp", *_ARCHIVE)


@dataclass(frozen=True, slots=True)
class Trace:
    """`times` and `used` are the file's rows, and `slots` says which sample of `series` each falls into."""

    name: str
    times: Floats
    used: Floats
    slots: Indices
    series: Floats
    requested: Floats
    """For each sample of `series`, as last stated. NaN where nothing is."""

    @property
    def chart(self) -> Chart:
        return Chart.of_levels(level_of(self.requested))

    def chart_at(self, sample: int) -> Chart:
        return Chart.of_levels(level_of(self.requested[sample]))


def read_traces(folder: Path, decimal: str = "") -> tuple[list[Trace], list[str]]:
    """Returns the traces and some warnings.

    A trace is named after its file, up to the first dot. If two have the same name, their folders are added.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths = [
        path for path in sorted(folder.rglob("[!.]*")) if path.name.lower().endswith((".csv", ".csv.gz"))
    ]
    names = [path.name.partition(".")[0] for path in paths]
    counts = Counter(names)
    names = [
        str(p.relative_to(folder).with_name(n)) if counts[n] > 1 else n
        for p, n in zip(paths, names, strict=True)
    ]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{count} files in {folder} would be the workload {name!r}; rename one")
    traces = {path: read_trace(path, name, decimal) for path, name in zip(paths, names, strict=True)}
    if not any(traces.values()):
        raise InputError(f"{folder} has no .csv or .csv.gz file with samples")
    warnings = [f"{path} is left out: it has no samples" for path, trace in traces.items() if not trace]
    found = list(filter(None, traces.values()))
    if bare := [trace.name for trace in found if np.isnan(trace.requested[-1, :2]).any()]:
        columns = " or ".join(_PLAIN_MORE[-2:])
        warnings.append(
            f"{len(bare)} such as {bare[0]} lack {columns}, and are taken to ask for radar level 1"
        )
    if sparse := [t.name for t in found if len(t.slots) > 1 and np.median(np.diff(t.slots)) > 2]:
        warnings.append(
            f"{len(sparse)} such as {sparse[0]} have rows over 10 minutes apart; expect more violations"
        )
    return found, warnings


def read_trace(path: Path, name: str, decimal: str = "") -> Trace | None:
    try:
        table = Table(path, list(_LAYOUTS), (*_PLAIN_MORE, "workload"))
    except EmptyError:
        return None
    if len({*table.cells.get("workload", ())} - {""}) > 1:
        raise InputError(f"{path} holds several workloads; give each a file of its own")
    times, columns = _LAYOUTS[tuple(table.layout)](table, decimal)
    columns[~((columns >= 0) & (columns < _LARGEST))] = np.nan
    order = np.flatnonzero(np.isfinite(times) & np.isfinite(columns[:, :2]).any(axis=1))
    order = order[np.argsort(times[order], kind="stable")]
    if not len(order):
        return None
    times, used, requests = times[order], columns[order, : len(AXES)], columns[order, len(AXES) :]
    if times[-1] - times[0] > MAX_DAYS * DAY * SAMPLE_S:
        lines = f"lines {table.lines[order[0]]} and {table.lines[order[-1]]}"
        raise InputError(f"{path}: the times in {lines} are more than {MAX_DAYS} days apart")
    slots = ((times - times[0]) / SAMPLE_S + 0.5).astype(int)
    filled, starts = np.unique(slots, return_index=True)

    series = np.full((slots[-1] + 1, len(AXES)), np.nan)
    counts = np.add.reduceat(np.isfinite(used), starts, dtype=float)
    means = np.add.reduceat(np.nan_to_num(used), starts) / np.where(counts, counts, np.nan)
    series[filled] = np.where(IS_AMOUNT, np.fmax.reduceat(used, starts), means)

    requested = np.full_like(series, np.nan)
    requested[filled, :2] = as_last_stated(np.where(requests > 0, requests, np.nan))[starts]
    return Trace(name, times, used, slots, series, as_last_stated(requested))


def as_last_stated(rows: Floats) -> Floats:
    """Fills each gap in a column with the last value above it."""
    stated = np.maximum.accumulate(np.isfinite(rows) * np.arange(len(rows))[:, None])
    return np.take_along_axis(rows, stated, axis=0)


def _plain(table: Table, decimal: str) -> tuple[Floats, Floats]:
    names = [*_PLAIN[1:], *_PLAIN_MORE]
    present = [name for name in names if name in table.cells]
    columns = np.full((len(table.lines), len(names)), np.nan)
    columns[:, list(map(names.index, present))] = table.numbers(present, decimal)
    return read_times(table, "time", decimal), columns


def _borg(table: Table, decimal: str) -> tuple[Floats, Floats]:
    times, used, limits = np.split(table.numbers(_BORG, decimal), [1, 3], axis=1)
    return times[:, 0] / 1e6, np.hstack(
        [used * BORG_MACHINE, np.nan * times.repeat(3, 1), limits * BORG_MACHINE]
    )


def _archive(table: Table, decimal: str) -> tuple[Floats, Floats]:
    """Materna states no capacity. Where Bitbrains states none, the machine is off."""
    cores, capacity, mhz, percent, memory, used, net_in, net_out = table.numbers(_ARCHIVE, decimal).T
    busy = percent / 100 if table.layout == _MATERNA else mhz / np.where(capacity > 0, capacity, np.nan)
    columns = np.column_stack([busy * cores, used, np.nan * used, net_in, net_out, cores, memory])
    columns[np.isnan(busy) & (capacity == 0) | (cores == 0)] = np.nan
    return read_times(table, table.layout[0], decimal), columns * [1, 1024, 1, 1024, 1024, 1, 1024]


_LAYOUTS: dict[tuple[str, ...], Callable[[Table, str], tuple[Floats, Floats]]] = {
    _PLAIN: _plain,
    _BORG: _borg,
    _BITBRAINS: _archive,
    _MATERNA: _archive,
}
