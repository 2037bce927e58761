"""Tells one boot of this machine from the next, whatever its clock says."""

from functools import cache
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@cache
def machine_boot() -> str:
    """Empty on other systems than Linux."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
