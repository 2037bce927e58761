"""Lets a daemon leave behind the libraries that read its command line, which take 15 MB.

The process starts anew with the same id and arguments. This time it goes straight to a function, with the
values that were read.
"""

import json
import os
import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import NoReturn

_VARIABLE = "_FOGORCH_HANDOVER"


def hand_over(function: str, values: Mapping[str, object]) -> NoReturn:
    """`function` is written as MODULE:NAME. It is given paths as text."""
    note = json.dumps([function, values], default=str)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: note})


def take_over() -> bool:
    """Whether there was a handover. If so, its function has run."""
    if note := os.environ.pop(_VARIABLE, ""):
        function, values = json.loads(note)
        resolve_name(function)(**values)
    return bool(note)
