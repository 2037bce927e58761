"""Small, private, versioned TOML files that survive a power cut."""

import os
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fogorch.errors import InputError, StoreError

JOIN_ENDPOINTS_KEY = "doors"
"""The key under which files store the signers' join endpoints. It is a format, and never changes."""

_MAX_BYTES = 16 * 2**20


def write_private(path: Path, version: int, content: Mapping[str, Any], *, durably: bool = True) -> None:
    text = tomli_w.dumps({"format": version, **content}, multiline_strings=True)
    replace_private(path, text.encode(), durably=durably)


def replace_private(path: Path, data: bytes, *, durably: bool = True) -> None:
    """Replaces the file in one step, readable by its owner alone."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(mode=0o600)
            draft.write_bytes(data)
            if durably:
                sync(draft)
            draft.replace(path)
        if durably:
            sync(path.parent)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def read_toml(path: Path, max_bytes: int = _MAX_BYTES) -> dict[str, Any]:
    try:
        if path.stat().st_size > max_bytes or not path.is_file():
            raise InputError(f"{path} is not a file of up to {max_bytes // 1024:,} KiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}") from None


@contextmanager
def reading(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Yields the file's content. What goes wrong in making sense of it is reported as the file's fault."""
    content = read_toml(path)
    try:
        if content["format"] != version:
            raise InputError(f"it has format {content['format']!r}, and this release reads {version}")
        yield content
    except KeyError as error:
        raise InputError(f"cannot use {path}: it lacks {error}") from None
    except (InputError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use {path}: {error}") from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
