"""`fogorch token`."""

from typing import Annotated

import typer

from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say
from fogorch.client import Client
from fogorch.security.identity import parse_labels
from fogorch.spec.durations import parse_duration

app = typer.Typer()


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
    with Client.connect(via=via) as client:
        if withdraw is not None:
            client.withdraw_token(withdraw)
            print_json({"withdrawn": True}) if json else say("The token is withdrawn.")
            return
        text = client.token(
            valid_s=valid_s, zone=zone, labels=parse_labels(label or []), controller=controller, sdn=sdn
        )
    print_json({"token": text}) if json else say(text)
