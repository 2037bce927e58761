"""A simulated fleet whose nodes each have a service with two days of history."""

from dataclasses import replace

import numpy as np

from controller.estimator.rounds import Policy
from fogorch.learning.estimator.summaries import DAY
from fogorch.records.tasks import Slot
from fogorch.spec.stack import Constraint
from node_agent.settings import LAN, Learning, Monitoring
from sim.learning import add_history
from sim.stacks import MIB, compose_of, group_of_one
from sim.world import SMALL_BOX
from tests.support.stories import StoryZone

PACE = Policy(every_s=60, deadline_s=20)


def wavy(seed, length=2 * DAY):
    """CPU that comes in bursts on the hour, and steady memory."""
    rng, series = np.random.default_rng(seed), np.full((length, 5), np.nan)
    series[:, 0] = 0.05 * rng.lognormal(0, 0.1, length) * (1 + 4 * (np.arange(length) % 12 == 0))
    series[:, 1] = 50 * MIB * rng.lognormal(0, 0.01, length)
    return series


class LearningFleet(StoryZone):
    """A node's zone is the first letter of its name, and its cores and GiB are the number after that."""

    def __init__(self, *names, seed=0, **learning):
        super().__init__(seed, LAN, encoded=True)
        groups = []
        for number, name in enumerate(names):
            size = int(name[1:])
            box = replace(SMALL_BOX, cpu_millis=1000 * size, memory_bytes=size * 2**30)
            machine = self.add(name, box, zone=name[0])
            settings = {"monitoring": Monitoring(detector="off"), "learning": Learning(**learning)}
            machine.settings = replace(machine.settings, **settings)
            machine.meter.behaviour = lambda _: {"cpu": 0.05, "memory": 50 * MIB}
            groups.append(replace(group_of_one(name), constraints=(Constraint("node.name", name),)))
            add_history(machine.archive, name, Slot("fleet", name, 0), groups[-1], wavy(number))
        self.start()
        self.run_for(2)
        self.client().wait(self.client().deploy(compose_of("fleet", *groups)))

    def releases(self):
        return self.client().estimator().releases

    def learners(self):
        return {info.node: info for info in self.client().estimator().learners}

    def await_round(self, number):
        """Returns it once it is closed, and its result has spread."""
        for _ in range(100 * number):
            self.run_for(1)
            if found := [r for r in self.releases().rounds if (r.number, r.phase) == (number, "closed")]:
                self.run_for(3)
                return found[0]
        raise AssertionError(f"round {number} did not end")

    def await_leader(self):
        for _ in range(1000):
            self.run_for(0.2)
            if leaders := [name for name, info in self.learners().items() if info.is_leading]:
                return leaders[0]
        raise AssertionError("nobody leads")
