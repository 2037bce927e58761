"""Reads columns of numbers from a CSV file, as programs export it and as spreadsheets save it."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from fogorch.errors import InputError
from fogorch.learning.arrays import Floats
from fogorch.spec.names import suggestion

MAX_CELLS = 10_000_000
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 100_000
_MAX_CHARACTERS = 2**30
_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_UNKNOWN = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "+inf"}
_UNKNOWN |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_NO_DATA = {"total", "total:", "sum", "average", "```"}
_LARGEST = 1e100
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


class EmptyError(InputError):
    """The file has no rows."""


def read_columns(path: Path, names: Sequence[str], decimal: str = "") -> Floats:
    return Table(path, [names], any_scale=True).numbers(names, decimal)


class Table:
    """The columns of the layout that fits the header best, and those of `optional` that are there.

    It has a row for each line below the header, except for empty ones and totals. Where a column's scale
    does not matter, a mark that could only change that scale is no reason to refuse the file.
    """

    def __init__(
        self,
        path: Path,
        layouts: Sequence[Sequence[str]],
        optional: Sequence[str] = (),
        *,
        any_scale: bool = False,
    ) -> None:
        self.path = path
        self._any_scale = any_scale
        self.lines: list[int] = []
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
                lines = _lines(file, path)
                top = list(islice(lines, _TITLE_LINES))
                start, self._separator, header = self._find_header(top, [*chain(*layouts)])
                found = set(map(_key, header))
                self.layout = max(
                    layouts, key=lambda names: sum(_key(n) in found for n in names) / len(names)
                )
                names = [*self.layout, *(name for name in optional if _key(name) in found)]
                rows = self._read(
                    chain(top[start + 1 :], lines), start + 1, header, self._places(header, names)
                )
        except UnicodeDecodeError:
            advice = "save it as CSV UTF-8, or name it .gz if it is gzipped"
            raise InputError(f"{path} is not UTF-8 text; {advice}") from None
        except (OSError, EOFError, zlib.error, csv.Error) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        if not rows:
            raise EmptyError(f"{path} has no rows below its header")
        self.cells = dict(zip(names, zip(*rows, strict=True), strict=True))

    def numbers(self, names: Sequence[str], decimal: str = "") -> Floats:
        """NaN where a value is missing. Without `decimal`, the mark is the one that fits all of them."""
        mark = decimal or self._decimal_mark([self.cells[name] for name in names])
        return np.column_stack([self._column(name, mark) for name in names])

    def _read(
        self, lines: Iterator[str], above: int, header: list[str], places: list[int]
    ) -> list[list[str]]:
        reader, rows = csv.reader(lines, delimiter=self._separator, skipinitialspace=True), []
        for cells in reader:
            line = above + reader.line_num
            if "".join(cells[len(header) :]).strip():
                advice = "if it has decimal commas, quote them or separate with semicolons"
                raise InputError(
                    f"{self.path}:{line}: the row has more values than the header has names; {advice}"
                )
            if "".join(cells).strip() and cells != header and cells[0].lower() not in _NO_DATA:
                cells += [""] * (len(header) - len(cells))
                rows.append([cells[place] for place in places])
                self.lines.append(line)
            if len(rows) * len(places) > MAX_CELLS:
                raise InputError(f"{self.path} has more than {MAX_CELLS:,} values in those columns; split it")
        return rows

    def _find_header(self, top: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
        """The line, and the way to split it, that has most of the names. Lines above it are titles."""
        if not "".join(top).strip():
            raise EmptyError(f"{self.path} is empty")
        wanted = set(map(_key, names))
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

    def _places(self, header: list[str], names: Sequence[str]) -> list[int]:
        places = []
        for name in names:
            exact = [place for place, found in enumerate(header) if found.strip() == name]
            matches = exact or [place for place, found in enumerate(header) if _key(found) == _key(name)]
            if len(matches) > 1:
                raise InputError(f"{self.path} has {len(matches)} columns named {name!r}")
            if not matches:
                known = [found.strip() for found in header]
                hint = suggestion(name, known) or f"; it has {', '.join(known)[:200]}"
                raise InputError(f"{self.path} has no column {name[:80]!r}{hint}")
            places += matches
        return places

    def _decimal_mark(self, columns: list[tuple[str, ...]]) -> str:
        rows = zip(self.lines, zip(*columns, strict=True), strict=True)
        marked = ((line, _bare(cell)) for line, cells in rows for cell in cells if "," in cell or "." in cell)
        doubtful = None
        for line, cell in marked:
            marks = [mark for mark, number in _NUMBERS.items() if number.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and not doubtful and ("," in cell or self._separator != ","):
                doubtful = line, cell
        if doubtful and (not self._any_scale or any(map(_has_mixed_marks, columns))):
            line, cell = doubtful
            advice = "give the decimal mark with --decimal point or --decimal comma"
            raise InputError(f"{self.path}:{line}: {cell} may be a fraction or thousands; {advice}")
        return "."

    def _column(self, name: str, mark: str) -> Floats:
        with suppress(ValueError):  # Most columns hold nothing but plain numbers.
            if mark == "." and (np.abs(plain := np.array(self.cells[name], float)) <= _LARGEST).all():
                return plain
        for line, cell in zip(self.lines, self.cells[name], strict=True):
            if "%" in cell and "%" not in name and not self._any_scale:
                raise InputError(
                    f"{self.path}:{line}: {cell[:40]!r} is a share, and {name!r} needs an amount"
                )
        cells = zip(self.lines, map(_bare, self.cells[name]), strict=True)
        return np.array([self._number(line, name, cell, mark) for line, cell in cells])

    def _number(self, line: int, name: str, cell: str, mark: str) -> float:
        if cell in _UNKNOWN:
            return np.nan
        cause = f"is no number with a decimal {'point' if mark == '.' else 'comma'}"
        if _NUMBERS[mark].fullmatch(cell):
            if abs(number := float(cell.replace(_OTHER[mark], "").replace(",", "."))) <= _LARGEST:
                return number
            cause = "is too large"
        raise InputError(f"{self.path}:{line}: {cell[:40]!r} in the column {name!r} {cause}")


def is_unknown(cell: str) -> bool:
    return _bare(cell) in _UNKNOWN


def _bare(cell: str) -> str:
    return cell.translate(_PADDING).lower()


def _has_mixed_marks(column: Iterable[str]) -> bool:
    """A column in which every value has the same doubtful mark is only scaled by the choice."""
    return len({("," in c, "." in c) for c in map(_bare, column) if c not in _UNKNOWN and c != "0"}) > 1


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
