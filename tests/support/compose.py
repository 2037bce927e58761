"""Docker's own Compose, which ours is compared with."""

import os
import shutil
from pathlib import Path

_INSTALLED = Path(__file__).parents[2] / ".venv/compose/bin/docker-compose"


def program() -> Path | None:
    """The one that FOGORCH_TEST_COMPOSE names, or else that of `make compose`, or else one on the PATH."""
    found = (
        os.environ.get("FOGORCH_TEST_COMPOSE") or shutil.which(_INSTALLED) or shutil.which("docker-compose")
    )
    return Path(found).absolute() if found else None
