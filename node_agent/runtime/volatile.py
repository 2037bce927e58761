"""What a runtime keeps in memory alone: its containers' secrets, and its watchdogs' sockets."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from fogorch.errors import EngineError
from fogorch.spec.stack import Mount, MountKind
from node_agent.runtime.interface import ContainerKey, Launch

MEMORY = Path("/dev/shm")


def volatile_path(folder: Path, key: ContainerKey, suffix: str) -> Path:
    """The path is the same for each agent with that data folder, and short enough for a socket."""
    name = hashlib.sha256(repr((str(folder.resolve()), *key)).encode()).hexdigest()[:24]
    return (MEMORY if MEMORY.is_dir() else Path("/tmp")) / f"fogorch-{name}.{suffix}"


class Secrets:
    """The secret files of one container. Its methods block."""

    def __init__(self, folder: Path, key: ContainerKey) -> None:
        self._folder = volatile_path(folder, key, "secrets")

    def path_of(self, mount: Mount) -> Path:
        return self._folder / hashlib.sha256(mount.target.encode()).hexdigest()[:16]

    def write(self, launch: Launch) -> None:
        mounts = [mount for mount in launch.service.mounts if mount.kind is MountKind.SECRET]
        if not mounts:
            return
        self.remove()
        self._folder.mkdir(mode=0o700)  # Fails if another user has taken the name.
        for mount in mounts:
            if mount.blob not in launch.blobs:
                raise EngineError(f"the secret {mount.source} is missing")
            path, mode = self.path_of(mount), _number(mount, "mode", 0o444) & 0o777
            path.write_bytes(launch.blobs[mount.blob])
            try:
                os.chown(path, _number(mount, "uid", 0), _number(mount, "gid", 0))
            except PermissionError:
                mode |= 0o444  # Only root can give it to the container's user.
            path.chmod(mode)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder)


def _number(mount: Mount, option: str, default: int) -> int:
    """Compose has ids as text."""
    return int(mount.options.get(option, "").strip('"') or default)
