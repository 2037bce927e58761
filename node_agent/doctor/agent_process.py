"""The agent's process. Under systemd it has other mounts, rights and variables than the doctor's shell."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from node_agent.docker.api import USUAL_HOST, Api


@dataclass(frozen=True, slots=True)
class AgentProcess:
    """`proc` is its folder in /proc. By default it is this process."""

    proc: Path = Path("/proc/self")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)

    @classmethod
    def using(cls, folder: Path) -> "AgentProcess":
        """Finds the agent that has locked this data folder. If none can be seen, this process is used."""
        with suppress(OSError):
            for proc in _lock_holders(folder.stat().st_ino):
                with suppress(OSError):
                    if any(_is_same(file, folder) for file in (proc / "fd").iterdir()):
                        entries = os.fsdecode((proc / "environ").read_bytes()).split("\0")
                        return cls(proc, dict(entry.partition("=")[::2] for entry in entries))
        return cls()

    def engine(self) -> Api:
        return Api(self.environment.get("DOCKER_HOST") or USUAL_HOST)


def _lock_holders(inode: int) -> Iterator[Path]:
    """The kernel's list has other numbers for the devices of btrfs and overlayfs than `stat` has."""
    for line in Path("/proc/locks").read_text().splitlines():
        *_, pid, file, _, _ = line.split()
        if file.endswith(f":{inode}"):
            yield Path("/proc", pid)


def _is_same(file: Path, folder: Path) -> bool:
    with suppress(OSError):  # It has just been closed.
        return file.samefile(folder)
    return False
