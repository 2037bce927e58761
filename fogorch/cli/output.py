"""Prints for people and for programs. Text from users and from nodes never reaches a terminal raw."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence

from fogorch.text import printable


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def remark(text: str) -> None:
    """Prints progress on standard error, apart from what a program reads."""
    print(printable(text), file=sys.stderr, flush=True)


def complain(kind: str, text: str) -> None:
    remark(f"{kind}: {text}")


def warn(warnings: Iterable[str] | str) -> None:
    for warning in [warnings] if isinstance(warnings, str) else warnings:
        complain("warning", warning)


def warn_of_silence(what: str, nodes: Sequence[str]) -> None:
    if nodes:
        warn(f"the {what} of {', '.join(nodes)} are missing: no answer")


def print_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=dataclasses.asdict), flush=True)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "", hide: str | None = None
) -> None:
    """A row is one line, never cut or wrapped, so that `grep` finds it. `hide` names a column to omit."""
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    lines = [[cell for title, cell in zip(header, line, strict=True) if title != hide] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), flush=True)
