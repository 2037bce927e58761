"""Which names are allowed. They end up in paths, certificates and container names, so they are strict."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

from fogorch.core.errors import InputError

_DNS_LABEL = (r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "lower-case letters, digits and inner '-'")
_COMPOSE_KEY = (r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,62}", "letters, digits, '_', '.' and '-'")
_RULES = {
    "stack": (r"[a-z0-9][a-z0-9_-]{0,62}", "lower-case letters, digits, '_' and '-'"),
    "service": _COMPOSE_KEY,
    "group": _COMPOSE_KEY,
    "node": _DNS_LABEL,
    "zone": _DNS_LABEL,
    "taint": _COMPOSE_KEY,
}


def check_name(kind: Literal["stack", "service", "group", "node", "zone", "taint"], name: str) -> str:
    pattern, allowed = _RULES[kind]
    if not re.fullmatch(pattern, name):
        raise InputError(
            f"{name[:80]!r} cannot name a {kind}: use up to 63 {allowed}, starting with a letter or digit"
        )
    return name


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message that names the likely word, or nothing if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:80], by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]!r}?" if close else ""
