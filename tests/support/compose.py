"""Docker's own Compose, which ours is compared with."""

import os
import shutil
from pathlib import Path

_INSTALLED = Path(__file__).parents[2] / ".venv/compose/bin/docker-compose"


def program() -> Path | None:
    """The one that FOGORCH_TEST_COMPOSE names, or else that of `make compose`.

    Never one on the PATH: other releases read files otherwise, and Debian 12 still has version 1.
    """
    found = os.environ.get("FOGORCH_TEST_COMPOSE") or shutil.which(_INSTALLED)
    return Path(found).absolute() if found else None
