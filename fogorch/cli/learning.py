"""`fogorch advise` and `fogorch models`."""

from typing import Annotated

import typer

from fogorch.cli import learning_views
from fogorch.cli.options import Json, StackName, Via
from fogorch.cli.output import print_json, say, warn_of_silence
from fogorch.client import Client, RegistryReport

app = typer.Typer()
models = typer.Typer(invoke_without_command=True, epilog="Example: fogorch models pin 12")
app.add_typer(models, name="models")

Version = Annotated[int | None, typer.Argument(metavar="[VERSION]", show_default=False)]


@app.command(epilog="Example: fogorch advise shop")
def advise(stack: StackName, *, json: Json = False, via: Via = None) -> None:
    """Show what each service asked for beside what it uses, and propose a truer radar chart."""
    with Client.connect(via=via) as client:
        report = client.advise(stack)
    warn_of_silence("figures", report.unreachable)
    (print_json if json else learning_views.print_advice)(report.services)


@models.callback()
def show(
    context: typer.Context,
    *,
    last: Annotated[int, typer.Option(metavar="N", min=1, help="How many rounds and versions to show.")] = 10,
    json: Json = False,
    via: Via = None,
) -> None:
    """Show learning rounds, their leaders, the estimator's versions and what each node uses."""
    if not context.invoked_subcommand:
        with Client.connect(via=via) as client:
            report = client.models()
        warn_of_silence("models", report.unreachable)
        print_json(report) if json else learning_views.print_models(report, last)


@models.command(epilog="Example: fogorch models pin 12")
def pin(version: Version = None, *, json: Json = False, via: Via = None) -> None:
    """Make every node use one version, by default the one in force. Rounds pause."""
    with Client.connect(via=via) as client:
        _tell(client.pin_model(version), json=json)


@models.command(epilog="Example: fogorch models unpin")
def unpin(*, json: Json = False, via: Via = None) -> None:
    """Let learning go on from the pinned version."""
    with Client.connect(via=via) as client:
        _tell(client.unpin_model(), json=json)


@models.command(epilog="Example: fogorch models rollback")
def rollback(version: Version = None, *, json: Json = False, via: Via = None) -> None:
    """Let learning go on from an earlier version, by default the one before."""
    with Client.connect(via=via) as client:
        _tell(client.roll_back_model(version), json=json)


def _tell(registry: RegistryReport, *, json: bool) -> None:
    if json:
        print_json({"current": registry.current, "pinned": registry.pinned})
    else:
        say(f"{learning_views.standing(registry)} Each zone gets it when it next calls.")
