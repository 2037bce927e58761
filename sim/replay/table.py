"""Reads columns of numbers from a CSV file, as programs export it and as spreadsheets save it."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from fogorch.core.errors import InputError
from fogorch.core.names import suggestion
from node_agent.arrays import Floats

MAX_CELLS = 10_000_000
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 100_000
_MAX_CHARACTERS = 2**30
_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_UNKNOWN = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "+inf"}
_UNKNOWN |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_PADDING = str.maketrans(
    {"\N{MINUS SIGN}": "-"} | dict.fromkeys(" \t\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'%")
)
_OTHER = {".": ",", ",": "."}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?", re.ASCII
    )
    for mark, other in _OTHER.items()
}


def read_columns(path: Path, names: Sequence[str], decimal: str = "") -> Floats:
    """One row for each line below the header that is not empty, with NaN where a value is missing.

    Without `decimal`, the mark is the one that all of the numbers can be read with.
    """
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", newline=""
        ) as file:
            return _Table(path, names).read(_lines(file, path), decimal)
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as CSV UTF-8, or name it .gz if it is gzipped"
        ) from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    total = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        total += len(line)
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE_LENGTH:,} characters")
        if number > MAX_LINES or total > _MAX_CHARACTERS:
            raise InputError(f"{path} has more than {MAX_LINES:,} lines or 1 GiB of text; split it")
        yield line


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


class _Table:
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path = path
        self._names = names

    def read(self, lines: Iterator[str], decimal: str) -> Floats:
        top = list(islice(lines, _TITLE_LINES))
        start, separator, header = self._find_header(top)
        reader = csv.reader(chain(top[start + 1 :], lines), delimiter=separator, skipinitialspace=True)
        places, rows = self._places(header), {}
        for cells in reader:
            line = start + 1 + reader.line_num
            if "".join(cells[len(header) :]).strip():
                advice = "if it has decimal commas, quote them or separate with semicolons"
                raise InputError(
                    f"{self._path}:{line}: the row has more values than the header has names; {advice}"
                )
            if "".join(cells).strip() and cells != header:
                cells += [""] * (len(header) - len(cells))
                rows[line] = [cells[place].translate(_PADDING).lower() for place in places]
            if len(rows) * len(places) > MAX_CELLS:
                raise InputError(
                    f"{self._path} has more than {MAX_CELLS:,} values in those columns; split it"
                )
        if not rows:
            raise InputError(f"{self._path} has no rows below its header")
        mark = decimal or self._decimal_mark(rows, separator)
        return np.array([self._numbers(line, cells, mark) for line, cells in rows.items()])

    def _find_header(self, top: list[str]) -> tuple[int, str, list[str]]:
        """The line, and the way to split it, that has most of the names. Lines above it are titles."""
        if not "".join(top).strip():
            raise InputError(f"{self._path} is empty")
        wanted = set(map(_key, self._names))
        splits = (
            (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            for number, line in enumerate(top)
            for separator in _SEPARATORS
        )
        found = max(
            splits,
            key=lambda split: (len(wanted.intersection(map(_key, split[2]))), sum(map(bool, split[2]))),
        )
        # With one column there is nothing to separate, so a comma is part of a number.
        return found if len(found[2]) > 1 else (found[0], ";", found[2])

    def _places(self, header: list[str]) -> list[int]:
        places = []
        for name in self._names:
            exact = [place for place, found in enumerate(header) if found.strip() == name]
            matches = exact or [place for place, found in enumerate(header) if _key(found) == _key(name)]
            if len(matches) > 1:
                raise InputError(f"{self._path} has {len(matches)} columns named {name!r}")
            if not matches:
                known = [found.strip() for found in header]
                hint = suggestion(name, known) or f"; it has {', '.join(known)[:200]}"
                raise InputError(f"{self._path} has no column {name[:80]!r}{hint}")
            places += matches
        return places

    def _decimal_mark(self, rows: dict[int, list[str]], separator: str) -> str:
        marked = (
            (line, cell) for line, cells in rows.items() for cell in cells if "," in cell or "." in cell
        )
        doubtful = None
        for line, cell in marked:
            marks = [mark for mark, number in _NUMBERS.items() if number.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and not doubtful and ("," in cell or separator != ","):
                doubtful = line, cell
        if doubtful and self._matters(rows.values()):
            line, cell = doubtful
            advice = "give the decimal mark with --decimal point or --decimal comma"
            raise InputError(f"{self._path}:{line}: {cell} may be a fraction or thousands; {advice}")
        return "."

    @staticmethod
    def _matters(rows: Iterable[list[str]]) -> bool:
        """A column in which every value has the same doubtful mark is only scaled by the choice."""
        columns = zip(*rows, strict=True)
        shapes = (
            {("," in c, "." in c) for c in column if c not in _UNKNOWN and c != "0"} for column in columns
        )
        return any(len(shape) > 1 for shape in shapes)

    def _numbers(self, line: int, cells: list[str], mark: str) -> list[float]:
        numbers = []
        for name, cell in zip(self._names, cells, strict=True):
            if cell in _UNKNOWN:
                numbers.append(np.nan)
                continue
            number = (
                float(cell.replace(_OTHER[mark], "").replace(",", "."))
                if _NUMBERS[mark].fullmatch(cell)
                else None
            )
            if number is None or abs(number) > 1e100:
                kind = "point" if mark == "." else "comma"
                cause = f"is no number with a decimal {kind}" if number is None else "is too large"
                raise InputError(f"{self._path}:{line}: {cell[:40]!r} in the column {name!r} {cause}")
            numbers.append(number)
        return numbers
