"""Small, private, versioned TOML files that survive a power cut."""

import os
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fogorch.core.errors import InputError, StoreError


def write_private(path: Path, version: int, content: Mapping[str, Any]) -> None:
    replace_private(path, tomli_w.dumps({"format": version, **content}, multiline_strings=True).encode())


def replace_private(path: Path, data: bytes) -> None:
    """Replaces the file in one step, readable by its owner alone."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def reading(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Yields the file's content. What goes wrong in making sense of it is reported as the file's fault."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if content["format"] != version:
            raise InputError(f"it has format {content['format']!r}, and this release reads {version}")
        yield content
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise InputError(f"cannot use {path}: it lacks {error}") from None
    except (InputError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use {path}: {error}") from None
