"""Simulated: how the protocol's costs, and the simulator's own, grow with the fleet.

Each size is one `fogorch sim run` in a process of its own, with a deployment for every ten nodes unless told.
"""

import argparse
import json
import os
import subprocess
import sys

from sim.run.memory import estimate_bytes
from sim.scenario.reader import find_scenario, read_scenario


def run(nodes: int, deployments: int, duration: str) -> dict:
    flags = {"nodes": str(nodes), "deployments": str(deployments), "duration": duration}
    argv = [sys.executable, "-m", "fogorch", "sim", "run", "--topology", "topozoo/Geant2012", "--json"]
    cpu_before_s = os.times().children_user + os.times().children_system
    found = json.loads(
        subprocess.check_output([*argv, *(f"--{key}={value}" for key, value in flags.items())])
    )
    own, central, knowing = (found["schedulers"][name] for name in ("fogorch", "central", "all-knowing"))
    costs = ("messages_per_placement", "nodes_scored_per_placement", "busiest_calls_per_s")
    return {
        **{
            key: found[key]
            for key in ("nodes", "zones", "deployments", "placed", "simulated_s", "history_digest")
        },
        "wall_s": round(found["wall_s"]),
        "cpu_s": round(os.times().children_user + os.times().children_system - cpu_before_s),
        "peak_mib": found["peak_memory_bytes"] >> 20,
        "estimated_mib": estimate_bytes(read_scenario(find_scenario("backbone"), flags)) >> 20,
        **{key: round(own[key], 3) for key in (*costs, "idle_messages_per_node_s", "idle_bytes_per_node_s")},
        "central": {key: round(central[key], 1) for key in costs},
        "placed_work_to_all_knowing": round(own["placed_work"] / knowing["placed_work"], 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--nodes-per-deployment", type=int, default=10)
    parser.add_argument("--duration", default="2m")
    options = parser.parse_args()
    runs = []
    for nodes in options.nodes:
        runs.append(run(nodes, nodes // options.nodes_per_deployment, options.duration))
        print(runs[-1], flush=True)
    keys = ("messages_per_placement", "idle_messages_per_node_s", "idle_bytes_per_node_s")
    growth = {key: round(runs[-1][key] / runs[0][key], 2) for key in keys}
    print(json.dumps({"simulated": True, "growth": growth, "runs": runs}))


if __name__ == "__main__":
    main()
