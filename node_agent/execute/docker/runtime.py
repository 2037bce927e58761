"""Runs services as Docker containers.

A container is the owner's only if its labels say so, and is always addressed by id, never by name. The
engine never restarts one: that is the supervisor's business.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import docker
import docker.errors
from docker.types import CancellableStream

from fogorch.core.errors import EngineError
from fogorch.core.resources import format_size
from fogorch.core.stack import Argv, MountKind, Service
from node_agent.execute.docker.api import Api, tell
from node_agent.execute.docker.containers import (
    MIN_MEMORY_BYTES,
    NETWORK,
    OWNER,
    SERVICE,
    Json,
    create_request,
    labels_of,
    read_container,
    read_disk_usage,
    scratch_volume,
)
from node_agent.execute.docker.images import is_among
from node_agent.execute.docker.networks import Networks
from node_agent.execute.docker.pull import pull_lines
from node_agent.execute.docker.survey import EVENTS, IMAGES, VOLUMES, Inventory, Subject, subject_of
from node_agent.execute.runtime import Container, ContainerKey, Launch, Survey

T = TypeVar("T")


class DockerRuntime:
    """With no `base_url`, it finds the engine as the `docker` command does."""

    kind = "docker"
    stop_grace_s = 10
    # The engine may report only every 512 KiB of a layer, so this still lets 2 kB/s through.
    pull_stall_s = 300.0

    def __init__(self, owner: str, base_url: str | None = None) -> None:
        self._owner = owner
        self._api = Api(base_url)
        self._networks = Networks(owner)
        # Separate limits, so that slow calls of one kind never hold up another.
        self._starts = asyncio.Semaphore(max(4, 2 * (os.cpu_count() or 1)))
        self._removals = asyncio.Semaphore(64)
        self._surveys = asyncio.Lock()
        self._in_flight: dict[ContainerKey, asyncio.Future[Any]] = {}
        self._streams: set[CancellableStream[Json]] = set()
        self._inventory = Inventory()
        self._changed: set[Subject] | None = None
        """What has changed since the latest survey began. None if anything may have."""

    def objection(self, service: Service) -> str | None:
        if not service.image:
            return f"{service.name} has no image"
        if 0 < service.limits.memory_bytes < MIN_MEMORY_BYTES:
            return f"{service.name} has a memory limit below Docker's least, {format_size(MIN_MEMORY_BYTES)}"
        return None

    def has_image(self, survey: Survey, image: str) -> bool:
        return is_among(image, survey.images)

    async def survey(self) -> Survey:
        async with self._surveys:
            known = Inventory() if self._changed is None else self._inventory.without(self._changed)
            self._inventory, self._changed = known, set() if self._streams else None
            self._inventory = await self._api.call(
                "list the containers", partial(known.completed, owner=self._owner)
            )
            return self._inventory.survey()

    async def watch(self, changed: Callable[[], None]) -> None:
        # The engine answers before it subscribes us. `since` makes it replay what falls in between.
        since = int(time.time())
        stream = await self._api.call(
            "watch the containers", lambda api: api.events(since, filters=EVENTS, decode=True)
        )
        loop = asyncio.get_running_loop()

        def hear(subject: Subject) -> None:
            if stream in self._streams:
                self._note(subject)
                changed()

        def listen(_: docker.APIClient) -> None:
            for event in stream:
                tell(loop, hear, subject_of(event))
            raise EngineError("the Docker engine went away")

        self._streams.add(stream)
        try:
            changed()
            await self._api.call("watch the containers", listen)
        finally:
            self._hang_up(stream)

    async def pull(self, image: str, progress: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()

        def report(line: str) -> None:
            if not abandoned.is_set():
                progress(line)

        def follow(api: docker.APIClient) -> None:
            with contextlib.closing(pull_lines(api, image, self.pull_stall_s)) as lines:
                for line in lines:
                    if abandoned.is_set():
                        return
                    tell(loop, report, line)

        try:
            await self._api.call(f"pull {image}", follow)
        finally:
            abandoned.set()
            self._note(IMAGES)

    async def create_volume(self, name: str) -> None:
        try:
            await self._api.call(
                f"create the volume {name}", lambda api: api.create_volume(name, labels={OWNER: self._owner})
            )
        finally:
            self._note(VOLUMES)

    async def start(self, launch: Launch) -> Container:
        work = partial(self._start, launch)
        return await self._in_turn(launch.key, self._starts, f"start {launch.name}", work)

    async def stop(self, key: ContainerKey) -> None:
        def stop(api: docker.APIClient) -> None:
            for entry in self._find(api, key):
                api.stop(entry["Id"], self.stop_grace_s)

        await self._in_turn(key, self._removals, f"stop {key.stack}/{key.service}/{key.replica}", stop)

    async def remove(self, key: ContainerKey, *, for_update: bool = False) -> None:
        goal = f"remove {key.stack}/{key.service}/{key.replica}"
        await self._in_turn(key, self._removals, goal, partial(self._remove, key, for_update))

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        return read_disk_usage(self._owner, await self._api.call("measure the disk", lambda api: api.df()))

    async def close(self) -> None:
        for stream in list(self._streams):
            self._hang_up(stream)

    def _note(self, subject: Subject) -> None:
        if self._changed is not None:
            self._changed.add(subject)

    def _hang_up(self, stream: "CancellableStream[Json]") -> None:
        self._streams.discard(stream)
        self._changed = None
        # The SDK reaches into the response for its socket, and trips if the engine hung up first.
        with contextlib.suppress(OSError, AttributeError, docker.errors.DockerException):
            stream.close()

    async def _in_turn(
        self, key: ContainerKey, limit: asyncio.Semaphore, goal: str, work: Callable[[docker.APIClient], T]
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

    # The rest blocks, and runs in threads.

    def _find(self, api: docker.APIClient, key: ContainerKey) -> list[Json]:
        labels = [f"{label}={value}" for label, value in labels_of(self._owner, key).items()]
        return list(api.containers(all=True, filters={"label": labels}))

    def _start(self, launch: Launch, api: docker.APIClient) -> Container:
        found = self._find(api, launch.key)
        container_id = self._revive(api, found[0]) if found else self._create(api, launch)
        api.start(container_id)
        return read_container(api.inspect_container(container_id))

    def _create(self, api: docker.APIClient, launch: Launch) -> str:
        service, network = launch.service, self._networks.engine_name(launch.scope)
        for mount in service.mounts:
            if mount.kind is MountKind.VOLUME:
                api.inspect_volume(mount.source)  # the engine would quietly make an empty one
        image = api.inspect_image(service.image)["Config"]  # type: ignore[no-untyped-call]
        request = create_request(self._owner, launch, network, image.get("Volumes") or ())
        if service.command == Argv() and not service.entrypoint:
            # The engine reads an empty command as none, and drops the image's only if given an entrypoint.
            request["Entrypoint"] = image.get("Entrypoint") or [""]
        try:
            with self._networks.hold(api, network):
                made = api.create_container_from_config(request, launch.name)  # type: ignore[no-untyped-call]
        except docker.errors.APIError:
            self._networks.remove_unused(api)
            raise
        return str(made["Id"])

    def _revive(self, api: docker.APIClient, entry: Json) -> str:
        """`docker network prune` takes a stopped container's network, without which it can never start."""
        network = entry["Labels"][NETWORK]
        with self._networks.hold(api, network) as network_id:
            endpoint = entry["NetworkSettings"]["Networks"].get(network)
            if not endpoint or endpoint["NetworkID"] not in ("", network_id):
                api.connect_container_to_network(entry["Id"], network, aliases=[entry["Labels"][SERVICE]])
        return str(entry["Id"])

    def _remove(self, key: ContainerKey, for_update: bool, api: docker.APIClient) -> None:
        for entry in self._find(api, key):
            with contextlib.suppress(docker.errors.NotFound):
                api.stop(entry["Id"], self.stop_grace_s)
                api.remove_container(entry["Id"], v=True, force=True)
                for mount in () if for_update else entry["Mounts"]:
                    if mount.get("Name") == scratch_volume(self._owner, key, mount["Destination"]):
                        api.remove_volume(mount["Name"])
        self._networks.remove_unused(api)
