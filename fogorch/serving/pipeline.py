"""Feeds a model from a stream or a topic, drops what it cannot keep up with, and sends the results on."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import SplitResult

import urllib3

from fogorch.errors import BusyError, FogorchError, InputError
from fogorch.serving import pictures, protocol, urls, video
from fogorch.serving.broker import Broker, topic_of
from fogorch.serving.runner import Item, ModelRunner

_PAUSE_S, _POST_S, _FIRST_RESULT_S = 1.0, 2.0, 10.0
_MESSAGES_WAITING, _COMPUTES_AT_ONCE = 16, 4

log = logging.getLogger(__name__)


class Sink:
    def __init__(self, url: str) -> None:
        self.url = url
        place = urls.parse(url, (*urls.MQTT, *urls.HTTP))
        self._topic = topic_of(place, is_filter=False) if place.scheme in urls.MQTT else ""
        self._broker = Broker(place) if self._topic else None

    def send(self, payload: bytes) -> bool:
        if self._broker:
            return self._broker.publish(self._topic, payload)
        headers = {"Content-Type": "application/json"}
        try:
            with urls.request("POST", self.url, body=payload, headers=headers, timeout=_POST_S) as reply:
                return reply.status < 300
        except urllib3.exceptions.HTTPError:
            return False

    def close(self) -> None:
        if self._broker:
            self._broker.close()


class _Feed:
    """One thread reads the source, and another takes the newest of what has come."""

    def __init__(
        self, url: SplitResult, take: Callable[[Item], None], drop: Callable[[], None], max_bytes: int
    ) -> None:
        is_topic = url.scheme in urls.MQTT
        self._waiting: deque[Item] = deque(maxlen=_MESSAGES_WAITING if is_topic else 1)
        self._changed = threading.Condition()
        self._ended = threading.Event()
        self._drop = drop
        self._max_bytes = max_bytes
        self._broker = Broker(url, [topic_of(url, is_filter=True)], self._on_message) if is_topic else None
        threading.Thread(target=self._pass_on, args=[take], daemon=True).start()
        if not is_topic:
            threading.Thread(target=self._watch, args=[url], daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._ended.set()
            self._changed.notify()
        if self._broker:
            self._broker.close()

    def _on_message(self, topic: str, payload: bytes) -> None:
        if len(payload) > self._max_bytes:
            self._drop()
        elif payload[:64].lstrip().startswith(b"{"):
            self._put(lambda: protocol.read_request(payload)[1])
        else:
            self._put(partial(pictures.decode, payload))

    def _watch(self, url: SplitResult) -> None:
        """A recording plays again and again, and a single picture is fetched again and again."""
        trouble = ""
        while not self._ended.is_set():
            try:
                with video.opened(url) as source:
                    began_at = None
                    for frame in source.frames:
                        began_at, trouble = began_at or time.monotonic() - frame.due_s, ""
                        if self._ended.wait(began_at + frame.due_s - time.monotonic()):
                            return
                        self._put(frame.picture)
            except FogorchError as error:
                if str(error) != trouble:
                    log.warning("%s; it will be tried again", trouble := str(error))
            self._ended.wait(_PAUSE_S)

    def _put(self, item: Item) -> None:
        with self._changed:
            if len(self._waiting) == self._waiting.maxlen:
                self._drop()
            self._waiting.append(item)
            self._changed.notify()

    def _pass_on(self, take: Callable[[Item], None]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended.is_set())
                if self._ended.is_set():
                    return
                item = self._waiting.popleft()
            take(item)


class Pipeline:
    """A sink with the name of one of the model's outputs gets only that. Others get the whole result."""

    def __init__(self, runner: ModelRunner, max_bytes: int, *, autostart: bool) -> None:
        self.input = ""
        self.sinks: Mapping[str, Sink] = {}
        self._runner = runner
        self._max_bytes = max_bytes
        self._autostart = autostart
        self._feed: _Feed | None = None
        self._latest: dict[str, Any] | None = None
        self._has_result = threading.Event()
        self._trouble = ""
        self._turn = threading.RLock()
        self._computing = threading.Semaphore(_COMPUTES_AT_ONCE)
        self._frames = runner.counter("frames", "And messages, that came from the input.", "outcome")
        self._deliveries = runner.counter("deliveries", "Of results, to the outputs.", "outcome")

    def set_input(self, url: str) -> None:
        if url and (place := urls.parse(url)).scheme in urls.MQTT:
            topic_of(place, is_filter=True)
        with self._turn:
            if self._feed:
                self._feed.close()
            self.input, self._feed, self._latest, self._trouble = url, None, None, ""
            self._has_result.clear()
            if url and self._autostart:
                self._start()

    def set_output(self, name: str, url: str) -> None:
        """With no URL, it is removed."""
        new = {name: Sink(url)} if url else {}
        with self._turn:
            old = self.sinks.get(name)
            self.sinks = {key: sink for key, sink in self.sinks.items() if key != name} | new
        if old:
            old.close()

    def compute(self) -> dict[str, Any] | None:
        """The result for a picture. A stream or a topic is started, and gives its latest, if it has one."""
        if not self._computing.acquire(timeout=_PAUSE_S):
            raise BusyError(f"{_COMPUTES_AT_ONCE} requests wait for the input already")
        try:
            return self._compute()
        finally:
            self._computing.release()

    def _compute(self) -> dict[str, Any] | None:
        if not (url := self.input):
            raise InputError("there is no input yet; set one with /set_input")
        if (place := urls.parse(url)).scheme not in urls.MQTT and not self._feed:
            with video.opened(place) as source:
                if source.is_still:
                    return self._deliver(next(source.frames).picture)
        with self._turn:
            if not self._feed and self.input:
                self._start()
        self._has_result.wait(0 if place.scheme in urls.MQTT else _FIRST_RESULT_S)
        return self._latest

    def close(self) -> None:
        self.set_input("")
        for name in self.sinks:
            self.set_output(name, "")

    def _start(self) -> None:
        self._feed = _Feed(
            urls.parse(self.input), self._take, self._frames.labels("dropped").inc, self._max_bytes
        )

    def _take(self, item: Item) -> None:
        try:
            self._latest = self._deliver(item)
        except Exception as error:  # noqa: BLE001 - Nothing that one frame does may end the stream.
            self._frames.labels("failed").inc()
            if str(error) != self._trouble:
                log.warning("a frame or a message has no result: %s", error)
            self._trouble = str(error)
        else:
            self._frames.labels("done").inc()
            self._has_result.set()

    def _deliver(self, item: Item) -> dict[str, Any]:
        sinks = self.sinks  # One that is set meanwhile may want an output that this result leaves out.
        result = self._runner.predict(item, {}, sinks)
        for name, sink in sinks.items():
            own = {"outputs": {name: result["outputs"][name]}} if name in result["outputs"] else {}
            self._deliveries.labels("sent" if sink.send(protocol.dumps(result | own)) else "failed").inc()
        return result
