"""Commands that change stacks."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from fogorch.cli import views
from fogorch.cli.check import EnvFiles, Files, Name, Profiles, ProjectDirectory
from fogorch.cli.connection import connect
from fogorch.cli.options import AnyStack, Json, ServiceName, StackName, Timeout, Via
from fogorch.cli.output import print_json, remark, say, warn, warn_of_silence
from fogorch.client import Client, InputError, MoveInfo, RebalanceError, Receipt, TaskInfo, read_compose
from fogorch.client.waiting import describe
from fogorch.spec.durations import parse_duration
from fogorch.spec.resources import format_size
from fogorch.text import counted

app = typer.Typer()

_PROGRESS_EVERY_S = 2.0

Wait = Annotated[bool, typer.Option("--wait", help="Show progress, and return once the change is in effect.")]
Now = Annotated[bool, typer.Option("--now", help="Wait neither for the update window nor for holds.")]


@app.command(epilog="Example: fogorch deploy compose.yaml --name shop --wait")
def deploy(
    files: Files,
    *,
    name: Name = None,
    profiles: Profiles = None,
    env_files: EnvFiles = None,
    project_directory: ProjectDirectory = None,
    wait: Wait = False,
    timeout: Timeout,
    zone: Annotated[
        str | None, typer.Option(help="A new stack's home. By default, that of the node reached.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and where.")] = False,
    pin: Annotated[bool, typer.Option(help="Fix each image to the digest that it has now.")] = True,
    with_registry_auth: Annotated[
        bool, typer.Option("--with-registry-auth", help="Send your `docker login` to the nodes that need it.")
    ] = False,
    voters: Annotated[
        str, typer.Option(metavar="NODE,...", help="Who grants fenced services their leases.")
    ] = "",
    allow_empty: Annotated[
        bool, typer.Option("--allow-empty", help="Let a service start empty, and leave its data behind.")
    ] = False,
    now: Now = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Deploy a Compose file, or update what has changed in it."""
    compose = read_compose(
        files,
        name=name,
        profiles=profiles or (),
        env_files=env_files or (),
        project_directory=project_directory,
    )
    options: dict[str, Any] = {
        "zone": zone,
        "pin": pin,
        "with_registry_auth": with_registry_auth,
        "voters": voters.replace(",", " ").split(),
        "allow_empty": allow_empty,
    }
    client = connect(via)
    if not dry_run:
        receipt = client.deploy(compose, **options, now=now, on_progress=_upload_reporter())
        _report(client, receipt, "deployed", wait, timeout, json)
        return
    preview = client.preview(compose, **options)
    warn(preview.warnings)
    if json:
        print_json(preview)
    else:
        remark(f"If the stack {compose.name} were deployed:")
        views.print_changes(preview.changes)
        views.print_placements(preview.placements, with_bids=False)


@app.command(epilog="Example: fogorch rollback shop 4 --wait")
def rollback(
    stack: StackName,
    version: Annotated[
        int | None, typer.Argument(metavar="[VERSION]", help="By default, the last one that differs.")
    ] = None,
    *,
    use_existing: Annotated[
        bool, typer.Option("--use-existing", help="Also go back to the volumes that it had then.")
    ] = False,
    now: Now = False,
    wait: Wait = False,
    timeout: Timeout,
    json: Json = False,
    via: Via = None,
) -> None:
    """Go back to a version that `fogorch history` lists."""
    client = connect(via)
    receipt = client.roll_back(stack, version, use_existing=use_existing, now=now)
    _report(client, receipt, "rolling back", wait, timeout, json)


@app.command(epilog="Example: fogorch restart shop migrate --wait")
def restart(
    stack: StackName,
    services: Annotated[
        list[str] | None, typer.Argument(metavar="[SERVICE]...", help="By default, all but the jobs.")
    ] = None,
    *,
    now: Now = False,
    wait: Wait = False,
    timeout: Timeout,
    json: Json = False,
    via: Via = None,
) -> None:
    """Make services' containers anew, at the pace of an update, or run a job again."""
    client = connect(via)
    _report(client, client.restart(stack, services or (), now=now), "restarting", wait, timeout, json)


