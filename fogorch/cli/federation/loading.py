"""The user's own code and weights, from this machine's files."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from fogorch.client.code import find_code
from fogorch.errors import InputError, ProtocolError
from fogorch.learning import arrays, models


def load_code(text: str) -> Any:
    """A class or a function is called with no arguments."""
    return found() if callable(found := find_code(text)) else found


def load_weights(path: Path) -> arrays.Arrays:
    try:
        data = path.read_bytes()
        return models.from_file(
            models.to_file(arrays.from_bytes(data)) if path.suffix.lower() == ".npz" else data
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ProtocolError, ValueError, TypeError, EOFError, BadZipFile):
        raise InputError(
            f"{path} must be a .safetensors or .npz file of finite numbers; pickles are never read"
        ) from None
