"""The kinds of value in a scenario. Each error names the line."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from fogorch.compose.node import Node
from fogorch.compose.source import quote
from fogorch.spec.durations import parse_duration
from fogorch.spec.names import suggestion
from fogorch.spec.resources import parse_size

_BITS = re.compile(r"(\d{1,12}(?:\.\d+)?) ?([kmg]?)(?:bit(?:/s)?|bps)", re.IGNORECASE | re.ASCII)


def section(node: Node, keys: str) -> Node:
    """A mapping with only these keys, in any letter case, and with `-` for `_` if the writer likes."""
    known, found = keys.split(), dict[str, Node]()
    for key, child in node.mapping().items():
        plain = plain_key(key)
        if key.startswith("x-"):
            continue
        if plain not in known:
            hint = suggestion(plain, known) or f"; it has {', '.join(known)}"
            raise child.error(f"{quote(key)} is not a key of {node.name}{hint}")
        if plain in found and child.place.file == found[plain].place.file:
            raise child.error(f"{quote(plain)} is given twice")
        found[plain] = child
    return replace(node, value=found)


def plain_key(key: str) -> str:
    return key.lower().replace("-", "_")


def words(node: Node) -> str:
    """Returns a scalar as it was written, whatever its type."""
    if not node or isinstance(node.value, list | dict):
        raise node.must_be("a single value")
    return (node.written or str(node.value)).strip()


def duration_s(node: Node, default: float | None = None) -> float:
    if not node and default is not None:
        return default
    with node.place.blamed():
        return 0 if words(node) == "0" else parse_duration(node.name, words(node))


def size_bytes(node: Node, default: int) -> int:
    with node.place.blamed():
        return parse_size(words(node)) if node else default


def bytes_per_s(node: Node, default: int) -> int:
    """A bare size could be bits or bytes, so it is refused."""
    if not node:
        return default
    if bits := _BITS.fullmatch(words(node)):
        return round(float(bits[1]) * 1e3 ** " kmg".index(bits[2].lower() or " ") / 8)
    if not words(node).endswith("B/s"):
        raise node.must_be("a speed such as 100Mbit or 2MB/s")
    with node.place.blamed():
        return parse_size(words(node).removesuffix("/s"))


def share(node: Node, default: float = 0, most: float = 1) -> float:
    """A bare number could be a fraction or a percentage, so it is refused."""
    if not node or words(node) == "0":
        return 0 if node else default
    if not words(node).endswith("%"):
        raise node.must_be("a percentage such as 5%")
    return replace(node, value=words(node)[:-1].strip()).number(round(100 * most)) / 100


def path_of(node: Node) -> Path:
    """It is relative to the file that names it."""
    return Path(node.place.file).parent / words(node)


def matching(node: Node, names: Sequence[str], what: str) -> tuple[str, ...]:
    """Returns the names that match a pattern such as `edge-*`, or any in a list of patterns."""
    found: set[str] = set()
    for each in node.listed():
        pattern = words(each).lower()
        if not (hits := [name for name in names if fnmatchcase(name, pattern)]):
            some = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
            hint = suggestion(pattern, names[:1000]) or f"; there are {some}"
            raise each.error(f"no {what} is called {quote(pattern)}{hint}")
        found.update(hits)
    return tuple(name for name in names if name in found)
