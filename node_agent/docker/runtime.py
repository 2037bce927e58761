"""Runs services as Docker containers.

A container is the owner's only if its labels say so, and is always addressed by id, never by name. The
engine never restarts one: that is the supervisor's business.
"""

import asyncio
import contextlib
import json
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fogorch.errors import EngineError
from fogorch.spec.stack import MountKind, Options, Pin, Service
from node_agent.docker.api import Api, call_on_loop
from node_agent.docker.client import Client, Endpoint, MissingError
from node_agent.docker.compatibility import why_unsupported
from node_agent.docker.containers import OWNER, STACK, image_volume_name, read_disk_usage
from node_agent.docker.logins import with_login
from node_agent.docker.logs import repair
from node_agent.docker.lookups import ImageLookups
from node_agent.docker.operations import ContainerOperations
from node_agent.docker.options import Json, volume_request
from node_agent.docker.pull import has_platform, pull_lines, remove_image
from node_agent.docker.streams import DockerExecution, Stream
from node_agent.docker.survey import EVENTS, IMAGES, VOLUMES, Inventory, Subject, subject_of
from node_agent.runtime import hold_file
from node_agent.runtime.bundle_files import BundleFiles
from node_agent.runtime.image_names import image_name, is_among
from node_agent.runtime.interface import Container, ContainerKey, Execution, Launch, Output, Survey
from node_agent.runtime.oom_kills import OomKills
from node_agent.runtime.volatile import MEMORY
from node_agent.runtime.watchdogs import Watchdogs

T = TypeVar("T")

_WATCH = "watch the containers"


