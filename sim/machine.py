"""One simulated box. Its disk and its engine last, and agents come and go on it."""

import asyncio
from functools import partial
from random import Random

from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.agent import Agent
from node_agent.federation.cache import Cache
from node_agent.membership.enrolment import Enrolment
from node_agent.network.sockets import Sockets
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Settings
from node_agent.task_table.table import LOCAL_TASKS
from sim.engine import SimEngine
from sim.hardware import SimArchive, SimChunkDisk, SimClock, SimMeter, SimStore, SimWorker
from sim.keys import SharedTrust
from sim.network import Network, SimTransport
from sim.oom_killer import OomKiller
from sim.releases import Release


class Machine:
    sockets: Sockets | None = None
    """Without them, its containers have no names for other nodes' services."""
    cache: Cache | None = None
    """Without one, it carries no models for its zone."""
    release = Release
    """The one that its next agent plays."""

    def __init__(
        self,
        settings: Settings,
        enrolment: Enrolment,
        capacity: Resources,
        trust: SharedTrust,
        network: Network,
        rng: Random,
    ) -> None:
        self.settings = settings
        self.enrolment = enrolment
        self.identity = enrolment.credentials.identity
        self.name = self.identity.name
        self.clock = SimClock(network.loop)
        self.store = SimStore(rng)
        self.chunk_disk = SimChunkDisk(self.store)
        self.engine = SimEngine(rng)
        self.oom_killer = OomKiller(self.engine, self.clock)
        self.meter = SimMeter(capacity, self.oom_killer)
        self.meter.distance = partial(network.round_trip_s, self.name)
        self.worker = SimWorker()
        self.archive = SimArchive(settings.monitoring.samples_bytes)
        self.posts: list[tuple[str, bytes]] = []
        """What its webhooks have sent."""
        self.agent: Agent | None = None
        self._trust = trust
        self._network = network
        self._rng = rng
        self._transport: SimTransport | None = None

    async def start(self) -> Agent:
        """Powers the machine on if need be, and starts its agent unless that runs."""
        if self.engine.halted:
            self.engine.resume()
        if self.agent:
            return self.agent
        self._transport = SimTransport(self._network, self.identity, self.settings.address, self.clock)
        self._transport.renew(self.enrolment.credentials)
        release = self.release(self._trust, self.enrolment.credentials)
        agent = self.agent = Agent(
            self.settings,
            self.enrolment,
            trust=release,
            clock=self.clock,
            rng=Random(self._rng.getrandbits(64)),
            transport=self._transport,
            runtime=self.engine,
            meter=self.meter,
            store=self.store,
            chunk_disk=self.chunk_disk,
            archive=self.archive,
            worker=self.worker,
            post=self.post,
            keep=self._keep,
            sockets=self.sockets,
            cache=self.cache,
        )
        release.watch(agent)
        starting = self._transport.handlers.spawn(agent.start())  # So that a crash ends this too.
        await asyncio.wait([starting])
        return agent

    def group_of(self, key: ContainerKey) -> Group | None:
        """The spec that its disk has for a container, unless the task is stopping."""
        for local in self.store.table(LOCAL_TASKS).values():
            task, names = local.task, (service.name for service in local.group.services)
            is_same_replica = (task.stack, task.replica) == (key.stack, key.replica)
            if is_same_replica and not task.stopping and key.service in names:
                return local.group
        return None

    async def post(self, url: str, body: bytes) -> str:
        self.posts.append((url, body))
        return ""

    async def _keep(self, enrolment: Enrolment) -> None:
        self.enrolment, self.identity = enrolment, enrolment.credentials.identity

    async def stop_agent(self) -> None:
        """As `systemctl stop` would."""
        if self.agent:
            await self.agent.stop()
            self.kill_agent()

    def kill_agent(self) -> None:
        """Containers keep running."""
        if self.agent and self._transport:
            self.agent.routines.cancel()
            self._transport.handlers.cancel()
            self._network.listeners[self.settings.address] = None
        self.agent = self._transport = None

    def replace_disk(self) -> None:
        """For a machine that is off. It keeps only its key, as if it had joined anew under its old name."""
        self.store.damage({})
        self.chunk_disk.files.clear()
        self.engine.containers.clear()
        self.engine.launches.clear()

    def power_off(self) -> None:
        self.kill_agent()
        self._network.listeners.pop(self.settings.address, None)
        self.engine.halt()
