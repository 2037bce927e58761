"""Limits how often each caller may call."""

from collections.abc import Callable
from typing import NamedTuple

from fogorch.errors import BusyError

_MAX_CALLERS = 4096


class Rate(NamedTuple):
    per_s: float
    burst: int


class Throttle:
    """A bucket of tokens for each caller, kept as the time at which it will be full again."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._full_at: dict[str, float] = {}

    def admit(self, caller: str, rate: Rate) -> None:
        now = self._now()
        full_at = max(now, self._full_at.get(caller, now)) + 1 / rate.per_s
        if full_at - now > rate.burst / rate.per_s:
            raise BusyError(f"too many calls: the limit is {rate.per_s:g} a second")
        self._full_at.pop(caller, None)
        self._full_at[caller] = full_at
        if len(self._full_at) > _MAX_CALLERS:
            del self._full_at[next(iter(self._full_at))]
