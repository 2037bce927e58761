"""Many requests at the same instant, each entering at a node of its own."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, replace

from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import News
from fogorch.spec.stack import Stack
from node_agent.task_table.table import LOCAL_TASKS
from sim import recovery
from sim.checks.violations import ViolationError
from sim.safety import Safety
from sim.stacks import MIB, group_of_one
from sim.world import SMALL_BOX, World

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
    with contextlib.closing(World(seed)) as world:
        rng = world.rng
        for number in range(nodes):
            cores, memory_gib = rng.choice(((1, 1), (2, 2), (4, 4), (4, 8)))
            capacity = replace(SMALL_BOX, cpu_millis=1000 * cores, memory_bytes=1024 * memory_gib * MIB)
            world.add(f"n{number}", capacity)
        Safety(world)
        world.start()
        recovery.settle(world)

        sizes_mib = [rng.choice((256, 512, 768, 1536)) for _ in range(requests)]
        stacks = (
            Stack(
                f"s{number}", (group_of_one("app", cpu_millis=rng.choice((100, 250, 500)), memory_mib=size),)
            )
            for number, size in enumerate(sizes_mib)
        )
        signed = [world.trust.sign(Request(stack, counter=1), world.user) for stack in stacks]

        async def submit_all() -> None:
            entries = rng.choices(list(world.machines), k=requests)
            await asyncio.gather(
                *(world.call(n, calls.SUBMIT, News((s,))) for n, s in zip(entries, signed, strict=True))
            )

        world.network.calls.clear()
        started_at = world.now
        world.loop.run(submit_all())
        while len(_running(world)) < requests:
            if world.now - started_at > _PATIENCE_S:
                raise ViolationError(f"only {len(_running(world))} of {requests} run after {_PATIENCE_S} s")
            world.run_for(0.05)
        took_s = world.now - started_at
        recovery.settle(world)
        machines = world.machines.values()
        return Outcome(
            placed=_running(world).total(),
            memory_share=sum(sizes_mib) * MIB / sum(m.meter.capacity.memory_bytes for m in machines),
            bid_calls=world.network.calls[calls.ASK.name],
            award_calls=world.network.calls[calls.ADMIT.name],
            all_running_after_s=took_s,
            most_on_one_node=max(len(m.store.table(LOCAL_TASKS)) for m in machines),
        )


def _running(world: World) -> Counter[str]:
    engines = (machine.engine for machine in world.machines.values())
    return Counter(
        key.stack for engine in engines for key, container in engine.containers.items() if container.running
    )
