"""Asks a registry, on a user's behalf, what an image's name stands for, and which volumes it declares.

Users need no route to it themselves.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import EngineError
from fogorch.records.blobs import ImageAnswer, ImageQuery, ImageVolumes, unseal_login
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.spec.stack import pinned
from node_agent.runtime.interface import Runtime
from node_agent.store.keyring import Keyring
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient

_PATIENCE_S = 30.0


@dataclass(eq=False, repr=False)
class ImageResolver:
    _zone: str
    _keyring: Keyring
    _peers: Peers
    _zone_client: ZoneClient
    _runtime: Runtime

    async def on_resolve_anywhere(self, caller: str, query: ImageQuery) -> ImageAnswer:
        return await self._zone_client.call(query.zone, calls.RESOLVE, query, _PATIENCE_S)

    async def on_resolve(self, caller: str, query: ImageQuery) -> ImageAnswer:
        answer = None
        if await self._peers.try_call(
            query.node, calls.READ_TASKS, Nothing()
        ):  # Patience is for the registry alone.
            answer = await self._peers.try_call(query.node, calls.INSPECT, query, _PATIENCE_S)
        answer = answer or ImageAnswer(failure=f"{query.node} does not answer")
        if not answer.volumes:  # Another node may have the image.
            local = ImageQuery(
                "", self._zone, pinned(query.image, answer.pin), is_unpinned=True, is_local=True
            )
            others, _ = await self._peers.ask_each(self._peers.members - {query.node}, calls.INSPECT, local)
            answer = replace(
                answer, volumes=next(filter(None, (each.volumes for each in others.values())), None)
            )
        return answer

    async def on_inspect(self, caller: str, query: ImageQuery) -> ImageAnswer:
        login, answer = unseal_login(query, self._keyring.credentials.key), ImageAnswer()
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
