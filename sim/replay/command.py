"""`fogorch replay`."""

import csv
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, print_table, remark, say, warn
from fogorch.errors import InputError
from fogorch.extras import needing
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator import RISK
from fogorch.learning.estimator.charts import amounts_of
from fogorch.learning.estimator.files import read_model, shipped_model, write_model
from fogorch.learning.estimator.forecasts import Forecaster
from fogorch.learning.estimator.starting import StartingModel
from fogorch.spec.resources import Resources, parse_size
from fogorch.text import counted
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.detect.anomalies.paper import PaperDetector
from node_agent.flag_parsing import risk_of
from node_agent.flags import Risk
from sim.outputs import as_text, check_writable
from sim.replay import training
from sim.replay.anomalies import episodes, replay
from sim.replay.estimates import compare, learned
from sim.replay.packing import Packing
from sim.replay.table import read_columns
from sim.replay.traces import Trace, read_traces

app = typer.Typer(name="replay", add_completion=False, no_args_is_help=True)

_MAX_COLUMNS = 200
_DISK_AND_LINKS = (2**50, 125_000_000, 125_000_000)


class DetectorName(StrEnum):
    DEFAULT = auto()
    PAPER = auto()


class Decimal(StrEnum):
    POINT = auto()
    COMMA = auto()


DecimalMark = Annotated[Decimal | None, typer.Option(help="The decimal mark, if a file leaves doubt.")]
MARKS = {Decimal.POINT: ".", Decimal.COMMA: ",", None: ""}
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="Traces, one file for each workload.")]
Train = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Train on these, and leave the starting model aside.")
]
ModelFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use a model from `fogorch replay train`.")
]
Cpus = Annotated[float, typer.Option(metavar="N", help="A host's cores.")]
Memory = Annotated[str, typer.Option(metavar="SIZE", help="A host's memory.")]


@app.callback()
def replays() -> None:
    """Run the agent's own rules over recorded data."""


@app.command(
    epilog="Example: fogorch replay anomalies web.csv --columns cpu,memory --step 60 --out alarms.csv"
)
def anomalies(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV, plain or .gz.", readable=False)],
    *,
    columns: Annotated[
        str, typer.Option(metavar="A,B,...", help="The metrics, by their names in the header.")
    ],
    step: Annotated[float, typer.Option(metavar="SECONDS", help="The time from one row to the next.")],
    out: Annotated[Path, typer.Option(metavar="OUT.csv", help="Gets a score and an alarm for each row.")],
    detector: Annotated[DetectorName, typer.Option(help="Which detector.")] = DetectorName.DEFAULT,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw it, as PNG, SVG or PDF.")
    ] = None,
    decimal: DecimalMark = None,
    json: Json = False,
) -> None:
    """Find anomalies in a recording as an agent would have, using only the past at each row."""
    names = [
        name.strip() for name in next(csv.reader([" ".join(columns.split())], skipinitialspace=True), [])
    ]
    if not all(names) or not 0 < len(set(names)) == len(names) <= _MAX_COLUMNS:
        raise InputError(f"--columns must name 1 to {_MAX_COLUMNS} different columns, as in cpu,memory")
    if not 0 < step <= 86400:
        raise InputError(f"--step must be above 0 and at most 86400 seconds, not {step:g}")
    _check_outputs(file, out, plot)
    rows = read_columns(file, names, MARKS[decimal])
    chosen = (PaperDetector if detector is DetectorName.PAPER else DefaultDetector)(step)
    scores, alarms = replay(chosen, rows)
    out.write_text("score,alarm\n" + "".join(f"{s:.4f},{a:d}\n" for s, a in zip(scores, alarms, strict=True)))

    found = episodes(alarms, step)
    if plot:
        from sim.replay.plot import draw

        draw(plot, [*names, "score"], np.column_stack([rows, scores]), step, found)
    warn(
        f"the column {name!r} has no values" for name in np.array(names)[np.isnan(rows).all(axis=0)].tolist()
    )
    if not chosen.model:
        warn([f"the detector is still learning: it judges only rows after the first {chosen.learn_rows:,}"])
    if json:
        print_json({"rows": len(rows), "alarms": int(alarms.sum()), "episodes": len(found)})
    else:
        in_alarm = f"{alarms.sum()} in alarm, in {counted(len(found), 'episode')}"
        say(f"{out}: {counted(len(rows), 'row')}, {in_alarm}")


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
    traces, forecaster = _read(folder, decimal), Forecaster(_model(train, model, decimal), capacity, share)
    runs = [(trace, learned(trace, forecaster)) for trace in traces]
    _write(out, runs)
    outcomes = compare(runs)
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
    starting = _model(train, model, decimal)
    results, factor = trial.compare(lambda _: starting, share)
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
    write_model(out, training.train(traces))
    if json:
        print_json({"workloads": len(traces)})
    else:
        say(f"{out}: trained on {counted(len(traces), 'workload')}")


