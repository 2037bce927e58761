"""Lengths of time, as people write them."""

import re

from fogorch.errors import InputError

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_duration(flag: str, text: str) -> float:
    """Returns seconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|min|[smhdw])", text.strip().lower())
    if not match:
        raise InputError(f"{flag} {text[:40]!r} is not a length of time; write it like 90s, 15m, 2h or 7d")
    return float(match[1]) * _UNITS_S[match[2]]


def format_duration(seconds: float) -> str:
    """To three digits, such as "250 ms" or "1.5 h"."""
    if not seconds:
        return "0"
    small = "s" if seconds >= 1 else "ms"
    unit = next((unit for unit in ("d", "h", "min") if seconds >= 2 * _UNITS_S[unit]), small)
    amount = float(f"{seconds / _UNITS_S[unit]:.3g}")
    return f"{amount:g} {unit}"
