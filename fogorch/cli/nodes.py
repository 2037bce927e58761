"""Commands that let nodes join, label and remove them, and keep work off them."""

from typing import Annotated

import typer

from fogorch.cli import views
from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Node, Timeout, Via
from fogorch.cli.output import print_json, say, warn
from fogorch.security.identity import parse_labels
from fogorch.spec.durations import parse_duration

app = typer.Typer()
node_app = typer.Typer(no_args_is_help=True, epilog="Example: fogorch node label gate-3 camera=yes")
app.add_typer(node_app, name="node", help="Label, promote and remove nodes.")


@node_app.command(epilog="Example: fogorch node label harbour-2 camera=yes --remove spare")
def label(
    node: Node,
    labels: Annotated[list[str] | None, typer.Argument(metavar="[K=V]...", help="Labels to set.")] = None,
    *,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="K", help="A label to remove. Repeatable.")
    ] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Set or remove a node's labels. Work that they now rule out moves away if it can."""
    now = connect(via).label(node, parse_labels(labels or []), remove=remove or ())
    if json:
        print_json({"node": node, "labels": now})
    else:
        say(f"{node} has {', '.join(f'{key}={value}' for key, value in now.items()) or 'no labels'}")


@node_app.command(epilog="Example: fogorch node promote office-2")
def promote(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Make a node a signer, for good. It gets the authority's key, so choose one that is kept safe."""
    connect(via).promote(node)
    if json:
        print_json({"node": node, "promoted": True})
    else:
        say(f"{node} becomes a signer once it reaches one; `fogorch nodes` shows when it has")


@node_app.command("rm", epilog="Example: fogorch node rm harbour-2")
def remove(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The names of those to remove.")],
    *,
    force: Annotated[
        bool, typer.Option("--force", help="Even the last signer, or one that runs work.")
    ] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Remove nodes, controllers or topology sources. Their keys are revoked, and their names are freed."""
    client = connect(via)
    for name in dict.fromkeys(names):
        warn(client.remove_node(name, force=force))
        if not json:
            say(f"{name} is removed")
    if json:
        print_json({"nodes": names, "removed": True})


@app.command(epilog="Example: fogorch taint harbour-2 gpu")
def taint(
    node: Node,
    name: Annotated[
        str,
        typer.Argument(metavar="NAME[:avoid]", help="With :avoid, work still comes if no other node fits."),
    ],
    *,
    remove: Annotated[bool, typer.Option("--remove", help="Lift the taint instead.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Keep new work off a node, unless it tolerates the taint. What runs there stays."""
    client = connect(via)
    (client.untaint if remove else client.taint)(node, name)
    if json:
        print_json({"node": node, "taint": name, "removed": remove})
    else:
        say(f"your taint {name} is lifted from {node}" if remove else f"{node} has the taint {name}")


@app.command(epilog="Example: fogorch cordon harbour-2")
def cordon(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Close a node to all new work. What runs there stays."""
    connect(via).cordon(node)
    print_json({"node": node, "cordoned": True}) if json else say(f"{node} takes no new work")


@app.command(epilog="Example: fogorch drain harbour-2 --wait")
def drain(
    node: Node,
    *,
    wait: Annotated[bool, typer.Option("--wait", help="Return once all that can move has moved.")] = False,
    timeout: Timeout,
    json: Json = False,
    via: Via = None,
) -> None:
    """Close a node, and move its work to others. Global work, jobs and work with data stay."""
    staying = connect(via).drain(node, timeout_s=timeout if wait else None)
    if json:
        print_json({"node": node, "cordoned": True, "staying": staying if wait else None})
        return
    say(f"{node} is {'drained' if wait else 'being drained'}{'; these stay:' if staying else ''}")
    if staying:
        views.print_tasks(staying)


@app.command(epilog="Example: fogorch uncordon harbour-2")
def uncordon(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Open a node again after cordon or drain."""
    connect(via).uncordon(node)
    print_json({"node": node, "cordoned": False}) if json else say(f"{node} takes work again")


@app.command(epilog="Example: fogorch token --valid 2h --label site=harbour")
def token(
    *,
    valid: Annotated[str, typer.Option(metavar="TIME", help="For how long nodes can join with it.")] = "24h",
    zone: Annotated[str | None, typer.Option(help="The only zone that it grants.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="The only labels that it grants.")
    ] = None,
    controller: Annotated[
        bool, typer.Option("--controller", help="For `fogorch controller` instead.")
    ] = False,
    sdn: Annotated[bool, typer.Option("--sdn", help="For `fogorch sdn` instead.")] = False,
    withdraw: Annotated[str | None, typer.Option(metavar="TOKEN", help="End this token instead.")] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Print a token for `fogorch agent --join`."""
    valid_s = parse_duration("--valid", valid)
    client = connect(via)
    if withdraw is not None:
        client.withdraw_token(withdraw)
        print_json({"withdrawn": True}) if json else say("The token is withdrawn.")
        return
    text = client.token(
        valid_s=valid_s, zone=zone, labels=parse_labels(label or []), controller=controller, sdn=sdn
    )
    print_json({"token": text}) if json else say(text)
