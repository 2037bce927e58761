"""A value that remembers where it was written, and can insist on its type."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fogorch.client.compose.source import ComposeError, Place, quote
from fogorch.core.names import suggestion

Scalar = str | int | float | bool | None

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class Node:
    """`name` is what messages call it. `written` is the spelling of a number or a boolean in the file.

    A mapping's value has the place of its key. An empty value passes for an empty list or mapping.
    """

    value: Scalar | list[Node] | dict[str, Node]
    place: Place
    name: str = "the file"
    written: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.value, str) and _UNSENDABLE.search(self.value):
            raise self.error("the text holds a NUL character or is not valid Unicode")

    def __getitem__(self, key: str) -> Node:
        """A missing key gives an empty value."""
        return self.mapping().get(key, Node(None, self.place, quote(key)))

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

    def holding(self, data: Any) -> Node:
        """Plain data, which may have nodes in it, as if it had been written here."""
        match data:
            case Node():
                return data
            case dict():
                data = {key: replace(self, name=quote(key)).holding(value) for key, value in data.items()}
            case list():
                data = [self.holding(item) for item in data]
        return Node(data, self.place, self.name)

    def with_defaults(self, **defaults: Any) -> Node:
        return self.holding(self.mapping() | {key: self[key] or value for key, value in defaults.items()})

    def rewritten(self, rules: Mapping[str, Callable[[Node], Any]]) -> Node:
        """Each stated key that has a rule gets what the rule makes of its value."""
        changes = {key: self[key].holding(rule(self[key])) for key, rule in rules.items() if self[key]}
        return self.holding(self.mapping() | changes)

    def plain(self) -> Any:
        """As JSON data that reads back the same, so with `$` doubled, as Compose prints it."""
        match self.value:
            case dict():
                return {key: node.plain() for key, node in self.value.items()}
            case list():
                return [node.plain() for node in self.value]
            case str():
                return self.value.replace("$", "$$")
        return self.value
