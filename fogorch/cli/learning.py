"""`fogorch advise`."""

import typer

from fogorch.cli import learning_views
from fogorch.cli.options import Json, StackName, Via
from fogorch.cli.output import print_json, warn_of_silence
from fogorch.client import Client

app = typer.Typer()


@app.command(epilog="Example: fogorch advise shop")
def advise(stack: StackName, *, json: Json = False, via: Via = None) -> None:
    """Show what each service asked for beside what it uses, and propose a truer radar chart."""
    with Client.connect(via=via) as client:
        report = client.advise(stack)
    warn_of_silence("figures", report.unreachable)
    (print_json if json else learning_views.print_advice)(report.services)
