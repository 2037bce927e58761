"""The file by which a container keeps an update from interrupting it."""

from pathlib import Path, PurePosixPath

from fogorch.errors import EngineError

HOLD_FOLDER = "/run/fogorch"
HOLD_FILE = PurePosixPath(HOLD_FOLDER, "hold")


def has_hold(pid: int) -> bool:
    """Looks through the process's own root, since an engine's API does not show what is in a tmpfs."""
    try:
        Path(f"/proc/{pid}/root{HOLD_FILE}").lstat()
    except PermissionError:
        raise EngineError(f"cannot look for {HOLD_FILE}; run the agent as root") from None
    except OSError:
        return False
    return True
