"""Turns YAML into nodes.

It works from the parser's events, so that nesting and aliases are refused before they cost anything, and so
that an unquoted value has the type that Compose's YAML library would give it.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from fogorch.client.compose.node import Node, Scalar
from fogorch.client.compose.source import MAX_DEPTH, Budget, ComposeError, Place, quote, read_text

MAX_VALUES = 20_000
MAX_CHARACTERS = 2_000_000

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGERS = {
    16: re.compile(r"[-+]?0[xX][0-9a-fA-F]{1,16}"),
    2: re.compile(r"[-+]?0[bB][01]{1,64}"),
    8: re.compile(r"[-+]?0[oO]?[0-7]{1,22}"),
    10: re.compile(r"[-+]?[0-9]{1,19}"),
}
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_IDLE_TAGS = {None, "!override"} | {
    f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null", "map", "seq", "merge")
}


def load_document(path: Path) -> Node:
    builder = _Builder(str(path), read_text(path))
    documents = list(builder.documents())
    if not documents:
        raise Place(str(path)).error("the file is empty")
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here; keep one to a file")
    return documents[0]


def _parse(file: str, text: str) -> Iterator[events.Event]:
    line = 1
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            line = event.end_mark.line + 1
            yield event
    except ReaderError as error:
        line = _line_at(text, error.position)
        raise ComposeError(file, line, f"YAML does not allow the character U+{error.character:04X}") from None
    except MarkedYAMLError as error:
        raise _syntax_error(file, text, error) from None
    except (AssertionError, ValueError, OverflowError):
        # The parser lets these out for `%YAML 1.9` and for an escape beyond Unicode.
        cause = "this is not valid YAML: a directive or an escape is out of range"
        raise ComposeError(file, line, cause) from None


def _syntax_error(file: str, text: str, error: MarkedYAMLError) -> ComposeError:
    mark, start, problem = error.problem_mark, error.context_mark, error.problem
    if mark is None:  # One of the scanner's errors fills in only the context.
        mark, problem = start, error.context
    cause = f"this is not valid YAML: {problem}"
    no_break_space = text.rfind("\N{NO-BREAK SPACE}", 0, mark.index)
    if text.startswith("\t", mark.index):
        cause = "YAML does not allow a tab here; use spaces"
    elif no_break_space >= 0:
        cause += f" (line {_line_at(text, no_break_space)} has a no-break space, which is no space to YAML)"
    elif error.context and start and start.line != mark.line:
        cause += f" ({error.context} that starts on line {start.line + 1})"
    return ComposeError(file, mark.line + 1, cause)


def _line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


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
    def __init__(self, file: str, text: str) -> None:
        self._file = file
        self._events = _parse(file, text)
        self._anchors: dict[str, Node] = {}
        self._values = Budget(MAX_VALUES, "keys and values, with its aliases expanded")
        self._characters = Budget(MAX_CHARACTERS, "characters, with its aliases expanded")

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, events.NodeEvent) and (root := self._build(event, "the file", 0)):
                yield root

    def _children(self) -> Iterator[events.Event]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _build(self, event: events.Event, name: str, depth: int) -> Node:
        assert isinstance(event, events.ScalarEvent | events.CollectionStartEvent | events.AliasEvent), event
        place = Place(self._file, event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(f"no anchor {quote(event.anchor)} is complete before this alias")
            self._charge_again(self._anchors[event.anchor], place, depth)
            return replace(self._anchors[event.anchor], place=place, name=name)

        if event.tag not in _IDLE_TAGS | _TEXT_TAGS:
            raise place.error(f"the YAML tag {quote(event.tag or '')} is not supported")
        if isinstance(event, events.ScalarEvent):
            self._charge(event.value, place, depth)
            value = event.value if event.style or event.tag in _TEXT_TAGS else _unquoted(event.value)
            node = Node(value, place, name, written="" if isinstance(value, str) else event.value)
        else:
            self._charge("", place, depth)
            if isinstance(event, events.MappingStartEvent):
                node = Node(self._mapping(depth + 1), place, name)
            else:
                items = [self._build(child, f"an item of {name}", depth + 1) for child in self._children()]
                node = Node(items, place, name)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for event in self._children():
            key = self._build(event, "a key", depth)
            word = key.written or key.text()
            if word in own:
                raise key.error(f"the key {quote(word)} is already on line {own[word].place.line}")
            own[word] = replace(self._build(next(self._events), quote(word), depth), place=key.place)
        if merged := own.pop("<<", None):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                own |= {key: node for key, node in source.mapping().items() if key not in own}
        return own

    def _charge(self, text: str, place: Place, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise place.error(f"values are nested more than {MAX_DEPTH} deep")
        self._values.spend(1, place)
        self._characters.spend(len(text), place)

    def _charge_again(self, node: Node, place: Place, depth: int) -> None:
        self._charge(node.value if isinstance(node.value, str) else node.written, place, depth)
        if isinstance(node.value, dict):
            for key, child in node.value.items():
                self._charge(key, place, depth + 1)
                self._charge_again(child, place, depth + 1)
        elif isinstance(node.value, list):
            for child in node.value:
                self._charge_again(child, place, depth + 1)
