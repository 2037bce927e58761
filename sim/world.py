"""Real agents, of any number of zones, on virtual time, with a real client. One seed gives one history."""

import asyncio
import hashlib
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations
from random import Random
from typing import TYPE_CHECKING, Any, cast

from controller.context import Context
from controller.database import Database
from controller.estimator.rounds import Policy
from controller.service import Controller
from fogorch.client import Client
from fogorch.client.connection import BlockingPipe
from fogorch.client.local_state import LocalState
from fogorch.errors import FogorchError, UnreachableError
from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator.files import shipped_model
from fogorch.records.members import ControllerRecord, NodeRecord
from fogorch.records.users import founding_account
from fogorch.records.zones import Contact, ZoneRecord
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import News
from fogorch.rpc.pipes import Opening, Pipe
from fogorch.security.identity import DEFAULT_ZONE, Authority, Credentials, Identity, Role
from fogorch.security.signing import Signed
from fogorch.spec.addresses import Address
from fogorch.spec.resources import Resources
from node_agent.membership.enrolment import Enrolment
from node_agent.settings import LAN, Settings, Timing
from node_agent.transport.interface import Peer
from sim.client import ObservedClient, Observers
from sim.engine import SimEngine
from sim.hardware import SimClock
from sim.keys import SharedTrust, seeded_key
from sim.loop import VirtualLoop
from sim.machine import Machine
from sim.network import Network, SimTransport

if TYPE_CHECKING:
    from sim.safety import Safety

SMALL_BOX = Resources(4000, 4 * 2**30, 64 * 2**30, 125_000_000, 125_000_000)

_USER = Identity(Role.ADMIN, "admin")
_USER_TIMEOUT_S = 30.0


class SimController:
    """A real controller on a simulated network."""

    def __init__(
        self, credentials: Credentials, network: Network, database: Database, first: Arrays, policy: Policy
    ) -> None:
        self.record = ControllerRecord(credentials.identity.name, f"{credentials.identity.name}:7500", 1)
        self.clock = SimClock(network.loop)
        self.database = database
        self._transport = SimTransport(network, credentials.identity, self.record.address, self.clock)
        self._context = Context(credentials, database, self.clock.wall, _at_once, _at_once)
        self._controller = Controller(self._context, first, policy)

    async def start(self) -> None:
        await self._transport.serve(self._context.router)

    def kill(self) -> None:
        self._transport.router = None
        self._controller.close()


async def _at_once(work: Callable[[], Any]) -> Any:
    return work()


