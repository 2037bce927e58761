"""A simulated machine's container engine: in memory, and as strict as Docker about what it refuses."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count

from fogorch.core.errors import EngineError
from fogorch.core.stack import MountKind, Port, Service
from node_agent.execute.docker.images import image_name, is_among
from node_agent.execute.runtime import Container, ContainerKey, Launch, Survey

_FIRST_PICKED_PORT = 32768


class SimEngine:
    """Its own runtime. It outlives the agents that use it, and its containers run until told otherwise.

    `on_change` is told of every change of state. Each delay is drawn from its range.
    """

    kind = "docker"
    start_delay_s = (0.02, 0.2)
    stop_delay_s = (0.01, 0.1)
    pull_delay_s = (0.05, 0.5)

    def __init__(self, rng: random.Random) -> None:
        self.containers: dict[ContainerKey, Container] = {}
        self.launches: dict[ContainerKey, Launch] = {}
        self.starts: Counter[ContainerKey] = Counter()
        self.volumes: set[str] = set()
        self.images: set[str] = set()
        self.unpullable: set[str] = set()
        self.foreign_names: set[str] = set()
        self.foreign_ports: list[Port] = []
        self.halted = False
        self._rng = rng
        self.on_change: list[Callable[[], None]] = []
        self._halts = 0
        self._watchers: dict[asyncio.Event, Callable[[], None]] = {}

    def exit(self, key: ContainerKey, code: int, *, oom_killed: bool = False) -> None:
        """Ends the key's container, if it runs."""
        if self._end(key, code):
            self.containers[key] = replace(self.containers[key], oom_killed=oom_killed)
            self._changed()

    def halt(self) -> None:
        """Takes the engine down, and its containers with it, until `resume`."""
        self.halted = True
        self._halts += 1
        for key in self.containers:
            self._end(key, 255)
        while self._watchers:
            self._watchers.popitem()[0].set()
        self._changed()

    def resume(self) -> None:
        self.halted = False
        self._changed()

    def objection(self, service: Service) -> str | None:
        return None if service.image else f"{service.name} has no image"

    def has_image(self, survey: Survey, image: str) -> bool:
        return is_among(image, survey.images)

    async def survey(self) -> Survey:
        self._check_up()
        return Survey(
            dict(self.containers),
            frozenset(self.foreign_names),
            tuple(self.foreign_ports),
            frozenset(self.images),
            frozenset(self.volumes),
        )

    async def watch(self, changed: Callable[[], None]) -> None:
        self._check_up()
        ended = asyncio.Event()
        self._watchers[ended] = changed
        try:
            changed()
            await ended.wait()
        finally:
            self._watchers.pop(ended, None)
        raise EngineError("the engine went away")

    async def pull(self, image: str, progress: Callable[[str], None]) -> None:
        await self._take(self.pull_delay_s)
        if image_name(image) in map(image_name, self.unpullable):
            raise EngineError(f"cannot pull {image}: manifest unknown")
        progress("downloaded")
        self.images.add(image_name(image))
        self._changed()

    async def create_volume(self, name: str) -> None:
        self._check_up()
        self.volumes.add(name)
        self._changed()

    async def start(self, launch: Launch) -> Container:
        await self._take(self.start_delay_s)
        key = launch.key
        if key not in self.containers:
            self._create(launch)
        if not self.containers[key].running:
            ports = self._bind(self.launches[key])
            self.starts[key] += 1
            pid = self.starts.total()
            self.containers[key] = replace(
                self.containers[key], running=True, exit_code=None, pid=pid, ports=ports
            )
            self._changed()
        return self.containers[key]

    async def stop(self, key: ContainerKey) -> None:
        await self._take(self.stop_delay_s)
        self.exit(key, 0)

    async def remove(self, key: ContainerKey, *, for_update: bool = False) -> None:
        await self._take(self.stop_delay_s)
        if self.containers.pop(key, None):
            del self.launches[key]
            self._changed()

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        self._check_up()
        return dict.fromkeys(self.containers, 0)

    async def close(self) -> None:
        """Holds nothing for its user, and stays usable for the next."""

    def _create(self, launch: Launch) -> None:
        problem = f"cannot start {launch.name}"
        for mount in launch.service.mounts:
            if mount.kind is MountKind.VOLUME and mount.source not in self.volumes:
                raise EngineError(f"{problem}: no such volume: {mount.source}")
        if not is_among(launch.service.image, self.images):
            raise EngineError(f"{problem}: no such image: {launch.service.image}")
        if launch.name in self.foreign_names or any(c.name == launch.name for c in self.containers.values()):
            raise EngineError(f"{problem}: the name is already in use")
        self.launches[launch.key] = launch
        self.containers[launch.key] = Container(launch.revision, launch.name, running=False)
        self._changed()

    def _bind(self, launch: Launch) -> tuple[Port, ...]:
        if not launch.service.ports:
            return ()
        taken = [*self.foreign_ports, *(port for c in self.containers.values() for port in c.ports)]
        others = len(taken)
        for port in launch.service.ports:
            if not port.published:
                numbers = {other.published for other in taken}
                port = replace(port, published=next(n for n in count(_FIRST_PICKED_PORT) if n not in numbers))
            if any(map(port.clashes_with, taken)):
                raise EngineError(f"cannot start {launch.name}: port {port.published} is already allocated")
            taken.append(port)
        return tuple(taken[others:])

    def _end(self, key: ContainerKey, code: int) -> bool:
        container = self.containers.get(key)
        if not container or not container.running:
            return False
        self.containers[key] = replace(container, running=False, exit_code=code, pid=0, ports=())
        return True

    async def _take(self, delay_s: tuple[float, float]) -> None:
        self._check_up()
        halts = self._halts
        await asyncio.sleep(self._rng.uniform(*delay_s))
        if self._halts != halts:
            raise EngineError("the engine went away")

    def _check_up(self) -> None:
        if self.halted:
            raise EngineError("the engine is not running")

    def _changed(self) -> None:
        for changed in [*self.on_change, *self._watchers.values()]:
            changed()