class DockerRuntime:
    """Bundles are kept in `folder`. With no `base_url`, it finds the engine as the `docker` command does."""

    kind = "docker"
    stop_grace_s = 10
    # The engine may report only every 512 KiB of a layer, so this still lets 2 kB/s through.
    pull_stall_s = 300.0
    resolve_patience_s = 10.0

    def __init__(self, owner: str, folder: Path, base_url: str | None = None) -> None:
        self._owner = owner
        self._api = Api(base_url)
        self._bundle_files = BundleFiles(folder)
        self._operations = ContainerOperations(owner, folder, self._bundle_files)
        self._watchdogs = Watchdogs(folder)
        # Separate limits, so that slow calls of one kind never hold up another.
        self._starts = asyncio.Semaphore(max(4, 2 * (os.cpu_count() or 1)))
        self._removals = asyncio.Semaphore(64)
        self._surveys = asyncio.Lock()
        self._in_flight: dict[ContainerKey, asyncio.Future[Any]] = {}
        self._streams: set[Client] = set()
        self._lookups = ImageLookups()
        self._pulled: frozenset[str] = frozenset()
        self._kills = OomKills()
        self._inventory = Inventory()
        self._changed: set[Subject] | None = None
        """What has changed since the latest survey began. None if anything may have."""

    def objection(self, service: Service) -> str | None:
        if any(mount.kind is MountKind.SECRET for mount in service.mounts) and not MEMORY.is_dir():
            return f"{service.name} has secrets, and this node has no {MEMORY} to keep them in"
        return why_unsupported(service, os.path.exists, self._api.features)

    def has_image(self, survey: Survey, image: str) -> bool:
        return is_among(image, survey.images)

    async def has_platform(self, image: str, platform: str) -> bool:
        return await self._api.call(f"read the image {image}", lambda api: has_platform(api, image, platform))

    async def ping(self) -> None:
        await self._api.call("reach the engine", lambda api: api.get("_ping"))

    async def survey(self, *, anew: bool = False) -> Survey:
        async with self._surveys:
            if anew:
                self._note(IMAGES)
            known = Inventory() if self._changed is None else self._inventory.without(self._changed)
            self._inventory, self._changed = known, set() if self._streams else None
            self._inventory = await self._api.call(
                "list the containers",
                lambda api: known.completed(api, self._owner, self._pulled).with_kills(self._kills),
            )
            return self._inventory.survey()

    async def watch(self, changed: Callable[[], None]) -> None:
        # The engine answers before it subscribes us. `since` makes it replay what falls in between.
        query = {"since": int(time.time()), "filters": EVENTS}
        loop = asyncio.get_running_loop()
        stream = Client(await self._api.call(_WATCH, lambda api: api.endpoint))

        def begin(_: None) -> None:
            if not ended.is_set():
                self._streams.add(stream)
                changed()

        def hear(subject: Subject) -> None:
            if stream in self._streams:
                self._note(subject)
                changed()

        def listen(_: Client) -> None:
            with contextlib.closing(stream), stream.ask("GET", "events", query, silence_s=None) as events:
                call_on_loop(loop, begin, None)
                while not ended.is_set() and (line := events.readline()):
                    call_on_loop(loop, hear, subject_of(json.loads(line)))
            raise EngineError("the Docker engine went away")

        ended = threading.Event()
        try:
            await self._api.call(_WATCH, listen)
        finally:
            ended.set()
            self._hang_up(stream)

    async def resolve(self, image: str, credentials: bytes = b"") -> Pin | None:
        return await self._api.call(
            f"look up {image}",
            lambda api: self._lookups.pin(api, image, credentials, self.resolve_patience_s),
        )

    async def declared_volumes(
        self, image: str, credentials: bytes = b"", *, is_local: bool = False
    ) -> tuple[str, ...] | None:
        def read(api: Client) -> tuple[str, ...] | None:
            return self._lookups.volumes(api, image, credentials, self.resolve_patience_s, is_local=is_local)

        # Nothing else bounds a look-up of the registry's name, or a credential helper.
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(
                self._api.call(f"read the image {image}", read), self.resolve_patience_s
            )
        return None

    async def image_volumes(self, launch: Launch) -> list[str]:
        return await self._api.call(
            f"start {launch.name}", partial(self._operations.image_volumes, launch=launch)
        )

    def image_volume_name(self, key: ContainerKey, path: str) -> str:
        return image_volume_name(self._owner, key, path)

    async def pull(
        self, image: str, progress: Callable[[str], None], credentials: bytes = b"", platform: str = ""
    ) -> None:
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()

        def report(line: str) -> None:
            if not abandoned.is_set():
                progress(line)

        def follow(api: Client, login: bytes) -> None:
            api.close()  # An attempt with another login may have left some of its answer unread.
            with contextlib.closing(pull_lines(api, image, login, platform, self.pull_stall_s)) as lines:
                for line in lines:
                    if abandoned.is_set():
                        return
                    call_on_loop(loop, report, line)

        try:
            await self._api.call(
                f"pull {image}", lambda api: with_login(image, credentials, partial(follow, api))
            )
        finally:
            abandoned.set()
            self._pulled |= {image_name(image)}
            self._note(IMAGES)

    async def remove_image(self, image_id: str) -> None:
        await self._change(IMAGES, f"remove the image {image_id}", partial(remove_image, image_id=image_id))

    async def create_volume(self, name: str, stack: str = "", options: Options | None = None) -> None:
        def create(api: Client) -> None:
            request = volume_request(options or {})
            try:
                _check_alike(api.get(f"volumes/{name}"), request)
            except MissingError:
                labels = request.get("Labels", {}) | {OWNER: self._owner, STACK: stack}
                api.post("volumes/create", request | {"Name": name, "Labels": labels})

        await self._change(VOLUMES, f"create the volume {name}", create)

    async def remove_volume(self, name: str) -> None:
        def remove(api: Client) -> None:
            with contextlib.suppress(MissingError):
                api.delete(f"volumes/{name}")

        await self._change(VOLUMES, f"remove the volume {name}", remove)

    async def has_volume(self, name: str) -> bool:
        def look(api: Client) -> bool:
            with contextlib.suppress(MissingError):
                return bool(api.get(f"volumes/{name}")["Name"] == name)  # Podman also takes a name's start.
            return False

        return await self._api.call(f"look for the volume {name}", look)

    async def has_hold(self, container: Container) -> bool:
        return await self._api.call(
            f"look into {container.name}", lambda _: hold_file.has_hold(container.pid)
        )

    async def has_path(self, path: str) -> bool:
        def look(_: Client) -> bool:
            try:
                Path(path).stat()
            except OSError as error:
                return not isinstance(error, FileNotFoundError | NotADirectoryError)
            return True

        # On a thread that may be left behind, since a network disk can hang for good.
        return await self._api.call(f"look for {path}", look)

    async def has_files(self, stack: str, replica: int, source: str) -> bool:
        return await _on_disk(
            f"look for ./{source}", partial(self._bundle_files.exists, stack, replica, source)
        )

    async def place_files(self, launch: Launch) -> list[str]:
        return await _on_disk(f"place the files of {launch.name}", partial(self._bundle_files.place, launch))

    async def remove_data(self, stack: str, keep: Collection[str]) -> None:
        def remove_volumes(api: Client) -> None:
            ours = {OWNER: self._owner, STACK: stack}
            # Not by a filter: given two labels, Podman lists the volumes that have either.
            for volume in api.get("volumes")["Volumes"] or ():
                if ours.items() <= (volume["Labels"] or {}).items() and volume["Name"] not in keep:
                    with contextlib.suppress(MissingError):
                        api.delete(f"volumes/{volume['Name']}")

        goal = f"remove the data of {stack}"
        await self._change(VOLUMES, goal, remove_volumes)
        await _on_disk(goal, partial(self._bundle_files.remove, stack))

    async def start(self, launch: Launch) -> Container:
        async with self._watchdogs.starting(launch) as handle:
            work = partial(self._operations.start, launch=launch, handle=handle, grace_s=self.stop_grace_s)
            return await self._in_turn(launch.key, self._starts, f"start {launch.name}", work)

    async def extend_lease(self, key: ContainerKey, until: float) -> None:
        await self._watchdogs.extend(key, until)

    async def set_hosts(self, key: ContainerKey, hosts: Mapping[str, str]) -> None:
        work = partial(self._operations.set_hosts, key=key, hosts=hosts)
        await self._in_turn(key, self._removals, f"update the names in {key}", work)

    async def logs(
        self, key: ContainerKey, *, tail: int | None, follow: bool, since_start: bool = False
    ) -> AsyncGenerator[Output, None]:
        goal = f"read the log of {key}"
        endpoint, found = await self._api.call(goal, partial(self._reach, key))
        if not endpoint.features.podman:  # It calls its own format `json-file` too.
            await self._api.call(goal, lambda _: repair(found, tail))
        query = f"stdout=1&stderr=1&follow={follow:d}&tail={'all' if tail is None else tail}"
        if since_start:
            # The engine notes a start only after the first lines may have come, so the last end is safer.
            since = max(found["Created"], min(found["State"]["FinishedAt"], found["State"]["StartedAt"]))
            query += f"&since={datetime.fromisoformat(since).timestamp():.6f}"
        stream = await Stream.open(
            endpoint, goal, f"containers/{found['Id']}/logs?{query}", tty=found["Config"]["Tty"]
        )
        with contextlib.closing(stream.connection):
            async for output in stream.output():
                yield output

    async def execute(
        self, key: ContainerKey, argv: Sequence[str], *, tty: bool, stdin: bool, user: str = ""
    ) -> Execution:
        def create(api: Client) -> tuple[Endpoint, str]:
            endpoint, found = self._reach(key, api)
            if not found["State"]["Running"]:
                raise EngineError("it is not running")
            attached = {"AttachStdin": stdin, "AttachStdout": True, "AttachStderr": True}
            request = {"Cmd": argv, "Tty": tty, "User": user, **attached}
            return endpoint, api.post(f"containers/{found['Id']}/exec", request)["Id"]

        goal = f"execute in {key}"
        endpoint, exec_id = await self._api.call(goal, create)
        stream = await Stream.open(endpoint, goal, f"exec/{exec_id}/start", {"Tty": tty}, tty=tty)
        return DockerExecution(self._api, exec_id, stream, tty=tty, stdin=stdin)

    async def stop(self, key: ContainerKey) -> None:
        work = partial(self._operations.stop, key=key, grace_s=self.stop_grace_s)
        await self._in_turn(key, self._removals, f"stop {key}", work)

    async def remove(self, key: ContainerKey) -> None:
        def remove(api: Client) -> None:
            self._operations.remove(api, key, self.stop_grace_s)
            self._watchdogs.handle_of(key).clear()

        await self._in_turn(key, self._removals, f"remove {key}", remove)

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        def measure(api: Client) -> dict[ContainerKey, int]:
            return read_disk_usage(self._owner, api.containers(), api.get("system/df"))

        return await self._api.call("measure the disk", measure)

    async def close(self) -> None:
        for stream in list(self._streams):
            self._hang_up(stream)

    def _reach(self, key: ContainerKey, api: Client) -> tuple[Endpoint, Json]:
        if found := self._operations.find(api, key):
            return api.endpoint, found
        raise EngineError("it is not here")

    async def _change(self, subject: Subject, goal: str, work: Callable[[Client], None]) -> None:
        """The next survey looks at `subject` again, since even a call that fails may have changed it."""
        try:
            await self._api.call(goal, work)
        finally:
            self._note(subject)

    def _note(self, subject: Subject) -> None:
        if self._changed is not None:
            self._changed.add(subject)

    def _hang_up(self, stream: Client) -> None:
        self._streams.discard(stream)
        self._changed = None
        stream.hang_up()

    async def _in_turn(
        self, key: ContainerKey, limit: asyncio.Semaphore, goal: str, work: Callable[[Client], T]
    ) -> T:
        """A call that was cancelled carries on in its thread, so the next for that key waits for it."""

        def finish(call: asyncio.Future[T]) -> None:
            del self._in_flight[key]
            self._note(key)
            call.exception()  # or asyncio logs the failures that nobody waits for any more

        while earlier := self._in_flight.get(key):
            await asyncio.wait([earlier])
        async with limit:
            call = self._api.call(goal, work)
            self._in_flight[key] = call
            call.add_done_callback(finish)
            return await asyncio.shield(call)


def _check_alike(volume: Json, request: Json) -> None:
    """A file that says nothing of where a volume keeps its data takes the volume as it is."""
    driver: str = request.get("Driver") or volume["Driver"]
    # Podman adds some in capitals.
    options = {name: value for name, value in (volume["Options"] or {}).items() if not name.isupper()}
    if driver.removesuffix(":latest") != volume["Driver"].removesuffix(":latest"):
        raise EngineError(f"it exists with the driver {volume['Driver']}; give the new one another name")
    if request.get("DriverOpts", options) not in (options, volume["Options"]):
        raise EngineError("it exists with other driver_opts; give the new one another name")


async def _on_disk(goal: str, work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except (EngineError, OSError, RecursionError) as error:  # A container can nest folders without end.
        raise EngineError(f"cannot {goal}: {error}") from error
