"""Asks a registry, on a user's behalf, what an image's name stands for, and which volumes it declares.

So users need no route to the registry themselves.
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

REGISTRY_TIMEOUT_S = 30.0


@dataclass(eq=False, repr=False)
class ImageInspector:
    _keyring: Keyring
    _peers: Peers
    _runtime: Runtime

    async def on_resolve(self, caller: str, query: ImageQuery) -> ImageAnswer:
        answer, peers = None, self._peers
        # A quick call comes first, so that the long timeout is never spent on a node that is down.
        if await peers.try_call(query.node, calls.READ_TASKS, Nothing()):
            answer = await peers.try_call(query.node, calls.INSPECT, query, REGISTRY_TIMEOUT_S)
        answer = answer or ImageAnswer(failure=f"{query.node} does not answer")
        if answer.volumes:
            return answer
        # Another node may have the image.
        zone, image = self._keyring.identity.zone, pinned(query.image, answer.pin)
        local = ImageQuery("", zone, image, is_unpinned=True, is_local=True)
        others, _ = await peers.ask_each(peers.members - {query.node}, calls.INSPECT, local)
        return replace(answer, volumes=next((each.volumes for each in others.values() if each.volumes), None))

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
