"""A result as JSON, as CSV files and as a table for people."""

import csv
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from fogorch.spec.durations import format_duration
from sim.outputs import as_text
from sim.run.outcome import FORMAT, DeploymentResult, Result
from sim.scenario.plan import Plan


class Column(NamedTuple):
    key: str
    title: str
    show: Callable[[float], str]

    def text(self, figure: float | None) -> str:
        return "-" if figure is None else self.show(figure)


def plain(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{float(f'{figure:.3g}'):g}"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if 0 < share < 0.01 else f"{round(100 * share, 1):g}%"


COLUMNS = (
    Column("placed", "deployments placed", plain),
    Column("placed_work", "work that ran", percent),
    Column("delay_median_s", "delay, median", format_duration),
    Column("delay_p99_s", "delay, 99th percentile", format_duration),
    Column("round_trip_ms", "round trip to endpoint", lambda ms: f"{plain(ms)} ms"),
    Column("cpu_used", "CPU used", percent),
    Column("memory_used", "memory used", percent),
    Column("overload", "overload", percent),
    Column("oom_kills", "kills for memory", plain),
    Column("moves", "moves", plain),
    Column("outages", "outages", plain),
    Column("unrecovered", "not recovered", plain),
    Column("recovery_median_s", "recovery, median", format_duration),
    Column("recovery_longest_s", "recovery, longest", format_duration),
    Column("messages_per_placement", "messages per placement", plain),
    Column("nodes_scored_per_placement", "nodes scored per placement", plain),
    Column("idle_messages_per_node_s", "idle messages per node", lambda rate: f"{plain(rate)}/s"),
    Column("idle_bytes_per_node_s", "idle bytes per node", lambda rate: f"{plain(rate)} B/s"),
    Column("busiest_calls_per_s", "calls to the busiest machine", lambda rate: f"{plain(rate)}/s"),
)


def summary_of(plan: Plan, result: Result) -> dict[str, Any]:
    figures = [asdict(outcome.figures) for outcome in result.outcomes]
    return {
        "format": FORMAT,
        "scenario": plan.scenario.name,
        "seed": plan.scenario.seed,
        "history_digest": result.history_digest,
        "nodes": len(plan.layout.boxes),
        "zones": len({box.zone for box in plan.layout.boxes}),
        "deployments": len(plan.deployments),
        "placed": figures[0]["placed"],
        "simulated_s": plan.scenario.duration_s,
        "warm_up_s": round(result.warm_up_s, 3),
        "wall_s": round(result.wall_s, 3),
        "peak_memory_bytes": result.peak_memory_bytes,
        "notes": list(result.notes),
        "schedulers": {each.pop("scheduler"): each for each in figures},
        "calls": result.calls,
    }


def table_of(schedulers: Mapping[str, Mapping[str, float | None]]) -> list[list[str]]:
    """A row for each figure that has something to say, and a column for each scheduler."""
    return [
        [column.title, *(column.text(figures[column.key]) for figures in schedulers.values())]
        for column in COLUMNS
        if column.key in ("placed", "overload") or any(figures[column.key] for figures in schedulers.values())
    ]


def write_files(folder: Path, plan: Plan, result: Result) -> None:
    (folder / "result.json").write_text(json.dumps(summary_of(plan, result), indent=2) + "\n")
    outcomes = [({"scheduler": outcome.figures.scheduler}, outcome) for outcome in result.outcomes]
    write_csv(folder / "figures.csv", (asdict(outcome.figures) for _, outcome in outcomes))
    write_csv(
        folder / "timeline.csv", (name | asdict(m) for name, outcome in outcomes for m in outcome.timeline)
    )
    deployment_results = (
        name | asdict(deployment) | {"nodes": " ".join(deployment.nodes)}
        for name, outcome in outcomes
        for deployment in outcome.deployment_results
    )
    write_csv(
        folder / "deployments.csv",
        deployment_results,
        ["scheduler", *(each.name for each in fields(DeploymentResult))],
    )


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], header: Sequence[str] = ()) -> None:
    """`header` is needed only if there may be no rows."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if header:
            writer.writerow(header)
        for number, row in enumerate(rows):
            if not (number or header):
                writer.writerow(map(as_text, row))
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row.values())
