"""`fogorch replay`."""

import csv
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, say, warn
from fogorch.errors import InputError
from fogorch.extras import needing
from fogorch.text import counted
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.detect.anomalies.paper import PaperDetector
from sim.outputs import check_writable
from sim.replay import cache_command, estimator_commands
from sim.replay.anomalies import episodes, replay
from sim.replay.options import MARKS, DecimalMark
from sim.replay.table import read_columns

app = typer.Typer(name="replay", add_completion=False, no_args_is_help=True)

app.add_typer(estimator_commands.app)
app.add_typer(cache_command.app)

_MAX_COLUMNS = 200


class DetectorName(StrEnum):
    DEFAULT = auto()
    PAPER = auto()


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
