"""Commands that look into containers."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, ServiceName, StackName, Via
from fogorch.cli.output import print_json, say, warn
from fogorch.client import FogorchError, InputError, Process

app = typer.Typer()

Replica = Annotated[int | None, typer.Option(min=0, help="Only this replica, counting from 0.")]

_READ_BYTES = 64 * 1024


@app.command(epilog="Example: fogorch logs shop web --follow --tail 20")
def logs(
    stack: StackName,
    services: Annotated[
        list[str] | None, typer.Argument(metavar="[SERVICE]...", help="By default, all.")
    ] = None,
    *,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing, through updates and moves.")
    ] = False,
    tail: Annotated[
        int | None,
        typer.Option("--tail", "-n", min=0, max=10**9, help="Only this many of each container's last lines."),
    ] = None,
    replica: Replica = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="The last lines of the containers that have failed an update.")
    ] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Print what a stack's containers have written."""
    client = connect(via)
    if follow and failed:
        raise InputError("a container that has failed writes no more, so --failed cannot go with --follow")
    lines = client.logs(
        stack, services or (), replica=replica, tail=tail, follow=follow, failed=failed, on_trouble=warn
    )
    for line in lines:
        print_json(line, indent=None) if json else say(str(line))


@app.command("exec", epilog="Example: fogorch exec -it shop web -- sh -l")
def execute(
    stack: StackName,
    service: ServiceName,
    command: Annotated[list[str], typer.Argument(metavar="[--] COMMAND...", help="With its arguments.")],
    *,
    interactive: Annotated[bool, typer.Option("--interactive", "-i", help="Pass standard input on.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
    user: Annotated[str, typer.Option("--user", "-u", help="By default, the container's.")] = "",
    replica: Replica = None,
    node: Annotated[str | None, typer.Option(help="Only a container on this node.")] = None,
    via: Via = None,
) -> None:
    """Run a command in one of a service's containers, and exit as it does."""
    if tty and interactive and not sys.stdin.isatty():
        raise InputError("standard input is no terminal; leave out -t")
    size = _size() if tty else None
    process = connect(via).execute(
        stack, service, command, replica=replica, node=node, stdin=interactive, terminal=size, user=user
    )
    with process, _raw_terminal(process) if tty and interactive else nullcontext():
        if interactive:
            threading.Thread(target=_pass_input, args=[process], daemon=True).start()
        for data, is_error in process:
            stream = (sys.stderr if is_error else sys.stdout).buffer
            stream.write(data)
            stream.flush()
    raise typer.Exit(process.exit_code or 0)


def _pass_input(process: Process) -> None:
    with suppress(FogorchError, OSError):
        while data := os.read(sys.stdin.fileno(), _READ_BYTES):
            process.write(data)
        process.end_input()


@contextmanager
def _raw_terminal(process: Process) -> Iterator[None]:
    import termios  # Windows has neither.
    import tty

    def resize() -> None:
        with suppress(FogorchError):
            process.resize(*_size())

    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSANOW)
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize, daemon=True).start())
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _size() -> tuple[int, int]:
    columns, rows = shutil.get_terminal_size()
    return rows, columns
