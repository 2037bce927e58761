"""A connection to an MQTT broker that comes back by itself."""

import logging
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from fogorch.errors import InputError
from fogorch.serving import urls

_KEEPALIVE_S = 10
_LONGEST_PAUSE_S = 4
_MAX_QUEUED = 100

log = logging.getLogger(__name__)


def topic_of(url: SplitResult, *, is_filter: bool) -> str:
    return check_topic(unquote(url.path[1:]), is_filter=is_filter)


def check_topic(topic: str, *, is_filter: bool) -> str:
    levels = topic.split("/")
    wild = [level for level in levels if "+" in level or "#" in level]
    if not topic or "\0" in topic or (wild and not is_filter) or {*wild} - {"+", "#"} or "#" in levels[:-1]:
        rule = "+ stands for one whole level, and # for the last ones" if is_filter else "it has no + or #"
        raise InputError(f"{topic[:80]!r} is no MQTT topic: it cannot be empty, and {rule}")
    return topic


class Broker:
    """`on_message` is given a topic and a payload, in a thread of the connection's."""

    def __init__(
        self,
        url: SplitResult,
        topics: Sequence[str] = (),
        on_message: Callable[[str, bytes], None] | None = None,
    ) -> None:
        self._name = f"{url.hostname}:{urls.port_of(url)}"
        self._topics = topics
        self._trouble = ""
        client = self._client = mqtt.Client(CallbackAPIVersion.VERSION2)
        client.on_connect = self._on_connect
        client.on_connect_fail = client.on_disconnect = lambda *_: self._note("is out of reach")
        client.suppress_exceptions = True
        client.enable_logger(log)
        if on_message:
            client.on_message = lambda _, __, message: on_message(message.topic, bytes(message.payload))
        if url.username:
            client.username_pw_set(unquote(url.username), unquote(url.password or ""))
        if url.scheme == "mqtts":
            client.tls_set()
        client.max_queued_messages_set(_MAX_QUEUED)
        client.reconnect_delay_set(1, _LONGEST_PAUSE_S)
        client.connect_async(url.hostname or "", urls.port_of(url), _KEEPALIVE_S)
        client.loop_start()

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected()

    def publish(self, topic: str, payload: bytes) -> bool:
        """While the broker is away, up to `_MAX_QUEUED` messages wait. False if this one is dropped."""
        return self._client.publish(topic, payload, qos=1).rc != mqtt.MQTT_ERR_QUEUE_SIZE

    def close(self) -> None:
        self._client.on_disconnect = None
        self._client.disconnect()
        self._client.loop_stop()

    def _on_connect(self, client: mqtt.Client, _: Any, flags: Any, reason: Any, properties: Any) -> None:
        self._note(f"refuses the connection: {reason}" if reason.is_failure else "")
        if self._topics and not reason.is_failure:
            client.subscribe([(topic, 0) for topic in self._topics])

    def _note(self, trouble: str) -> None:
        if bool(trouble) != bool(self._trouble):
            log.warning("the broker %s %s", self._name, trouble or "is back")
        self._trouble = trouble
