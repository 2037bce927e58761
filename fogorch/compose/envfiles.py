"""`.env`, `env_file` and `label_file`, in Compose's own dialect, which no library reads alike."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fogorch.compose.node import Node
from fogorch.compose.source import Place, named_file, read_text
from fogorch.compose.variables import Variables

_GAP = re.compile(r"(?:\s++|#.*+)*+")
_STATEMENT = re.compile(
    r"""(?:export[ \t]++)?(?P<name>[\w.\[\]-]*+)[ \t]*+
    (?: $ | [=:][^\S\n]*+ (?: '(?P<literal>(?:[^'\\]|\\(?s:.))*+)' | "(?P<quoted>(?:[^"\\]|\\(?s:.))*+)"
                            | (?!['"])(?P<bare>.*) ) )""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE = re.compile(r"\\(0[0-3][0-7]{2}|.)")
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}
_OPTIONAL = "; create it, or write {path: ..., required: false}"


def default_env_files(folder: Path) -> list[Path]:
    """Its `.env`, if it has one. That may be a pipe, which is how password managers provide it."""
    path = folder / ".env"
    with Place(str(path)).reading():
        return [path] if path.exists() and not path.is_dir() else []


def with_env_files(
    variables: Variables, paths: Iterable[Path], read: Callable[[Path], str] = read_text
) -> Variables:
    """Adds what the files set and `variables` do not."""
    found: dict[str, str] = {}
    for path in paths:
        _parse(path, read(path), variables, found)
    return replace(variables, values=found | dict(variables.values))


def with_service_files(service: Node, variables: Variables) -> Node:
    """Moves what its `env_file` and `label_file` set into `environment` and `labels`, which win."""
    own = {name: value.text() for name, value in service["environment"].mapping().items() if value}
    known = replace(variables, values=own | dict(variables.values)) if service["env_file"] else variables
    environment: dict[str, str] = {}
    for entry in service["env_file"].items():
        name = entry["path"].text()
        with entry.place.reading(name):
            if entry["required"].flag(default=True) or Path(name).exists():
                path = named_file(name, entry.place, _OPTIONAL)
                _parse(path, read_text(path), known, environment, raw=bool(entry["format"]))
    labels: dict[str, str] = {}
    for entry in service["label_file"].items():
        path = named_file(entry.text(), entry.place)
        _parse(path, read_text(path), replace(variables, values={}), labels)
    found = {"environment": environment, "labels": labels}
    changes = {key: values | service[key].mapping() for key, values in found.items() if values}
    return service.with_keys(**changes).without("env_file")


def _parse(path: Path, text: str, variables: Variables, found: dict[str, str], raw: bool = False) -> None:
    start = Place(str(path))
    variables.budgets.read.spend(len(text), start)
    if "\0" in text:
        raise start.error("this is not UTF-8 text; save the file as UTF-8")
    known = replace(variables, values=ChainMap(dict(variables.values), found), is_private=True)
    for name, template, place in (_raw_statements if raw else _statements)(text, start):
        variables.budgets.values.spend(1, place)
        value = variables.lookup(name, place) if template is None else known.substitute(template, place)
        if name and value is not None:
            found[name] = value


def _statements(text: str, place: Place) -> Iterator[tuple[str, str | None, Place]]:
    """Each name, with its value as text to be interpolated."""
    counted = done = 0
    while (gap := _GAP.match(text, done)) and gap.end() < len(text):
        place = Place(place.file, place.line + text.count("\n", counted, gap.end()))
        counted, statement = gap.end(), _STATEMENT.match(text, gap.end())
        if not statement:
            raise place.error("this line is not NAME=value; check its quotes, and start a comment with '#'")
        name, literal, quoted, bare = statement.groups()
        if literal is not None:
            yield name, literal.replace("\\'", "'").replace("$", "$$"), place
        elif quoted is not None:
            yield name, _ESCAPE.sub(_unescape, quoted), place
        else:
            yield name, bare and bare.partition(" #")[0].rstrip(), place
        done = statement.end()


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 8)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])


def _raw_statements(text: str, start: Place) -> Iterator[tuple[str, str | None, Place]]:
    for number, line in enumerate(text.split("\n"), 1):
        name, equals, value = line.lstrip().partition("=")
        if (name or equals) and not name.startswith("#"):
            place = Place(start.file, number)
            if name.split() != [name]:
                raise place.error("this line is not NAME=value; a name has no spaces")
            yield name, value.replace("$", "$$") if equals else None, place
