"""Single values and simple collections, read as Compose reads them."""

import contextlib
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Any

from fogorch.compose.node import Node
from fogorch.compose.shapes import ListOf, MapOf, Rewrite, Scope, Shape, refuse_repeats
from fogorch.compose.source import quote
from fogorch.spec.resources import parse_size

MAX_CPUS = 100_000
MAX_PATH = 4096

_LARGEST = 2**63 - 1
_UNITS_NS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9}
_UNITS_NS |= {unit: hours * 3600 * 10**9 for unit, hours in {"h": 1, "d": 24, "w": 168}.items()}
_PERIOD = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}})({'|'.join(_UNITS_NS)})")


class Seconds(float):
    """This and the next two are numbers to us, and text in what Compose prints."""


class Bytes(int):
    pass


class Mode(int):
    pass


class Relative(str):
    """An absolute path that the file gave as a relative one."""


def value(read: Callable[[Node], Any]) -> Shape:
    return Shape(rewrite=lambda node, _: read(node))


def kept(shape: Shape) -> Shape:
    return replace(shape, kept=True)


def one_of(*words: str) -> Shape:
    return value(lambda node: node.choice(words))


def matching(pattern: str, expected: str) -> Shape:
    def read(node: Node) -> str:
        if not re.search(pattern, node.text()):
            raise node.must_be(expected)
        return node.text()

    return value(read)


def whole(least: int = -_LARGEST, most: int = _LARGEST) -> Shape:
    def read(node: Node) -> int:
        text = str(node.value).removesuffix(".0" if node.written else "")
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", text) or abs(int(text)) > _LARGEST:
            raise node.must_be("a whole number")
        if not least <= int(text) <= most:
            raise node.must_be(f"from {least:,} to {most:,}" if most < _LARGEST else f"{least} or more")
        return int(text)

    return value(read)


def short_for(key: str) -> Rewrite:
    return lambda node, _: node if isinstance(node.value, dict) else {key: node.text()}


def one_or_more(node: Node, _: Scope) -> Any:
    return [node] if isinstance(node.value, str) else node


def names(entry: Any) -> Rewrite:
    """For a mapping that may be written as the list of its keys."""

    def rewrite(node: Node, _: Scope) -> Any:
        if isinstance(node.value, dict):
            return node
        refuse_repeats(node.items())
        return {
            item.text(): replace(item, name=quote(item.text())).with_value(entry) for item in node.items()
        }

    return rewrite


def local_path(node: Node, scope: Scope) -> str:
    written = node.text()
    if len(written) > MAX_PATH:
        raise node.must_be(f"a path of up to {MAX_PATH:,} characters")
    if written.startswith("/") or not written:
        return written
    if not written.startswith("~"):
        return Relative(clean(f"{scope.folder}/{written}"))
    if not (home := scope.variables.values.get("HOME")):
        raise node.error(f"{quote(written)} needs the variable HOME, which is not set")
    return clean(f"{home}/{written[1:]}")


def clean(path: str) -> str:
    # POSIX gives two leading slashes a meaning of their own, so `normpath` would keep them.
    return posixpath.normpath(re.sub("^/+", "/", path))


def _size(node: Node) -> Bytes:
    if isinstance(node.value, bool | list | dict):
        raise node.must_be("a size such as 512M")
    with node.place.blamed():
        return Bytes(-1 if str(node.value) == "-1" else parse_size(str(node.value)))


def _duration(node: Node) -> Seconds:
    text = node.value if isinstance(node.value, str) else ""
    if text != "0" and (not text or _PERIOD.sub("", text)):
        raise node.must_be("a length of time with its unit, such as 30s or 1m30s")
    total_ns = sum(int(Decimal(amount) * _UNITS_NS[unit]) for amount, unit in _PERIOD.findall(text))
    if total_ns > _LARGEST:
        raise node.must_be("less than 290 years")
    return Seconds(total_ns / 10**9)


def _mode(node: Node) -> Mode:
    if isinstance(node.value, str) and re.fullmatch("[0-7]{1,10}", node.value):
        return Mode(int(node.value, 8))
    if isinstance(node.value, str):
        raise node.must_be("a file mode such as 0440")
    return Mode(node.integer(2**32 - 1))


