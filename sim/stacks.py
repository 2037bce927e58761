"""Small stacks for simulations, without a Compose file."""

from fogorch.client import ComposeFile
from fogorch.core.resources import Resources
from fogorch.core.stack import Group, Mount, MountKind, OnLoss, Port, Service, Stack, Volume

MIB = 2**20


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