@app.command(epilog="Example: fogorch scale shop web=5")
def scale(
    stack: StackName,
    counts: Annotated[list[str], typer.Argument(metavar="SERVICE=N...", help="How many each is to have.")],
    *,
    wait: Wait = False,
    timeout: Timeout,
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
    client = connect(via)
    _report(client, client.scale(stack, replicas), "scaled", wait, timeout, json)


@app.command(epilog="Example: fogorch move shop db --to harbour-2")
def move(
    stack: StackName,
    service: ServiceName,
    *,
    replica: Annotated[int | None, typer.Option(min=0, help="Which replica, counting from 0.")] = None,
    to: Annotated[str | None, typer.Option(metavar="NODE", help="By default, the best other node.")] = None,
    allow_empty: Annotated[bool, typer.Option("--allow-empty", help="Make missing volumes anew.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for the old node to stop it.")] = False,
    use_existing: Annotated[
        bool, typer.Option("--use-existing", help="Use the new node's copy, though it may be older.")
    ] = False,
    wait: Wait = False,
    timeout: Timeout,
    json: Json = False,
    via: Via = None,
) -> None:
    """Move one replica of a service's group to another node. No data is copied."""
    client = connect(via)
    receipt = client.move(
        stack,
        service,
        replica=replica,
        to=to,
        allow_empty=allow_empty,
        force=force,
        use_existing=use_existing,
    )
    _report(client, receipt, f"moving {service}", wait, timeout, json)


@app.command(epilog="Example: fogorch rebalance shop --dry-run")
def rebalance(
    stack: AnyStack = None,
    *,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the moves, and make none.")] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long to wait for the moves.")] = "5m",
    json: Json = False,
    via: Via = None,
) -> None:
    """Move work to where it is clearly better off, now. Work with data stays."""
    show = print_json if json else views.print_moves
    timeout_s = parse_duration("--timeout", timeout)

    def tell(move: MoveInfo) -> None:
        remark(f"{move.stack}/{'+'.join(move.services)}/{move.replica}: {move.state}")

    try:
        report = connect(via).rebalance(stack, dry_run=dry_run, timeout_s=timeout_s, on_progress=tell)
    except RebalanceError as error:
        show(error.report)
        raise
    warn_of_silence("moves", report.unreachable)
    show(report)


@app.command(epilog="Example: fogorch rm shop --wait")
def rm(
    stack: StackName,
    *,
    volumes: Annotated[
        bool, typer.Option("--volumes", help="Also delete its volumes and files, for good.")
    ] = False,
    wait: Wait = False,
    timeout: Timeout,
    json: Json = False,
    via: Via = None,
) -> None:
    """Stop and remove a stack. Its data stays, unless you say otherwise."""
    client = connect(via)
    done = "removed with its data" if volumes else "removed"
    _report(client, client.remove(stack, volumes=volumes), done, wait, timeout, json)


def _upload_reporter() -> Callable[[int, int], None]:
    """An upload that is over within moments says nothing."""
    started_at = shown_at = time.monotonic()

    def show(done_bytes: int, total_bytes: int) -> None:
        nonlocal shown_at
        if (now := time.monotonic()) - shown_at >= _PROGRESS_EVERY_S:
            shown_at = now
            done, total = format_size(done_bytes), format_size(total_bytes)
            remark(f"{now - started_at:5.1f} s  uploading: {done} of {total}")

    return show


def _report(client: Client, receipt: Receipt, done: str, wait: bool, timeout_s: float, json: bool) -> None:
    warn(receipt.warnings)
    if not json:
        outcome = done if receipt.changed else "unchanged"
        copies = counted(receipt.copies, "node")
        say(f"{receipt.stack}: {outcome} (version {receipt.version}, stored on {copies})")
    started_at, shown = time.monotonic(), ""

    def show(tasks: Sequence[TaskInfo]) -> None:
        nonlocal shown
        if (progress := describe(tasks)) != shown:
            shown = progress
            remark(f"{time.monotonic() - started_at:5.1f} s  {progress}")

    tasks = client.wait(receipt, timeout_s=timeout_s, on_progress=show) if wait else ()
    if json:
        print_json(receipt)
    elif tasks:
        views.print_tasks(tasks)
