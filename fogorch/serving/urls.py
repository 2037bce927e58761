"""Addresses of sources and destinations, and which of them a request may name."""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from fogorch.errors import DeniedError, InputError

PORTS = {"http": 80, "https": 443, "mqtt": 1883, "mqtts": 8883, "rtsp": 554, "rtsps": 322, "file": 0}
HTTP, MQTT = ("http", "https"), ("mqtt", "mqtts")

_LONGEST = 2048

request = partial(urllib3.request, retries=False, redirect=False, preload_content=False)
"""Follows no redirection, which could lead to a place that is not allowed. The body is left unread."""


def parse(url: str, schemes: Collection[str] = tuple(PORTS)) -> SplitResult:
    """A path is taken as a file's URL. A # belongs to the path, as it does to an MQTT topic."""
    try:
        if len(url) > _LONGEST or not url.isprintable() or not url:
            raise ValueError(f"it must have from 1 to {_LONGEST} printable characters")
        found = urlsplit(url if "://" in url else Path(url).absolute().as_uri(), allow_fragments=False)
        if found.scheme not in schemes:
            raise ValueError(f"it must start with {' or '.join(f'{scheme}://' for scheme in schemes)}")
        # Libraries disagree on where the host is in an address with a backslash, a # or several @.
        is_ambiguous = {*found.netloc} & {*"\\# "} or found.netloc.count("@") > 1
        if is_ambiguous or bool(found.hostname) == (found.scheme == "file"):
            raise ValueError("its host is unclear")
        port_of(found)
    except ValueError as error:
        raise InputError(f"cannot use {shown(url)[:200]!r}: {error}") from None
    return found


def port_of(url: SplitResult) -> int:
    return url.port or PORTS[url.scheme]


def shown(url: str) -> str:
    """Without its password and its query, which may hold a key."""
    scheme, mark, rest = url.partition("://")
    place, slash, path = rest.partition("?")[0].partition("/")
    return f"{scheme}{mark}{place.rpartition('@')[2]}{slash}{path}"


class Allowed:
    """Each of the `places` allows its own scheme, host and port, and whatever is at or below its path."""

    def __init__(self, places: Iterable[str]) -> None:
        self._places = [_locate(parse(place.removesuffix("#"))) for place in places]

    def check(self, url: str) -> None:
        origin, path = _locate(parse(url))
        is_plain = not any(part.startswith("..") or "\\" in part or "%" in part for part in path.parts)
        if not (is_plain and any(origin == o and path.is_relative_to(p) for o, p in self._places)):
            raise DeniedError(f"{shown(url)[:200]} is not among the places that --allow names")


def _locate(url: SplitResult) -> tuple[tuple[object, ...], PurePosixPath]:
    if "\0" in (path := unquote(url.path) or "/"):
        raise InputError("a path cannot hold a zero byte")
    origin = (url.scheme, url.hostname, port_of(url))
    return origin, PurePosixPath(Path(path).resolve() if url.scheme == "file" else path)
