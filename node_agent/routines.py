"""The owner of an agent's background coroutines."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fogorch.errors import FogorchError
from node_agent.clock import sleep

_RESTART_AFTER_S = 1.0

Loop = Callable[[], Coroutine[Any, Any, None]]


class Routines:
    """A bug goes to the event loop's exception handler, and never ends the agent.

    Otherwise one record that trips a bug would take down every node that it reaches. It counts as a bug too
    if a routine ends as cancelled though nobody cancelled it, as happens when something that it awaits is.
    """

    def __init__(self) -> None:
        self._running: dict[asyncio.Future[Any], Loop | None] = {}  # Ordered, so that runs replay.
        self._closed = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        if self._closed:
            task.cancel()
        return task

    def keep(self, loop: Loop) -> None:
        """Runs `loop` until it returns, starting it again if it raises."""
        self._running[self.spawn(loop())] = loop

    def let_go(self, call: Awaitable[object]) -> None:
        """For a call whose answer is of no interest, and whose failure something else will mend."""
        future = asyncio.ensure_future(call)
        self._running[future] = None
        future.add_done_callback(self._dropped)
        if self._closed:
            future.cancel()

    def cancel(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _restart(self, loop: Loop) -> None:
        await sleep(_RESTART_AFTER_S)
        self.keep(loop)

    def _finished(self, task: asyncio.Future[Any]) -> None:
        loop = self._running.pop(task)
        if bug := self._bug_in(task):
            _report(bug)
            if loop and not self._closed:
                self.spawn(self._restart(loop))

    def _bug_in(self, task: asyncio.Future[Any]) -> BaseException | None:
        try:
            return task.exception()
        except asyncio.CancelledError as cancelled:
            is_meant = self._closed or (isinstance(task, asyncio.Task) and task.cancelling())
            return None if is_meant else cancelled

    def _dropped(self, call: asyncio.Future[Any]) -> None:
        del self._running[call]
        if not call.cancelled() and (bug := call.exception()) and not isinstance(bug, FogorchError):
            _report(bug)


def _report(bug: BaseException) -> None:
    asyncio.get_running_loop().call_exception_handler({"message": "a bug in fogorch", "exception": bug})
