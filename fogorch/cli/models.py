"""`fogorch models`: users' models in the registry, and the versions of the estimator."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli import learning_views, model_views
from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via, parse_values
from fogorch.cli.output import print_json, remark, say, warn_of_silence
from fogorch.client import ModelInfo, ReleaseReport
from fogorch.errors import InputError
from fogorch.spec.resources import format_size

app = typer.Typer()
models = typer.Typer(
    invoke_without_command=True, epilog="Example: fogorch models push detector detector.onnx"
)
app.add_typer(models, name="models")

_ESTIMATOR = "The estimator"

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]
Version = Annotated[int | None, typer.Argument(metavar="[VERSION]", help="As `fogorch models` lists it.")]
Reference = Annotated[str, typer.Argument(metavar="NAME[:VERSION]", help="A number, a tag or `latest`.")]
Metadata = Annotated[list[str] | None, typer.Option("--meta", metavar="KEY=VALUE", help="Repeatable.")]
Users = list[str] | None


@models.command(epilog="Example: fogorch models push detector detector.onnx --tag v2 --meta input=640x640")
def push(
    name: ModelName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to store, of any format.")],
    *,
    tag: Annotated[list[str] | None, typer.Option(help="Repeatable.")] = None,
    metadata: Metadata = None,
    loss: Annotated[
        float | None,
        typer.Option(help="With one, it is promoted only if it is no worse than the one in use."),
    ] = None,
    interim: Annotated[bool, typer.Option("--interim", help="Do not promote it.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Store a file as a model's next version. If it is cut short, run it again: it goes on where it was."""
    version = connect(via).registry.push(
        name,
        file,
        tags=tag or (),
        metadata=parse_values(metadata, as_typed=True),
        loss=loss,
        interim=interim,
        on_progress=_progress(),
    )
    print_json(version) if json else say(model_views.one_line(name.partition(":")[0], version))


@models.command(epilog="Example: fogorch models pull detector:v2 detector.onnx")
def pull(
    reference: Reference,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")],
    *,
    zone: Annotated[
        str, typer.Option(envvar="FOGORCH_ZONE", help="Go through this zone's gateway, which keeps a copy.")
    ] = "",
    json: Json = False,
    via: Via = None,
) -> None:
    """Fetch a version, by default the one in use. If it is cut short, run it again."""
    version = connect(via).registry.pull(reference, file, zone=zone, on_progress=_progress())
    line = model_views.one_line(reference.partition(":")[0], version)
    print_json(version) if json else say(f"{file}: {line}")


@models.command("list", epilog="Example: fogorch models list")
def list_models(*, json: Json = False, via: Via = None) -> None:
    """List the models that you may read."""
    (print_json if json else model_views.print_models)(connect(via).registry.list())


@models.command("show", epilog="Example: fogorch models show detector")
def show_model(name: ModelName, *, json: Json = False, via: Via = None) -> None:
    """Show a model with all its versions, tags and metadata."""
    _show(connect(via).registry.show(name), json=json)


@models.command(epilog="Example: fogorch models promote detector:3")
def promote(reference: Reference, *, json: Json = False, via: Via = None) -> None:
    """Put a version to use, and tell the subscribers. This is also the way back to an earlier one."""
    _show(connect(via).registry.promote(reference), json=json)


@models.command(epilog="Example: fogorch models tag detector:3 stable")
def tag(
    reference: Reference,
    tags: Annotated[list[str], typer.Argument(metavar="TAG...", help="Names for that version.")],
    *,
    remove: Annotated[bool, typer.Option("--remove", help="Take the tags away.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Give a version names. A tag that another version has is moved."""
    client = connect(via)
    _show((client.registry.untag if remove else client.registry.tag)(reference, *tags), json=json)


@models.command(epilog='Example: fogorch models describe detector "Finds people" --meta licence=MIT')
def describe(
    name: ModelName,
    description: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="The description.")] = None,
    *,
    metadata: Metadata = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Set a model's description and metadata. The value null removes its key."""
    _show(connect(via).registry.describe(name, description, parse_values(metadata, as_typed=True)), json=json)


@models.command(epilog="Example: fogorch models share detector --read acme --write lab")
def share(
    name: ModelName,
    *,
    read: Annotated[
        Users, typer.Option(metavar="USER", help="May pull it. '*' is everyone. Repeatable.")
    ] = None,
    write: Annotated[Users, typer.Option(metavar="USER", help="May also change it. Repeatable.")] = None,
    remove: Annotated[Users, typer.Option(metavar="USER", help="May do neither. Repeatable.")] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Change who has access to a model."""
    info = connect(via).registry.share(name, readers=read or (), writers=write or (), remove=remove or ())
    _show(info, json=json)


@models.command(epilog="Example: fogorch models delete detector:2")
def delete(reference: Reference, *, json: Json = False, via: Via = None) -> None:
    """Delete a version for good or, given only a name, the whole model."""
    connect(via).registry.delete(reference)
    print_json({"model": reference, "deleted": True}) if json else say(f"{reference} is deleted")


@models.command(epilog="Example: fogorch models watch detector")
def watch(name: ModelName, *, json: Json = False, via: Via = None) -> None:
    """Print the version in use, and then each that is promoted."""
    for version in connect(via).registry.subscribe(name, on_trouble=remark):
        print_json(version, indent=None) if json else say(model_views.one_line(name, version))


@models.callback()
def show(
    context: typer.Context,
    *,
    last: Annotated[int, typer.Option(metavar="N", min=1, help="How many rounds and versions to show.")] = 10,
    json: Json = False,
    via: Via = None,
) -> None:
    """Keep your models in the registry.

    By itself, show the rounds and versions of the fleet's own estimator.
    """
    if context.invoked_subcommand:
        if json or (via and via != os.environ.get("FOGORCH_VIA")):
            raise InputError(f"put --json and --via after `{context.invoked_subcommand}`")
    else:
        report = connect(via).estimator()
        warn_of_silence("models", report.unreachable)
        print_json(report) if json else learning_views.print_models(report, last)


@models.command(rich_help_panel=_ESTIMATOR, epilog="Example: fogorch models pin 12")
def pin(version: Version = None, *, json: Json = False, via: Via = None) -> None:
    """Make every node use one version of the estimator, by default the one in force. Rounds pause."""
    _show_releases(connect(via).pin_estimator(version), json=json)


@models.command(rich_help_panel=_ESTIMATOR, epilog="Example: fogorch models unpin")
def unpin(*, json: Json = False, via: Via = None) -> None:
    """Let learning go on from the pinned version."""
    _show_releases(connect(via).unpin_estimator(), json=json)


@models.command(rich_help_panel=_ESTIMATOR, epilog="Example: fogorch models rollback")
def rollback(version: Version = None, *, json: Json = False, via: Via = None) -> None:
    """Take the estimator back a version. For your own model, `promote` an earlier one."""
    _show_releases(connect(via).roll_back_estimator(version), json=json)


def _show_releases(releases: ReleaseReport, *, json: bool) -> None:
    if json:
        print_json({"current": releases.current, "pinned": releases.pinned})
    else:
        say(f"{learning_views.standing(releases)} Each zone gets it when it next calls.")


def _show(info: ModelInfo, *, json: bool) -> None:
    (print_json if json else model_views.print_model)(info)


def _progress() -> Callable[[int, int], None]:
    shown_at = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown_at
        if sys.stderr.isatty() and time.monotonic() - shown_at > 2:
            shown_at = time.monotonic()
            remark(f"{format_size(done)} of {format_size(total)}")

    return show
