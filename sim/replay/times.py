"""Reads a column of times, as numbers or as dates in any usual spelling."""

import re
from datetime import UTC, datetime
from functools import cache

import numpy as np
from dateutil import parser

from fogorch.errors import InputError
from fogorch.learning.arrays import Floats
from sim.replay.table import Table, is_unknown

_DATE_AND_CLOCK = re.compile(r"(.{6,40}?)(?:[ T]+(\d{1,2}:\d\d.{0,30}))?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH_DAYS = 25569


def read_times(table: Table, name: str, decimal: str = "") -> Floats:
    """Returns Unix seconds, and NaN where there is no time. A date with no time zone is in UTC."""
    cells = ["" if is_unknown(cell) else cell.strip() for cell in table.cells[name]]
    if not any(
        re.search(r"\d[-/:]|[a-z]{3}.*\d|^20\d{6}T?\d{6}$", cell, re.IGNORECASE) for cell in cells[:20]
    ):
        numbers = table.numbers([name], decimal)[:, 0]
        known = numbers[np.isfinite(numbers)]
        if (
            len(known) > 1
            and known.min() > _SPREADSHEET_EPOCH_DAYS
            and known.max() < 1e5
            and np.median(np.diff(known)) < 0.1
        ):
            return np.round((numbers - _SPREADSHEET_EPOCH_DAYS) * 86400)
        for _ in ("milliseconds", "microseconds", "nanoseconds"):  # No trace is from after the year 5000.
            numbers = np.where(numbers > 1e11, numbers / 1000, numbers)
        return numbers

    def read(*, day_first: bool) -> Floats:
        times = []
        for line, cell in zip(table.lines, cells, strict=True):
            try:
                times.append(_seconds(cell, day_first) if cell else np.nan)
            except (ValueError, OverflowError):
                raise InputError(
                    f"{table.path}:{line}: {cell[:40]!r} is not a time like 2026-01-31 14:05+01:00"
                ) from None
        return np.array(times)

    by_day, by_month = read(day_first=True), read(day_first=False)
    if np.array_equal(by_day, by_month, equal_nan=True):
        return by_day
    # Read the wrong way round, one day to the next is a month.
    day_span, month_span = (np.nanmax(times) - np.nanmin(times) for times in (by_day, by_month))
    if day_span == month_span:
        advice = "write dates as in 2026-01-31"
        raise InputError(f"{table.path}: {max(cells)!r} may have the day or the month first; {advice}")
    return by_day if day_span < month_span else by_month


def _seconds(cell: str, day_first: bool) -> float:
    match = _DATE_AND_CLOCK.fullmatch(cell)
    if not match or re.match(r"\d+:", cell):
        raise ValueError(cell)
    date, clock = match.groups("0:00")
    # The parser knows few names of time zones, and would take UTC+2 to lie in the west, as POSIX does.
    clock = re.sub(r"(UTC|GMT) ?(?=[-+])", "", clock)
    if not {*re.findall("[A-Z]+", clock.upper())} <= {"AM", "PM", "Z", "UTC", "GMT"}:
        raise ValueError(cell)
    return _since_epoch(date, not date[:4].isdigit() and (day_first or "." in date)) + _since_epoch(
        clock, False
    )


@cache
def _since_epoch(text: str, day_first: bool) -> float:
    """A trace has few dates, and few times of day, so each is parsed once."""
    return parser.parse(text, default=_EPOCH, dayfirst=day_first).timestamp()
