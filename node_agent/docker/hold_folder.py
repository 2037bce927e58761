"""The folder of the hold file. Any user of a container can write there, and it is empty at each start.

It is a tmpfs. Before 1.1.8, runc gives a tmpfs the mode of its mount point if that exists, as it does from
the second start on, and then only root could hold. So there the mount point is made ahead, with our mode.
Docker writes nothing into a read-only container, so that gets a volume on a tmpfs, which runc leaves alone.
"""

import contextlib
import tarfile
from collections.abc import Mapping

from fogorch.spec.stack import MountKind, Service
from node_agent.docker.client import Client, RefusedError
from node_agent.docker.features import Features
from node_agent.docker.options import Json
from node_agent.docker.sharing import volume_lenders
from node_agent.runtime.hold_file import HOLD_FILE, HOLD_FOLDER

_MODE = 0o1777
_OPTIONS = f"mode={_MODE:o},size=64k"
_ON_TMPFS = {
    "NoCopy": True,
    "DriverConfig": {"Name": "local", "Options": {"type": "tmpfs", "device": "tmpfs", "o": _OPTIONS}},
}


def with_hold_folder(host: Json, service: Service, lenders: Mapping[str, Json], features: Features) -> Json:
    """Adds it to a container's `HostConfig`."""
    if _is_covered(host, service, lenders):
        return host
    if features.resets_tmpfs_modes and host.get("ReadonlyRootfs") and not features.podman:
        volume = {"Type": "volume", "Target": HOLD_FOLDER, "VolumeOptions": _ON_TMPFS}
        return host | {"Mounts": [*host["Mounts"], volume]}
    return host | {"Tmpfs": host.get("Tmpfs", {}) | {HOLD_FOLDER: _OPTIONS}}


def make_mount_point(api: Client, container_id: str, host: Json) -> None:
    """For a new container with that `HostConfig`. If the engine refuses, the start will tell the cause.

    In a tmpfs at /run, which Podman gives to each read-only container, the mount point is new at each start.
    """
    is_lasting = not (host.get("ReadonlyRootfs") or "/run" in _tmpfs_targets(host))
    if api.features.resets_tmpfs_modes and _has_ours(host) and is_lasting:
        folder = tarfile.TarInfo(HOLD_FOLDER.lstrip("/"))
        folder.type, folder.mode = tarfile.DIRTYPE, _MODE
        archive = folder.tobuf() + bytes(2 * tarfile.BLOCKSIZE)
        with contextlib.suppress(RefusedError):
            api.ask("PUT", f"containers/{container_id}/archive", {"path": "/"}, archive).read()


def _is_covered(host: Json, service: Service, lenders: Mapping[str, Json]) -> bool:
    """Whether the file mounts something in its place, or around it where no mount point may be made."""
    volumes = {each.target for each in service.mounts if each.kind is MountKind.VOLUME and not each.read_only}
    targets = service.targets - ({"/run"} & (volumes | _tmpfs_targets(host)))
    for lender in (lenders[name] for name, _ in volume_lenders(service)):
        lent = {mount["Destination"] for mount in lender["Mounts"]}
        targets |= lent - {HOLD_FOLDER} if _has_ours(lender["HostConfig"]) else lent
    return any(HOLD_FILE.is_relative_to(target.replace("/var/run", "/run")) for target in targets)


def _has_ours(host: Json) -> bool:
    is_volume = any(mount.get("VolumeOptions") == _ON_TMPFS for mount in host.get("Mounts") or ())
    return is_volume or (host.get("Tmpfs") or {}).get(HOLD_FOLDER) == _OPTIONS


def _tmpfs_targets(host: Json) -> set[str]:
    """The writable ones."""
    short = (path for path, options in host.get("Tmpfs", {}).items() if "ro" not in options.split(","))
    return {*short, *(m["Target"] for m in host["Mounts"] if m["Type"] == "tmpfs" and not m["ReadOnly"])}
