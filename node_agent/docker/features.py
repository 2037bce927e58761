"""The ways in which one engine differs from another, read from what it says of itself."""

import re
import shutil
from dataclasses import dataclass, field

from fogorch.spec.platforms import Platform
from node_agent.docker.options import Json
from node_agent.docker.registry_settings import RegistrySettings

Version = tuple[int, ...]

NEWEST_API = (1, 51)
"""Later ones drop fields that are read here, such as those of `system/df`."""
DOCKER_25 = (1, 44)
DOCKER_26 = (1, 45)
_PODMAN_WITH_CDI = (5, 4)
_RUNC_WITH_TMPFS_MODES = (1, 1, 8)


@dataclass(frozen=True, slots=True)
class Features:
    """`api` is the version of the API that we use with the engine. `podman` is empty unless it is Podman."""

    api: Version = NEWEST_API
    podman: Version = ()
    platform: Platform | None = None
    cgroup_version: int = 1
    is_rootless: bool = False
    has_containerd_store: bool = False
    has_cdi: bool = False
    has_nvidia_runtime: bool = False
    has_nvidia_hook: bool = False
    resets_tmpfs_modes: bool = False
    registries: RegistrySettings = field(default_factory=RegistrySettings)


def api_version(version: Json) -> Version:
    """Chooses the version of the API to use, given the engine's answer to `version`."""
    oldest, newest = (_numbers(version.get(key, "")) for key in ("MinAPIVersion", "ApiVersion"))
    return max(oldest, min(newest, NEWEST_API))


def is_podman(version: Json) -> bool:
    return any(component["Name"] == "Podman Engine" for component in version.get("Components") or ())


def docker_features(version: Json, info: Json) -> Features:
    return Features(
        api=api_version(version),
        platform=_platform(version, info.get("Architecture", "")),
        cgroup_version=int(info.get("CgroupVersion") or 1),
        is_rootless="name=rootless" in (info.get("SecurityOptions") or ()),
        has_containerd_store=["driver-type", "io.containerd.snapshotter.v1"]
        in (info.get("DriverStatus") or ()),
        has_cdi=bool(info.get("CDISpecDirs")),
        has_nvidia_runtime="nvidia" in (info.get("Runtimes") or ()),
        has_nvidia_hook=bool(shutil.which("nvidia-container-runtime-hook")),
        resets_tmpfs_modes=_has_old_runc(version),
        registries=RegistrySettings.of_docker(info),
    )


def podman_features(version: Json, info: Json, machine: str) -> Features:
    """`info` is Podman's `libpod/info`. `machine` comes from `uname`, since Podman does not tell it."""
    release = _numbers(version["Version"])
    return Features(
        api=api_version(version),
        podman=release,
        platform=_platform(version, machine),
        cgroup_version=int(info["host"]["cgroupVersion"].removeprefix("v")),
        is_rootless=info["host"]["security"]["rootless"],
        has_cdi=release >= _PODMAN_WITH_CDI,
        resets_tmpfs_modes=_has_old_runc(version),
        registries=RegistrySettings.of_podman(info),
    )


def _platform(version: Json, machine: str) -> Platform | None:
    """An engine names its own architecture, but no variant. A 32-bit one on a 64-bit kernel runs v7."""
    if not (arch := version.get("Arch")):
        return None
    older = re.match("arm(v[56])", machine)
    return Platform(version["Os"], arch, "" if arch != "arm" else older[1] if older else "v7")


def _has_old_runc(version: Json) -> bool:
    runtimes = (each for each in version.get("Components") or () if "runc" in each["Name"])
    return any(_numbers(runc["Version"], 3) < _RUNC_WITH_TMPFS_MODES for runc in runtimes)


def _numbers(version: str, count: int = 2) -> Version:
    return tuple(map(int, re.findall("[0-9]+", version)[:count]))
