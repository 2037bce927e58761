"""`fogorch token`."""

import re
from typing import Annotated

import typer

from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say
from fogorch.client import Client, InputError
from fogorch.core.identity import parse_labels

app = typer.Typer()

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@app.command(epilog="Example: fogorch token --valid 2h --label site=harbour")
def token(
    *,
    valid: Annotated[str, typer.Option(metavar="TIME", help="For how long nodes can join with it.")] = "24h",
    zone: Annotated[str | None, typer.Option(help="The only zone that it grants.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="The only labels that it grants.")
    ] = None,
    withdraw: Annotated[str | None, typer.Option(metavar="TOKEN", help="End this token instead.")] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Print a token for `fogorch agent --join`."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", valid.strip().lower())
    if not match:
        raise InputError(f"--valid {valid[:40]!r} is not a length of time; write it like 90s, 15m, 2h or 7d")
    with Client.connect(via=via) as client:
        if withdraw is not None:
            client.withdraw_token(withdraw)
            print_json({"withdrawn": True}) if json else say("The token is withdrawn.")
            return
        text = client.token(
            valid_s=float(match[1]) * _UNITS_S[match[2]], zone=zone, labels=parse_labels(label or [])
        )
    print_json({"token": text}) if json else say(text)