@app.command(epilog="Example: fogorch replay cache gate.mp4 yard.mp4 --model resnet-50.onnx")
def cache(
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Video files.", readable=False)],
    *,
    model: Annotated[
        Path, typer.Option(metavar="FILE.onnx", help="A classifier, as the cloud.", readable=False)
    ],
    agreement: Annotated[float, typer.Option(metavar="SHARE", help="What the cache is to hold.")] = 0.95,
    cloud_delay: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=3600, help="Of each miss.")
    ] = 1.5,
    seed: Annotated[int, typer.Option(help="Chooses the hits that are checked.")] = 0,
    json: Json = False,
) -> None:
    """Play every frame through the semantic cache, which is empty at the start of each video."""
    with needing("serve", "replaying the cache"):
        from fogorch.serving.cache.model import Policy
        from fogorch.serving.loader import ModelLoader
        from sim.replay import caching

    policy, cloud = Policy(agreement, seed=seed), ModelLoader(str(model.absolute())).build()
    for path in videos:
        caching.check_readable(path)
    played = [
        (str(path), [*caching.replay(caching.inputs_of(path, cloud), cloud, policy)]) for path in videos
    ]
    each = [{"video": name, **caching.figures_of(frames, cloud_delay)} for name, frames in played]
    total = caching.figures_of([frame for _, frames in played for frame in frames], cloud_delay)
    if json:
        return print_json({**total, "videos": each})
    columns = {
        "frames": "{:,}",
        "hit_rate": "{:.1%}",
        "agreement": "{:.1%}",
        "checks": "{:,}",
        "encoding_ms": "{:.1f}",
        "mean_delay_s": "{:.3f}",
        "median_delay_s": "{:.3f}",
    }
    rows = [
        [
            str(row["video"]),
            *("-" if row[key] is None else form.format(row[key]) for key, form in columns.items()),
        ]
        for row in [*each, {"video": "all", **total}]
    ]
    return print_table(["VIDEO", *(key.upper().replace("_", " ") for key in columns)], rows)


def _check_outputs(file: Path, out: Path, plot: Path | None) -> None:
    """This is done before the work, which can take a minute."""
    paths = [path for path in (out, plot) if path]
    if len({path.resolve() for path in (file, *paths)}) <= len(paths):
        raise InputError("FILE, --out and --plot must be different files")
    for path in paths:
        check_writable(path)
    if plot:
        with needing("plot", "--plot"):
            from sim.replay.plot import check_format

        check_format(plot)


def _host(cpus: float, memory: str) -> Resources:
    if not 0.001 <= cpus <= 1e5 or parse_size(memory) < 2**20:
        raise InputError("a host needs some CPU, and memory with a unit, as in --cpus 16 --memory 64G")
    return Resources(round(1000 * cpus), parse_size(memory), *_DISK_AND_LINKS)


def _read(folder: Path, decimal: Decimal | None) -> list[Trace]:
    traces, warnings = read_traces(folder, MARKS[decimal])
    warn(warnings)
    return traces


def _model(train: Path | None, model: Path | None, decimal: Decimal | None) -> StartingModel:
    if train and model:
        raise InputError("give either --train or --model")
    if not train:
        return read_model(model) if model else shipped_model()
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
