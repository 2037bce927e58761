"""What a service runs: its `command`, `entrypoint` and `environment`."""

import re
from decimal import Decimal

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import Warnings, quote
from fogorch.client.compose.variables import Variables
from fogorch.core.stack import Argv

_SHELL_OPERATORS = {"&&", "||", "|", "&", ";", "<", ">", ">>", "2>&1"}

# Not `shlex`: Compose lets a backslash escape anything between double quotes, as in "echo \$HOME".
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|([^\s'"\\]|\\.)""", re.DOTALL | re.ASCII)
_WORD = re.compile(f"(?:{_PIECE.pattern})+", _PIECE.flags)
_LINE = re.compile(rf"(?:{_PIECE.pattern}|\s)*", _PIECE.flags)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t"}


def expand_argv(node: Node, warnings: Warnings) -> Node:
    if isinstance(node.value, list):
        return node
    if not isinstance(node.value, str):
        raise node.must_be("text or a list")
    if not _LINE.fullmatch(node.value):
        raise node.error(f"{node.name} has a quote that is never closed, or ends in a backslash")
    words = [word[0] for word in _WORD.finditer(node.value)]
    if operators := sorted(_SHELL_OPERATORS.intersection(words)):
        text = f"no shell reads {node.name}, so {operators[0]!r} is only an argument; use sh -c '...'"
        warnings.add(node.place, text)
    return node.holding([_PIECE.sub(_unquote, word) for word in words])


def read_argv(node: Node) -> Argv | None:
    return Argv(tuple(word.text() for word in node.items())) if node else None


def expand_environment(node: Node, variables: Variables, warnings: Warnings) -> dict[str, Node]:
    if isinstance(node.value, dict):
        entries = node.value
    elif isinstance(node.value, list):
        entries = {}
        for item in node.value:
            if not isinstance(item.value, str):
                raise item.must_be("NAME=value or NAME")
            name, equals, value = item.value.partition("=")
            entries[name] = item.holding(value if equals else None)
    else:
        raise node.must_be("a list or a mapping")

    expanded = {}
    for name, entry in sorted(entries.items()):
        if not name or "=" in name or name != name.strip():
            raise entry.error(f"{quote(name)} cannot name a variable; write NAME=value, without spaces")
        text = _as_text(entry, warnings) if entry else variables.lookup(name, entry.place)
        expanded[name] = entry.holding(text)
    return expanded


def read_environment(node: Node) -> dict[str, str]:
    return {name: value.text() for name, value in node.mapping().items() if value}


def _unquote(piece: re.Match[str]) -> str:
    literal, quoted, bare = piece.groups(default="")
    return literal or _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), quoted or bare)


def _as_text(node: Node, warnings: Warnings) -> str:
    if isinstance(node.value, bool):
        return str(node.value).lower()
    if not isinstance(node.value, int | float):
        return node.text()
    text = str(node.value) if isinstance(node.value, int) else _as_go_prints(node.value)
    if text != node.written:
        warnings.add(node.place, f"{node.name} is read as {text}; put it in quotes to keep it as written")
    return text


def _as_go_prints(number: float) -> str:
    shortest = Decimal(repr(number)).normalize()
    if -4 <= shortest.adjusted() < 6:
        return f"{shortest:f}"
    return f"{number:.{len(shortest.as_tuple().digits) - 1}e}"
