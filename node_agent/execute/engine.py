"""What the container engine last looked like, and whether it answers."""

from collections.abc import Callable

from fogorch.core.errors import EngineError
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.runtime import Runtime, Survey

_RECONNECT_S = 1.0


class Engine:
    def __init__(self, knowledge: Knowledge, runtime: Runtime) -> None:
        self.runtime = runtime
        self.survey = Survey()
        self.failure = ""
        self.failing_since = 0.0
        self._k = knowledge

    def pids(self) -> list[int]:
        return [container.pid for container in self.survey.containers.values() if container.running]

    async def look(self) -> None:
        try:
            self.survey = await self.runtime.survey()
        except EngineError as error:
            if not self.failure:
                self.failing_since = self._k.clock.now()
                self._k.events.record("engine-lost", str(error))
            self.failure = str(error)
        else:
            if self.failure:
                self._k.events.record("engine-back", f"the {self.runtime.kind} runtime answers again")
            self.failure = ""

    async def watch(self, changed: Callable[[], None]) -> None:
        while True:
            try:
                await self.runtime.watch(changed)
            except EngineError:
                changed()
            await self._k.clock.sleep(_RECONNECT_S)
