"""Arguments and options that several commands share."""

import json
from typing import Annotated, Any

import typer

from fogorch.core.errors import InputError

StackName = Annotated[str, typer.Argument(metavar="STACK", show_default=False)]
Node = Annotated[str, typer.Argument(metavar="NODE", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Via = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", envvar="FOGORCH_VIA", help="Go through this node and no other."),
]


def parse_values(pairs: list[str] | None) -> dict[str, Any]:
    """A value is read as JSON if it is that, and otherwise as text."""
    values: dict[str, Any] = {}
    for key, sign, text in (pair.partition("=") for pair in pairs or ()):
        if not (key and sign):
            raise InputError(f"{key[:40]!r} has no value; write it like KEY=VALUE")
        try:
            values[key] = json.loads(text, parse_constant=str)
        except (ValueError, RecursionError):
            values[key] = text
    return values
