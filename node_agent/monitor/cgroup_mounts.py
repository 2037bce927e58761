"""Finds a container's cgroups, wherever this process has them mounted."""

import glob
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

UNIFIED = ""
"""The one hierarchy of cgroup v2. Those of v1 go by the names of their controllers."""


class Mount(NamedTuple):
    """`top` is the cgroup that is at `point`. A hierarchy may be mounted many times, in whole or in part."""

    hierarchy: str
    top: PurePosixPath
    point: Path

    def folder_of(self, cgroup: PurePosixPath) -> Path | None:
        # In a cgroup namespace, paths start with `..` and do not name the levels that they climb.
        unnamed = self.top.parts.count("..") - cgroup.parts.count("..")
        start = self.top.parents[unnamed - 1] if unnamed > 0 and self.top.name == ".." else self.top
        if not cgroup.is_relative_to(start):
            return None
        pattern = "*/" * unnamed + glob.escape(str(cgroup.relative_to(start)))
        return self.point if pattern == "." else next(self.point.glob(pattern), None)


def read_mounts(process: Path, root: Path) -> Iterator[Mount]:
    """Lists the cgroup mounts of the process with this folder in /proc, whose files are under `root`."""
    for line in (process / "mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]:
        _, _, _, top, point, *_, kind, _, options = line.split(" ")
        for name in {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, ()):
            yield Mount(name, PurePosixPath(_unescaped(top)), root / _unescaped(point).lstrip("/"))


def find_cgroups(pid: int, container_id: str, root: Path = Path("/")) -> dict[str, Path]:
    """Returns a folder for each hierarchy, or none if the process is gone or is not that container's."""
    with suppress(OSError):
        lines = (root / f"proc/{pid}/cgroup").read_text(errors="surrogateescape").splitlines()
        own = {
            name: cgroup
            for _, names, path in (line.split(":", 2) for line in lines)
            # An init system in the container, or crun, puts its first process further down.
            for cgroup in (PurePosixPath(path), *PurePosixPath(path).parents)
            if container_id in cgroup.name
            for name in names.split(",")
        }
        return {
            mount.hierarchy: folder
            for mount in read_mounts(root / "proc/self", root)
            if mount.hierarchy in own and (folder := mount.folder_of(own[mount.hierarchy]))
        }
    return {}


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
