"""The user's own code and weights, from this machine's files."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from fogorch.core.errors import InputError, ProtocolError
from fogorch.core.names import suggestion
from fogorch.learning import arrays, models


def load_code(text: str) -> Any:
    """`FILE.py:NAME` or `MODULE:NAME`. A class or a function is called with no arguments."""
    source, _, name = text.rpartition(":")
    if not source:
        raise InputError(f"write --run like train.py:Site or my.module:Site, not {text[:80]!r}")
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"there is no file {source}")
        sys.path.insert(0, str(Path(source).resolve().parent))
        names = runpy.run_path(source, run_name="fogorch_participant")
    else:
        sys.path.insert(0, "")
        try:
            names = vars(pkgutil.resolve_name(f"{source}:"))
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot import {source}: {error}") from None
    if name not in names:
        raise InputError(f"{source} has nothing called {name!r}{suggestion(name, names)}")
    return names[name]() if callable(names[name]) else names[name]


def load_weights(path: Path) -> arrays.Arrays:
    try:
        return (arrays.from_bytes if path.suffix.lower() == ".npz" else models.from_file)(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ProtocolError, ValueError, TypeError, EOFError, BadZipFile):
        raise InputError(
            f"{path} must be a .safetensors or .npz file of finite numbers; pickles are never read"
        ) from None
