"""The names under which records are signed and stored.

A tag is a format: signatures cover it, and databases file rows under it. So it is declared apart from the
name of its class, and never changes. A class without a tag can be neither signed nor filed.
"""

from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

TAGS: dict[type, str] = {}
FLEET_WIDE: set[type] = set()
"""The kinds of record that gateways pass on to every zone."""


def tagged(tag: str, *, is_fleet_wide: bool = False) -> Callable[[type[R]], type[R]]:
    def declare(kind: type[R]) -> type[R]:
        assert tag not in TAGS.values(), tag
        TAGS[kind] = tag
        if is_fleet_wide:
            FLEET_WIDE.add(kind)
        return kind

    return declare
