"""Arguments and options that several commands share."""

import json
from typing import Annotated, Any

import typer

from fogorch.errors import InputError
from fogorch.spec.durations import parse_duration

StackName = Annotated[str, typer.Argument(metavar="STACK", help="The stack's name, as in `fogorch ps`.")]
AnyStack = Annotated[str | None, typer.Argument(metavar="[STACK]", help="By default, all stacks.")]
ServiceName = Annotated[str, typer.Argument(metavar="SERVICE", help="A service of that stack.")]
Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's name, as in `fogorch nodes`.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[
    float,
    typer.Option(
        metavar="TIME",
        parser=lambda text: parse_duration("--timeout", text),
        default_factory=lambda: "5m",
        help="When --wait gives up. By default, 5m.",
        show_default=False,
    ),
]
Via = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", envvar="FOGORCH_VIA", help="Go through this node and no other."),
]


def flag(metavar: str, text: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    """A short way to write an option, for the commands that have a great many."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)


def parse_values(pairs: list[str] | None, *, as_typed: bool = False) -> dict[str, Any]:
    """A value is read as JSON if it is that, and otherwise as text.

    With `as_typed`, a number that would be spelt otherwise, such as 1.10, stays text.
    """
    values: dict[str, Any] = {}
    for key, sign, text in (pair.partition("=") for pair in pairs or ()):
        if not (key and sign):
            raise InputError(f"{key[:40]!r} has no value; write it like KEY=VALUE")
        try:
            values[key] = json.loads(text, parse_constant=str)
            if as_typed and isinstance(values[key], float) and json.dumps(values[key]) != text:
                values[key] = text
        except (ValueError, RecursionError):
            values[key] = text
    return values
