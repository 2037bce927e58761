"""Care for `json-file`, Docker's default log driver, which fills a disk and is broken by a power cut."""

import contextlib
import glob
import json
import os
from pathlib import Path

from node_agent.docker.options import Json

_DRIVER = "json-file"
_CAP = {"max-size": "10m", "max-file": "2"}
_RECORD = b'{"log":"'
_MAX_RECORD_BYTES = 100_000
"""The engine splits lines at 16 KiB, and JSON may take six bytes for each."""


def is_uncapped(details: Json) -> bool:
    """Needs a container's inspection, since nothing else shows the `log-opts` that an engine adds."""
    log = details["HostConfig"]["LogConfig"]
    return log["Type"] == _DRIVER and "max-size" not in (log["Config"] or ())


def capped(request: Json) -> Json:
    """Caps the log of a container that would get `json-file`. A service's own size is kept."""
    options = request["HostConfig"].get("LogConfig", {}).get("Config", {})
    log = {"Type": _DRIVER, "Config": options if "max-size" in options else _CAP | options}
    return request | {"HostConfig": request["HostConfig"] | {"LogConfig": log}}


def repair(details: Json, tail: int | None) -> None:
    """The engine reads no further than the NUL bytes or the half record that a power cut leaves in a log.

    They become spaces, which it skips. No byte moves, so it can go on appending meanwhile.
    """
    if details["HostConfig"]["LogConfig"]["Type"] != _DRIVER or not (newest := details["LogPath"]):
        return
    for path in (newest, *glob.glob(f"{glob.escape(newest)}.*[0-9]")):  # noqa: PTH207
        with contextlib.suppress(OSError), Path(path).open("r+b") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            offset = file.seek(0 if tail is None else max(0, size_bytes - (tail + 1) * _MAX_RECORD_BYTES))
            for line in file:
                if b"\0" in line or line.rfind(_RECORD) > 0:
                    os.pwrite(file.fileno(), b" " * _damaged_bytes(line), offset)
                offset += len(line)


def _damaged_bytes(line: bytes) -> int:
    """Counts the bytes before the line's whole record. The last line may still be being written."""
    if not line.endswith(b"\n"):
        return line.rfind(b"\0") + 1
    for start in (0, line.rfind(_RECORD)):
        with contextlib.suppress(ValueError):
            json.loads(line[start:].decode(errors="replace"))
            return start
    return len(line)
