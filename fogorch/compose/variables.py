"""`${VAR}` in all its forms."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fogorch.compose.node import Node
from fogorch.compose.source import MAX_DEPTH, Budgets, Place, Warnings

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_DOLLAR = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{)")
_BRACED = re.compile(rf"(?P<name>{_NAME})(?:(?P<colon>:?)(?P<operator>[-+?])(?P<word>.*))?")
# Compose passes over the character after an opening brace, which matters to a default such as `{{.Name}}`.
_BRACE = re.compile(r"\{.?|\}|\n")


@dataclass(frozen=True, slots=True)
class Variables:
    """With `is_private`, the text may be a password with a `$` in it, so no warning names a variable."""

    values: Mapping[str, str]
    warnings: Warnings = field(default_factory=Warnings)
    budgets: Budgets = field(default_factory=Budgets)
    is_private: bool = False

    def lookup(self, name: str, place: Place) -> str | None:
        self.budgets.substituted.spend(len(self.values.get(name, "")), place)
        return self.values.get(name)

    def interpolate(self, node: Node) -> Node:
        match node.value:
            case dict():
                return replace(node, value={key: self.interpolate(each) for key, each in node.value.items()})
            case list():
                return replace(node, value=[self.interpolate(each) for each in node.value])
            case str() if "$" in node.value:
                return replace(node, value=self.substitute(node.value, node.place))
        return node

    def substitute(self, text: str, place: Place, depth: int = 0) -> str:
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
                return self.substitute(form["word"], place, depth + 1)
            case "?", True:
                reason = self.substitute(form["word"], place, depth + 1)
                raise place.error(f"the variable {name} needs a value" + (reason and f": {reason}"))
            case None, True if self.is_private:
                text = "a variable on this line is not set, so it is read as empty; single quotes keep a '$'"
                self.warnings.add(place, text)
            case None, True:
                self.warnings.add(place, f"the variable {name} is not set, so it is read as empty")
        return value or ""


def _closing_brace(text: str, start: int, place: Place) -> int:
    """The one that matches, or else the last of the line."""
    open_braces, last = 1, 0
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "\n":
            break
        open_braces += -1 if brace[0] == "}" else 1
        last = brace.end() - 1 if brace[0].endswith("}") else last
        if not open_braces:
            break
    if not last:
        raise place.error("'${' is never closed; write a plain '$' as '$$'")
    return last
