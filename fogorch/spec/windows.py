"""The hours of each day in which a stack may be updated."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta, tzinfo
from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from fogorch.errors import InputError
from fogorch.spec.names import suggestion

_DAY_MINUTES = 24 * 60
_TIME = r"\s*([01]?[0-9]|2[0-3]|24(?=[:.]00))[:.]([0-5][0-9])\s*"
_HOURS = re.compile(f"{_TIME}[-\N{EN DASH}]{_TIME}")


@dataclass(frozen=True, slots=True)
class Window:
    """It may span midnight. With no `timezone`, each node goes by its own."""

    opens_minutes: int
    closes_minutes: int
    timezone: str = ""

    @classmethod
    def parse(cls, hours: str, timezone: str = "") -> Self:
        if not (match := _HOURS.fullmatch(hours)):
            raise InputError(f'{hours[:40]!r} is not two times of day; write it like "02:00-05:00"')
        opens, closes = (60 * int(match[first]) + int(match[first + 1]) for first in (1, 3))
        if opens == closes:
            raise InputError(f"the window {hours.strip()} closes as soon as it opens")
        return cls(opens, closes, timezone)

    def __str__(self) -> str:
        ends = (f"{each // 60:02}:{each % 60:02}" for each in (self.opens_minutes, self.closes_minutes))
        return f"{'-'.join(ends)} {self.timezone}".rstrip()

    def next_open(self, wall: float, local: tzinfo | None) -> float:
        """The first moment from `wall` on at which it is open. `local` is None for the system's time zone."""
        zone = self._zone() or local
        midnight = datetime.combine(datetime.fromtimestamp(wall, zone), time(), zone)
        length = timedelta(minutes=(self.closes_minutes - self.opens_minutes) % _DAY_MINUTES or _DAY_MINUTES)
        # Sums of dates follow the clock on the wall, so they hold across a change to summer time.
        openings = (midnight + timedelta(days, minutes=self.opens_minutes) for days in range(-1, 3))
        spans = ((max(wall, each.timestamp()), (each + length).timestamp()) for each in openings)
        return next(start for start, end in spans if start < end)

    def _zone(self) -> ZoneInfo | None:
        """A node whose database is older than the name goes by its own time zone."""
        try:
            return ZoneInfo(self.timezone) if self.timezone else None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            return None


def waits_for(window: Window | None) -> str:
    return f"waits for the update window {window}"


def check_timezone(name: str) -> str:
    """Returns it as the database spells it."""
    known = {each.lower(): each for each in available_timezones() - {"localtime"}}
    if (typed := name.strip().lower().replace(" ", "_")) not in known:
        hint = suggestion(name, sorted(known.values())) or "; write it like Europe/Berlin"
        raise InputError(f"there is no time zone {name[:60]!r}{hint}")
    return known[typed]
