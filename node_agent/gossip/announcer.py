"""Tells the zone where this node is, and makes sure that it is the only one with its name.

A record of this node with another address means that the node has moved, or that its disk was cloned.
Only asking that address can tell which. Of two agents with one identity, the one that started later gives up.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from fogorch.errors import DeniedError, FogorchError
from fogorch.records.members import NodeRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import Presence
from fogorch.security.signing import Verified
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers

_32_BIT = {"arm64": "arm", "amd64": "386"}


@dataclass(eq=False, repr=False)
class Announcer:
    """`on_clash` is told if this agent turns out to be a clone, and must stop."""

    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _record: NodeRecord
    _on_clash: Callable[[FogorchError], None]

    def __post_init__(self) -> None:
        self._run_id = self._rng.getrandbits(64)
        self._started_at = self._clock.now()
        self._overruled = Wakeup()

    async def announce(self) -> None:
        if (known := self._published) and known.address != self._record.address:
            await self._rule_out_clone(known.address)
        if known and not self._record.number and _keeps_platform(known, self._record):
            self._record = replace(self._record, arch=known.arch, variant=known.variant)
        self._publish()

    def amend(self, change: Callable[[NodeRecord], NodeRecord]) -> None:
        """Publishes what the node learns about itself only after it has started."""
        if (record := change(self._record)) != self._record:
            self._record = record
            self._publish()

    async def run(self) -> None:
        while True:
            await self._overruled.wait()
            if self._published != self._record:
                try:
                    await self.announce()
                except DeniedError as clash:
                    self._on_clash(clash)
                    return
                await sleep(self._timing.call_timeout_s)

    async def on_identify(self, caller: str, other: Presence) -> Presence:
        if caller == self._me and other.run_id != self._run_id:
            message = f"an agent at {other.address} also has the identity {caller}"
            self._events.record("identity-clash", message)
        return self._presence

    def on_record(self, old: Verified[NodeRecord] | None, new: Verified[NodeRecord]) -> None:
        if new.record.node == self._me:
            self._overruled.set()

    def _publish(self) -> None:
        self._record = replace(self._record, number=self._published.number + 1 if self._published else 1)
        self._records.add(self._records.sign(self._record))

    @property
    def _published(self) -> NodeRecord | None:
        member = self._membership.members.get(self._me)
        return member.record if member else None

    @property
    def _presence(self) -> Presence:
        return Presence(self._run_id, self._clock.now() - self._started_at, self._record.address)

    async def _rule_out_clone(self, address: str) -> None:
        mine = self._presence
        try:
            other = await self._peers.call(Peer(self._me, address), calls.IDENTIFY, mine)
        except FogorchError:
            return
        if other.run_id != mine.run_id and other.uptime_s > self._presence.uptime_s:
            raise DeniedError(
                f"another agent already runs as {self._me}, at {address}; "
                "if this disk is a copy, empty the data folder and join with a token"
            )


def _keeps_platform(last: NodeRecord, own: NodeRecord) -> bool:
    """At the start only the kernel's architecture is known, so what the engine last said still stands."""
    return last.runtime == own.runtime and last.arch in (own.arch, _32_BIT.get(own.arch))
