"""Asks a registry, on a user's behalf, what an image's name stands for.

Users need no route to it themselves.
"""

from fogorch.core import calls
from fogorch.core.errors import EngineError
from fogorch.core.messages import Nothing
from fogorch.core.parcels import ImageAnswer, ImageQuery, unseal_login
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.runtime import Runtime
from node_agent.fleet.border import Border

_PATIENCE_S = 30.0


class ImageResolver:
    def __init__(self, knowledge: Knowledge, border: Border, runtime: Runtime) -> None:
        self._k = knowledge
        self._border = border
        self._runtime = runtime
        knowledge.router.add(calls.RESOLVE, self._on_resolve_anywhere)
        knowledge.for_zone.add(calls.RESOLVE, self._on_resolve)
        knowledge.router.add(calls.INSPECT, self._on_inspect)

    async def _on_resolve_anywhere(self, caller: str, query: ImageQuery) -> ImageAnswer:
        return await self._border.call(query.zone, calls.RESOLVE, query, _PATIENCE_S)

    async def _on_resolve(self, caller: str, query: ImageQuery) -> ImageAnswer:
        k, answer = self._k, None
        if await k.try_call(query.node, calls.READ_TASKS, Nothing()):  # Patience is for the registry alone.
            answer = await k.try_call(query.node, calls.INSPECT, query, _PATIENCE_S)
        return answer or ImageAnswer(failure=f"{query.node} does not answer")

    async def _on_inspect(self, caller: str, query: ImageQuery) -> ImageAnswer:
        try:
            return ImageAnswer(
                await self._runtime.resolve(query.image, unseal_login(query, self._k.credentials.key))
            )
        except EngineError as error:
            return ImageAnswer(failure=str(error))
