"""What is measured, and one measurement of it all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fogorch.spec.usage import Usage


class Subject(NamedTuple):
    """The host, or a container in one revision. Another image or command starts its history afresh."""

    stack: str = ""
    service: str = ""
    replica: int = 0
    revision: str = ""

    def __str__(self) -> str:
        return f"{self.stack}/{self.service}/{self.replica}" if self.stack else "the host"

    @property
    def key(self) -> str:
        return f"{self}@{self.revision}" if self.stack else self.service or "host"


HOST = Subject()
OUTSIDE = Subject(service="outside")
"""All that runs on the host beside fogorch's containers. Only its memory is known."""


class RunningContainer(NamedTuple):
    """A plain process has no `id`. `disk_bytes` is the runtime's count."""

    name: str
    pid: int
    id: str = ""
    disk_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    host: Usage = field(default_factory=dict)
    containers: Mapping[Subject, Usage] = field(default_factory=dict)
    throttled: Mapping[Subject, float] = field(default_factory=dict)
    """The share of the time in which each container ran into its CPU limit."""
    memory_pressure: float = 0.0
    """The share of the time in which some work had to wait for the host's memory."""
    oom_killed: tuple[Subject, ...] = ()
    """Those that have lost a process to the host's shortage since the last sample. Some may still run."""

    @property
    def outside_bytes(self) -> float:
        inside = sum([usage.get("memory", 0) for usage in self.containers.values()])
        return max(0, self.host.get("memory", 0) - inside)

    @property
    def subjects(self) -> dict[Subject, Usage]:
        return {HOST: self.host, **self.containers}
