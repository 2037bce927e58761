"""Recalls the services that a change has removed, for as long as they may take to stop.

Until then they keep their names, and they stop in the reverse of the order in which they started.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from fogorch.records.requests import Request
from fogorch.records.tasks import FINAL, State, Task
from fogorch.security.signing import Verified
from fogorch.spec.stack import Service, Stack
from node_agent.clock import Clock
from node_agent.settings import Timing
from node_agent.store.instances import Instances

_GONE = (*FINAL, State.STOPPED, State.UNKNOWN)


class _Former(NamedTuple):
    stack: Stack
    until: float


@dataclass(eq=False, repr=False)
class RemovedServices:
    _timing: Timing
    _clock: Clock
    _instances: Instances

    def __post_init__(self) -> None:
        self._former: dict[str, _Former] = {}

    def stack_with(self, name: str, *services: str) -> Stack:
        """Returns the current stack, or the previous one if only that has these services."""
        present, former = self._instances[name].stack, self._former.get(name)
        is_present = not former or all(service in present.services for service in services)
        return former.stack if former and not is_present else present

    def patience_s(self, name: str) -> float:
        """How long a service waits for its dependants to stop."""
        former = self._former.get(name)
        return self._patience_for(former.stack if former else self._instances[name].stack)

    def is_retired(self, name: str, service: str) -> bool:
        """Whether no copy of it is wanted anywhere."""
        group = self._instances[name].stack.group_of(service)
        return not group or not group.replicas

    def service(self, name: str, service: str) -> Service | None:
        return self.stack_with(name, service).services.get(service)

    def holds_up(self, task: Task, service: str) -> bool:
        """Whether one of the task's services is retired, has yet to stop, and needs `service` until then."""
        group = self._instances[task.stack].stack.group(task.group)
        if group and group.replicas and not task.stopping:  # It waits for its turn in an update.
            return False
        running = (status.service for status in task.services if status.state not in _GONE)
        leaving = (name for name in running if self.is_retired(task.stack, name))
        dependants = filter(None, (self.service(task.stack, name) for name in leaving))
        return any(each.service == service for dependant in dependants for each in dependant.depends_on)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        now, name = self._clock.now(), new.record.stack.name
        for expired in list(takewhile(lambda stack: self._former[stack].until <= now, self._former)):
            del self._former[expired]
        if old and len(old.record.stack.services) > 1:
            stack = old.record.stack
            if stack.services.keys() - new.record.stack.services.keys():
                self._former.pop(name, None)
                self._former[name] = _Former(stack, now + self._patience_for(stack))

    def _patience_for(self, stack: Stack) -> float:
        grace_s: float = sum(service.option("stop_grace_period", 0) for service in stack.services.values())
        return self._timing.absence_s + grace_s
