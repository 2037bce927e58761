"""`fogorch sim run` and `fogorch sim sweep`."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import psutil
import typer
from rich import progress as bars
from rich.console import Console

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, print_table, remark, say
from fogorch.errors import InputError
from fogorch.learning.plugins import load_plugin
from fogorch.spec.durations import format_duration
from fogorch.spec.resources import format_size, parse_size
from fogorch.text import counted
from sim.outputs import check_writable
from sim.report.page import render_report
from sim.run import results
from sim.run.memory import check_memory, estimate_bytes
from sim.run.runner import run_plan
from sim.scenario.plan import draw_plan
from sim.scenario.reader import find_scenario, read_scenario, shipped

if TYPE_CHECKING:
    pass

app = typer.Typer()

MAX_RUNS = 100_000
_PLAIN = "backbone"

Name = Annotated[
    str, typer.Argument(metavar="SCENARIO", help=f"A YAML file, or one of: {', '.join(shipped())}.")
]
Topology = Annotated[
    str, typer.Option(metavar="NAME", help="Such as topozoo/Geant2012, tree/3x4 or a .graphml file.")
]
Nodes = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Scales all classes of nodes to this total.")
]
Deployments = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Scales all workloads to this total.")
]
Duration = Annotated[str, typer.Option(metavar="TIME", help="Such as 10m or 2w.")]
Compare = Annotated[
    str, typer.Option(metavar="NAMES", help="Of random, round-robin, central, vpa and all-knowing; or none.")
]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as agent.risk=5%. Repeatable.")
]
PluginFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A Python file with your own score, estimate or aggregate."),
]
MaxMemory = Annotated[
    str, typer.Option(metavar="SIZE", help="Refuse a run that would take more. By default, what is free.")
]


@app.command(epilog="Example: fogorch sim run city --report city.html")
def run(
    scenario: Name = "",
    *,
    topology: Topology = "",
    nodes: Nodes = None,
    deployments: Deployments = None,
    duration: Duration = "",
    seed: Annotated[int | None, typer.Option(min=0, help="One seed always gives the same run.")] = None,
    compare: Compare = "",
    changes: Changes = None,
    plugin: PluginFile = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write JSON, CSV files and a report.")
    ] = None,
    max_memory: MaxMemory = "",
    json: Json = False,
) -> None:
    """Run a scenario on the real agents, and on the baselines."""
    flags = {"topology": topology, "nodes": nodes, "deployments": deployments, "duration": duration}
    chosen = read_scenario(*_source(scenario, flags | {"seed": seed, "compare": compare}, changes))
    check_memory(chosen, _limit_bytes(max_memory))
    plan = draw_plan(chosen)
    if out:
        _make_folder(out)
    if report:
        check_writable(report)
    with _progress() as show:
        result = run_plan(plan, plugin, show)
    if out:
        results.write_files(out, plan, result)
    for path in filter(None, (report, out and out / "report.html")):
        path.write_text(render_report(plan, result), encoding="utf-8")
    summary = results.summary_of(plan, result)
    if json:
        print_json(summary)
        return
    fleet = f"{counted(summary['nodes'], 'node')} in {counted(summary['zones'], 'zone')}"
    cost = f"{format_duration(result.wall_s)} and {format_size(result.peak_memory_bytes)}"
    say(f"{chosen.name}, seed {chosen.seed}: {fleet}, {counted(summary['deployments'], 'deployment')}")
    say(f"{format_duration(chosen.duration_s)} simulated in {cost}; history {result.history_digest}")
    say()
    print_table(["", *summary["schedulers"]], results.table_of(summary["schedulers"]))
    say()
    for note in result.notes:
        say(f"note: {note}")


@app.command(epilog="Example: fogorch sim sweep crowded --seeds 10 --vary agent.risk=0,2%,10% --out risks")
def sweep(
    scenario: Name = "",
    *,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets the results. Runs found here are not repeated.")
    ],
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs for each combination.")] = 5,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Such as nodes=100,1000. Repeatable.")
    ] = None,
    cluster: Annotated[
        str, typer.Option(metavar="ADDRESS", help="A Dask scheduler. By default, local processes.")
    ] = "",
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Local processes. By default, one a core.")
    ] = None,
    topology: Topology = "",
    nodes: Nodes = None,
    deployments: Deployments = None,
    duration: Duration = "",
    compare: Compare = "",
    changes: Changes = None,
    plugin: PluginFile = None,
    max_memory: MaxMemory = "",
    json: Json = False,
) -> None:
    """Run a scenario over seeds and parameters on Dask, and report 95% confidence intervals."""
    from sim.run.cluster import dask_client
    from sim.run.sweep import PluginSource, Point, Sweep  # Dask takes a second to load.

    axes = {
        key: list(dict.fromkeys(map(str.strip, text.split(","))))
        for key, text in _pairs("--vary", vary).items()
    }
    if seeds * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"a sweep can have {MAX_RUNS:,} runs")
    if "seed" in axes:
        raise InputError("--seeds says how many seeds to run, and --set seed=N the first")
    flags = {"topology": topology, "nodes": nodes, "deployments": deployments, "duration": duration}
    with redirect_stdout(sys.stderr):
        source = (
            PluginSource(str(plugin), plugin.read_bytes()) if load_plugin(plugin).hooks and plugin else None
        )
    points = []
    for values in (dict(zip(axes, combination, strict=True)) for combination in product(*axes.values())):
        path, fixed = _source(scenario, flags | {"compare": compare} | values, changes)
        points.append(Point(values, read_scenario(path.absolute(), fixed | values), source))
    largest = max((point.scenario for point in points), key=estimate_bytes)
    if max_memory or not cluster:
        check_memory(largest, _limit_bytes(max_memory))
    _make_folder(out)
    work = Sweep(out, points, range(largest.seed, largest.seed + seeds))
    if kept := work.total - len(work.due):
        remark(f"{kept} of {counted(work.total, 'run')} are in {out} already")
    if work.due:
        fitting = max(1, _limit_bytes(max_memory) // estimate_bytes(largest))
        processes = workers or min(os.cpu_count() or 1, fitting, len(work.due))
        with dask_client(cluster, processes) as client, _progress() as show:
            done = iter(range(kept + 1, work.total + 1))
            show("running", kept / work.total)
            work.run(client, lambda: show("running", next(done) / work.total))
    found = work.conclude()
    if json:
        print_json(found)
        return
    for point in found:
        say(
            ", ".join([*(f"{key}={value}" for key, value in point["values"].items()), counted(seeds, "seed")])
        )
        print_table(["", *point["schedulers"]], _interval_rows(point["schedulers"]), indent="  ")
        for note in point["notes"]:
            say(f"  note: {note}")
        say()


def _source(name: str, flags: Mapping[str, object], changes: list[str] | None) -> tuple[Path, dict[str, str]]:
    """The file, and what is changed in it. With no scenario, there is a deployment for every two nodes."""
    given = {key: str(value) for key, value in flags.items() if value not in (None, "")}
    given = _pairs("--set", changes) | given
    if not name and "topology" not in given:
        raise InputError(f"name a scenario file or one of {', '.join(shipped())}; or give --topology")
    if not name and given.get("nodes", "").isdecimal():
        given.setdefault("deployments", str(math.ceil(int(given["nodes"][:18]) / 2)))
    return find_scenario(name) if name else shipped()[_PLAIN], given


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    for key, _, value in pairs:
        if not key.strip() or not value.strip():
            raise InputError(f"{flag} {key[:40]!r} needs a key and a value, as in agent.risk=5%")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _limit_bytes(max_memory: str) -> int:
    return parse_size(max_memory) if max_memory else psutil.virtual_memory().available


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def _interval_rows(schedulers: Mapping[str, Mapping[str, Any]]) -> Iterator[list[str]]:
    for column in results.COLUMNS:
        found = [figures.get(column.key) for figures in schedulers.values()]
        if any(each and each.mean for each in found):
            means = (column.text(each and each.mean) for each in found)
            margins = (
                f" ± {column.show(e.high - e.mean)}" if e and e.high is not None else "" for e in found
            )
            yield [column.title, *map(str.__add__, means, margins)]


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, and elsewhere nothing."""
    columns = (bars.TextColumn("{task.description:22}"), bars.BarColumn(), bars.TaskProgressColumn())
    shown = bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        disable=not sys.stderr.isatty(),
    )
    task = shown.add_task("", total=1)

    def show(stage: str, share: float) -> None:
        if stage != shown.tasks[0].description:
            shown.reset(task, description=stage)
        shown.update(task, completed=share)

    with shown:
        yield show
