"""Turns YAML into nodes.

It works from the parser's events, so that nesting and aliases are refused before they cost anything, and so
that an unquoted value has the type that Compose's YAML library would give it. That library descends
from libyaml, so the two also agree on tabs.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from yaml import events

from fogorch.compose.node import Node, Scalar, Tag
from fogorch.compose.source import MAX_DEPTH, Budgets, ComposeError, Place, quote, read_text

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGERS = {
    16: re.compile(r"[-+]?0[xX][0-9a-fA-F]{1,16}"),
    2: re.compile(r"[-+]?0[bB][01]{1,64}"),
    8: re.compile(r"[-+]?0[oO]?[0-7]{1,22}"),
    10: re.compile(r"[-+]?[0-9]{1,20}"),
}
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d|T\d\d:\d\d:\d\d(Z|[-+]\d\d:\d\d))?", re.ASCII)
_MERGE_TAGS = {"!reset": Tag.RESET, "!override": Tag.OVERRIDE}
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_IDLE_TAGS = {None, *_MERGE_TAGS} | {
    f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null", "map", "seq", "merge")
}


def load_documents(path: Path, budgets: Budgets, *, any_keys: bool = False) -> list[Node]:
    """Without `any_keys`, a key that YAML reads as a number or a boolean is refused, as in Compose."""
    return list(_Builder(str(path), read_text(path), budgets, any_keys).documents())


def load_document(path: Path) -> Node:
    documents = load_documents(path, Budgets(), any_keys=True)
    if not documents:
        raise Place(str(path)).error("the file is empty")
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here; keep one to a file")
    return documents[0]


def charge_copy(node: Node, budgets: Budgets, place: Place, depth: int = 0) -> None:
    for text, level in node.walk(depth):
        _charge(text, budgets, place, level)


def _charge(text: str, budgets: Budgets, place: Place, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise place.error(f"values are nested more than {MAX_DEPTH} deep")
    budgets.values.spend(1, place)
    budgets.characters.spend(len(text), place)


def _parse(file: str, text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, yaml.CBaseLoader)
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ComposeError(file, line, f"YAML does not allow the character U+{error.character:04X}") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(file, text, error) from None
    except UnicodeDecodeError:
        raise Place(file).error("this is not valid YAML: a tag has an escape that is not UTF-8") from None


def _syntax_error(file: str, text: str, error: yaml.MarkedYAMLError) -> ComposeError:
    mark, start = error.problem_mark, error.context_mark
    assert mark, error
    lines = text.split("\n")[: mark.line + 1]
    cause = f"this is not valid YAML: {error.problem}"
    no_break_spaces = [number for number, line in enumerate(lines, 1) if "\N{NO-BREAK SPACE}" in line]
    if lines[-1].startswith("\t", mark.column):
        cause = "YAML does not allow a tab here; use spaces"
    elif error.problem == "found unexpected ':'":
        cause += "; put a space after it, or the value in quotes"
    elif no_break_spaces:
        cause += f" (line {no_break_spaces[-1]} has a no-break space, which is no space to YAML)"
    elif error.context and start and start.line != mark.line:
        cause += f" ({error.context} that starts on line {start.line + 1})"
    return ComposeError(file, mark.line + 1, cause)


def _unquoted(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    for base, pattern in _INTEGERS.items():
        if pattern.fullmatch(digits):
            return int(digits, base)
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


class _Builder:
    def __init__(self, file: str, text: str, budgets: Budgets, any_keys: bool) -> None:
        self._file = file
        self._events = _parse(file, text)
        self._anchors: dict[str, Node] = {}
        self._budgets = budgets
        self._any_keys = any_keys

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, events.NodeEvent) and (root := self._build(event, "the file", 0)):
                yield root

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _build(self, event: Any, name: str, depth: int) -> Node:
        place = Place(self._file, event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(f"no anchor {quote(event.anchor or '')} is complete before this alias")
            charge_copy(self._anchors[event.anchor], self._budgets, place, depth)
            return replace(self._anchors[event.anchor], place=place, name=name)

        if event.tag not in _IDLE_TAGS | _TEXT_TAGS:
            raise place.error(f"the YAML tag {quote(event.tag or '')} is not supported")
        if isinstance(event, events.ScalarEvent):
            _charge(event.value, self._budgets, place, depth)
            is_text = event.style or event.tag in _TEXT_TAGS
            value = event.value if is_text else _unquoted(event.value)
            is_typed = not isinstance(value, str) or (not is_text and _DATE.fullmatch(value))
            node = Node(value, place, name, written=event.value if is_typed else "")
        else:
            _charge("", self._budgets, place, depth)
            if isinstance(event, events.MappingStartEvent):
                node = Node(self._mapping(depth + 1), place, name)
            else:
                items = [self._build(child, f"an item of {name}", depth + 1) for child in self._children()]
                node = Node([item for item in items if item.tag is not Tag.RESET], place, name)
        if tag := _MERGE_TAGS.get(event.tag or ""):
            node = replace(node, value=None if tag is Tag.RESET else node.value, tag=tag)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for event in self._children():
            key = self._build(event, "a key", depth)
            word = key.written if key.written and self._any_keys else key.text()
            if word in own:
                raise key.error(f"the key {quote(word)} is already on line {own[word].place.line}")
            own[word] = replace(self._build(next(self._events), quote(word), depth), place=key.place)
        if merged := own.pop("<<", None):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                own |= {key: node for key, node in source.mapping().items() if key not in own}
        return own
