"""`fogorch replay estimates`, `packing` and `train`."""

import csv
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, print_table, remark, say, warn
from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator import RISK
from fogorch.learning.estimator.charts import amounts_of
from fogorch.learning.estimator.files import read_weights, starting_weights, write_weights
from fogorch.spec.resources import Resources, parse_size
from fogorch.text import counted
from node_agent.flag_parsing import risk_of
from node_agent.flags import Risk
from sim.outputs import as_text, check_writable
from sim.replay import training
from sim.replay.estimates import as_requested, judge, learned, like_vpa
from sim.replay.options import MARKS, Decimal, DecimalMark
from sim.replay.packing import Packing
from sim.replay.traces import Trace, read_traces

app = typer.Typer()

_DISK_AND_LINKS = (2**50, 125_000_000, 125_000_000)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="Traces, one file for each workload.")]
Train = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Train on these, and leave the starting model aside.")
]
ModelFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use a model from `fogorch replay train`.")
]
Cpus = Annotated[float, typer.Option(metavar="N", help="A host's cores.")]
Memory = Annotated[str, typer.Option(metavar="SIZE", help="A host's memory.")]


@app.command(epilog="Example: fogorch replay estimates traces --out reservations.csv")
def estimates(
    folder: Folder,
    *,
    out: Annotated[Path, typer.Option(metavar="OUT.csv", help="Gets each workload's reservations.")],
    train: Train = None,
    model: ModelFile = None,
    cpus: Cpus = 16,
    memory: Memory = "64G",
    risk: Risk = 100 * RISK,
    decimal: DecimalMark = None,
    json: Json = False,
) -> None:
    """Make the reservations that an agent would have, and compare them with the requests and with VPA's."""
    capacity, share = amounts_of(_host(cpus, memory)), risk_of(risk)
    check_writable(out)
    for source in filter(None, (folder, train)):
        if out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--out {out} is among the traces in {source}; put it elsewhere")
    traces, weights = _read(folder, decimal), _weights(train, model, decimal)
    runs = [(trace, learned(trace, weights, capacity, share)) for trace in traces]
    _write(out, runs)
    outcomes = {
        "as_requested": judge((trace, as_requested(trace)) for trace in traces),
        "like_vpa": judge((trace, like_vpa(trace)) for trace in traces),
        "learned": judge(runs),
    }
    if json:
        figures = {
            rule: {axis: o._asdict() for axis, o in by_axis.items()} for rule, by_axis in outcomes.items()
        }
        print_json({"workloads": len(traces), **figures})
        return
    say(f"{out}: {counted(len(traces), 'workload')}")
    if outcomes["learned"]:
        say("From each one's second day on:")
        rows = (
            (axis, rule, *(f"{x:.2%}" for x in outcomes[rule][axis]))
            for axis in outcomes["learned"]
            for rule in outcomes
        )
        print_table(("AXIS", "RULE", "SLACK", "VIOLATIONS", "USE ABOVE"), rows)


@app.command(epilog="Example: fogorch replay packing traces --hosts 4 --cpus 16 --memory 64G")
def packing(
    folder: Folder,
    *,
    hosts: Annotated[int, typer.Option(metavar="N", min=1, max=200, help="How many hosts.")] = 4,
    cpus: Cpus = 16,
    memory: Memory = "64G",
    orders: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="How many orders of arrival.")
    ] = 30,
    train: Train = None,
    model: ModelFile = None,
    risk: Risk = 100 * RISK,
    decimal: DecimalMark = None,
    json: Json = False,
) -> None:
    """Admit workloads until one is refused, by their requests and by estimates, and count the overload."""
    capacity, share, traces = _host(cpus, memory), risk_of(risk), _read(folder, decimal)
    trial = Packing(traces, hosts, capacity, orders)
    if left_out := len(traces) - len(trial.traces):
        subject = "1 workload is" if left_out == 1 else f"{left_out} workloads are"
        warn([f"{subject} left out, as larger than a host or shorter than two days"])
    weights = _weights(train, model, decimal)
    factor, overcommit = trial.overcommit()
    results = {
        "by_request": trial.by_request(),
        "overcommit": overcommit,
        "radar_only": trial.learned(lambda _: weights, share, has_history=False),
        "learned": trial.learned(lambda _: weights, share, has_history=True),
    }
    if any(result.placed == len(trial.traces) for result in results.values()):
        warn(["the workloads ran out before the hosts were full; give fewer or smaller hosts"])
    if json:
        figures: dict[str, Any] = {rule: result._asdict() for rule, result in results.items()}
        figures["overcommit"]["factor"] = factor
        print_json({"workloads": len(trial.traces), **figures})
    else:
        least = results["by_request"].placed
        rows = (
            (rule, r.placed, f"{r.placed / least:.2f}", f"{r.overloaded_share:.2%}")
            for rule, r in results.items()
        )
        print_table(("RULE", "PLACED", "RATIO", "OVERLOADED"), rows)
        say(f"The over-commit is {factor:g} times: the most that stays within 1%, chosen in hindsight.")


@app.command("train", epilog="Example: fogorch replay train traces --out estimator.npz")
def train_model(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Traces, one file for each workload.")
    ],
    *,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gets the model.")],
    decimal: DecimalMark = None,
    json: Json = False,
) -> None:
    """Train an estimator from nothing, as the starting model was."""
    check_writable(out)
    if out.name.lower().endswith((".csv", ".gz")):
        raise InputError(f"--out {out} looks like a trace; name the model like estimator.npz")
    traces = [trace for folder in folders for trace in _read(folder, decimal)]
    write_weights(out, training.train(traces))
    if json:
        print_json({"workloads": len(traces)})
    else:
        say(f"{out}: trained on {counted(len(traces), 'workload')}")


def _host(cpus: float, memory: str) -> Resources:
    if not 0.001 <= cpus <= 1e5 or parse_size(memory) < 2**20:
        raise InputError("a host needs some CPU, and memory with a unit, as in --cpus 16 --memory 64G")
    return Resources(round(1000 * cpus), parse_size(memory), *_DISK_AND_LINKS)


def _read(folder: Path, decimal: Decimal | None) -> list[Trace]:
    traces, warnings = read_traces(folder, MARKS[decimal])
    warn(warnings)
    return traces


def _weights(train: Path | None, model: Path | None, decimal: Decimal | None) -> Arrays:
    if train and model:
        raise InputError("give either --train or --model")
    if not train:
        return read_weights(model) if model else starting_weights()
    traces = _read(train, decimal)
    remark(f"training on {counted(len(traces), 'workload')}")
    return training.train(traces)


def _write(out: Path, runs: list[tuple[Trace, Floats]]) -> None:
    with out.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("workload", "time", "cpu_cores", "memory_bytes"))
        for trace, reserved in runs:
            name = as_text(trace.name)
            slots, firsts = np.unique(trace.slots, return_index=True)
            rows = zip(trace.times[firsts].tolist(), reserved[slots].tolist(), strict=True)
            writer.writerows((name, int(time), f"{cpu:.5g}", round(size)) for time, (cpu, size) in rows)
