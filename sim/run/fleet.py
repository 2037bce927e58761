"""A plan, played out on the real agents, the real client and the real controller."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from fogorch.client import Client, ComposeFile
from fogorch.errors import FogorchError, InputError
from fogorch.learning import calls as learning_calls
from fogorch.learning.estimator.summaries import SAMPLE_S
from fogorch.learning.plugins import Plugin
from fogorch.rpc import calls
from fogorch.spec.resources import AXES
from fogorch.spec.usage import Usage
from node_agent.estimate.model_selector import GLOBAL, STARTING, ZONE
from node_agent.monitor.samples import Subject
from node_agent.routines import Routines
from node_agent.runtime.interface import ContainerKey, OomCause
from sim.run.fault_injector import FaultInjector
from sim.run.metrics import MetricsCollector
from sim.run.outcome import Outcome
from sim.run.pooled_learner import PooledLearner
from sim.run.topology_source import SimTopologySource
from sim.scenario.layout import PORT
from sim.scenario.model import Arm, Scheduler
from sim.scenario.plan import CONTROLLER, Deployment, Plan
from sim.world import World

Progress = Callable[[str, float], None]
"""It is called with a stage's name, and the share of that stage that is done."""

_UPKEEP = (calls.PROBE.name, calls.PROBE_FOR.name, calls.SYNC_DIRECTORY.name, calls.PUBLISH.name)
_LEARNING = tuple(call.name for call in vars(learning_calls).values() if isinstance(call, calls.Call))


