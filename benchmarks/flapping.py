"""Simulated: the starts that a flapping link causes in half an hour, and how long slots go unserved.

A slot is unserved while no copy of it runs on the nodes that are never cut off, or on one that reaches them.
"""

import argparse
import json
import logging
import random
from contextlib import closing
from typing import NamedTuple

from node_agent.settings import TIMINGS
from sim import recovery
from sim.safety import Safety
from sim.stacks import compose_of, group_of_one
from sim.world import World

_STACKS, _REPLICAS = ("web", "api"), 5
_DURATION_S, _STEP_S = 1800, 0.5


class Pattern(NamedTuple):
    """Each cut and each gap lasts up to `jitter` of its length more, or less."""

    down_s: float
    up_s: float
    nodes: int = 5
    flapping: int = 1
    jitter: float = 0.0


PATTERNS = {
    "30 s of every minute": Pattern(30, 30),
    "10 s of every 2 minutes": Pattern(10, 110),
    "one of two nodes": Pattern(30, 30, nodes=2),
    # The constants were chosen on the patterns above alone.
    "5 s of every 20 s": Pattern(5, 15),
    "50 s of every minute": Pattern(50, 10),
    "2 of every 4 minutes": Pattern(120, 120),
    "30 s of every 6 minutes": Pattern(30, 330),
    "at random, about 30 s of every minute": Pattern(30, 30, jitter=0.9),
    "two of five nodes together": Pattern(30, 30, flapping=2),
    "two of four nodes together": Pattern(30, 30, nodes=4, flapping=2),
    "one of three nodes": Pattern(30, 30, nodes=3),
    "one of twelve nodes": Pattern(30, 30, nodes=12),
}


def run(pattern: Pattern, seed: int, timing: str) -> dict[str, float]:
    """The seed also chooses which nodes flap, so that some runs cut off a steward."""
    names, rng = [f"n{number}" for number in range(pattern.nodes)], random.Random(seed)
    flapping = [names[(seed + step) % len(names)] for step in range(pattern.flapping)]
    steady = [name for name in names if name not in flapping]
    with closing(World(seed, TIMINGS[timing])) as world:
        engines = {name: world.add(name).engine for name in names}
        Safety(world)
        world.start()
        recovery.settle(world)
        for stack in _STACKS:
            world.client().deploy(compose_of(stack, group_of_one("app", replicas=_REPLICAS)))
        recovery.settle(world)
        world.run_for(30)
        before = {name: engine.starts.total() for name, engine in engines.items()}
        unserved_s, end = 0.0, world.now + _DURATION_S
        while world.now < end:
            for length_s, serving in ((pattern.down_s, steady), (pattern.up_s, names)):
                world.heal()
                world.partition(serving, [name for name in names if name not in serving])
                for _ in range(round(length_s * (1 + pattern.jitter * rng.uniform(-1, 1)) / _STEP_S)):
                    world.run_for(_STEP_S)
                    up = {key for name in serving for key, c in engines[name].containers.items() if c.running}
                    unserved_s += _STEP_S * (len(_STACKS) * _REPLICAS - len(up))
        starts = {name: engine.starts.total() - before[name] for name, engine in engines.items()}
        return {
            "starts": sum(starts.values()),
            "starts_on_steady_nodes": sum(starts[name] for name in steady),
            "unserved_slot_s": unserved_s,
            "settled_after_s": recovery.settle(world),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--timing", choices=TIMINGS, default="lan")
    parser.add_argument("--patterns", type=int, help="run only the first so many")
    options = parser.parse_args()
    logging.disable()
    for name, pattern in list(PATTERNS.items())[: options.patterns]:
        runs = [run(pattern, seed, options.timing) for seed in range(options.seeds)]
        ranges = {key: [pick(each[key] for each in runs) for pick in (min, max)] for key in runs[0]}
        print(json.dumps({"simulated": True, "pattern": name, **ranges}), flush=True)


if __name__ == "__main__":
    main()
