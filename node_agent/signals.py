"""Typed events. A part announces what has happened, and `agent.py` says who hears of it."""

import asyncio
from collections.abc import Callable
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Signal(Generic[P]):
    """Listeners run at once, in the order in which they subscribed, and never wait.

    A bug in one goes to the event loop's exception handler, and stops neither the others nor the emitter.
    """

    __slots__ = ("_listeners",)

    def __init__(self) -> None:
        self._listeners: tuple[Callable[P, object], ...] = ()

    def subscribe(self, *listeners: Callable[P, object]) -> None:
        self._listeners += listeners

    def unsubscribe(self, listener: Callable[P, object]) -> None:
        self._listeners = tuple(each for each in self._listeners if each is not listener)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self._listeners:
            try:
                listener(*args, **kwargs)
            except Exception as bug:
                if not (loop := asyncio._get_running_loop()):
                    raise
                loop.call_exception_handler({"message": "a bug in fogorch", "exception": bug})
