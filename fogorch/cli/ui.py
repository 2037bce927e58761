"""`fogorch ui`."""

import signal
from contextlib import closing, suppress
from functools import partial
from typing import Annotated

import typer

from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, remark, say
from fogorch.client import Client
from fogorch.dashboard.client_pool import ClientPool
from fogorch.dashboard.server import Dashboard

app = typer.Typer()


@app.command(epilog="Example: fogorch ui --port 7480")
def ui(
    *,
    port: Annotated[
        int, typer.Option(min=0, max=65535, show_default=False, help="On loopback. By default, any free one.")
    ] = 0,
    json: Json = False,
    via: Via = None,
) -> None:
    """Serve a dashboard of the cluster on this machine, and print its address."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        closing(ClientPool(partial(Client.connect, via=via))) as clients,
        Dashboard(clients, port) as dashboard,
        suppress(KeyboardInterrupt),
    ):
        if json:
            print_json({"url": dashboard.url, "origin": dashboard.origin, "token": dashboard.token}, None)
        else:
            say(dashboard.url)
            remark("Open that address. Whoever has it can deploy as you, until Ctrl-C ends the dashboard.")
        dashboard.serve_forever()
