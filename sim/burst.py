"""Many requests at the same instant, each entering at a node of its own."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, replace

from fogorch.core import calls
from fogorch.core.messages import News
from fogorch.core.requests import Request
from fogorch.core.stack import Stack
from node_agent.execute.holdings import HOLDINGS
from sim import recovery
from sim.safety import Safety, ViolationError
from sim.stacks import MIB, group_of_one
from sim.zone import SMALL_BOX, Zone

_PATIENCE_S = 120


@dataclass(frozen=True, slots=True)
class Outcome:
    """The calls are those that crossed the network. `memory_share` is how much of the zone was asked for."""

    placed: int
    memory_share: float
    bid_calls: int
    award_calls: int
    all_running_after_s: float
    most_on_one_node: int


def run_burst(nodes: int, requests: int, seed: int = 0) -> Outcome:
    """Raises `ViolationError` if a node is ever over-committed, or a request does not end up running once."""
    with contextlib.closing(Zone(seed)) as zone:
        rng = zone.rng
        for number in range(nodes):
            cores, memory_gib = rng.choice(((1, 1), (2, 2), (4, 4), (4, 8)))
            zone.add(
                f"n{number}",
                replace(SMALL_BOX, cpu_millis=1000 * cores, memory_bytes=1024 * memory_gib * MIB),
            )
        Safety(zone)
        zone.start()
        recovery.settle(zone)

        sizes_mib = [rng.choice((256, 512, 768, 1536)) for _ in range(requests)]
        stacks = (
            Stack(
                f"s{number}", (group_of_one("app", cpu_millis=rng.choice((100, 250, 500)), memory_mib=size),)
            )
            for number, size in enumerate(sizes_mib)
        )
        signed = [zone.trust.sign(Request(stack, counter=1), zone.user) for stack in stacks]

        async def submit_all() -> None:
            entries = rng.choices(list(zone.machines), k=requests)
            await asyncio.gather(
                *(zone.call(n, calls.SUBMIT, News((s,))) for n, s in zip(entries, signed, strict=True))
            )

        zone.network.calls.clear()
        started_at = zone.now
        zone.loop.run(submit_all())
        while len(_running(zone)) < requests:
            if zone.now - started_at > _PATIENCE_S:
                raise ViolationError(f"only {len(_running(zone))} of {requests} run after {_PATIENCE_S} s")
            zone.run_for(0.05)
        took_s = zone.now - started_at
        recovery.settle(zone)
        return Outcome(
            placed=_running(zone).total(),
            memory_share=sum(sizes_mib)
            * MIB
            / sum(m.meter.capacity.memory_bytes for m in zone.machines.values()),
            bid_calls=zone.network.calls[calls.ASK.name],
            award_calls=zone.network.calls[calls.ADMIT.name],
            all_running_after_s=took_s,
            most_on_one_node=max(len(machine.store.table(HOLDINGS)) for machine in zone.machines.values()),
        )


def _running(zone: Zone) -> Counter[str]:
    engines = (machine.engine for machine in zone.machines.values())
    return Counter(
        key.stack for engine in engines for key, container in engine.containers.items() if container.running
    )
