"""Commands that keep work off a node."""

from typing import Annotated

import typer

from fogorch.cli import views
from fogorch.cli.options import Json, Node, Timeout, Via
from fogorch.cli.output import print_json, say
from fogorch.client import Client

app = typer.Typer()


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
    with Client.connect(via=via) as client:
        (client.untaint if remove else client.taint)(node, name)
    if json:
        print_json({"node": node, "taint": name, "removed": remove})
    else:
        say(f"your taint {name} is lifted from {node}" if remove else f"{node} has the taint {name}")


@app.command(epilog="Example: fogorch cordon harbour-2")
def cordon(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Close a node to all new work. What runs there stays."""
    with Client.connect(via=via) as client:
        client.cordon(node)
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
    with Client.connect(via=via) as client:
        staying = client.drain(node, timeout_s=timeout if wait else None)
    if json:
        print_json({"node": node, "cordoned": True, "staying": staying if wait else None})
        return
    say(f"{node} is {'drained' if wait else 'being drained'}" + "; these stay:" * bool(staying))
    if staying:
        views.print_tasks(staying)


@app.command(epilog="Example: fogorch uncordon harbour-2")
def uncordon(node: Node, *, json: Json = False, via: Via = None) -> None:
    """Open a node again after cordon or drain. Work does not move back by itself."""
    with Client.connect(via=via) as client:
        client.uncordon(node)
    print_json({"node": node, "cordoned": False}) if json else say(f"{node} takes work again")
