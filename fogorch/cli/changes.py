"""Commands that check and change stacks."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli import views
from fogorch.cli.options import Json, StackName, Via
from fogorch.cli.output import counted, print_json, print_table, remark, say, warn
from fogorch.client import Client, InputError, Receipt, TaskInfo, read_compose
from fogorch.client.waiting import describe

app = typer.Typer()

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A Compose file, or a folder with one.", readable=False)
]
Name = Annotated[
    str | None, typer.Option(metavar="STACK", help="By default, the file's or its folder's name.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress, and return once the change is in effect.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", min=0, help="When --wait gives up.")]

_TIMEOUT_S = 300


@app.command(epilog="Example: fogorch deploy compose.yaml --name shop --wait")
def deploy(
    file: File,
    *,
    name: Name = None,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    zone: Annotated[
        str | None, typer.Option(help="A new stack's home. By default, that of the node reached.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Ask for bids, and change nothing.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Deploy a Compose file, or replace what has changed in it."""
    compose = read_compose(file, name=name)
    with Client.connect(via=via) as client:
        if not dry_run:
            _conclude(client, client.deploy(compose, zone=zone), "deployed", wait, timeout, json)
            return
        warn(compose.warnings)
        placements = client.preview(compose, zone=zone)
    if json:
        print_json(placements)
    else:
        views.print_placements(placements, with_bids=False)


@app.command(epilog="Example: fogorch check compose.yaml --resolved")
def check(
    file: File,
    *,
    name: Name = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print the file as it is understood.")] = False,
    json: Json = False,
) -> None:
    """Check a Compose file, and show how it would be split. Needs no cluster."""
    compose = read_compose(file, name=name)
    warn(compose.warnings)
    rows = [
        (
            g.name,
            [service.name for service in g.services],
            "global" if g.everywhere else g.replicas,
            g.on_loss,
        )
        for g in compose.stack.groups
    ]
    if resolved:
        print_json(compose.resolved)
    elif json:
        groups = [dict(zip(("name", "services", "replicas", "on_loss"), row, strict=True)) for row in rows]
        print_json({"stack": compose.stack.name, "groups": groups, "warnings": compose.warnings})
    else:
        say(f"{file} is valid, as the stack {compose.stack.name}:")
        header = ("GROUP", "SERVICES", "REPLICAS", "ON LOSS")
        print_table(header, ((group, ", ".join(services), *rest) for group, services, *rest in rows))


@app.command(epilog="Example: fogorch scale shop web=5")
def scale(
    stack: StackName,
    counts: Annotated[list[str], typer.Argument(metavar="SERVICE=N...", show_default=False)],
    *,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    json: Json = False,
    via: Via = None,
) -> None:
    """Set a service's number of replicas. Its whole group follows."""
    if len(counts) == 2 and "=" not in "".join(counts):
        counts = ["=".join(counts)]
    replicas: dict[str, int] = {}
    for count in counts:
        match = re.fullmatch(r"([^=]+)=([0-9]{1,9})", count)
        if not match:
            raise InputError(f"{count[:80]!r} is not a service and a number of replicas; write it like web=3")
        if replicas.setdefault(match[1], int(match[2])) != int(match[2]):
            raise InputError(f"{match[1][:80]} is given two different numbers of replicas")
    with Client.connect(via=via) as client:
        _conclude(client, client.scale(stack, replicas), "scaled", wait, timeout, json)


@app.command(epilog="Example: fogorch move shop db --to harbour-2")
def move(
    stack: StackName,
    service: Annotated[str, typer.Argument(metavar="SERVICE", show_default=False)],
    *,
    replica: Annotated[int | None, typer.Option(min=0, help="Which replica, counting from 0.")] = None,
    to: Annotated[str | None, typer.Option(metavar="NODE", help="By default, the best other node.")] = None,
    allow_empty: Annotated[bool, typer.Option("--allow-empty", help="Make missing volumes anew.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for the old node to stop it.")] = False,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    json: Json = False,
    via: Via = None,
) -> None:
    """Move one replica of a service's group to another node. No data is copied."""
    with Client.connect(via=via) as client:
        receipt = client.move(stack, service, replica=replica, to=to, allow_empty=allow_empty, force=force)
        _conclude(client, receipt, f"moving {service}", wait, timeout, json)


@app.command(epilog="Example: fogorch rm shop --wait")
def rm(
    stack: StackName,
    *,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    json: Json = False,
    via: Via = None,
) -> None:
    """Stop and remove a stack. Its volumes stay."""
    with Client.connect(via=via) as client:
        _conclude(client, client.remove(stack), "removed", wait, timeout, json)


def wait_with_progress(client: Client, receipt: Receipt, timeout_s: float) -> tuple[TaskInfo, ...]:
    started_at, last = time.monotonic(), ""

    def show(tasks: Sequence[TaskInfo]) -> None:
        nonlocal last
        if describe(tasks) != last:
            last = describe(tasks)
            remark(f"{time.monotonic() - started_at:5.1f} s  {last}")

    return client.wait(receipt, timeout_s=timeout_s, on_progress=show)


def _conclude(client: Client, receipt: Receipt, done: str, wait: bool, timeout_s: float, json: bool) -> None:
    warn(receipt.warnings)
    if not json:
        outcome = done if receipt.changed else "unchanged"
        copies = counted(receipt.copies, "node")
        say(f"{receipt.stack}: {outcome} (version {receipt.version}, stored on {copies})")
    tasks = wait_with_progress(client, receipt, timeout_s) if wait else ()
    if json:
        print_json(receipt)
    elif tasks:
        views.print_tasks(tasks)
