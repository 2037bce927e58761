"""The user's own code, from this machine's files."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any

from fogorch.errors import InputError
from fogorch.spec.names import suggestion


def find_code(text: str) -> Any:
    """`FILE.py:NAME` or `MODULE:NAME`."""
    source, _, name = text.rpartition(":")
    if not source:
        raise InputError(f"name the code like train.py:Site or my.module:Site, not {text[:80]!r}")
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"there is no file {source}")
        sys.path.insert(0, str(Path(source).resolve().parent))
        names = runpy.run_path(source, run_name="fogorch_user_code")
    else:
        sys.path.insert(0, "")
        try:
            names = vars(pkgutil.resolve_name(f"{source}:"))
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot import {source}: {error}") from None
    if name not in names:
        raise InputError(f"{source} has nothing called {name!r}{suggestion(name, names)}")
    return names[name]
