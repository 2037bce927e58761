"""`${VAR}` in all its forms, and the `.env` files that give it values."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dotenv.parser import parse_stream

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import MAX_DEPTH, Budget, Place, Warnings, read_text

MAX_SUBSTITUTED = 1_000_000

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_DOLLAR = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{)")
_BRACED = re.compile(rf"(?P<name>{_NAME})(?:(?P<colon>:?)(?P<operator>[-+?])(?P<word>.*))?", re.DOTALL)
_BRACE = re.compile(r"[{}]")


class Variables:
    def __init__(self, environ: Mapping[str, str], warnings: Warnings) -> None:
        self.values = dict(environ)
        self._environ = environ
        self._warnings = warnings
        self._substituted = Budget(MAX_SUBSTITUTED, "characters taken from variables")

    def load(self, path: Path) -> None:
        """Adds what a `.env` file sets and the real environment does not."""
        for key, value, (written, line), failed in parse_stream(io.StringIO(read_text(path))):
            place = Place(str(path), line + written.removesuffix(written.lstrip()).count("\n"))
            if failed or "\0" in written:
                raise place.error("this line is not NAME=value; check its quotes, and save it as UTF-8")
            if key is None or value is None or key in self._environ:
                continue
            quoting = written.partition("=")[2].lstrip()[:1]
            if quoting == '"':
                value = value.replace(r"\$", "$$")
            self.values[key] = value if quoting == "'" else self._substitute(value, place)

    def lookup(self, name: str, place: Place) -> str | None:
        self._substituted.spend(len(self.values.get(name, "")), place)
        return self.values.get(name)

    def interpolate(self, node: Node) -> Node:
        match node.value:
            case dict():
                return replace(node, value={key: self.interpolate(each) for key, each in node.value.items()})
            case list():
                return replace(node, value=[self.interpolate(each) for each in node.value])
            case str():
                return replace(node, value=self._substitute(node.value, node.place))
        return node

    def _substitute(self, text: str, place: Place, depth: int = 0) -> str:
        if depth > MAX_DEPTH:
            raise place.error(f"variables are nested more than {MAX_DEPTH} deep")
        parts, done = [], 0
        while dollar := _DOLLAR.search(text, done):
            parts.append(text[done : dollar.start()])
            done = dollar.end()
            if dollar[0] == "${":
                end = _closing_brace(text, done, place)
                parts.append(self._evaluate(text[done:end], place, depth))
                done = end + 1
            else:
                parts.append(self._evaluate(dollar["bare"], place, depth) if dollar["bare"] else "$")
        return "".join(parts) + text[done:]

    def _evaluate(self, expression: str, place: Place, depth: int) -> str:
        form = _BRACED.fullmatch(expression)
        if not form:
            raise place.error("write a variable as ${NAME} or ${NAME:-default}, and a plain '$' as '$$'")
        name = form["name"]
        value = self.lookup(name, place)
        missing = not value if form["colon"] else value is None
        match form["operator"], missing:
            case ("-", True) | ("+", False):
                return self._substitute(form["word"], place, depth + 1)
            case "?", True:
                reason = self._substitute(form["word"], place, depth + 1)
                raise place.error(f"the variable {name} needs a value" + (reason and f": {reason}"))
            case None, True:
                self._warnings.add(place, f"the variable {name} is not set, so it is read as empty")
        return value or ""


def _closing_brace(text: str, start: int, place: Place) -> int:
    open_braces = 1
    for brace in _BRACE.finditer(text, start):
        open_braces += 1 if brace[0] == "{" else -1
        if not open_braces:
            return brace.start()
    raise place.error("'${' is never closed; write a plain '$' as '$$'")
