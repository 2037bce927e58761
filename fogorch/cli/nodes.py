"""Commands that change a node's standing, and that back a cluster up."""

from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli.options import Json, Node, Via
from fogorch.cli.output import counted, print_json, say, warn
from fogorch.client import BackupReport, Client
from fogorch.errors import FogorchError
from fogorch.records.backups import ask_passphrase
from fogorch.security.identity import parse_labels

app = typer.Typer()
node_app = typer.Typer(no_args_is_help=True, epilog="Example: fogorch node label gate-3 camera=yes")
app.add_typer(node_app, name="node", help="Label, promote and remove nodes.")

File = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]


@node_app.command(epilog="Example: fogorch node label harbour-2 camera=yes --remove spare")
def label(
    node: Node,
    labels: Annotated[list[str] | None, typer.Argument(metavar="[K=V]...", show_default=False)] = None,
    *,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="K", help="A label to remove. Repeatable.")
    ] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Set or remove a node's labels. Work that they now rule out moves away if it can."""
    with Client.connect(via=via) as client:
        now = client.label(node, parse_labels(labels or []), remove=remove or ())
    if json:
        print_json({"node": node, "labels": now})
    else:
        say(f"{node} has {', '.join(f'{key}={value}' for key, value in now.items()) or 'no labels'}")


@node_app.command(epilog="Example: fogorch node promote office-2")
def promote(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Make a node a signer, for good. It gets the authority's key, so choose one that is kept safe."""
    with Client.connect(via=via) as client:
        client.promote(node)
    if json:
        print_json({"node": node, "promoted": True})
    else:
        say(f"{node} becomes a signer once it reaches one; `fogorch nodes` shows when it has")


@node_app.command("rm", epilog="Example: fogorch node rm harbour-2")
def remove(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", show_default=False)],
    *,
    force: Annotated[
        bool, typer.Option("--force", help="Even the last signer, or one that runs work.")
    ] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Remove nodes, controllers or topology sources. Their keys are revoked, and their names are freed."""
    with Client.connect(via=via) as client:
        for name in dict.fromkeys(names):
            warn(client.remove_node(name, force=force))
            if not json:
                say(f"{name} is removed")
    if json:
        print_json({"nodes": names, "removed": True})


@app.command(epilog="Example: FOGORCH_PASSPHRASE=... fogorch backup fleet.backup")
def backup(file: File, *, json: Json = False, via: Via = None) -> None:
    """Save the authority, the users, and every stack with its files and secrets, under a passphrase."""
    with Client.connect(via=via) as client:
        report = client.back_up(file, ask_passphrase(twice=True))
    _report(report, f"{report.path} holds", json=json)


@app.command(epilog="Example: fogorch restore fleet.backup")
def restore(file: File, *, json: Json = False, via: Via = None) -> None:
    """Put back what the cluster has lost since a backup.

    With no signer left, start with `agent --restore`.
    """
    with Client.connect(via=via) as client:
        _report(client.restore(file, ask_passphrase()), "restored", json=json)


def _report(report: BackupReport, verb: str, *, json: bool) -> None:
    counts = f"{counted(len(report.stacks), 'stack')} in {counted(len(report.zones), 'zone')}"
    print_json(report) if json else say(f"{verb} {counts}, with {report.parcels} of their files and secrets")
    warn(report.gaps)
    if report.gaps:
        raise FogorchError("that is not all; run it again once the rest can be reached")
