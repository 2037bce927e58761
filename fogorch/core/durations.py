"""Lengths of time, as people write them."""

import re

from fogorch.core.errors import InputError

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(flag: str, text: str) -> float:
    """In seconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", text.strip().lower())
    if not match:
        raise InputError(f"{flag} {text[:40]!r} is not a length of time; write it like 90s, 15m, 2h or 7d")
    return float(match[1]) * _UNITS_S[match[2]]
