"""What the commands that replay and simulate share."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from fogorch.core.errors import InputError


class Decimal(StrEnum):
    POINT = auto()
    COMMA = auto()


DecimalMark = Annotated[Decimal | None, typer.Option(help="The decimal mark, if a file leaves doubt.")]
MARKS = {Decimal.POINT: ".", Decimal.COMMA: ",", None: ""}


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def as_text(cell: str) -> str:
    """For a CSV file, so that no spreadsheet takes it for a formula."""
    return "'" * cell.startswith(("=", "+", "-", "@", "\t", "\r")) + cell
