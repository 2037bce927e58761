"""The flags that the replays share."""

from enum import StrEnum, auto
from typing import Annotated

import typer


class Decimal(StrEnum):
    POINT = auto()
    COMMA = auto()


DecimalMark = Annotated[Decimal | None, typer.Option(help="The decimal mark, if a file leaves doubt.")]
MARKS = {Decimal.POINT: ".", Decimal.COMMA: ",", None: ""}
