"""Takes a turn from a stack's steward, in any zone, to the host that has asked for it."""

from dataclasses import dataclass

from fogorch.records.rollouts import Turn
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from node_agent.gossip.broadcast import Gossip
from node_agent.task_table.publisher import StatusPublisher
from node_agent.tasks.reconciler import TaskReconciler


@dataclass(eq=False, repr=False)
class Turns:
    """The ticket is what gives a caller the right: only the host's zone and the stack's home are shown it."""

    _gossip: Gossip
    _publisher: StatusPublisher
    _reconciler: TaskReconciler

    async def on_give(self, caller: str, turn: Turn) -> Nothing:
        await self._gossip.pull([turn.node], calls.TAKE_TURN, turn)
        return Nothing()

    async def on_take(self, caller: str, turn: Turn) -> News:
        await self._reconciler.take_turn(turn)
        return News((self._publisher.publish().signed,))