def _any_as_text(node: Node, scope: Scope) -> str:
    if isinstance(node.value, bool):
        return str(node.value).lower()
    if isinstance(node.value, int | float):
        text = str(node.value) if isinstance(node.value, int) else _as_go_prints(node.value)
    else:
        text = node.text()
        with contextlib.suppress(ValueError):
            text = _as_go_dates(datetime.fromisoformat(node.written))
    if node.written and text != node.written:
        scope.warn(node, f"{node.name} is read as {text}; put it in quotes to keep it as written")
    return text


def _number_as_text(node: Node, scope: Scope) -> str:
    return node.text() if isinstance(node.value, bool) else _any_as_text(node, scope)


def _as_go_prints(number: float) -> str:
    shortest = Decimal(repr(number)).normalize()
    if -4 <= shortest.adjusted() < 6:
        return f"{shortest:f}"
    return f"{number:.{len(shortest.as_tuple().digits) - 1}e}"


def _as_go_dates(moment: datetime) -> str:
    zone = f"{moment:%z %z}" if moment.utcoffset() else "+0000 UTC"
    return f"{moment.replace(tzinfo=None)} {zone}"


def _pairs(node: Node, _: Scope) -> dict[str, Node]:
    if isinstance(node.value, dict):
        return node.value
    if not isinstance(node.value, list):
        raise node.must_be("a list or a mapping")
    pairs = {}
    for item in node.value:
        if not isinstance(item.value, str):
            raise item.must_be("NAME=value or NAME")
        name, equals, text = item.value.partition("=")
        pairs[name] = item.with_value(text if equals else None)
    return pairs


def _environment(node: Node, scope: Scope) -> dict[str, Node]:
    entries = dict(_pairs(node, scope))
    for name, entry in entries.items():
        if name != name.rstrip():
            raise entry.error(f"{quote(name)} cannot name a variable; write NAME=value, without spaces")
        if not entry and not entry.tag:
            entries[name] = entry.with_value(scope.variables.lookup(name, entry.place))
    return entries


def _nulls_as_text(node: Node) -> Node:
    return node.with_keys(**{key: each.with_value("") for key, each in node.mapping().items() if not each})


def _hosts(node: Node, _: Scope) -> list[Node]:
    hosts = []
    if isinstance(node.value, dict):
        for name, entry in node.value.items():
            listed = entry.value if isinstance(entry.value, list) else [entry]
            hosts += [(name, each.text(), entry) for each in listed]
    else:
        refuse_repeats(node.items())
        for item in node.items():
            name, between, addresses = item.text().partition("=" if "=" in item.text() else ":")
            if not (name and between):
                raise item.must_be("NAME=ADDRESS")
            hosts += [(name, address, item) for address in addresses.split(",")]
    return [place.with_value(f"{name}={address.strip('[]')}") for name, address, place in hosts]


def _sorted(node: Node) -> Node:
    return node.with_value(sorted(node.items(), key=Node.text))


def _before_equals(node: Node) -> str:
    return node.text().partition("=")[0]


TEXT = value(Node.text)
FLAG = value(Node.flag)
WHOLE = whole()
COUNT = whole(0)
CPUS = value(lambda node: node.number(MAX_CPUS))
SIZE = value(_size)
DURATION = value(_duration)
MODE = kept(value(_mode))
PATH = Shape(rewrite=local_path)
ANY_AS_TEXT = Shape(rewrite=_any_as_text)
NUMBER_AS_TEXT = Shape(rewrite=_number_as_text)

TEXTS = ListOf(TEXT)
SET = ListOf(TEXT, identity=Node.text)
STRICT_SET = ListOf(TEXT, refuses_repeats=True)
ONE_OR_MORE = ListOf(TEXT, identity=_before_equals, rewrite=one_or_more)
HOSTS = ListOf(TEXT, rewrite=_hosts, check=_sorted)

_SETTING = replace(ANY_AS_TEXT, nullable=True, replaces=True)
PAIRS = MapOf(_SETTING, rewrite=_pairs, check=_nulls_as_text)
UNRESOLVED = MapOf(_SETTING, rewrite=_pairs)
ENVIRONMENT = MapOf(_SETTING, rewrite=_environment)
OPTIONS = MapOf(NUMBER_AS_TEXT)
LOG_OPTIONS = MapOf(replace(NUMBER_AS_TEXT, nullable=True), check=_nulls_as_text)
