"""Follows events as they happen. Each node numbers its own, so none is missed while a node is away."""

from collections.abc import Callable, Iterator

from fogorch.client.connection import Connection
from fogorch.errors import UnreachableError
from fogorch.rpc import calls
from fogorch.rpc.messages import EventQuery
from fogorch.rpc.reports import Event

_LEAST_PAUSE_S = 0.5
_PAUSE_PER_NODE_S = 0.025


def follow(connection: Connection, stack: str, on_trouble: Callable[[str], None]) -> Iterator[Event]:
    after: dict[str, int] = {}
    report, told = connection.call(calls.LIST_EVENTS, EventQuery(stack)), ""
    while True:
        for event in report.events:
            after[event.node] = max(after.get(event.node, 0), event.number)
            yield event
        trouble = f"no answer from {', '.join(report.unreachable)}" if report.unreachable else ""
        while True:
            if trouble and trouble != told:
                on_trouble(trouble)
            told = trouble
            connection.sleep(max(_LEAST_PAUSE_S, _PAUSE_PER_NODE_S * len(after)))
            try:
                report = connection.call(calls.LIST_EVENTS, EventQuery(stack, after))
                break
            except UnreachableError as error:
                trouble = str(error)
