"""Where the twin's updates come from: a broker, and the fleet's own nodes."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fogorch.client import Client, NodeInfo
from fogorch.errors import FogorchError, InputError
from fogorch.serving.twin.mappings import Mapping, updates_of
from fogorch.serving.twin.state import ResourcePath, Twin, Update
from fogorch.spec.usage import to_usage

FLEET = "fleet"
POLL_S = 5.0

_REFUSALS_KEPT = 20

log = logging.getLogger(__name__)


class MessageFeed:
    def __init__(self, twin: Twin, mappings: Sequence[Mapping]) -> None:
        self.taken = self.refused = 0
        self.refusals: deque[dict[str, Any]] = deque(maxlen=_REFUSALS_KEPT)
        self._twin = twin
        self._mappings = mappings

    def take(self, topic: str, payload: bytes) -> None:
        try:
            updates = updates_of(topic, payload, self._mappings)
            if any(update.place.provider == FLEET for update in updates):
                raise InputError(f"the provider {FLEET} is kept for the cluster's nodes")
            self._twin.apply(updates)
            self.taken += 1
        except InputError as error:
            self.refused += 1
            self.refusals.append({"time": time.time(), "topic": topic[:200], "error": str(error)})


class NodeFeed:
    """Only what has changed is an update."""

    def __init__(self, twin: Twin, connect: Callable[[], Client]) -> None:
        self.trouble = ""
        self._twin = twin
        self._client = connect()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def _watch(self) -> None:
        known: dict[ResourcePath, Update] = {}
        with self._client:
            while not self._ended.is_set():
                try:
                    silent: list[str] = []
                    nodes = self._client.nodes(on_silence=silent.extend)
                    now = {update.place: update for node in nodes for update in _updates_of(node)}
                    gone = (place for place in known if place.resource == "state" and place not in now)
                    now |= {place: Update(place, "unknown" if silent else "removed") for place in gone}
                    kept = {reading.place: known.get(reading.place) for reading in self._twin.latest(FLEET)}
                    self._twin.apply(update for place, update in now.items() if kept.get(place) != update)
                    known, self.trouble = now, ""
                except FogorchError as error:
                    if str(error) != self.trouble:
                        log.warning("the fleet's nodes are as they were: %s", error)
                    self.trouble = str(error)
                self._ended.wait(POLL_S)


def _updates_of(node: NodeInfo) -> Iterator[Update]:
    facts = {"state": node.state.value, "zone": node.zone, "labels": dict(node.labels), "tasks": node.tasks}
    for name, value in (facts | {"taints": [str(taint) for taint in node.taints]}).items():
        yield Update(ResourcePath(FLEET, node.name, name), value)
    for kind, amounts in (("capacity", node.capacity), ("reserved", node.reserved), ("used", node.used)):
        if amounts:
            usage = to_usage(amounts)
            yield Update(ResourcePath(FLEET, node.name, f"cpu_{kind}"), usage["cpu"], unit="cores")
            yield Update(ResourcePath(FLEET, node.name, f"memory_{kind}"), usage["memory"], unit="bytes")
