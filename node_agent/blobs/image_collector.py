"""Removes the images that this node has pulled and has no more use for.

An image is known by its id, so one that an operator puts under the same name is never taken for it. It is
noted only after its pull: a crash in between leaves an image behind, and never claims another's.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import EngineError
from fogorch.records.requests import Request
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from node_agent.clock import sleep
from node_agent.runtime.engine import Engine
from node_agent.runtime.image_names import image_name
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.task_table.table import TaskTable

SPARE_IMAGES = 3
_KEPT_FALLBACKS = 2
"""If an update goes back by itself, the first is current again, and the second is the one to roll back to."""


@dataclass(frozen=True, slots=True)
class PulledImage:
    names: tuple[str, ...]
    number: int


@dataclass(frozen=True, slots=True)
class Fallbacks:
    images: tuple[str, ...] = ()


PULLED = Table("images", PulledImage)
FALLBACKS = Table("fallbacks", Fallbacks)


def still_ours(pulled: Mapping[str, PulledImage], ids: Mapping[str, str]) -> list[str]:
    """Returns the ids, oldest first. An image that someone else has tagged is theirs from then on."""
    tags = ((name, id_) for name, id_ in ids.items() if "@" not in name and name != id_)
    taken = {id_ for name, id_ in tags if id_ in pulled and name not in pulled[id_].names}
    return sorted(pulled.keys() & set(ids.values()) - taken, key=lambda id_: pulled[id_].number)


def surplus(ours: Iterable[str], ids: Mapping[str, str], needed: Collection[str]) -> list[str]:
    kept = {ids.get(image_name(image)) for image in needed}
    return [id_ for id_ in ours if id_ not in kept][:-SPARE_IMAGES]


@dataclass(eq=False, repr=False)
class ImageCollector:
    _me: str
    _buffer: WriteBuffer
    _events: EventLog
    _instances: Instances
    _engine: Engine
    _table: TaskTable

    def __post_init__(self) -> None:
        self._pulled = StoredDict(self._buffer, PULLED)
        self._fallbacks = self._buffer.load(FALLBACKS)

    async def note_pull(self, image: str, before: Mapping[str, str]) -> None:
        """`before` is what the engine had. A pull may only give a further name to an image that was there."""
        name = image_name(image)
        id_ = (await self._engine.runtime.survey()).images.get(name)
        if id_ and (id_ in self._pulled or id_ not in before.values()):
            names = {name, *(self._pulled[id_].names if id_ in self._pulled else ())}
            number = 1 + max((pulled.number for pulled in self._pulled.values()), default=0)
            self._pulled[id_] = PulledImage(tuple(sorted(names)), number)

    async def run(self, interval_s: float) -> None:
        while True:
            await sleep(interval_s)
            if self._fallbacks:
                self._drop_fallbacks()
            with suppress(EngineError):
                if len(self._pulled) > SPARE_IMAGES:
                    await self._sweep()

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        """Only a stack's home has its history, so each host notes what its services have left behind."""
        stack = new.record.stack
        if not old or not self._table.of(stack.name):
            return
        wanted, undone = _images_of(stack.name, stack.groups), _images_of(stack.name, old.record.earlier)
        # A service that is where the last update began has gone back, from an image that was no good.
        left = _images_of(stack.name, old.record.stack.groups)
        left |= {key: image for key, image in undone.items() if wanted.get(key) == image}
        for key, image in (left | _images_of(stack.name, new.record.earlier)).items():
            before = self._fallbacks.get(key, Fallbacks()).images
            if key in wanted and image not in (wanted[key], *before[:1]):
                self._fallbacks[key] = Fallbacks(tuple(dict.fromkeys((image, *before)))[:_KEPT_FALLBACKS])
                self._buffer.put(FALLBACKS, key, self._fallbacks[key])

    async def _sweep(self) -> None:
        runtime, pulled = self._engine.runtime, dict(self._pulled)
        ids = (await runtime.survey()).images
        ours = still_ours(pulled, ids)
        for id_ in sorted(pulled.keys() - ours):
            del self._pulled[id_]
        for id_ in surplus(ours, ids, self._needed()):
            # A deploy may have come while the last one was being removed.
            if id_ in surplus(ours, ids, self._needed()):
                with suppress(EngineError):  # Somebody else's container has it, for now.
                    await runtime.remove_image(id_)
                    del self._pulled[id_]
                    name = pulled[id_].names[0]
                    self._events.record("image-removed", f"{name} is no longer needed on {self._me}")

    def _needed(self) -> set[str]:
        requests = (instance.request for instance in self._instances.values())
        groups = [group for request in requests for group in (*request.stack.groups, *request.earlier)]
        groups += (spec for local in self._table for spec in local.specs)
        return {
            *(service.pinned_image for group in groups for service in group.services),
            *(image for fallbacks in self._fallbacks.values() for image in fallbacks.images),
        }

    def _drop_fallbacks(self) -> None:
        stacks = self._instances.values()
        services = {key for each in stacks for key in _images_of(each.name, each.stack.groups)}
        for key in sorted(self._fallbacks.keys() - services):
            del self._fallbacks[key]
            self._buffer.put(FALLBACKS, key, None, lazy=True)


def _images_of(stack: str, groups: Iterable[Group]) -> dict[str, str]:
    return {f"{stack}/{service.name}": service.pinned_image for group in groups for service in group.services}
