"""How models get to the nodes of a zone."""

import asyncio
from collections.abc import Sequence

from fogorch.rpc.calls import Call, Q, R
from node_agent.transport.peers import Peers

MODEL_BYTES = 32 * 1024
LONGEST_PHASE_S = 6 * 3600
_AT_ONCE = 8


async def send_model(peers: Peers, nodes: Sequence[str], call: Call[Q, R], argument: Q) -> dict[str, R]:
    """To a few at a time, so that a slow link is not flooded. Returns the replies of those that answer."""
    turns, timeout_s = asyncio.Semaphore(_AT_ONCE), peers.timeout_s(_AT_ONCE * MODEL_BYTES)

    async def send(node: str) -> R | None:
        async with turns:
            return await peers.try_call(node, call, argument, timeout_s) if peers.is_present(node) else None

    replies = await asyncio.gather(*map(send, nodes))
    return {node: reply for node, reply in zip(nodes, replies, strict=True) if reply}
