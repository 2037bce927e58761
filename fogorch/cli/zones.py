"""Commands about whole zones."""

from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, say
from fogorch.client.zone_settings import parse_rate

app = typer.Typer()
zone_app = typer.Typer(no_args_is_help=True, epilog="Example: fogorch zone set harbour --rate 200kB/s")
app.add_typer(zone_app, name="zone", help="Change a zone's settings.")


@zone_app.command("set", epilog="Example: fogorch zone set harbour --rate 200kB/s")
def set_zone(
    zone: Annotated[str, typer.Argument(metavar="ZONE", help="The zone's name.")],
    *,
    rate: Annotated[str, typer.Option("--rate", metavar="RATE", help="Such as 200kB/s or 2Mbit/s, or none.")],
    json: Json = False,
    via: Via = None,
) -> None:
    """Limit how fast files and secrets enter and leave a zone."""
    bytes_per_s = parse_rate(rate)
    connect(via).set_zone(zone, bytes_per_s=bytes_per_s)
    if json:
        print_json({"zone": zone, "bytes_per_s": bytes_per_s})
    else:
        say(
            f"zone {zone} transfers "
            + (f"at most {bytes_per_s / 1000:g} kB/s" if bytes_per_s else "with no limit")
        )
