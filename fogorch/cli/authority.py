"""`fogorch authority`."""

from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say, warn
from fogorch.client import RotationReport

app = typer.Typer()
authority_app = typer.Typer(no_args_is_help=True, epilog="Example: fogorch authority rotate")
app.add_typer(authority_app, name="authority", help="Replace the key of the cluster's authority.")

_STRANGER = "A key that no administrator has vouched for"


@authority_app.command(epilog="Example: fogorch authority rotate && fogorch authority rotate --finish")
def rotate(
    *,
    finish: Annotated[bool, typer.Option("--finish", help="Drop the old key.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show who would get the key, and who has not renewed.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{_STRANGER} stays trusted.")
    ] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"{_STRANGER} is shut out.")] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Replace the authority's key. Nodes and users renew by themselves, and no container restarts."""
    report = connect(via).rotate_authority(finish=finish, dry_run=dry_run, keep=keep or (), drop=drop or ())
    print_json(report) if json else _describe(report, dry_run=dry_run)
    warn(
        f"most of zone {zone} does not answer; once it is back, run `fogorch authority rotate --finish`"
        for zone in report.uncounted
    )


def _describe(report: RotationReport, *, dry_run: bool) -> None:
    say(f"the authority's key is {report.key}")
    say(f"administrators: {', '.join(report.admins)}")
    say(f"signers: {', '.join(report.signers)}")
    say(f"not renewed: {', '.join(report.not_renewed)}" if report.not_renewed else "every node has renewed")
    if not report.is_finished:
        say("make a new backup, and then run `fogorch authority rotate --finish` to drop the old key")
    elif not dry_run:
        say("the old key is dropped")
