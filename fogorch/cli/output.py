"""Prints for people and for programs. Text from users and from nodes never reaches a terminal raw."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence


def say(text: str = "") -> None:
    print(_printable(text), flush=True)


def remark(text: str) -> None:
    """For progress, which must not mix with what a program reads."""
    print(_printable(text), file=sys.stderr, flush=True)


def complain(kind: str, text: str) -> None:
    remark(f"{kind}: {text}")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        complain("warning", warning)


def warn_of_silence(what: str, nodes: Sequence[str]) -> None:
    if nodes:
        warn([f"the {what} of {', '.join(nodes)} are missing: no answer"])


def print_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=dataclasses.asdict), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """One line for each row, never cut or wrapped, so that `grep` finds it."""
    lines = [header, *([_printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
