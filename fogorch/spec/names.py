"""Which names are allowed. They end up in paths, certificates and container names, so they are strict."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

from fogorch.errors import InputError

NO_STACK = "there is no stack"
HINT = "; did you mean "

_DNS_LABEL = (r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "lower-case letters, digits and inner '-'")
_COMPOSE_KEY = (r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,62}", "letters, digits, '_', '.' and '-'")
_RULES = {
    "stack": (r"[a-z0-9][a-z0-9_-]{0,62}", "lower-case letters, digits, '_' and '-'"),
    "service": _COMPOSE_KEY,
    "group": _COMPOSE_KEY,
    "node": _DNS_LABEL,
    "zone": _DNS_LABEL,
    "taint": _COMPOSE_KEY,
    "user": _DNS_LABEL,
    "model": _COMPOSE_KEY,
    "federation": _COMPOSE_KEY,
    "tag": _COMPOSE_KEY,
    "seat": _DNS_LABEL,
    "provider": (r"[a-z0-9]{1,63}", "lower-case letters and digits"),
}
_Kind = Literal[
    "stack",
    "service",
    "group",
    "node",
    "zone",
    "taint",
    "user",
    "provider",
    "model",
    "federation",
    "tag",
    "seat",
]


def check_name(kind: _Kind, name: str) -> str:
    pattern, allowed = _RULES[kind]
    if not re.fullmatch(pattern, name):
        raise InputError(
            f"{name[:80]!r} cannot name a {kind}: use up to 63 {allowed}, starting with a letter or digit"
        )
    return name


def owner_of(name: str) -> str:
    """The provider that a stack is open to, if there is one of that name.

    What an engine calls a stack's containers, volumes and networks starts the same, so owners cannot collide.
    """
    return re.split(r"[-_.]", name, maxsplit=1)[0]


def not_owned(provider: str, stack: str) -> str:
    example = f"{provider}-{stack}"[:63]
    return f"{stack[:63]} is not {provider}'s, whose stacks have names such as {provider} and {example}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message that names the likely word, or nothing if none is close."""
    by_lower_case = {name.lower(): str(name) for name in known}
    close = difflib.get_close_matches(word.lower()[:80], by_lower_case, n=1)
    return f"{HINT}{by_lower_case[close[0]]!r}?" if close else ""


def several(given: Iterable[str] | str) -> tuple[str, ...]:
    """Treats a single string as one item, and not as a collection of letters."""
    return (given,) if isinstance(given, str) else tuple(given)


def overlap(path: str, other: str) -> bool:
    """Whether one is within the other. Both are normalised."""
    one, two = (f"{each.rstrip('/')}/" for each in (path, other))
    return one.startswith(two) or two.startswith(one)
