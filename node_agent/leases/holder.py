"""The host's side of `on_loss: fence`: it gets a lease for each start, and keeps renewing it.

Promise: no two containers of one replica run at once, and each start has a higher token than all before it.
It rests on the runtime's watchdog, and on clocks whose rates differ by less than `_DRIFT`. Nothing depends on
this process being alive or prompt. A host that cannot reach a majority of the voters loses its container.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from fogorch.errors import EngineError
from fogorch.rpc import calls
from fogorch.rpc.leases import LeaseAction, LeaseRequest, Vote
from node_agent.clock import Clock, sleep
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import LAST_CALL_S, ContainerKey
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.instances import Instances
from node_agent.store.tables import StoredNumber, Table
from node_agent.store.write_buffer import WriteBuffer
from node_agent.transport.peers import Peers

TOKENS = Table("tokens", StoredNumber)
TOKEN_VARIABLE = "FOGORCH_FENCING_TOKEN"

_FORGOTTEN = ""
"""The key of the highest token of all stacks that are gone."""
_DRIFT = 0.02
_RENEW_AFTER, _RETRY_AFTER = 1 / 5, 1 / 20
"""Shares of a lease."""


@dataclass(slots=True)
class Lease:
    token: int
    until: float
    is_used: bool = False
    is_starting: bool = False


@dataclass(eq=False, repr=False)
class LeaseHolder:
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _instances: Instances
    _peers: Peers
    _engine: Engine

    def __post_init__(self) -> None:
        self.lease_lost: Signal[[ContainerKey, str]] = Signal()
        """Told of a container whose lease cannot be extended."""
        self._tokens = self._buffer.load(TOKENS)
        self._leases: dict[ContainerKey, Lease] = {}

    def is_fresh(self, key: ContainerKey) -> bool:
        """Whether the key has a lease for its next start."""
        lease = self._leases.get(key)
        half_s = self._timing.lease_s / 2
        return bool(lease and not lease.is_used and lease.until - self._clock.now() > half_s)

    def has_lapsed(self, key: ContainerKey) -> bool:
        """Whether a container that has ended may have been ended by the watchdog."""
        lease = self._leases.get(key)
        return not lease or lease.until - self._clock.now() <= LAST_CALL_S

    async def acquire(self, key: ContainerKey, tell: Callable[[str], None]) -> None:
        """Tries until it has a fresh lease, and tells why it has none."""
        await self._engine.runtime.stop(key)  # Votes are given back below, so nothing may still rest on them.
        self._leases.pop(key, None)
        token = self._last_token(key) + 1
        while True:
            if token != self._last_token(key):
                self._forget_removed()
                self._buffer.put(TOKENS, str(key), StoredNumber(token))
                await self._buffer.flush()
                self._tokens[str(key)] = StoredNumber(token)
            until, votes = await self._request(key, LeaseAction.ACQUIRE, token)
            if until:
                self._leases[key] = Lease(token, until)
                return
            holder = next((vote.holder for vote in votes if vote.holder), "")
            if any(vote.is_granted for vote in votes):
                self._give_back(key, token)
            if any(vote.token >= token for vote in votes):
                token = 1 + max(vote.token for vote in votes)
            voters = ", ".join(self._voters(key))
            tell(f"waits for the lease of {holder} to end" if holder else f"waits for a majority of {voters}")
            await sleep(self._timing.lease_s * _RETRY_AFTER * self._rng.uniform(0.5, 1.5))

    def use(self, key: ContainerKey) -> Lease:
        """The caller clears `is_starting`."""
        lease = self._leases[key]
        lease.is_used = lease.is_starting = True
        self._routines.spawn(self._keep(key, lease, pause=_RENEW_AFTER))
        return lease

    def adopt(self, key: ContainerKey) -> None:
        """Starts renewing the lease of a running container, which may be older than this agent."""
        if key not in self._leases:
            lease = self._leases[key] = Lease(self._last_token(key), 0, is_used=True)
            self._routines.spawn(self._keep(key, lease, pause=0))

    def release(self, key: ContainerKey) -> None:
        """Gives back the lease of a container that is known to be gone."""
        if lease := self._leases.pop(key, None):
            self._give_back(key, lease.token)

    async def _keep(self, key: ContainerKey, lease: Lease, pause: float) -> None:
        engine = self._engine
        while True:
            await sleep(pause * self._timing.lease_s)
            if self._leases.get(key) is not lease:
                return
            container, pause = engine.survey.containers.get(key), _RETRY_AFTER
            if engine.failure or not (lease.is_starting or (container and container.running)):
                if self._clock.now() > lease.until > 0:
                    return
                continue
            until, _ = await self._request(key, LeaseAction.RENEW, lease.token)
            if self._leases.get(key) is not lease:
                return
            trouble, was_starting = "", lease.is_starting
            if self._clock.now() > lease.until > 0:  # A higher token may have come and gone since.
                trouble = "its lease ended"
            elif until:
                lease.until, pause = until, _RENEW_AFTER
                try:
                    await engine.runtime.extend_lease(key, until)
                except EngineError as error:
                    trouble = str(error)
            if trouble and not was_starting:
                self.lease_lost.emit(key, trouble)

    async def _request(self, key: ContainerKey, action: LeaseAction, token: int) -> tuple[float, list[Vote]]:
        """Returns the lease's end as soon as a majority grants it, or 0 once all voters have answered."""
        voters, votes = self._voters(key), list[Vote]()
        asked = LeaseRequest(*key, voters, action, token, self._timing.lease_s)
        answers = asyncio.Queue[Vote | None]()

        async def ask(voter: str) -> None:
            answers.put_nowait(await self._peers.try_call(voter, calls.REQUEST_LEASE, asked))

        # Count from when we asked. The replies may be late, and the voters' timers are running already.
        until = self._clock.now() + asked.duration_s * (1 - _DRIFT)
        for voter in voters:
            self._routines.spawn(ask(voter))
        for _ in voters:
            votes += filter(None, [await answers.get()])
            if 2 * sum(vote.is_granted for vote in votes) > len(voters):
                return until, votes
        return 0, votes

    def _give_back(self, key: ContainerKey, token: int) -> None:
        """The token is never asked for again, because this message may arrive late."""
        voters = self._voters(key)
        release = LeaseRequest(*key, voters, LeaseAction.RELEASE, token, self._timing.lease_s)
        for voter in voters:
            self._routines.let_go(self._peers.call(voter, calls.REQUEST_LEASE, release))

    def _voters(self, key: ContainerKey) -> tuple[str, ...]:
        return self._instances[key.stack].voters

    def _last_token(self, key: ContainerKey | str) -> int:
        return self._tokens.get(str(key), self._tokens.get(_FORGOTTEN, StoredNumber(0))).number

    def _forget_removed(self) -> None:
        """Keeps only the highest token of removed stacks, so that one that returns repeats none."""
        in_use = {_FORGOTTEN, *map(str, (*self._leases, *self._engine.survey.containers))}
        for key in sorted(self._tokens.keys() - in_use):
            instance = self._instances.get(key.partition("/")[0])
            if not instance or instance.request.deleted:
                highest = StoredNumber(max(self._last_token(_FORGOTTEN), self._tokens.pop(key).number))
                self._tokens[_FORGOTTEN] = highest
                self._buffer.put(TOKENS, _FORGOTTEN, highest)
                self._buffer.put(TOKENS, key, None)
