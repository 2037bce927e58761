"""`fogorch taint`."""

from typing import Annotated

import typer

from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say
from fogorch.client import Client

app = typer.Typer()


@app.command(epilog="Example: fogorch taint harbour-2 gpu")
def taint(
    node: Annotated[str, typer.Argument(metavar="NODE", show_default=False)],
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
