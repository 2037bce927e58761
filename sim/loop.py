"""An asyncio event loop on virtual time: where a real one would sleep, this one moves its clock."""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _Timeline(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation waits for something that nothing will ever bring")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """What a real loop would only log, such as a bug in a background task, ends `run` with that exception."""

    def __init__(self) -> None:
        self._timeline = _Timeline()
        super().__init__(self._timeline)
        # After 100 days a float cannot hold the default nanosecond, and a timer that is due would never fire.
        self._clock_resolution = 1e-6
        self._bug: BaseException | None = None
        self.set_exception_handler(self._note)

    def time(self) -> float:
        return self._timeline.now

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self.run_until_complete(work)
        finally:
            bug, self._bug = self._bug, None
            if bug:
                raise bug from None

    def shut_down(self) -> None:
        self.set_exception_handler(lambda *_: None)
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks))
        self.close()

    def _note(self, _: object, context: dict[str, Any]) -> None:
        self._bug = self._bug or context.get("exception") or RuntimeError(context["message"])
        self.stop()
