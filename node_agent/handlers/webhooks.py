"""Posts events to users' addresses. A receiver that hangs holds up nothing but its own messages."""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from urllib.parse import urlsplit

from fogorch.rpc.reports import Event
from node_agent.clock import sleep
from node_agent.routines import Routines
from node_agent.store.event_log import EventLog

Post = Callable[[str, bytes], Awaitable[str]]
"""Sends JSON to an address. Returns why that failed, if it did."""

MAX_UNDER_WAY = 16
_TIMEOUT_S = 10
_PAUSES_S = (0, 5, 30)


@dataclass(eq=False, repr=False)
class Webhooks:
    _routines: Routines
    _events: EventLog
    _post: Post

    def __post_init__(self) -> None:
        self._under_way: Counter[str] = Counter()

    def send(self, url: str, event: Event) -> None:
        if self._under_way[url] >= MAX_UNDER_WAY:
            self._give_up(url, event, f"{MAX_UNDER_WAY} earlier messages are still under way")
        else:
            self._under_way[url] += 1
            self._routines.spawn(self._deliver(url, event))

    async def _deliver(self, url: str, event: Event) -> None:
        # Chat services show the field `text`.
        body = json.dumps(asdict(event) | {"text": f"{event.node}: {event.message}"}).encode()
        try:
            for pause_s in _PAUSES_S:
                await sleep(pause_s)
                if not (failure := await self._post(url, body)):
                    return
            self._give_up(url, event, failure)
        finally:
            self._under_way -= Counter([url])

    def _give_up(self, url: str, event: Event, cause: str) -> None:
        host = urlsplit(url).hostname  # The rest of the address is often a secret.
        message = f"{host} was not told of event {event.number}: {cause}"
        self._events.record("webhook-failed", message, event.stack)


async def http_post(url: str, body: bytes) -> str:
    """In a thread that Python does not wait for at exit. It follows no redirect, and reads no reply."""
    outcome: Future[str] = Future()
    outcome.set_running_or_notify_cancel()

    def post() -> None:
        import requests  # A node without webhooks can spare its memory.

        headers = {"Content-Type": "application/json"}
        try:
            with requests.post(
                url, body, headers=headers, timeout=_TIMEOUT_S, allow_redirects=False, stream=True
            ) as reply:
                outcome.set_result("" if reply.status_code < 300 else f"it answered {reply.status_code}")
        except requests.Timeout:
            outcome.set_result(f"it did not answer in {_TIMEOUT_S} s")
        except (OSError, ValueError) as error:
            outcome.set_result(f"it cannot be reached ({type(error).__name__})")

    threading.Thread(target=post, name="webhook", daemon=True).start()
    return await asyncio.wrap_future(outcome)
