"""Simulated: real agents and a real controller learn from nothing, beside training on all their data at once.

Half of the Bitbrains machines are sorted by size and dealt in that order to 20 nodes in 4 zones. Each node
has its machines' last week. The loss is measured on the other half.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import _traces
from controller.estimator.rounds import Policy
from fogorch.learning.estimator import network
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import WEEK
from fogorch.learning.estimator.training import UsageHistory, examples_from, joined
from fogorch.records.tasks import Slot
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import Constraint, Group, Service
from node_agent.settings import WAN, Learning, Monitoring
from sim.learning import add_history, make_liar
from sim.stacks import compose_of
from sim.world import World

NODES, ZONES = 20, 4
PACE = Policy(every_s=120, deadline_s=60)
FROM_NOTHING = Learning(starting=StartingModel.untrained())
RACK = Resources(10**7, 2**46, 2**50, 10**11, 10**11)
SPREAD, TOGETHER = (2, 7, 12, 17), (15, 16, 17, 18)
RUNS = {
    "clean": {},
    **{lie: dict.fromkeys(SPREAD, lie) for lie in ("garbage", "flipped", "huge")},
    **{f"{lie}_in_one_zone": dict.fromkeys(TOGETHER, lie) for lie in ("garbage", "flipped", "huge")},
}


def life_of(trace):
    return UsageHistory(trace.series[-WEEK:], Chart(*(part[-1] for part in trace.chart)))


def examples(histories, held_back):
    rng = np.random.default_rng(0)
    return joined(examples_from(history, 1000, rng, held_back) for history in histories)


def train_on(histories):
    return network.train(
        network.untrained(), examples(histories, False), 12_000, 5e-3, np.random.default_rng(0)
    )


def federate(shares, rounds, liars):
    with closing(World(0, WAN)) as zone:
        groups = []
        for number, histories in enumerate(shares):
            machine = zone.add(f"n{number}", RACK, zone=f"z{number * ZONES // NODES}")
            machine.settings = replace(
                machine.settings, monitoring=Monitoring(60, 60, detector="off"), learning=FROM_NOTHING
            )
            machine.meter.behaviour = lambda _: {}
            if number in liars:
                make_liar(machine, liars[number], seed=number)
            for history in histories:
                radar = {
                    a: level
                    for a, level in zip(AXES, history.chart.levels.tolist(), strict=True)
                    if level >= 0
                }
                name, here = f"s{len(groups)}", Constraint("node.name", machine.name)
                groups.append(Group(name, (Service(name, "app:1", radar=radar),), constraints=(here,)))
                add_history(machine.archive, machine.name, Slot("fleet", name, 0), groups[-1], history.series)
        zone.start()
        zone.run_for(WAN.settle_s)
        zone.client().wait(zone.client().deploy(compose_of("fleet", *groups)), timeout_s=1000)
        zone.add_controller("cloud", PACE, first=network.untrained())
        zone.run_for(rounds * PACE.every_s)
        return zone.machines["n0"].agent.selector.weights["global"], zone.client().estimator().releases


def main() -> None:
    parser = _traces.options(__doc__)
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    traces = _traces.load(options.data, "bitbrains")
    histories = [
        life_of(trace) for trace in sorted(traces[::2], key=lambda trace: tuple(trace.requested[-1, :2]))
    ]
    shares = [[histories[number] for number in part] for part in np.array_split(range(len(histories)), NODES)]
    loss = partial(network.loss, examples=examples(map(life_of, traces[1::2]), None))
    with ProcessPoolExecutor() as pool:
        runs = pool.map(partial(federate, shares, options.rounds), [RUNS[name] for name in options.runs])
        pooled, *alone = map(loss, pool.map(train_on, [histories, *shares]))
        figures = {"simulated": True, "rounds": options.rounds, "pooled_loss": round(pooled, 4)}
        figures["ratio_to_pooled"] = ratios = {
            "untrained": loss(network.untrained()) / pooled,
            "alone": np.mean(alone) / pooled,
        }
        for name, (weights, releases) in zip(options.runs, runs, strict=True):
            ratios[name] = loss(weights) / pooled
            print(
                f"{name}: {releases.current} versions in {len(releases.rounds)} rounds; the last:",
                releases.rounds[-1].outcome,
                releases.rounds[-1].dropped,
            )
    figures["ratio_to_pooled"] = {name: round(float(ratio), 3) for name, ratio in ratios.items()}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
