"""Commands that look at a cluster."""

import sys
import time
from functools import partial
from typing import Annotated

import typer

from fogorch.cli import learning_views, views
from fogorch.cli.connection import connect
from fogorch.cli.options import AnyStack, Json, StackName, Via
from fogorch.cli.output import print_json, warn, warn_of_silence
from fogorch.spec.durations import parse_duration

app = typer.Typer()

_REFRESH_S = 2
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@app.command(epilog="Example: fogorch ps shop")
def ps(stack: AnyStack = None, *, json: Json = False, via: Via = None) -> None:
    """List each replica of each service: where it runs, or why it waits."""
    tasks = connect(via).tasks(stack, on_silence=partial(warn_of_silence, "tasks"))
    (print_json if json else views.print_tasks)(tasks)


@app.command(epilog="Example: fogorch status shop")
def status(stack: StackName, *, json: Json = False, via: Via = None) -> None:
    """Show each zone of a stack: its version, its health, and when it was last seen."""
    (print_json if json else views.print_status)(connect(via).status(stack))


@app.command(epilog="Example: fogorch nodes --json")
def nodes(*, json: Json = False, via: Via = None) -> None:
    """List the nodes, with their load, what they have set aside, and their taints."""
    found = connect(via).nodes(on_silence=partial(warn_of_silence, "nodes"))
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
    placements = connect(via).why(stack, service)
    (print_json if json else views.print_placements)(placements)


@app.command(epilog="Example: fogorch history shop")
def history(stack: StackName, *, json: Json = False, via: Via = None) -> None:
    """List a stack's last versions, and what each changed."""
    versions = connect(via).history(stack)
    (print_json if json else views.print_versions)(versions)


@app.command(epilog="Example: fogorch events shop --follow")
def events(
    stack: AnyStack = None,
    *,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new ones. With --json, one object a line.")
    ] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Show what has happened, oldest first."""
    client = connect(via)
    if follow:
        for event in client.follow_events(stack, on_trouble=warn):
            print_json(event, indent=None) if json else views.print_event(event)
    report = client.events(stack)
    warn_of_silence("events", report.unreachable)
    (print_json if json else views.print_events)(report.events)


@app.command(epilog="Example: fogorch top shop --over 7d")
def top(
    stack: AnyStack = None,
    *,
    over: Annotated[
        str, typer.Option(metavar="TIME", help="Show the mean and the peak over this long.")
    ] = "",
    once: Annotated[bool, typer.Option("--once", help="Print once, even on a terminal.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Show what each host and container uses, beside what is set aside for it."""
    over_s = parse_duration("--over", over) if over else 0
    is_live = sys.stdout.isatty() and not (once or over or json)
    client = connect(via)
    while True:
        report = client.usage(stack, over_s=over_s)
        if is_live:
            print(_CLEAR_SCREEN, end="")
        (print_json if json else views.print_usage)(report.rows)
        warn_of_silence("figures", report.unreachable)
        if not is_live:
            return
        time.sleep(_REFRESH_S)


@app.command(epilog="Example: fogorch advise shop")
def advise(stack: StackName, *, json: Json = False, via: Via = None) -> None:
    """Show what each service asked for beside what it uses, and propose a truer radar chart."""
    report = connect(via).advise(stack)
    warn_of_silence("figures", report.unreachable)
    (print_json if json else learning_views.print_advice)(report.services)
