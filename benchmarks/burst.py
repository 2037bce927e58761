"""Simulated: what it costs to place many requests that all arrive at once."""

import argparse
import json
import time

from sim.burst import run_burst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started_at = time.monotonic()
    outcome = run_burst(options.nodes, options.requests, options.seed)
    per_placement = (outcome.bid_calls + outcome.award_calls) / outcome.placed
    figures = {
        "simulated": True,
        "nodes": options.nodes,
        "requests": options.requests,
        "placed": outcome.placed,
        "memory_asked_share": round(outcome.memory_share, 2),
        "calls_per_placement": round(per_placement, 1),
        "awards_per_placement": round(outcome.award_calls / outcome.placed, 2),
        "share_of_asking_every_node_once": round(per_placement / options.nodes, 3),
        "all_running_after_s": round(outcome.all_running_after_s, 2),
        "most_on_one_node": outcome.most_on_one_node,
        "wall_s": round(time.monotonic() - started_at),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