class World:
    """Time stands still between calls: it passes in `run_for`, and while a client waits for an answer."""

    loop_kind, network_kind = VirtualLoop, Network
    safety: "Safety | None" = None
    is_running = False
    """Whether time is passing, in `complete`."""

    def __init__(self, seed: int, timing: Timing = LAN, *, encoded: bool = False) -> None:
        self.rng = Random(seed)
        self.loop = self.loop_kind()
        self.network = self.network_kind(self.loop, self.rng, encoded=encoded)
        self.machines: dict[str, Machine] = {}
        self.controllers: list[SimController] = []
        self.settings = Settings("", timing)
        """The settings that machines get when they are added."""
        self.authority = Authority.create(seeded_key(self.rng))
        self.trust = SharedTrust(self.authority.certificate)
        self.observers = Observers()
        self.user = self.issue(_USER)
        self._admin = replace(self.user.identity, expires_at=math.inf)
        self._welcomes: dict[str, list[Signed]] = {}
        self._join_endpoints: tuple[str, ...] = ()
        self._local_state = LocalState()
        self._history = hashlib.sha256()

    @property
    def now(self) -> float:
        return self.loop.time()

    @property
    def history_digest(self) -> str:
        """Covers when and where each container came, ran and went."""
        return self._history.hexdigest()[:16]

    def issue(self, identity: Identity) -> Credentials:
        wall = SimClock.calendar_offset_s + self.now
        return self.authority.issue(identity, seeded_key(self.rng), wall, self.settings.certificate_life_s)

    def add(
        self,
        name: str,
        capacity: Resources = SMALL_BOX,
        labels: Mapping[str, str] | None = None,
        zone: str = DEFAULT_ZONE,
        address: str = "",
    ) -> Machine:
        """Enrols a machine, still off. The first is the signer, and each zone's first is its contact."""
        identity = Identity(Role.NODE, name, zone, labels or {}, signer=not self.machines)
        credentials, address = self.issue(identity), address or f"{name}:7400"
        contacts = self._welcomes.get(zone) or next(iter(self._welcomes.values()), [])[1:]
        if zone not in self._welcomes:
            node_record = NodeRecord(name, address, capacity, "", "", SimEngine.kind)
            zone_record = ZoneRecord(zone, 0, (Contact(name, address),))
            signed = [self.trust.sign(record, credentials) for record in (node_record, zone_record)]
            self._welcomes[zone] = [*signed, *contacts]
        self._join_endpoints = self._join_endpoints or (str(Address.parse(address).join_endpoint),)
        contacts = [founding_account(self.user)] if identity.signer else contacts
        enrolment = Enrolment(
            credentials, contacts, self.authority if identity.signer else None, self._join_endpoints
        )
        settings = replace(self.settings, address=address)
        machine = self.machines[name] = Machine(
            settings, enrolment, capacity, self.trust, self.network, self.rng
        )
        machine.engine.on_change.append(partial(self._record, machine))
        return machine

    def add_controller(
        self, name: str, policy: Policy, database: Database | None = None, first: Arrays | None = None
    ) -> SimController:
        """Starts it, and announces it to the signer."""
        credentials = self.issue(Identity(Role.CONTROLLER, name))
        controller = SimController(
            credentials,
            self.network,
            database or Database.sqlite(None),
            first or shipped_model().weights,
            policy,
        )
        self.controllers.append(controller)
        self.loop.run(controller.start())
        signer = next(iter(self.machines))
        self.loop.run(self.call(signer, calls.ANNOUNCE, self.trust.sign(controller.record, credentials)))
        return controller

    def start(self, *names: str) -> None:
        """Starts the named machines and their agents, or all."""
        for name in names or self.machines:
            self.complete(self.machines[name].start())

    def stop_agent(self, name: str) -> None:
        self.complete(self.machines[name].stop_agent())

    def partition(self, *sides: Collection[str]) -> None:
        """Users still reach every node."""
        for one, other in permutations(sides, 2):
            self.network.cuts.update((source, target) for source in one for target in other)

    def cut_off(self, name: str) -> None:
        self.partition([name], [_USER.name, *self.machines.keys() - {name}])

    def heal(self) -> None:
        self.network.cuts.clear()

    def complete(self, work: Awaitable[R]) -> R:
        """Lets time pass until the work is done."""
        if self.safety:
            self.safety.look()
        self.is_running = True
        try:
            result = self.loop.run(work)
        finally:
            self.is_running = False
        if self.safety:
            self.safety.look()
        return result

    def run_for(self, seconds: float) -> None:
        self.complete(asyncio.sleep(seconds))

    def client(self, via: str = "", *, forgetful: bool = False, user: Credentials | None = None) -> Client:
        """The administrator's clients share one local state. A `forgetful` one is on another laptop."""
        connection = SimConnection(self, via, user.identity if user else self._admin)
        local_state = LocalState() if forgetful or user else self._local_state
        client = ObservedClient(connection, user or self.user, local_state, self.observers)
        connection.on_submit = client.note_submit
        return client

    async def call(self, node: str, call: Call[Q, R], argument: Q, user: Identity | None = None) -> R:
        """Calls as the administrator by default. Use it when several calls must be under way at once."""
        peer = Peer(node, self.machines[node].settings.address)
        return await self.network.call(user or self._admin, peer, call, argument, _USER_TIMEOUT_S)

    async def perform(self, via: str, act: Callable[[Client], R]) -> R:
        """Runs the blocking `act` from a coroutine.

        At each call that has no answer yet, `act` is ended, the call is made, and `act` begins again.
        """
        answers: list[object] = []
        while True:
            try:
                return act(Client(_ReplayConnection(self, answers), self.user, LocalState()))
            except _UnansweredError as question:
                call, argument = question.args
            try:
                answers.append(await self.call(via, call, argument))
            except FogorchError as error:
                answers.append(error)

    def close(self) -> None:
        self.loop.shut_down()
        for machine in self.machines.values():
            machine.archive.close()
        for controller in self.controllers:
            controller.database.close()

    def _record(self, machine: Machine) -> None:
        containers = [(key, c.revision, c.running) for key, c in machine.engine.containers.items()]
        self._history.update(repr((self.now, machine.name, containers)).encode())


