"""Hands a launch's accelerators to its container, in the way that the engine takes. Nothing here does I/O."""

from typing import NamedTuple

from fogorch.errors import EngineError
from fogorch.spec.accelerators import NVIDIA_CDI_NAME, Accelerator
from node_agent.docker.features import Features
from node_agent.docker.options import Json, device_file
from node_agent.runtime.interface import Launch

_TEGRA = "tegra"


class DeviceSettings(NamedTuple):
    """The container's `HostConfig` with its accelerators, and the variables that they need."""

    host: Json
    environment: dict[str, str]


def attach_accelerators(launch: Launch, host: Json, features: Features) -> DeviceSettings:
    """`host` has what the service's own `devices` and `runtime` ask for."""
    given = [device for devices in launch.devices for device in devices]
    names = [name for request in host.get("DeviceRequests", ()) for name in request["DeviceIDs"]]
    if any(map(_is_nvidia, given)):
        # Those that it has been given stand for the ones that it named.
        names = [name for name in names if not NVIDIA_CDI_NAME.fullmatch(name)]
    requests: dict[str, Json] = {}
    extra, environment = {}, {}
    for demand, devices in zip(launch.service.accelerators, launch.devices, strict=False):
        for device in (device for device in devices if not device.paths):
            is_tegra = _is_nvidia(device) and device.id == _TEGRA
            if is_tegra and features.has_nvidia_runtime:
                extra, environment = {"Runtime": "nvidia"}, {"NVIDIA_VISIBLE_DEVICES": "all"}
            elif _is_nvidia(device) and features.has_cdi and (is_tegra or not features.has_nvidia_hook):
                names.append(f"nvidia.com/gpu={_cdi_name(device)}")
            elif is_tegra or features.podman:
                raise EngineError(f"it cannot be given {device.name or device.id}: {gpu_remedy(features)}")
            else:
                # One request for each driver: of several, only the last one's devices would be seen.
                request = requests.setdefault(
                    device.driver, {"Driver": device.driver, "DeviceIDs": [], "Capabilities": [[]]}
                )
                request["DeviceIDs"].append(device.id)
                wanted = {*request["Capabilities"][0], *(demand.capabilities or [device.type])}
                request["Capabilities"] = [sorted(wanted)]
    files = map(device_file, sorted({path for device in given for path in device.paths}))
    by_name = [{"Driver": "cdi", "DeviceIDs": names}] if names else []
    host = extra | host | {"Devices": [*host.get("Devices", ()), *files]}
    return DeviceSettings(host | {"DeviceRequests": [*by_name, *requests.values()]}, environment)


def can_attach(device: Accelerator, features: Features) -> bool:
    if not _is_nvidia(device):
        return bool(device.paths) or not features.podman
    return features.has_cdi or (
        features.has_nvidia_runtime if device.id == _TEGRA else features.has_nvidia_hook
    )


def gpu_remedy(features: Features) -> str:
    if features.podman:
        return "use Podman 5.4 or later, and run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
    return "install NVIDIA's container toolkit, run `nvidia-ctk runtime configure`, and restart Docker"


def _is_nvidia(device: Accelerator) -> bool:
    return device.driver == "nvidia" and not device.paths


def _cdi_name(device: Accelerator) -> str:
    """Only later toolkits also name a whole GPU by its UUID, or a Jetson's by a number."""
    if device.id == _TEGRA:
        return "all"
    return str(device.index) if device.id.startswith("GPU-") else device.id
