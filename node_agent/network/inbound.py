"""The called side: it connects a stream to a healthy container, and lets streams end before that stops."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from fogorch.errors import DeniedError, NotFoundError
from fogorch.rpc.pipes import Dial, Pipe
from fogorch.security.handshake import Hello
from node_agent.clock import Clock, sleep
from node_agent.network import names
from node_agent.network.encrypted import CalleeEnd, purpose_of
from node_agent.network.outbound import Outbound
from node_agent.network.sockets import LOCAL, Sockets
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import Container, ContainerKey, Health
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.task_table.removed_services import RemovedServices
from node_agent.zones.handshakes import Handshakes

_DRAIN_S = 5.0
_POLL_S = 0.02


@dataclass(eq=False, repr=False)
class Inbound:
    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _instances: Instances
    _engine: Engine
    _sockets: Sockets
    _outbound: Outbound
    _handshakes: Handshakes
    _removed: RemovedServices

    def __post_init__(self) -> None:
        self._open = Counter[ContainerKey]()
        self._drained: dict[ContainerKey, int] = {}
        """For each container that is being drained, the pid that takes no more connections."""

    async def answer(self, dial: Dial, hello: Hello | None, *, is_for_zone: bool) -> Pipe:
        ends = (dial.source, dial.service)
        is_known = dial.stack in self._instances
        if not is_known or not any(names.names_of(self._removed.stack_with(dial.stack, *ends), *ends)):
            raise DeniedError(f"{dial.source[:63]} shares no network with a service {dial.service[:63]}")
        if is_for_zone:
            return await self._outbound.connect(dial, may_leave_zone=False, hello=hello)
        if not hello:
            return await self._connect_replica(dial)
        _, answer, keys = self._handshakes.answer(hello, purpose_of(dial))
        return CalleeEnd(await self._connect_replica(dial), answer, keys)

    async def drain(self, key: ContainerKey) -> None:
        clock, containers = self._clock, self._engine.survey.containers
        self._drained = {other: pid for other, pid in self._drained.items() if other in containers}
        self._open += Counter()  # This drops the keys that have none.
        if key in containers:
            self._drained[key], until = containers[key].pid, clock.now() + _DRAIN_S
            while self._open[key] > 0 and clock.now() < until:
                await sleep(_POLL_S)

    async def _connect_replica(self, dial: Dial) -> Pipe:
        containers = self._engine.survey.containers
        replicas = (key for key in containers if key[:2] == (dial.stack, dial.service))
        ready = [key for key in replicas if self._serves(key, containers[key], dial.port)]
        if not ready:
            raise NotFoundError(f"{self._me} has no healthy {dial.service}")
        key = min(ready, key=lambda key: (self._open[key], self._rng.random()))
        self._open[key] += 1
        try:
            pipe = await self._connect(_endpoints_of(containers[key], dial.port), dial.service)
        except BaseException:
            self._open[key] -= 1
            raise
        return _Counted(pipe, lambda: self._open.subtract([key]))

    async def _connect(self, endpoints: list[tuple[str, int]], service: str) -> Pipe:
        """A service may listen on only one of its networks, and a macvlan network never answers its host."""
        failure = NotFoundError(f"{service} on {self._me} does not answer")
        for address, port in endpoints:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timing.call_timeout_s / len(endpoints)):
                        return await self._sockets.connect(address, port)
            except NotFoundError as refusal:
                failure = refusal
        raise failure

    def _serves(self, key: ContainerKey, container: Container, port: int) -> bool:
        is_healthy = container.running and not container.paused and container.health in (None, Health.HEALTHY)
        return is_healthy and self._drained.get(key) != container.pid and bool(_endpoints_of(container, port))


def _endpoints_of(container: Container, port: int) -> list[tuple[str, int]]:
    """Without an address that the node can dial, only a published port leads in."""
    if container.addresses:
        return [(address, port) for address in container.addresses]
    published = (each for each in container.ports if (each.target, each.protocol) == (port, "tcp"))
    return [(LOCAL if each.host_ip in ("", "::") else each.host_ip, each.published) for each in published]


class _Counted:
    """A pipe that calls `on_close` once, when it is closed."""

    def __init__(self, pipe: Pipe, on_close: Callable[[], None]) -> None:
        self.send, self.receive = pipe.send, pipe.receive
        self._closers = [pipe.close, on_close]

    def close(self) -> None:
        while self._closers:
            self._closers.pop()()
