"""Asks a registry, on a user's behalf, what an image's name stands for, and which volumes it declares.

Users need no route to it themselves.
"""

from contextlib import suppress
from dataclasses import replace

from fogorch.errors import EngineError
from fogorch.records.blobs import ImageAnswer, ImageQuery, ImageVolumes, unseal_login
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.spec.stack import pinned
from node_agent.membership.knowledge import Knowledge
from node_agent.runtime.interface import Runtime
from node_agent.zones.client import ZoneClient

_PATIENCE_S = 30.0


class ImageResolver:
    def __init__(self, knowledge: Knowledge, zone_client: ZoneClient, runtime: Runtime) -> None:
        self._k = knowledge
        self._zone_client = zone_client
        self._runtime = runtime
        knowledge.router.add(calls.RESOLVE, self._on_resolve_anywhere)
        knowledge.for_zone.add(calls.RESOLVE, self._on_resolve)
        knowledge.router.add(calls.INSPECT, self._on_inspect)

    async def _on_resolve_anywhere(self, caller: str, query: ImageQuery) -> ImageAnswer:
        return await self._zone_client.call(query.zone, calls.RESOLVE, query, _PATIENCE_S)

    async def _on_resolve(self, caller: str, query: ImageQuery) -> ImageAnswer:
        k, answer = self._k, None
        if await k.try_call(query.node, calls.READ_TASKS, Nothing()):  # Patience is for the registry alone.
            answer = await k.try_call(query.node, calls.INSPECT, query, _PATIENCE_S)
        answer = answer or ImageAnswer(failure=f"{query.node} does not answer")
        if not answer.volumes:  # Another node may have the image.
            local = ImageQuery("", k.zone, pinned(query.image, answer.pin), is_unpinned=True, is_local=True)
            others, _ = await k.ask_each(k.membership.members.keys() - {query.node}, calls.INSPECT, local)
            answer = replace(
                answer, volumes=next(filter(None, (each.volumes for each in others.values())), None)
            )
        return answer

    async def _on_inspect(self, caller: str, query: ImageQuery) -> ImageAnswer:
        login, answer = unseal_login(query, self._k.credentials.key), ImageAnswer()
        try:
            if not query.is_unpinned:
                answer = ImageAnswer(await self._runtime.resolve(query.image, login))
        except EngineError as error:
            answer = ImageAnswer(failure=str(error))
        with suppress(EngineError):
            image, is_local = pinned(query.image, answer.pin), query.is_local or bool(answer.failure)
            paths = await self._runtime.declared_volumes(image, login, is_local=is_local)
            answer = replace(answer, volumes=None if paths is None else ImageVolumes(paths))
        return answer
