"""One learner that is handed every node's samples. It shows what federation gives up by sharing none."""

import asyncio
import math

from fogorch.learning import models, profiling
from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator import network, training
from fogorch.learning.estimator.files import shipped_model
from fogorch.learning.messages import Release
from fogorch.learning.profiles import NodeProfiles, Profile
from fogorch.security.identity import Identity, Role
from node_agent.agent import Agent
from sim.world import World


class PooledLearner:
    """It trains as a node does in a round, and needs neither messages nor screening."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._starting = world.settings.learning.starting or shipped_model()
        self._credentials = world.issue(Identity(Role.CONTROLLER, "pooled"))

    async def run(self) -> None:
        weights, number = self._starting.weights, 0
        while True:
            await asyncio.sleep(self._world.settings.learning.round_every_s)
            agents = [machine.agent for machine in self._world.machines.values() if machine.agent]
            weights, number = self._trained(weights, agents), number + 1
            release = Release(number, number, models.pack(weights), profiles=_profiles_of(agents))
            signed = self._world.trust.sign(release, self._credentials)
            for agent in agents:
                agent.records.receive([signed], source="")

    def _trained(self, weights: Arrays, agents: list[Agent]) -> Arrays:
        if not (histories := [history for agent in agents for history in agent.estimator.histories()]):
            return weights
        work = training.training_input(
            weights, {}, self._starting, histories, self._world.rng.getrandbits(32)
        )
        trained, held_back = training.outcome(training.train_locally(work))
        return min(weights, trained, key=lambda each: network.loss(each, held_back))


def _profiles_of(agents: list[Agent]) -> tuple[Profile, ...]:
    records = (
        entry.record
        for agent in agents
        for entry in agent.records.all(NodeProfiles)
        if entry.record.node == agent.me
    )
    everything = profiling.of_sender(profile for record in records for profile in record.profiles)
    return profiling.shared([everything], math.inf)
