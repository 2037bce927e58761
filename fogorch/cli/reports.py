"""Commands that look at a cluster."""

from typing import Annotated

import typer

from fogorch.cli import views
from fogorch.cli.options import Json, StackName, Via
from fogorch.cli.output import print_json, warn
from fogorch.client import Client

app = typer.Typer()

AnyStack = Annotated[str | None, typer.Argument(metavar="[STACK]", help="By default, all stacks.")]


@app.command(epilog="Example: fogorch ps shop")
def ps(stack: AnyStack = None, *, json: Json = False, via: Via = None) -> None:
    """List each replica of each service: where it runs, or why it waits."""
    with Client.connect(via=via) as client:
        tasks = client.tasks(stack)
    (print_json if json else views.print_tasks)(tasks)


@app.command(epilog="Example: fogorch nodes --json")
def nodes(*, json: Json = False, via: Via = None) -> None:
    """List the nodes, with their load and what they have set aside."""
    with Client.connect(via=via) as client:
        found = client.nodes()
    (print_json if json else views.print_nodes)(found)


@app.command(epilog="Example: fogorch why shop web")
def why(
    stack: StackName,
    service: Annotated[
        str | None, typer.Argument(metavar="[SERVICE]", help="By default, all services.")
    ] = None,
    *,
    json: Json = False,
    via: Via = None,
) -> None:
    """Show each node's refusal, or the parts of its score, for placed and for waiting work."""
    with Client.connect(via=via) as client:
        placements = client.why(stack, service)
    if json:
        print_json(placements)
    else:
        views.print_placements(placements, with_bids=True)


@app.command(epilog="Example: fogorch events shop")
def events(stack: AnyStack = None, *, json: Json = False, via: Via = None) -> None:
    """Show what has happened, oldest first."""
    with Client.connect(via=via) as client:
        report = client.events(stack)
    if report.unreachable:
        warn([f"the events of {', '.join(report.unreachable)} are missing: no answer"])
    (print_json if json else views.print_events)(report.events)
