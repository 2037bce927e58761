"""What users do to a stack."""

from dataclasses import dataclass

from benchmarks.differential_files import File


@dataclass(frozen=True)
class Up:
    file: File
    allow_empty: bool = False


@dataclass(frozen=True)
class Down:
    volumes: bool = False


@dataclass(frozen=True)
class Scale:
    service: str
    replicas: int


@dataclass(frozen=True)
class Restart:
    services: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reboot:
    only_engine: bool = False


@dataclass(frozen=True)
class Docker:
    """One of Docker's own commands, or `crash`, for the service's last replica."""

    command: str
    service: str


@dataclass(frozen=True)
class Prune:
    kinds: tuple[str, ...]


Step = Up | Down | Scale | Restart | Reboot | Docker | Prune


def describe(step: Step, last: File) -> str:
    """Of a file, only what differs from the last."""
    if not isinstance(step, Up):
        return repr(step)
    old, new = ({**vars(file), **file.services, "services": None} for file in (last, step.file))
    changes = (f"{key}: {new.get(key, 'removed')}" for key in old | new if old.get(key) != new.get(key))
    return "\n       ".join(["Up(allow_empty=True)" if step.allow_empty else "Up()", *changes])
