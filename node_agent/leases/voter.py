"""Grants the leases of fenced services.

Promise: this node never lets two hosts believe at once that they have its vote for one replica, and never
grants a new lease under a token that it has granted before. A grant is on its disk before the holder hears of
it. After a restart it treats each stored grant as just renewed, so it refuses all other hosts for one lease
period. It also waits one period when a stack's voters change, in case a holder is cut off.

A voter that has lost any of its state refuses everybody for one period. It then grants no new lease for a
replica until it has the highest token from enough voters to meet every majority that it was part of. If too
few of them remember, it goes by those that do, and records that tokens may repeat.
"""

import math
from dataclasses import dataclass, replace

from fogorch.codec import wire
from fogorch.errors import ProtocolError
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.leases import LeaseAction, LeaseRequest, Vote
from fogorch.rpc.messages import Nothing
from fogorch.security.signing import Verified
from node_agent.clock import Clock
from node_agent.routines import Routines
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.transport.peers import Peers

_LONGEST_S = 3600
_LARGEST_LEAP = 2**32


@dataclass(frozen=True, slots=True)
class LeaseGrant:
    holder: str = ""
    token: int = 0
    highest: int = 0
    duration_s: float = 0.0


LEASE_GRANTS = Table("pledges", LeaseGrant)
RECALLED = Table("recalled", Nothing)
"""Empty on a node that never lost its state. Otherwise `_LOST`, and the replicas that it is sure of again."""
_LOST = _FORGOTTEN = ""


@dataclass(eq=False, repr=False)
class Voter:
    _me: str
    _clock: Clock
    _routines: Routines
    _buffer: WriteBuffer
    _events: EventLog
    _instances: Instances
    _peers: Peers

    def __post_init__(self) -> None:
        self._grants = self._buffer.load(LEASE_GRANTS)
        self._stored = dict(self._grants)
        self._ends_at = {key: self._clock.now() + grant.duration_s for key, grant in self._grants.items()}
        self._changed_at: dict[str, float] = {}
        self._recalled = StoredDict(self._buffer, RECALLED)
        self._recalling: set[str] = set()
        self._forgot_at = -math.inf
        self.on_gaps()
        if self._recalled:  # It may have been restarted while it sat out.
            self._forgot_at = self._clock.now()

    def on_gaps(self) -> None:
        if self._buffer.has_gaps:
            self._recalled.clear()
            self._recalled[_LOST], self._forgot_at = Nothing(), self._clock.now()

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if old and old.record.voters not in ((), new.record.voters):
            self._changed_at[new.record.stack.name] = self._clock.now()

    async def on_lease_request(self, caller: str, asked: LeaseRequest) -> Vote:
        wire.require_known(asked.action)
        key = f"{asked.stack}/{asked.service}/{asked.replica}"
        old, now = self._grant(key), self._clock.now()
        is_unsure = bool(self._recalled) and key not in self._recalled
        if asked.action is LeaseAction.RECALL:
            return Vote(False, old.highest, is_unsure=is_unsure)
        if is_unsure and now < self._forgot_at + asked.duration_s:
            return Vote(False, old.highest)
        if not 0 < asked.duration_s <= _LONGEST_S or asked.token > old.highest + _LARGEST_LEAP:
            raise ProtocolError("that lease is too long, or its token too high")
        is_holder = old.holder == caller
        if asked.action is LeaseAction.RELEASE:
            if is_holder and old.token == asked.token:
                self._ends_at.pop(key, None)
            return Vote(False, old.highest)
        if is_unsure and key not in self._recalling and self._is_entitled(asked):
            self._recalling.add(key)
            recall = self._routines.spawn(self._recall(key, asked))
            recall.add_done_callback(lambda _: self._recalling.remove(key))
        if not is_holder and now < self._ends_at.get(key, -math.inf):
            return Vote(False, old.highest, old.holder)
        # A renewal may have a lower token: its container still runs, so a higher one has won no majority.
        # Not even the holder gets a token twice, since it may have forgotten that it has used it.
        is_stale = is_unsure or asked.token <= old.highest
        if not self._is_entitled(asked) or (asked.action is LeaseAction.ACQUIRE and is_stale):
            return Vote(False, old.highest)
        if key not in self._grants:
            self._forget_removed()
        token, duration_s = asked.token, asked.duration_s
        if is_holder:  # A late message must not take back what a later one was given.
            token, duration_s = max(token, old.token), max(duration_s, old.duration_s)
        grant = self._grants[key] = LeaseGrant(caller, token, max(token, old.highest), duration_s)
        self._ends_at[key] = now + duration_s
        if self._stored.get(key) != grant:
            self._stored.pop(key, None)
            self._buffer.put(LEASE_GRANTS, key, grant)
            await self._buffer.flush()
            if self._grants[key] is grant:
                self._stored[key] = grant
        return Vote(True, grant.highest)

    async def _recall(self, key: str, asked: LeaseRequest) -> None:
        others = [voter for voter in asked.voters if voter != self._me]
        question = replace(asked, action=LeaseAction.RECALL)
        votes, silent = await self._peers.ask_each(others, calls.REQUEST_LEASE, question)
        is_sure = sum(not vote.is_unsure for vote in votes.values()) > len(others) - len(asked.voters) // 2
        if silent and not is_sure:
            return
        old = self._grant(key)
        highest = max([old.highest, *(vote.token for vote in votes.values())])
        if not is_sure:
            message = f"too few voters remember the tokens of {key}, so those above {highest} may repeat"
            self._events.record("tokens-forgotten", message, asked.stack)
        self._grants[key] = replace(old, highest=highest)
        self._stored.pop(key, None)
        self._buffer.put(LEASE_GRANTS, key, self._grants[key])
        self._recalled[key] = Nothing()

    def _grant(self, key: str) -> LeaseGrant:
        return self._grants.get(key) or self._grants.get(_FORGOTTEN, LeaseGrant())

    def _forget_removed(self) -> None:
        """Keeps only the highest token of removed services, so that one that returns repeats none."""
        for key in [key for key in self._grants if key and self._ends_at.get(key, 0) <= self._clock.now()]:
            stack, service, _ = key.split("/")
            if stack in self._instances and service not in self._instances[stack].stack.services:
                highest = max(self._grants.pop(key).highest, self._grant(_FORGOTTEN).highest)
                self._grants[_FORGOTTEN] = LeaseGrant(highest=highest)
                self._stored.pop(key, None)
                self._ends_at.pop(key, None)
                self._buffer.put(LEASE_GRANTS, _FORGOTTEN, self._grants[_FORGOTTEN])
                self._buffer.put(LEASE_GRANTS, key, None)
                self._recalled.pop(key, None)

    def _is_entitled(self, asked: LeaseRequest) -> bool:
        instance = self._instances.get(asked.stack)
        if self._buffer.has_gaps or not instance or instance.voters != asked.voters:
            return False
        is_sitting_out = self._clock.now() < self._changed_at.get(asked.stack, -math.inf) + asked.duration_s
        fenced = (each.name for group in instance.request.specs if group.is_fenced for each in group.services)
        return self._me in instance.voters and not is_sitting_out and asked.service in fenced
