"""What a service runs: its `command`, `entrypoint` and `environment`."""

import re
from typing import Any

from fogorch.compose.node import Node
from fogorch.compose.shapes import ListOf, Scope
from fogorch.compose.source import quote
from fogorch.compose.values import TEXT
from fogorch.spec.stack import Argv

# Not `shlex`: Compose lets a backslash escape anything between double quotes, as in "echo \$HOME", keeps
# `...` and $(...) in one word, and stops at a shell's operator.
_PIECE = re.compile(
    r"""'([^']*)' | "((?:[^"\\]|\\.)*+)" | (`[^`]*`|\$\([^()]*\)) | ([^\s'"\\`();&|<>]|\\.)""",
    re.DOTALL | re.ASCII | re.VERBOSE,
)
_WORD = re.compile(f"(?:{_PIECE.pattern})+", _PIECE.flags)
_LINE = re.compile(rf"(?:(?<!\S)(?![0-9]+>)(?:{_PIECE.pattern})+|\s)*", _PIECE.flags)
_OPERATOR = re.compile(r"[0-9]*[;&|<>]+")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t"}


def _split(node: Node, scope: Scope) -> Any:
    if isinstance(node.value, list):
        return node
    if not isinstance(node.value, str):
        raise node.must_be("text or a list")
    line = _LINE.match(node.value)
    assert line
    if operator := _OPERATOR.match(node.value, line.end()):
        scope.warn(
            node, f"no shell reads {node.name}, so it ends before {quote(operator[0])}; use sh -c '...'"
        )
    elif line.end() < len(node.value):
        raise node.error(
            f"{node.name} has a quote that is never closed, a bracket outside quotes or a last backslash"
        )
    return [_PIECE.sub(_unquote, word[0]) for word in _WORD.finditer(line[0])]


def _unquote(piece: re.Match[str]) -> str:
    literal, quoted, substitution, bare = piece.groups(default="")
    unescaped = _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), quoted or bare)
    return literal or substitution or unescaped


ARGV = ListOf(TEXT, rewrite=_split, kept=True, nullable=True, replaces=True)


def read_argv(node: Node) -> Argv | None:
    return Argv(tuple(node.texts())) if node else None


def read_environment(node: Node) -> dict[str, str]:
    for name, value in node.mapping().items():
        if value and (not name or "=" in name):
            raise value.error(f"{quote(name)} cannot name a variable; write NAME=value")
    return {name: value.text() for name, value in sorted(node.mapping().items()) if value}
