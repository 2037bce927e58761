"""Simulated: what calls between zones cost in bytes, time and CPU, for one call and for an idle fleet.

Bytes are those of the messages on every hop, without TLS. The CPU is this machine's, for all nodes together.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable
from contextlib import closing

from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from sim.network import NetworkConditions
from sim.stacks import compose_of, group_of_one
from sim.world import World

_HOP_S = 0.01
_BETWEEN_ZONES = (calls.FORWARD.name, calls.DELIVER.name)


def measure(world: World, act: Callable[[], object], times: int = 1) -> dict[str, float]:
    world.network.reset_counts()
    started_at, cpu_s = world.now, time.process_time()
    for _ in range(times):
        act()
    sent = world.network.sent_bytes
    return {
        "bytes_in_envelopes": round(sum(sent[name] for name in _BETWEEN_ZONES) / times),
        "bytes": round(sent.total() / times),
        "ms": round(1000 * (world.now - started_at) / times),
        "cpu_ms": round(1000 * (time.process_time() - cpu_s) / times, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zones", type=int, default=5)
    options = parser.parse_args()
    logging.disable()
    with closing(World(0, encoded=True)) as world:
        world.network.conditions = NetworkConditions((_HOP_S, _HOP_S))
        for zone in (f"z{number}" for number in range(options.zones)):
            world.add(f"{zone}-gateway", labels={"gateway": "true"}, zone=zone)
            world.add(f"{zone}-node", zone=zone)
        world.start()
        world.run_for(60)
        caller, user = world.machines["z1-node"].agent, world.client("z1-node")
        assert caller

        def call() -> None:
            world.complete(caller._zone_client.call("z2", calls.READ_HOME_RECORD, Query("web")))

        figures = {"first call": measure(world, call), "later call": measure(world, call, 200)}
        figures["idle hour, no stack"] = measure(world, lambda: world.run_for(3600))
        world.client().deploy(compose_of("web", group_of_one("app", everywhere=True)))
        world.run_for(120)
        figures["idle hour, one global stack"] = measure(world, lambda: world.run_for(3600))
        user.nodes()
        figures["fogorch nodes"] = measure(world, user.nodes, 20)
        figures["fogorch ps web"] = measure(world, lambda: user.tasks("web"), 20)
    for name, each in figures.items():
        print(json.dumps({"simulated": True, "what": name, **each}))


if __name__ == "__main__":
    main()
