"""A value that remembers where it was written, and can insist on its type."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from fogorch.compose.source import ComposeError, Place, quote
from fogorch.spec.names import suggestion

Scalar = str | int | float | bool | None

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_FLAGS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)


class Tag(Enum):
    RESET = auto()
    OVERRIDE = auto()
    IMPLIED = auto()
    """No file states it."""


@dataclass(frozen=True, slots=True)
class Node:
    """`name` is what messages call it. `written` is how the file spells a number, a boolean or a date.

    A mapping's value has the place of its key. An empty value passes for an empty list or mapping.
    """

    value: Scalar | list[Node] | dict[str, Node]
    place: Place
    name: str = "the file"
    written: str = ""
    tag: Tag | None = None

    def __post_init__(self) -> None:
        if isinstance(self.value, str) and _UNSENDABLE.search(self.value):
            raise self.error("the text holds a NUL character or is not valid Unicode")

    def __getitem__(self, key: str) -> Node:
        """A missing key gives an empty value."""
        found = self.mapping().get(key)
        return Node(None, self.place, quote(key)) if found is None else found

    def __bool__(self) -> bool:
        """Whether the file states something here. `0`, `false` and `[]` are statements."""
        return self.value is not None

    def error(self, cause: str) -> ComposeError:
        return self.place.error(cause)

    def must_be(self, expected: str) -> ComposeError:
        match self.value:
            case None:
                found = "empty or missing"
            case list():
                found = "a list"
            case dict():
                found = "a mapping"
            case str():
                found = quote(self.value)
            case _:
                found = (self.written or str(self.value))[:80]
        return self.error(f"{self.name} must be {expected}, but is {found}")

    def mapping(self) -> dict[str, Node]:
        if self.value is None or isinstance(self.value, dict):
            return self.value or {}
        raise self.must_be("a mapping")

    def items(self) -> list[Node]:
        if self.value is None or isinstance(self.value, list):
            return self.value or []
        raise self.must_be("a list")

    def listed(self) -> list[Node]:
        """The items of a list, where a single value stands for a list of one."""
        return self.items() if isinstance(self.value, list | None) else [self]

    def text(self, default: str | None = None) -> str:
        if self.value is None and default is not None:
            return default
        if isinstance(self.value, str):
            return self.value
        raise self.must_be("text in quotes" if self.written else "text")

    def choice(self, choices: Collection[str], default: str | None = None) -> str:
        word = self.text(default)
        if word not in choices:
            cause = self.must_be(f"one of {', '.join(choices)}").cause
            raise self.error(cause + suggestion(word, choices))
        return word

    def flag(self, default: bool = False) -> bool:
        flag = default if self.value is None else _FLAGS.get(str(self.value).lower())
        if flag is None:
            raise self.must_be("true or false")
        return flag

    def number(self, most: float) -> float:
        """Text will do, because that is all that a variable can give."""
        text = str(self.value)
        if not (_NUMBER.fullmatch(text) and 0 <= float(text) <= most):
            raise self.must_be(f"a number from 0 to {most:,}")
        return abs(float(text))

    def integer(self, most: int) -> int:
        number = self.number(most)
        if not number.is_integer():
            raise self.must_be("a whole number")
        return int(number)

    def with_value(self, data: Any) -> Node:
        """Makes a node of plain data, which may have nodes in it, as if that had been written here."""
        match data:
            case Node():
                return data
            case dict():
                data = {
                    key: v if isinstance(v, Node) else Node(None, self.place, quote(key)).with_value(v)
                    for key, v in data.items()
                }
            case list():
                data = [self.with_value(item) for item in data]
        return Node(data, self.place, self.name)

    def with_keys(self, /, **changes: Any) -> Node:
        return replace(self, value=self.with_value(self.mapping() | changes).value)

    def with_defaults(self, /, **defaults: Any) -> Node:
        absent = self.with_value({key: value for key, value in defaults.items() if not self[key]}).mapping()
        return self.with_keys(**{key: replace(node, tag=Tag.IMPLIED) for key, node in absent.items()})

    def without(self, *keys: str) -> Node:
        return replace(self, value={key: node for key, node in self.mapping().items() if key not in keys})

    def texts(self) -> list[str]:
        return [item.text() for item in self.items()]

    def walk(self, depth: int = 0) -> Iterator[tuple[str, int]]:
        """The text and the depth of each key and value in it."""
        yield self.value if isinstance(self.value, str) else self.written, depth
        if isinstance(self.value, dict):
            for key, child in self.value.items():
                yield key, depth + 1
                yield from child.walk(depth + 1)
        elif isinstance(self.value, list):
            for child in self.value:
                yield from child.walk(depth + 1)

    def plain(self) -> Any:
        match self.value:
            case dict():
                return {key: node.plain() for key, node in self.value.items()}
            case list():
                return [node.plain() for node in self.value]
        return self.value
