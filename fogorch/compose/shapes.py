"""The kinds of value that `schema.py` is built from.

A shape has three jobs. `expand` checks what one file says and brings it to the long form. `merge` lays a
later value over an earlier one. `finish` checks what only the merged value can show, adds defaults, and drops
what Compose takes for unstated, such as `privileged: false`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fogorch.compose.node import Node, Tag
from fogorch.compose.source import quote
from fogorch.compose.variables import Variables
from fogorch.spec.names import suggestion

EXTENSION = "x-fogorch"

_KEY = re.compile(r"[a-zA-Z0-9._-]+")


@dataclass(frozen=True, slots=True)
class Scope:
    """Relative paths start from `folder`."""

    folder: Path
    variables: Variables

    def warn(self, node: Node, text: str) -> None:
        self.variables.warnings.add(node.place, text)


Rewrite = Callable[[Node, Scope], Any]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """By itself, any value, as under an `x-` key."""

    rewrite: Rewrite | None = None
    """Gives the long form of a value that may be short."""
    check: Callable[[Node], Node] | None = None
    """The last step of `finish`."""
    kept: bool = False
    """Zero, false and empty differ from unstated."""
    nullable: bool = False
    replaces: bool = False
    """A later value is not merged in, and counts even if it is null."""

    def expand(self, node: Node, scope: Scope, path: str) -> Node:
        if not node:
            return node
        long = node.with_value(self.rewrite(node, scope)) if self.rewrite else node
        return Node(self._expand(long, scope, path), node.place, node.name, node.written, node.tag)

    def merge(self, base: Node, over: Node) -> Node:
        if over.tag or self.replaces or not base:
            return over
        if not over:
            return base
        if isinstance(base.value, dict) and isinstance(over.value, dict):
            both = {k: self._part(k).merge(base[k], v) for k, v in over.value.items() if k in base.value}
            return replace(over, value=base.value | over.value | both)
        if isinstance(base.value, list) and isinstance(over.value, list):
            present = {repr(item.plain()) for item in base.value}
            return replace(over, value=base.value + [i for i in over.value if repr(i.plain()) not in present])
        return over

    def finish(self, node: Node) -> Node:
        if not node:
            if not self.nullable:
                raise node.error(f"{node.name} is empty; give it a value, or leave it out")
            return node
        if isinstance(node.value, dict):
            stated = {key: each for key, each in node.value.items() if each.tag is not Tag.RESET}
            node = replace(node, value={key: self._part(key).finish(each) for key, each in stated.items()})
        node = self._finish(node)
        return self.check(node) if self.check else node

    def _part(self, key: str) -> Shape:
        return ANYTHING

    def _expand(self, node: Node, scope: Scope, path: str) -> Any:
        return node.value

    def _finish(self, node: Node) -> Node:
        return node


ANYTHING = Shape(kept=True, nullable=True)


@dataclass(frozen=True)
class ListOf(Shape):
    """A list. Of two items with one `identity` the later takes the earlier's place."""

    item: Shape
    identity: Callable[[Node], Hashable] | None = None
    refuses_repeats: bool = False

    def _expand(self, node: Node, scope: Scope, path: str) -> Any:
        items = [self.item.expand(item, scope, path) for item in node.items()]
        if self.refuses_repeats:
            refuse_repeats(items)
        return items

    def _finish(self, node: Node) -> Node:
        items = [self.item.finish(item) for item in node.items()]
        if self.identity:
            items = list({self.identity(item): item for item in items}.values())
        return replace(node, value=items)


@dataclass(frozen=True)
class MapOf(Shape):
    """A mapping under names that the author chose. Those of a `kind` of thing must be plain."""

    item: Shape
    kind: str = ""

    def _part(self, key: str) -> Shape:
        return self.item

    def _expand(self, node: Node, scope: Scope, path: str) -> Any:
        for key, each in node.mapping().items():
            if self.kind and not _KEY.fullmatch(key):
                raise each.error(
                    f"{quote(key)} cannot name a {self.kind}: use letters, digits, '_', '.', '-'"
                )
        return {key: self.item.expand(each, scope, f"{path}{key}.") for key, each in node.mapping().items()}


@dataclass(frozen=True)
class Record(Shape):
    """A mapping with known keys. Several in `keys`, with spaces between them, may share a shape."""

    keys: Mapping[str, Shape]
    required: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    kept: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", {k: shape for ks, shape in self.keys.items() for k in ks.split()})

    def _part(self, key: str) -> Shape:
        return self.keys.get(key, ANYTHING)

    def _expand(self, node: Node, scope: Scope, path: str) -> Any:
        for key, each in node.mapping().items():
            if key in self.keys:
                continue
            if not key.startswith("x-"):
                where = path.removesuffix(".") or "the top level"
                raise each.error(f"{quote(key)} is not a key of {where}{suggestion(key, self.keys)}")
            if get_close_matches(key.lower()[:80], [EXTENSION], cutoff=0.8):
                scope.warn(each, f"{path}{key} is ignored; a service's {EXTENSION} is read")
        # What the top level's extensions hold is printed. The others' is of no further use.
        known = {key: each for key, each in node.mapping().items() if key in self.keys or not path}
        return {key: self._part(key).expand(each, scope, f"{path}{key}.") for key, each in known.items()}

    def _finish(self, node: Node) -> Node:
        for key in self.required.split():
            if not node[key]:
                raise node.error(f"{node.name} needs a {quote(key)}")
        stated = {k: v for k, v in node.mapping().items() if v.value or self._keeps(k, v)}
        node = replace(node, value=stated)
        return node.with_defaults(**self.defaults) if self.defaults else node

    def _keeps(self, key: str, empty: Node) -> bool:
        return self._part(key).kept if empty else key not in self.keys


def refuse_repeats(items: list[Node]) -> None:
    seen = set()
    for item in items:
        if (text := str(item.plain())) in seen:
            raise item.error(f"{quote(text)} is in this list twice; keep one")
        seen.add(text)
