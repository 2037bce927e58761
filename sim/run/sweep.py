"""Many runs on Dask. Each result is kept as it comes, under a name made of all that decides it."""

import hashlib
import json
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from distributed import Client, as_completed
from scipy import stats

from fogorch.errors import InputError
from fogorch.learning import models
from fogorch.learning.estimator.files import shipped_model
from sim.run.outcome import FORMAT
from sim.run.results import COLUMNS, summary_of, write_csv
from sim.run.runner import run_plan
from sim.scenario.model import Scenario
from sim.scenario.plan import Plan, draw_plan

CONFIDENCE = 0.95

Summary = dict[str, Any]


@dataclass(frozen=True, slots=True)
class PluginSource:
    """A file that workers may lack."""

    name: str
    content: bytes


@dataclass(frozen=True, slots=True)
class Point:
    """One combination of the values that vary."""

    values: Mapping[str, str]
    scenario: Scenario
    plugin: PluginSource | None

    def digest(self) -> str:
        """Covers all that decides a run except its seed, and not where or how the scenario is written.

        Drawing a plan takes in the files that Compose files name, and finds the mistakes that only it can.
        """
        plan = draw_plan(replace(self.scenario, seed=0))
        workloads, learning = self.scenario.workloads, self.scenario.settings.learning
        settings = replace(self.scenario.settings, learning=replace(learning, starting=None))
        starting = learning.starting or shipped_model()
        essence = (
            FORMAT,
            metadata.version("fogorch"),
            self.plugin and self.plugin.content,
            replace(plan.scenario, settings=settings, name="", about="", workloads=(), faults=(), notes=()),
            [
                (w.name, w.compose.plain(), w.start_s, w.end_s, w.lifetime_s, w.sites, w.use, w.per_site)
                for w in workloads
            ],
            [(group.revision, group.replicas) for each in plan.deployments for group in each.stack.groups],
            [workload.count for workload in workloads],
            plan.incidents,
            models.pack(starting.weights | {"support": starting.support}).checksum,
        )
        digest = hashlib.sha256(repr(essence).encode())
        for trace in (trace for workload in workloads for trace in workload.use.traces):
            digest.update(trace.series.tobytes() + trace.requested.tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Interval:
    """A confidence interval around the mean, by Student's t. A single run gives no bounds."""

    mean: float
    low: float | None
    high: float | None
    runs: int


class Sweep:
    def __init__(self, folder: Path, points: Sequence[Point], seeds: range) -> None:
        self._folder = folder
        self._points = points
        self._runs = [
            (point, seed, folder / "runs" / f"{digest}-{seed}.json")
            for point, digest in zip(points, map(Point.digest, points), strict=True)
            for seed in seeds
        ]
        (folder / "runs").mkdir(parents=True, exist_ok=True)
        self.total = len(self._runs)
        self.due = list(
            {path: (point, seed, path) for point, seed, path in self._runs if not _read(path)}.values()
        )

    def run(self, client: Client, on_done: Callable[[], None]) -> None:
        """Plans are drawn here, a few ahead, so that workers need none of the scenario's files."""
        due, paths, running = iter(self.due), dict[object, Path](), as_completed()

        def top_up() -> None:
            for point, seed, path in islice(due, max(0, 2 + sum(client.nthreads().values()) - len(paths))):
                plan = draw_plan(replace(point.scenario, seed=seed))
                future = client.submit(_run, plan, point.plugin, pure=False)
                paths[future.key] = path
                running.add(future)

        top_up()
        for future in running:
            paths.pop(future.key).write_text(json.dumps(future.result()))
            on_done()
            top_up()

    def conclude(self) -> list[dict[str, Any]]:
        """Writes the two CSV files. Returns, for each point, its values, intervals and notes."""
        found = [(point, summary) for point, _, path in self._runs if (summary := _read(path))]
        runs = (
            {**p.values, "seed": s["seed"], "history_digest": s["history_digest"], "scheduler": name, **row}
            for p, s in found
            for name, row in s["schedulers"].items()
        )
        write_csv(self._folder / "runs.csv", runs)
        intervals = [(point, _intervals([s for p, s in found if p is point])) for point in self._points]
        rows = (
            {**point.values, "scheduler": name, "figure": key, **asdict(interval)}
            for point, schedulers in intervals
            for name, figures in schedulers.items()
            for key, interval in figures.items()
        )
        write_csv(self._folder / "summary.csv", rows)
        notes = {id(point): summary["notes"] for point, summary in found}
        return [
            {"values": point.values, "schedulers": schedulers, "notes": notes[id(point)]}
            for point, schedulers in intervals
        ]


def interval_of(figures: Sequence[float]) -> Interval:
    mean, runs = statistics.fmean(figures), len(figures)
    if runs < 2:
        return Interval(mean, None, None, runs)
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, runs - 1)) * statistics.stdev(figures) / math.sqrt(runs)
    return Interval(mean, mean - margin, mean + margin, runs)


def _intervals(summaries: list[Summary]) -> dict[str, dict[str, Interval]]:
    def each(name: str) -> Iterator[tuple[str, Interval]]:
        for key in (column.key for column in COLUMNS):
            if figures := [x for s in summaries if (x := s["schedulers"][name][key]) is not None]:
                yield key, interval_of(figures)

    return {name: dict(each(name)) for name in summaries[0]["schedulers"]}


def _read(path: Path) -> Summary | None:
    """A file that an interruption cut short counts as missing."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return None


def _run(plan: Plan, plugin: PluginSource | None) -> Summary:
    if not plugin:
        return summary_of(plan, run_plan(plan))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plugin.py")
        file.write_bytes(plugin.content)
        try:
            result = run_plan(plan, file)
        except InputError as error:
            raise InputError(str(error).replace(str(file), plugin.name)) from None
    notes = tuple(note.replace(str(file), plugin.name) for note in result.notes)
    return summary_of(plan, replace(result, notes=notes))
