"""Arguments and options that several commands share."""

from typing import Annotated

import typer

StackName = Annotated[str, typer.Argument(metavar="STACK", show_default=False)]
Node = Annotated[str, typer.Argument(metavar="NODE", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Via = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", envvar="FOGORCH_VIA", help="Go through this node and no other."),
]
