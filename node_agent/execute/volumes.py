"""Makes a task's volumes ready, and never makes a bound one anew."""

from fogorch.core.bindings import Stage
from fogorch.core.errors import EngineError
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.engine import Engine
from node_agent.execute.holdings import Holding
from node_agent.execute.launches import volume_names


async def prepare_volumes(k: Knowledge, engine: Engine, holding: Holding) -> None:
    """Once this has returned, the zone can learn that the data exists here, before any is written."""
    slot, group = holding.task.slot, holding.group
    bindings = k.ledger.bindings_for(slot.stack, group.claims, slot.replica)
    if sum(entry.record.usable_by(k.me) for entry in bindings) < len(group.claims):
        raise EngineError(f"its data is not bound to {k.me}")
    existing = {e.record.claim for e in bindings if e.record.stage is Stage.HELD or not e.record.may_be_empty}
    names = volume_names(slot, group)
    for volume in group.volumes:
        name = names[volume.key]
        if not volume.external and volume.claim not in existing:
            await engine.runtime.create_volume(name)
        elif name not in (await engine.runtime.survey()).volumes:
            advice = "create it" if volume.external else "restore it, or use `fogorch move --allow-empty`"
            raise EngineError(f"volume {name} is missing on {k.me}; {advice}")
    # Another service of the group, or a move, may have got there while the volumes were being made.
    current = k.ledger.bindings_for(slot.stack, group.claims, slot.replica)
    fresh = [entry for entry in bindings if entry.record.stage is not Stage.HELD and entry in current]
    if fresh:
        await k.ledger.promise(entry.record.advance(Stage.HELD, entry.signed) for entry in fresh)
