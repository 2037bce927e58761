"""Simulated: the bytes that the update of a global service moves, with one node in each zone.

Every call counts but those by which gateways keep their directory, since these are not about any stack. Zones
change one after another, so a larger fleet takes longer. What the stack sends in any case is measured over an
idle time of the same length, and is reported apart.
"""

import argparse
import json
import logging
from contextlib import closing
from dataclasses import replace

from fogorch.rpc.calls import SYNC_DIRECTORY
from fogorch.spec.stack import Pace
from sim.stacks import compose_of, group_of_one
from sim.world import World

_REST_S = 60
"""Long enough for the last news to spread, and for polls to fall back to their idle pace."""


def images(world: World) -> list[str]:
    engines = (machine.engine for machine in world.machines.values())
    return [e.launches[key].service.image for e in engines for key, c in e.containers.items() if c.running]


def deploy(world: World, image: str) -> None:
    group = replace(group_of_one("app", image=image, everywhere=True), update=Pace(monitor_s=2))
    world.client().deploy(compose_of("shop", group), pin=False)
    while images(world) != [image] * len(world.machines):
        world.run_for(1)
    world.run_for(_REST_S)


def sent_bytes(world: World) -> int:
    return world.network.sent_bytes.total() - world.network.sent_bytes[SYNC_DIRECTORY.name]


def measure(zones: int, seed: int) -> dict:
    with closing(World(seed, encoded=True)) as world:
        for number in range(zones):
            world.add(f"n{number}", zone=f"z{number}")
        world.start()
        while min(machine.agent.zones_known for machine in world.machines.values()) < zones:
            world.run_for(5)
        deploy(world, "app:1")
        world.run_for(2 * _REST_S)
        world.network.reset_counts()
        began_at = world.now
        deploy(world, "app:2")
        took_s, total = world.now - began_at, sent_bytes(world)
        world.network.reset_counts()
        world.run_for(took_s)
        idle = sent_bytes(world)
    return {"zones": zones, "took_s": round(took_s - _REST_S), "bytes": total - idle, "idle_bytes": idle}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zones", type=int, nargs="+", default=[30, 100, 200])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    runs = [measure(zones, options.seed) for zones in options.zones]
    growth = round(runs[-1]["bytes"] / runs[-2]["bytes"], 2) if runs[1:] else None
    print(json.dumps({"simulated": True, "growth_of_the_last_step": growth, "runs": runs}))


if __name__ == "__main__":
    main()