class Fleet:
    """The fleet forms on a flat network with no faults. Time and all counts start once it has formed."""

    def __init__(self, plan: Plan, plugin: Plugin, progress: Progress) -> None:
        scenario, self._boxes = plan.scenario, plan.layout.boxes
        self.world = World(scenario.seed)
        self.world.settings = replace(scenario.settings, plugin=plugin)
        self.warm_up_s = 0.0
        self._plan = plan
        self._progress = progress
        self._site_graph = plan.layout.site_graph(scenario)
        self._metrics = MetricsCollector(plan, self._site_graph)
        self._routines = Routines()
        self._source = SimTopologySource(self.world, plan, self._site_graph)
        self._running: dict[int, list[ContainerKey]] = {}
        self._zones: dict[str, list[str]] = {}
        self._sample = 0.0
        self._uses: dict[Subject, Usage] = {}

    def run(self) -> Outcome:
        world, scenario = self.world, self._plan.scenario
        self._build()
        if scenario.controller:
            starting = scenario.settings.learning.starting
            policy = replace(scenario.controller, plugin=world.settings.plugin)
            world.add_controller(CONTROLLER, policy, first=starting.weights if starting else None)
            self._site_graph.site_of[CONTROLLER] = self._plan.layout.centre
        world.loop.run(self._warm_up())
        self.warm_up_s = world.now
        world.network.site_graph = self._site_graph
        world.network.reset_counts()
        if scenario.learning is Arm.POOLED:
            world.loop.call_soon(lambda: self._routines.spawn(PooledLearner(world).run()))
        world.loop.run(self._play())
        return self._outcome()

    @property
    def _now(self) -> float:
        return self.world.now - self.warm_up_s

    def _build(self) -> None:
        for node, box in enumerate(self._boxes):
            machine = self.world.add(
                box.name, box.kind.capacity, box.kind.labels, box.zone, f"{box.host}:{PORT}"
            )
            machine.meter.behaviour = self._use
            machine.engine.on_change.append(partial(self._note_containers, node))
            machine.oom_killer.on_kill.append(partial(self._note_kill, node))
            self._zones.setdefault(box.zone, []).append(box.name)
            self.world.loop.run(machine.start())
            self._progress("starting agents", (node + 1) / len(self._boxes))

    async def _warm_up(self) -> None:
        """Waits until every node knows its zone, every gateway knows the fleet, and that news has spread."""
        timing, unformed = self.world.settings.timing, list(self._zones)
        if self._plan.scenario.sdn:
            self._routines.spawn(self._source.run())
        while unformed := [zone for zone in unformed if not self._has_formed(zone)]:
            if self.world.now > 10 * timing.settle_s + 100 * timing.retry_s:
                raise InputError(f"the zone {unformed[0]} has not formed; are the timers too short?")
            self._progress("forming zones", 1 - len(unformed) / len(self._zones))
            await asyncio.sleep(timing.retry_s / 2)
        await asyncio.sleep(10 * timing.gossip_interval_s)

    def _has_formed(self, zone: str) -> bool:
        agents = [agent for name in self._zones[zone] if (agent := self.world.machines[name].agent)]
        return all(
            agent.is_settled
            and len(agent.membership.present) == len(agents)
            and (agent.records.other_zones or len(self._zones) == 1)
            for agent in agents
        ) and any(agent.zones_known == len(self._zones) for agent in agents)

    async def _play(self) -> None:
        injector, network = FaultInjector(self.world, self._plan, self._source.notice), self.world.network
        for deployment in self._plan.deployments:
            self._at(deployment.start_s, partial(self._deploy_and_remove, deployment))
        for incident in self._plan.incidents:
            self._at(incident.start_s, partial(injector.inject, incident))
        for time_s in self._metrics.times_s:
            await asyncio.sleep(time_s - self._now)
            hosts = [self.world.machines[self._boxes[node].name].agent for node in self._running]
            lists = (agent.records.instances.zone_tasks.lists[agent.me] for agent in hosts if agent)
            reserved = [entry.record.reserved for entry in lists]
            totals = sum(r.cpu_millis for r in reserved) / 1000, sum(r.memory_bytes for r in reserved)
            losses = [agent.selector.losses for agent in hosts if agent and agent.selector.losses]
            means = {
                f"loss_{model}": math.fsum(each.get(model, each[STARTING]) for each in losses) / len(losses)
                for model in (STARTING, ZONE, GLOBAL)
                if any(model in each for each in losses)
            }
            self._metrics.sample(time_s, totals, 2 * network.calls.total(), **means)
            self._progress("running", time_s / self._plan.scenario.duration_s)

    def _at(self, time_s: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.world.loop.call_at(self.warm_up_s + time_s, lambda: self._routines.spawn(work()))

    async def _deploy_and_remove(self, deployment: Deployment) -> None:
        stack = deployment.stack
        self._metrics.arrive(deployment)
        if deployment.end_s < self._plan.scenario.duration_s:
            self.world.loop.call_at(self.warm_up_s + deployment.end_s, self._metrics.leave, deployment)
        await self._retry_until_done(
            deployment, lambda client: client.deploy(ComposeFile(stack, (), {}), pin=False)
        )
        if deployment.end_s < self._plan.scenario.duration_s:
            await asyncio.sleep(deployment.end_s - self._now)
            await self._retry_until_done(deployment, lambda client: client.remove(stack.name))

    async def _retry_until_done(self, deployment: Deployment, act: Callable[[Client], object]) -> None:
        """Acts as a user at the entry would: through a node of that zone that is on, or else through any."""
        machines, entry = self.world.machines, deployment.entry
        while True:
            via = next(
                (n for n in chain([entry.name], self._zones[entry.zone], machines) if machines[n].agent), ""
            )
            try:
                if via:
                    await self.world.perform(via, act)
                    return
            except InputError as error:
                raise InputError(f"the workload {deployment.workload} cannot be deployed: {error}") from None
            except FogorchError:
                pass
            await asyncio.sleep(5 * self.world.settings.timing.retry_s)

    def _use(self, subject: Subject) -> Usage:
        """Use changes every five minutes, and meters read it far more often."""
        if (sample := self._now // SAMPLE_S) != self._sample:
            self._sample, self._uses = sample, {}
        if subject not in self._uses:
            row = self._metrics.deployments[subject.stack].use_at(subject.service, self._now)
            self._uses[subject] = dict(zip(AXES, row.tolist(), strict=True))
        return self._uses[subject]

    def _note_kill(self, node: int, key: ContainerKey, _: OomCause) -> None:
        self._metrics.killed(node, key, self._now)

    def _note_containers(self, node: int) -> None:
        containers = self.world.machines[self._boxes[node].name].engine.containers
        before, running = self._running.pop(node, []), [key for key, c in containers.items() if c.running]
        for key in (key for key in running if key not in before):
            self._metrics.started(node, key, self._now)
        for key in (key for key in before if key not in running):
            self._metrics.stopped(node, key, self._now)
        if running:
            self._running[node] = running

    def _outcome(self) -> Outcome:
        network, duration_s = self.world.network, self._plan.scenario.duration_s
        placing = sum(count for name, count in network.calls.items() if name not in (*_UPKEEP, *_LEARNING))
        node_s = len(self._boxes) * duration_s
        return self._metrics.outcome(
            Scheduler.FOGORCH,
            has_kernels=True,
            messages_per_placement=self._metrics.per_placement(2 * placing),
            nodes_scored_per_placement=self._metrics.per_placement(network.calls[calls.ASK.name]),
            idle_messages_per_node_s=2 * sum(network.calls[name] for name in _UPKEEP) / node_s,
            idle_bytes_per_node_s=sum(network.sent_bytes[name] for name in _UPKEEP) / node_s,
            busiest_calls_per_s=max(network.answered.values(), default=0) / duration_s,
        )
