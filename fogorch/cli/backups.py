"""`fogorch backup` and `fogorch restore`."""

from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say, warn
from fogorch.client import BackupReport
from fogorch.errors import FogorchError
from fogorch.records.backups import ask_passphrase
from fogorch.text import counted

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup's file.")]


@app.command(epilog="Example: FOGORCH_PASSPHRASE=... fogorch backup fleet.backup")
def backup(file: File, *, json: Json = False, via: Via = None) -> None:
    """Save the authority, the users, and every stack with its files and secrets, under a passphrase."""
    report = connect(via).back_up(file, ask_passphrase(twice=True))
    _report(report, f"{report.path} holds", json=json)


@app.command(epilog="Example: fogorch restore fleet.backup")
def restore(file: File, *, json: Json = False, via: Via = None) -> None:
    """Put back what the cluster has lost since a backup.

    With no signer left, start with `agent --restore`.
    """
    _report(connect(via).restore(file, ask_passphrase()), "restored", json=json)


def _report(report: BackupReport, verb: str, *, json: bool) -> None:
    counts = f"{counted(len(report.stacks), 'stack')} in {counted(len(report.zones), 'zone')}"
    print_json(report) if json else say(f"{verb} {counts}, with {report.parcels} of their files and secrets")
    warn(report.gaps)
    if report.gaps:
        raise FogorchError("that is not all; run it again once the rest can be reached")
