"""Weeks of comings and goings in one zone, and what they leave in an agent's memory and on its disk."""

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from random import Random
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from fogorch.client import FogorchError
from fogorch.codec import wire
from fogorch.spec.usage import METRICS
from node_agent.settings import Settings
from sim.machine import Machine
from sim.stacks import MIB, compose_of, group_of_one
from sim.world import World

_NODES = "abc"
_WATCHED = "a"
"""It is cut off like the others, but never restarted: that would hide a leak."""
_USUAL = dict(zip(METRICS, (0.05, 40 * MIB, 5 * MIB, 0, 20_000, 30_000, 60_000), strict=True))


@dataclass(frozen=True, slots=True)
class Reading:
    """`memory` is by type of object, and `disk` by table. `changes` counts those made so far."""

    memory: Counter[str]
    disk: Counter[str]
    changes: Counter[str]


@dataclass(frozen=True, slots=True)
class Churn:
    """One change comes every `every_s`, and one in ten is a fault. Stacks take their names from a pool."""

    settings: Settings
    every_s: float
    names: int
    seed: int = 0

    def run(self, readings: int, between_s: float) -> Iterator[Reading]:
        rng, made = Random(self.seed), Counter[str]()
        with closing(World(self.seed, encoded=True)) as world:
            world.settings = self.settings
            for name in _NODES:
                world.add(name).meter.behaviour = lambda _: {
                    m: x * rng.gauss(1, 0.05) for m, x in _USUAL.items()
                }
            world.start()
            for number in range(1, readings + 1):
                while world.now < number * between_s:
                    with suppress(FogorchError):
                        step = self._inject_fault if rng.random() < 0.1 else self._change
                        made[step(world, rng)] += 1
                    world.run_for(self.every_s)
                world.trust.forget()
                yield _read(world, world.machines[_WATCHED], made)

    def _change(self, world: World, rng: Random) -> str:
        client, stack = world.client(rng.choice(_NODES)), f"stack-{rng.randrange(self.names)}"
        match kind := rng.choice(("deploy", "deploy", "scale", "restart", "remove", "label")):
            case "deploy":
                shape: Any = rng.choice(
                    ({}, {}, {"has_data": True}, {"is_fenced": True}, {"everywhere": True})
                )
                service, image = f"app-{rng.randrange(3)}", f"app:{round(world.now)}"
                client.deploy(compose_of(stack, group_of_one(service, image=image, **shape)))
            case "scale":
                client.scale(stack, {task.service: rng.randint(1, 3) for task in client.tasks(stack)[:1]})
            case "restart":
                client.restart(stack)
            case "remove":
                client.remove(stack, volumes=rng.random() < 0.5)
            case "label":
                client.label(rng.choice(_NODES), {"shift": str(round(world.now))})
        return kind

    def _inject_fault(self, world: World, rng: Random) -> str:
        kind, others = rng.choice(("power cut", "kill", "partition")), _NODES.replace(_WATCHED, "")
        match kind:
            case "power cut":
                world.machines[rng.choice(others)].power_off()
            case "kill":
                world.machines[rng.choice(others)].kill_agent()
            case "partition":
                world.cut_off(rng.choice(_NODES))
        world.run_for(self.every_s)
        world.heal()
        world.start()
        return kind


def _read(world: World, machine: Machine, made: Counter[str]) -> Reading:
    disk = Counter({"samples": machine.archive.size_bytes()})
    for table, records in machine.store._tables.items():
        disk[table.name] = sum(len(key) + len(wire.encode(record)) for key, record in records.items())
    outside = (world.loop, world.network, world.trust, machine, machine.store, machine.engine, machine.meter)
    return Reading(_sizes(machine.agent, outside), disk, made.copy())


def _sizes(root: object, outside: tuple[object, ...]) -> Counter[str]:
    """Sums by type all that can be reached from `root`, except for code and for what lies `outside`."""
    gc.collect()
    sizes, seen, waiting = Counter[str](), set(map(id, outside)), [root]
    seen |= {id(vars(module)) for module in sys.modules.values() if isinstance(module, ModuleType)}
    while waiting:
        found = waiting.pop()
        if id(found) not in seen and not isinstance(found, type | ModuleType | BuiltinFunctionType):
            seen.add(id(found))
            sizes[type(found).__name__] += sys.getsizeof(found)
            waiting += (
                (found.__closure__ or ()) if isinstance(found, FunctionType) else gc.get_referents(found)
            )
    return sizes
