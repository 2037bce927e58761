"""Amounts of the five things that a service uses, and how people write them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from operator import add, attrgetter, le

from fogorch.errors import InputError

AXES = ("cpu", "memory", "disk", "net_in", "net_out")
"""The radar chart's axes, in the order of the fields of `Resources`."""

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?) ?(?:([kmgtp])i?)?b?", re.IGNORECASE | re.ASCII)
_MAX_BYTES = 2**60


@dataclass(frozen=True, slots=True)
class Resources:
    cpu_millis: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    net_in_bytes_per_s: int = 0
    net_out_bytes_per_s: int = 0

    def __iter__(self) -> Iterator[int]:
        return iter(_AMOUNTS(self))

    def __add__(self, other: Resources) -> Resources:
        return Resources(*map(add, self, other))

    def fits_within(self, other: Resources) -> bool:
        return all(map(le, self, other))


_AMOUNTS = attrgetter(*(field.name for field in fields(Resources)))


def parse_size(text: str) -> int:
    """Bytes in a size such as `512m` or `1.5GiB`. As in Docker, every unit is a power of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a size; write it like 512M or 2G")
    power = " kmgtp".index((match[2] or " ").lower())
    size = int(float(match[1]) * 1024**power)
    if size > _MAX_BYTES:
        raise InputError(f"{text!r} is larger than any machine")
    return size


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{round(size_bytes, 1):g} {unit}"
        size_bytes /= 1024
    return f"{round(size_bytes, 1):g} TiB"


def format_amount(axis: str, amount: int) -> str:
    if axis == "cpu":
        return f"{amount / 1000:g} cores"
    return format_size(amount) + ("/s" if axis.startswith("net") else "")
