"""Checks for what the engine cannot do, as it is set up."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fogorch.errors import EngineError
from fogorch.spec.accelerators import Accelerator
from node_agent.docker.features import Features
from node_agent.docker.gpus import can_attach, gpu_remedy
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.findings import Finding, Level


def check_engine(agent: AgentProcess, devices: Iterable[Accelerator]) -> Iterator[Finding]:
    try:
        features = agent.engine().attempt("ask", lambda api: api.features)
    except EngineError:
        return  # Another check says that it does not answer.
    yield from judge_engine(features, devices, has_systemd=Path("/run/systemd/system").exists())


def judge_engine(
    features: Features, devices: Iterable[Accelerator], *, has_systemd: bool
) -> Iterator[Finding]:
    def warning(text: str, remedy: str) -> Finding:
        return Finding("engine", Level.WARNING, text, remedy)

    if features.platform:
        yield Finding("engine", Level.OK, f"it runs images for {features.platform}")
    if features.is_rootless:
        yield warning(
            "the engine is rootless, so containers here cannot call services on other nodes, "
            "and other nodes reach only the ports that they publish",
            "run the engine as root, or keep each stack that runs here on this node",
        )
        if features.cgroup_version == 1:
            text = "a rootless engine ignores limits and reservations on cgroup v1"
            yield warning(text, "boot with `systemd.unified_cgroup_hierarchy=1`")
    elif features.podman:
        yield warning(
            "with Podman, a service that is on only internal or macvlan networks cannot call other groups",
            "put such a service on an ordinary network too, or use Docker",
        )
    if features.podman and not has_systemd:
        text = "without systemd Podman runs no health checks, so a service that has one never gets ready"
        yield warning(text, "use Docker on this machine")
    for device in devices:
        if not can_attach(device, features):
            yield warning(
                f"the engine cannot give {device.name or device.id} to a container", gpu_remedy(features)
            )
