"""A simulated machine's container engine: in memory, and as strict as Docker about what it refuses."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from types import MappingProxyType
from typing import Any

from fogorch.errors import EngineError
from fogorch.spec.platforms import Platform
from fogorch.spec.stack import MountKind, Options, Pin, Port, Service
from node_agent.docker.compatibility import why_unsupported
from node_agent.docker.features import Features
from node_agent.docker.sharing import lenders_of, namespace_lenders
from node_agent.runtime.image_names import image_name, is_among
from node_agent.runtime.interface import (
    LAST_CALL_S,
    MIN_LEASE_S,
    ComposeContainer,
    Container,
    ContainerKey,
    Ending,
    Execution,
    Health,
    Launch,
    Output,
    Survey,
)
from sim.contents import BundleLocation, EchoExecution, SimFiles, SimLog

_FIRST_PICKED_PORT = 32768
_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_KILLED = 137


class SimEngine:
    """It is both the engine and the `Runtime`. It outlives agents, and its containers run until stopped.

    `on_change` is told of every change of state. Each delay is drawn from its range. To save memory, a
    field that few engines need is an empty class attribute until it is set, or is made at its first use.
    """

    kind = "docker"
    start_delay_s = (0.02, 0.2)
    stop_delay_s = (0.01, 0.1)
    pull_delay_s = (0.05, 0.5)
    healthy_after_s: float | None = 1.0
    """With None, a container with a health check is left starting."""
    registry: Mapping[str, Pin] = _NOTHING
    """What `resolve` knows. Other images can be pulled all the same."""
    credentials: Mapping[str, bytes] = _NOTHING
    """The login for each image that needs one."""
    declared: Mapping[str, tuple[str, ...]] = _NOTHING
    """The volumes of those images that declare some."""
    platform: Platform | None = None
    image_platforms: Mapping[str, str] = _NOTHING
    """The platform of each image that is here for one platform alone."""
    has_registry = True
    """Whether it can learn anything of an image that it lacks, short of pulling it."""
    paths: frozenset[str] = frozenset()
    """The paths that exist on the node. A start makes the ones that it mounts."""
    absent_devices: Collection[str] = ()
    of_compose: tuple[ComposeContainer, ...] = ()
    features = Features()
    first_pid = 1
    behaviour: Callable[[Launch], None] | None = None
    """Called after each start."""
    pull_failed_at: Mapping[str, float] = _NOTHING
    """By the image's name in `unpullable`."""
    _thawed: asyncio.Event | None = None
    _volume_stacks: Mapping[str, str] = _NOTHING
    _holding: frozenset[int] = frozenset()
    _builds: Mapping[str, str] = _NOTHING
    _leases: Mapping[ContainerKey, float] = _NOTHING
    _logs: Mapping[ContainerKey, SimLog] = _NOTHING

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

    @cached_property
    def files(self) -> SimFiles:
        return SimFiles()

    @property
    def hosts(self) -> dict[ContainerKey, Mapping[str, str]]:
        return {key: launch.hosts for key, launch in self.launches.items()}

    @property
    def frozen(self) -> bool:
        return self._thawed is not None

    def set_health(self, key: ContainerKey, health: Health) -> None:
        """Sets the health of the key's container, if it runs."""
        if self._runs(key):
            self.containers[key] = replace(self.containers[key], health=health)
            self._changed()

    def hold(self, key: ContainerKey, *, is_held: bool = True) -> None:
        """Creates or deletes the hold file of the key's container. It goes when that stops."""
        pid = {self.containers[key].pid}
        self._holding = self._holding | pid if is_held else self._holding - pid

    def say(self, key: ContainerKey, line: bytes, *, is_error: bool = False) -> None:
        """Adds to the key's log."""
        self._log(key).add(Output(line, is_error))

    def exit(
        self,
        key: ContainerKey,
        code: int,
        *,
        oom_killed: bool = False,
        has_hit_limit: bool = False,
        ending: Ending = Ending.OWN,
    ) -> None:
        """Ends the key's container, if it runs."""
        if self._end(key, code):
            self.containers[key] = replace(
                self.containers[key], oom_killed=oom_killed, has_hit_limit=has_hit_limit, ending=ending
            )
            self._changed()

    def start_by_hand(self, key: ContainerKey) -> None:
        self._run(self.launches[key])

    def rebuild(self, image: str) -> None:
        """From now on the name stands for another image."""
        name = image_name(image)
        self.images.add(name)
        self._builds = {**self._builds, name: f"{self._builds.get(name, name)}+"}
        self._changed()

    def halt(self, code: int = 255) -> None:
        """Takes the engine down, and its containers with it, until `resume`."""
        self.halted = True
        self._halts += 1
        self._thaw()
        for key in self.containers:
            self._end(key, code)
        while self._watchers:
            self._watchers.popitem()[0].set()
        self._changed()

    def freeze(self) -> None:
        """As SIGSTOP does to dockerd: its containers run on, and every call hangs until `resume`."""
        self._thawed = self._thawed or asyncio.Event()

    def resume(self) -> None:
        self.halted = False
        self._thaw()
        self._changed()

    async def ping(self) -> None:
        await self._answer()

    def objection(self, service: Service) -> str | None:
        return why_unsupported(service, lambda path: path not in self.absent_devices, self.features)

    def has_image(self, survey: Survey, image: str) -> bool:
        return is_among(image, survey.images)

    async def has_platform(self, image: str, platform: str) -> bool:
        return self.image_platforms.get(image_name(image), platform) == platform

    async def survey(self, *, anew: bool = False) -> Survey:
        await self._answer()
        return Survey(
            dict(self.containers),
            frozenset(self.foreign_names),
            tuple(self.foreign_ports),
            {name: self._builds.get(name, name) for name in self.images},
            frozenset(self.volumes),
            str(self._halts),
            self.platform,
            self.of_compose,
        )

    async def watch(self, changed: Callable[[], None]) -> None:
        await self._answer()
        ended = asyncio.Event()
        self._watchers[ended] = changed
        try:
            changed()
            await ended.wait()
        finally:
            self._watchers.pop(ended, None)
        raise EngineError("the engine went away")

    async def resolve(self, image: str, credentials: bytes = b"") -> Pin | None:
        await self._answer()
        self._log_in(f"look up {image}", image, credentials)
        return next((pin for name, pin in self.registry.items() if _is_same(name, image)), None)

    async def declared_volumes(
        self, image: str, credentials: bytes = b"", *, is_local: bool = False
    ) -> tuple[str, ...] | None:
        await self._answer()
        is_known = is_among(image, self.images) or (self.has_registry and not is_local)
        return self._declared(image) if is_known else None

    async def image_volumes(self, launch: Launch) -> list[str]:
        await self._answer()
        return self._image_volumes(launch)

    def image_volume_name(self, key: ContainerKey, path: str) -> str:
        return f"{key}:{path}"

    async def pull(
        self, image: str, progress: Callable[[str], None], credentials: bytes = b"", platform: str = ""
    ) -> None:
        await self._take(self.pull_delay_s)
        self._log_in(f"pull {image}", image, credentials)
        if names := [name for name in self.unpullable if _is_same(name, image)]:
            now = asyncio.get_running_loop().time()
            self.pull_failed_at = {**self.pull_failed_at, **dict.fromkeys(names, now)}
            raise EngineError(f"cannot pull {image}: manifest unknown")
        progress("downloaded")
        self.images.add(image_name(image))
        if platform := platform or str(self.platform or ""):
            self.image_platforms = {**self.image_platforms, image_name(image): platform}
        self._changed()

    async def remove_image(self, image_id: str) -> None:
        """An image has one name here, which is its id too."""
        await self._answer()
        if any(image_name(launch.service.pinned_image) == image_id for launch in self.launches.values()):
            raise EngineError(f"cannot remove the image {image_id}: a container uses it")
        self.images.discard(image_id)
        self._changed()

    async def create_volume(self, name: str, stack: str = "", options: Options | None = None) -> None:
        await self._answer()
        if stack and name not in self.volumes:
            self._volume_stacks = {**self._volume_stacks, name: stack}
        self.volumes.add(name)
        self._changed()

    async def remove_volume(self, name: str) -> None:
        await self._answer()
        self._remove_volumes({name}, f"remove the volume {name}")
        self._changed()

    async def has_volume(self, name: str) -> bool:
        await self._answer()
        return name in self.volumes

    async def has_path(self, path: str) -> bool:
        return path in self.paths

    async def has_hold(self, container: Container) -> bool:
        return container.pid in self._holding

    async def has_files(self, stack: str, replica: int, source: str) -> bool:
        return BundleLocation(stack, replica, source) in self.files

    async def place_files(self, launch: Launch) -> list[str]:
        bundles = (mount for mount in launch.service.mounts if mount.kind is MountKind.BUNDLE)
        return [path for mount in bundles for path in self.files.place(launch, mount)]

    async def remove_data(self, stack: str, keep: Collection[str]) -> None:
        await self._answer()
        to_purge = {
            name for name, owner in self._volume_stacks.items() if owner == stack and name not in keep
        }
        self._remove_volumes(to_purge, f"remove the data of {stack}")
        self.files.remove(stack)
        self._changed()

    async def start(self, launch: Launch) -> Container:
        key = launch.key
        if launch.lease_until is not None:
            self._fence(launch, launch.lease_until)
        try:
            await self._take(self.start_delay_s)
            if launch.lease_until is not None and self._lease_left_s(key) <= LAST_CALL_S:
                raise EngineError(f"cannot start {launch.name}: its lease has ended")
            if key not in self.containers:
                self._create(launch)
            if not self._runs(key):
                self._run(launch)
            return self.containers[key]
        finally:
            if not self._runs(key):
                self._unfence(key)

    async def extend_lease(self, key: ContainerKey, until: float) -> None:
        if self._lease_left_s(key) <= LAST_CALL_S:
            raise EngineError(f"cannot extend the lease of {key}: it has ended")
        self._lease(key, until)

    async def set_hosts(self, key: ContainerKey, hosts: Mapping[str, str]) -> None:
        await self._answer()
        if self._runs(key):
            self.launches[key] = replace(self.launches[key], hosts=hosts)

    async def logs(
        self, key: ContainerKey, *, tail: int | None, follow: bool, since_start: bool = False
    ) -> AsyncGenerator[Output, None]:
        await self._answer()
        if key not in self.containers:
            raise EngineError(f"cannot read the log of {key}: it is not here")
        async for output in self._log(key).read(
            tail, lambda: follow and self._runs(key), since_start=since_start
        ):
            yield output

    async def execute(
        self, key: ContainerKey, argv: Sequence[str], *, tty: bool, stdin: bool, user: str = ""
    ) -> Execution:
        await self._answer()
        if not self._runs(key):
            raise EngineError(f"cannot execute in {key}: it is not running")
        return EchoExecution(argv, stdin=stdin)

    async def stop(self, key: ContainerKey) -> None:
        await self._take(self.stop_delay_s)
        self.exit(key, 0, ending=Ending.STOPPED)

    async def remove(self, key: ContainerKey) -> None:
        await self._take(self.stop_delay_s)
        self._end(key, 0)
        if self.containers.pop(key, None):
            del self.launches[key]
            if key in self._logs:
                self._logs = {other: log for other, log in self._logs.items() if other != key}
            self._changed()

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        await self._answer()
        return dict.fromkeys(self.containers, 0)

    async def close(self) -> None:
        """Does nothing, since the engine outlives the agent that closes it."""

    def _declared(self, image: str) -> tuple[str, ...]:
        return next((paths for name, paths in self.declared.items() if _is_same(name, image)), ())

    def _image_volumes(self, launch: Launch) -> list[str]:
        return [
            path for path in self._declared(launch.service.pinned_image) if path not in launch.service.targets
        ]

    def _remove_volumes(self, names: set[str], goal: str) -> None:
        if used := names & {
            name for container in self.containers.values() for name in container.volumes.values()
        }:
            raise EngineError(f"cannot {goal}: volume is in use: {min(used)}")
        self.volumes -= names
        self._volume_stacks = {name: s for name, s in self._volume_stacks.items() if name not in names}

    def _create(self, launch: Launch) -> None:
        problem = f"cannot start {launch.name}"
        for mount in launch.service.mounts:
            if mount.kind is MountKind.VOLUME and mount.source not in self.volumes:
                raise EngineError(f"{problem}: no such volume: {mount.source}")
        if not is_among(launch.service.pinned_image, self.images):
            raise EngineError(f"{problem}: no such image: {launch.service.pinned_image}")
        if launch.name in self.foreign_names or any(c.name == launch.name for c in self.containers.values()):
            raise EngineError(f"{problem}: the name is already in use")
        self.launches[launch.key] = launch
        volumes = {m.target: m.source for m in launch.service.mounts if m.kind is MountKind.VOLUME}
        volumes |= {path: self.image_volume_name(launch.key, path) for path in self._image_volumes(launch)}
        self.volumes.update(volumes.values())
        image = image_name(launch.service.pinned_image)
        self.containers[launch.key] = Container(
            launch.revision,
            launch.name,
            False,
            image_id=self._builds.get(image, image),
            volumes=volumes or _NOTHING,
            device_ids=launch.device_ids,
        )
        self._changed()

    def _run(self, launch: Launch) -> None:
        key, made = launch.key, self.launches[launch.key]
        is_new = self.containers[key].exit_code is None
        for mount in made.service.mounts:
            if (
                mount.kind is MountKind.BUNDLE
                and BundleLocation(key.stack, key.replica, mount.source) not in self.files
            ):
                raise EngineError(f"cannot start {launch.name}: ./{mount.source} is missing on this node")
            if mount.kind is MountKind.SECRET and mount.blob not in launch.blobs:
                raise EngineError(f"cannot start {launch.name}: the secret {mount.source} is missing")
        for lender in lenders_of(made.service):
            if key._replace(service=lender) not in self.containers:
                raise EngineError(f"cannot start {launch.name}: it needs the container of {lender}")
        pid = self.first_pid + self.starts.total()
        addresses, ports = self._addresses(made, pid), self._bind(made)
        if made.hosts != launch.hosts:
            self.launches[key] = replace(made, hosts=launch.hosts)
        check = made.service.option("healthcheck")
        is_checked = check is not None and not check.get("disable") and check.get("test") != ["NONE"]
        self.starts[key] += 1
        if paths := {mount.source for mount in made.service.mounts if mount.kind is MountKind.BIND}:
            self.paths |= paths
        if key in self._logs:
            self._logs[key].note_start()
        self.containers[key] = replace(
            self.containers[key],
            running=True,
            exit_code=None,
            oom_killed=False,
            has_hit_limit=False,
            ending=Ending.OWN,
            pid=pid,
            ports=ports,
            health=Health.STARTING if is_checked else None,
            addresses=addresses,
        )
        tied = lenders_of if is_new else namespace_lenders
        for other, borrower in self.launches.items():
            if other._replace(service=key.service) == key and key.service in tied(borrower.service):
                self.containers[other] = replace(self.containers[other], is_orphaned=self._runs(other))
        if is_checked and self.healthy_after_s is not None:
            asyncio.get_running_loop().call_later(self.healthy_after_s, self._pass_check, key, pid)
        self._changed()
        if self.behaviour:
            self.behaviour(launch)

    def _pass_check(self, key: ContainerKey, pid: int) -> None:
        if (found := self.containers.get(key)) and (found.pid, found.health) == (pid, Health.STARTING):
            self.set_health(key, Health.HEALTHY)

    def _addresses(self, launch: Launch, pid: int) -> Mapping[str, str]:
        match launch.service.network_mode.partition(":"):
            case ("host", _, _):
                return {"127.0.0.1": "127.0.0.1"}
            case ("none" | "container", _, _):
                return {}
            case ("service", _, name):
                if not self._runs(lender := launch.key._replace(service=name)):
                    raise EngineError(f"cannot start {launch.name}: {name} is not running")
                return self.containers[lender].addresses
        return {f"172.18.{pid // 250 % 256}.{pid % 250 + 2}": "172.18.0.1"}

    def _fence(self, launch: Launch, until: float) -> None:
        is_ending = launch.key in self._leases and self._lease_left_s(launch.key) <= LAST_CALL_S
        if is_ending or until - asyncio.get_running_loop().time() < MIN_LEASE_S:
            raise EngineError(f"cannot start {launch.name}: its lease is about to end")
        self._lease(launch.key, until)

    def _lease(self, key: ContainerKey, until: float) -> None:
        """The container ignores the polite request, and so lives for as long as a real one is allowed to."""

        def expire() -> None:
            if self._leases.get(key) == until:
                self.exit(key, _KILLED)

        if key not in self._leases or until > self._leases[key]:
            self._leases = {**self._leases, key: until}
            asyncio.get_running_loop().call_at(until - 0.001, expire)

    def lease_end(self, key: ContainerKey) -> float:
        return self._leases.get(key, 0)

    def _lease_left_s(self, key: ContainerKey) -> float:
        return self.lease_end(key) - asyncio.get_running_loop().time()

    def _unfence(self, key: ContainerKey) -> None:
        if key in self._leases:
            self._leases = {other: until for other, until in self._leases.items() if other != key}

    def _log_in(self, goal: str, image: str, credentials: bytes) -> None:
        if any(_is_same(name, image) and needed != credentials for name, needed in self.credentials.items()):
            raise EngineError(f"cannot {goal}: unauthorized: authentication required")

    def _log(self, key: ContainerKey) -> SimLog:
        if key not in self._logs:
            self._logs = {**self._logs, key: SimLog()}
        return self._logs[key]

    def _runs(self, key: ContainerKey) -> bool:
        return key in self.containers and self.containers[key].running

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
        if not self._runs(key):
            return False
        was = self.containers[key]
        self.containers[key] = Container(
            was.revision,
            was.name,
            False,
            code,
            image_id=was.image_id,
            volumes=was.volumes,
            device_ids=was.device_ids,
        )
        self._unfence(key)
        if key in self._logs:
            self._logs[key].wake()
        return True

    def _thaw(self) -> None:
        if self._thawed:
            self._thawed.set()
            self._thawed = None

    async def _take(self, delay_s: tuple[float, float]) -> None:
        await self._answer()
        halts = self._halts
        await asyncio.sleep(self._rng.uniform(*delay_s))
        await self._answer()
        if self._halts != halts:
            raise EngineError("the engine went away")

    async def _answer(self) -> None:
        while self._thawed:
            await self._thawed.wait()
        if self.halted:
            raise EngineError("the engine is not running")

    def _changed(self) -> None:
        for changed in [*self.on_change, *(() if self.frozen else self._watchers.values())]:
            changed()


def _is_same(name: str, image: str) -> bool:
    """Whether the image goes by that name, with its digest or without."""
    return image_name(name) in (image_name(image), image_name(image.partition("@")[0]))
