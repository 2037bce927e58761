"""Reads files as text, and ties errors and warnings to their lines."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fogorch.errors import InputError
from fogorch.text import printable

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32


class ComposeError(InputError):
    """A mistake in a Compose file or in one that it names. One about a whole file is put on line 1."""

    def __init__(self, file: str, line: int, cause: str) -> None:
        super().__init__(file, line, cause)
        self.file = file
        self.line = line
        self.cause = cause

    def __str__(self) -> str:
        return Place(self.file, self.line).say(self.cause)


@dataclass(frozen=True, slots=True, order=True)
class Place:
    file: str
    line: int = 1

    def say(self, text: str) -> str:
        """One printable line, whatever the file put into `text`. Line 0 stands for a source that has none."""
        where = f"{self.file}:{self.line}" if self.line else self.file
        return printable(f"{where}: {text}")

    def error(self, cause: str) -> ComposeError:
        return ComposeError(self.file, self.line, cause)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this file and line to the errors of code that knows nothing of files."""
        try:
            yield
        except ComposeError:
            raise
        except InputError as error:
            raise self.error(str(error)) from None

    @contextmanager
    def reading(self, what: str | Path = "the file", way_out: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(f"cannot read {what}: {error.strerror}{way_out}") from None


class Warnings:
    """Gives each warning once, in the order of the lines."""

    def __init__(self) -> None:
        self._found: set[tuple[Place, str]] = set()

    def add(self, place: Place, text: str) -> None:
        self._found.add((place, text))

    def __iter__(self) -> Iterator[str]:
        return (place.say(text) for place, text in sorted(self._found))


@dataclass(slots=True)
class Budget:
    """Stops a small file from expanding into something huge. Spend before doing the work."""

    limit: int
    what: str
    spent: int = 0

    def spend(self, amount: int, place: Place) -> None:
        self.spent += amount
        if self.spent > self.limit:
            raise place.error(f"the file comes to more than {self.limit:,} {self.what}")


class Budgets:
    """What one stack may come to, over all its files."""

    def __init__(self) -> None:
        self.files = Budget(256, "Compose files, counting one each time that it is included")
        self.read = Budget(8 * 2**20, "characters of other files, counting one each time that it is named")
        self.values = Budget(50_000, "keys and values, with aliases and 'extends' expanded")
        self.characters = Budget(2_000_000, "characters, with aliases and 'extends' expanded")
        self.substituted = Budget(1_000_000, "characters taken from variables")
        self.ports = Budget(20_000, "ports, with its ranges expanded")


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def absolute(path: str | Path) -> Path:
    """Without `..`, and with links left as they are."""
    return Path(os.path.normpath(Path(path).absolute()))


def named_file(name: str, place: Place, way_out: str = "") -> Path:
    """A file that another names, as messages should call it. A pipe or a device could keep us waiting."""
    path = Path(name)
    with place.reading(name):
        if name != os.devnull and not path.is_file():
            raise place.error(f"{name} {'is not a file' if path.exists() else 'does not exist'}{way_out}")
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def read_text(path: Path) -> str:
    start = Place(str(path))
    with start.reading(), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise start.error(f"the file is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ComposeError(str(path), line, "this is not UTF-8 text; save the file as UTF-8") from None
