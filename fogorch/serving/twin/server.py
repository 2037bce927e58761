"""`fogorch twin`: its routes, wired to its feeds."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query
from pydantic import BaseModel

from fogorch.client import Client
from fogorch.errors import NotFoundError
from fogorch.serving import urls, web
from fogorch.serving.broker import Broker
from fogorch.serving.twin.feeds import MessageFeed, NodeFeed
from fogorch.serving.twin.mappings import PAPERS_TOPICS, RESULTS, Mapping
from fogorch.serving.twin.state import Reading, ResourcePath, Twin

_SERVICE = "/providers/{provider}/services/{service}"
_LOOK_AGAIN_S = 0.02


class Value(BaseModel):
    """`time` is in Unix seconds. `number` orders all changes."""

    provider: str
    service: str
    resource: str
    value: Any
    unit: str
    time: float
    number: int

    @classmethod
    def of(cls, r: Reading) -> "Value":
        return cls(**r.place._asdict(), value=json.loads(r.json), unit=r.unit, time=r.time, number=r.number)


class Changes(BaseModel):
    """Ask again with `after` set to `last`. If some were `missed`, read the providers anew."""

    changes: list[Value]
    last: int
    missed: bool


@contextmanager
def serving_twin(
    broker_url: str,
    mappings: Sequence[Mapping],
    history: int,
    token: str,
    connect: Callable[[], Client] | None,
) -> Iterator[FastAPI]:
    twin, mappings = Twin(history), [*mappings, RESULTS]
    messages = MessageFeed(twin, mappings)
    topics = sorted({PAPERS_TOPICS, *(mapping.topic for mapping in mappings)})
    with ExitStack() as cleanup:
        place = urls.parse(broker_url, urls.MQTT) if broker_url else None
        broker = cleanup.enter_context(closing(Broker(place, topics, messages.take))) if place else None
        nodes = cleanup.enter_context(closing(NodeFeed(twin, connect))) if connect else None
        routes = _routes(twin)

        @routes.get("/status")
        def status() -> dict[str, object]:
            """How the feeds stand, and why the latest messages were refused."""
            return {
                "broker_connected": broker and broker.is_connected,
                "fleet_trouble": nodes and nodes.trouble,
                "messages_taken": messages.taken,
                "messages_refused": messages.refused,
                "refusals": list(messages.refusals.copy()),
            }

        app = web.make_app("fogorch twin", "The latest values of providers, services and resources.")
        app.include_router(routes, dependencies=[web.guard(token)] if token else [])
        app.get("/health", name="is_live")(lambda: {"live": True})
        yield app


def _routes(twin: Twin) -> APIRouter:
    routes = APIRouter()

    def known(readings: list[Reading], *names: str) -> list[Value]:
        if not readings:
            raise NotFoundError(f"nothing is known of {'/'.join(names)[:400]}")
        return [Value.of(reading) for reading in readings]

    @routes.get("/providers")
    def list_providers() -> dict[str, list[str]]:
        """Each with its services."""
        found: dict[str, list[str]] = {}
        for provider, service in dict.fromkeys(reading.place[:2] for reading in twin.latest()):
            found.setdefault(provider, []).append(service)
        return found

    @routes.get("/providers/{provider}")
    def read_provider(provider: str) -> dict[str, dict[str, Value]]:
        """By service and resource."""
        found: dict[str, dict[str, Value]] = {}
        for value in known(twin.latest(provider), provider):
            found.setdefault(value.service, {})[value.resource] = value
        return found

    @routes.get(_SERVICE)
    def read_service(provider: str, service: str) -> dict[str, Value]:
        return {value.resource: value for value in known(twin.latest(provider, service), provider, service)}

    @routes.get(_SERVICE + "/resources/{resource}")
    def read_resource(provider: str, service: str, resource: str) -> Value:
        place = ResourcePath(provider, service, resource)
        return known(twin.history(place)[-1:], *place)[0]

    @routes.get(_SERVICE + "/resources/{resource}/history")
    def read_history(provider: str, service: str, resource: str, since: float | None = None) -> list[Value]:
        """In the order in which they came."""
        place = ResourcePath(provider, service, resource)
        values = known(twin.history(place), *place)
        return [value for value in values if since is None or value.time >= since]

    @routes.get("/changes")
    async def follow_changes(
        after: Annotated[int | None, Query(description="By default, from now on.")] = None,
        wait: Annotated[float, Query(ge=0, le=60, description="For a change, in seconds.")] = 0,
        provider: str | None = None,
    ) -> Changes:
        loop, last = asyncio.get_running_loop(), twin.last if after is None else after
        deadline = loop.time() + wait
        while True:
            readings, missed = twin.changes(last)
            last = readings[-1].number if readings else twin.first if missed else last
            values = [Value.of(reading) for reading in readings if provider in (None, reading.place.provider)]
            if values or missed or loop.time() >= deadline:
                return Changes(changes=values, last=last, missed=missed)
            await asyncio.sleep(_LOOK_AGAIN_S)

    return routes