class SimConnection:
    on_submit: Callable[[tuple[Signed, ...]], None] | None = None

    def __init__(self, world: World, via: str, user: Identity) -> None:
        self.trust = world.trust
        self._world = world
        self._user = user
        self._shunned = ""
        self._via = via

    def call(self, call: Call[Q, R], argument: Q) -> R:
        if self.on_submit and call is calls.SUBMIT and isinstance(argument, News):
            self.on_submit(argument.records)
        return self._await(lambda: self._world.call(self._entry(), call, argument, self._user))

    def call_at(self, address: str, tls_name: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        listener = self._world.network.listeners.get(address)
        peer = Peer(listener.identity.name if listener else "", address)
        return self._await(lambda: self._world.network.call(self._user, peer, call, argument, timeout_s))

    def open(self, opening: Opening) -> BlockingPipe:
        world, entry = self._world, self._entry()
        peer = Peer(entry, world.machines[entry].settings.address)
        opened = world.network.open(self._user, peer, calls.CONSOLE, opening, _USER_TIMEOUT_S)
        return _BlockingPipe(world.loop, world.loop.run(opened))

    def shun(self, address: str) -> None:
        self._shunned = address

    def now(self) -> float:
        return self._world.now

    def wall(self) -> float:
        return SimClock.calendar_offset_s + self.now()

    def sleep(self, duration_s: float) -> None:
        self._await(lambda: asyncio.sleep(duration_s))

    def close(self) -> None:
        """Holds nothing."""

    def _await(self, work: Callable[[], Awaitable[R]]) -> R:
        return self._world.complete(work())

    def _entry(self) -> str:
        world = self._world
        reachable = (
            n
            for n, m in world.machines.items()
            if m.agent
            and (_USER.name, n) not in world.network.cuts
            and not m.agent.is_removed
            and m.settings.address != self._shunned
        )
        if entry := self._via or next(reachable, None):
            return entry
        raise UnreachableError("cannot reach the cluster: no agent runs")


class _BlockingPipe:
    def __init__(self, loop: VirtualLoop, pipe: Pipe) -> None:
        self._loop = loop
        self._pipe = pipe
        self.close = pipe.close

    def send(self, data: bytes) -> None:
        self._loop.run(self._pipe.send(data))

    def receive(self) -> bytes:
        return self._loop.run(self._pipe.receive())


class _UnansweredError(Exception):
    pass


class _ReplayConnection(SimConnection):
    def __init__(self, world: World, answers: list[object]) -> None:
        super().__init__(world, "", _USER)
        self._answers = iter(answers)

    def call(self, call: Call[Q, R], argument: Q) -> R:
        answer: Any = next(self._answers, None)
        if answer is None or isinstance(answer, FogorchError):
            raise answer or _UnansweredError(call, argument)
        return cast(R, answer)

    def wall(self) -> float:
        """The time stands still, so that each new attempt signs the same records."""
        return SimClock.calendar_offset_s
