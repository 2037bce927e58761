"""Small stacks for simulations, without a Compose file."""

import asyncio

from fogorch.client import ComposeFile
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, Mount, MountKind, OnLoss, Port, Service, Stack, Volume
from node_agent.runtime.interface import Health, Launch
from sim.engine import SimEngine

MIB = 2**20
FAILS_AFTER_S = 0.4


def group_of_one(
    service: str,
    *,
    replicas: int = 1,
    image: str = "app:1",
    cpu_millis: int = 0,
    memory_mib: int = 0,
    port: int = 0,
    has_data: bool = False,
    everywhere: bool = False,
    is_fenced: bool = False,
) -> Group:
    """With `has_data` it gets a volume named after it, and so the policy `wait`."""
    member = Service(
        service,
        image,
        ports=(Port(80, port),) if port else (),
        mounts=(Mount(MountKind.VOLUME, service, "/data"),) if has_data else (),
        reservations=Resources(cpu_millis, memory_mib * MIB),
    )
    on_loss, volumes = (OnLoss.WAIT, (Volume(service),)) if has_data else (OnLoss.REPLACE, ())
    return Group(
        service, (member,), replicas, everywhere, OnLoss.FENCE if is_fenced else on_loss, volumes=volumes
    )


def compose_of(name: str, *groups: Group) -> ComposeFile:
    return ComposeFile(Stack(name, groups), warnings=(), resolved={})


def run_image(engine: SimEngine, launch: Launch) -> None:
    """An engine's `behaviour`, in which the images `crashes` and `sickens` do so, whatever their tags."""
    key, pid = launch.key, engine.containers[launch.key].pid

    def fail() -> None:
        if key not in engine.containers or engine.containers[key].pid != pid:
            return
        if launch.service.image.startswith("crashes:"):
            engine.exit(key, 3)
        elif launch.service.image.startswith("sickens:"):
            engine.set_health(key, Health.UNHEALTHY)

    asyncio.get_running_loop().call_later(FAILS_AFTER_S, fail)
