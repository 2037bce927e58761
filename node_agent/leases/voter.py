"""Grants the leases of fenced services.

Promise: this node never lets two hosts believe at once that they have its vote for one replica, and never
grants a new lease under a token that it has granted before. A pledge is on its disk before its holder hears
of it. After a restart it treats each stored pledge as just renewed, so it sits out one lease for all but that
holder. It also sits out one lease when it sees a stack's voters change, for a holder that is cut off.

One that has lost any of its state sits out one lease for everybody. It then grants no new lease for a replica
until it has the highest token from enough voters to meet every majority that it was part of. If too few of
them remember, it goes by those that do, and records that tokens may repeat.
"""

import math
from dataclasses import dataclass, replace

from fogorch.errors import ProtocolError
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.leases import Plea, Vote, Wish
from fogorch.rpc.messages import Nothing
from fogorch.security.signing import Verified
from node_agent.membership.knowledge import Knowledge
from node_agent.store.tables import Table

_LONGEST_S = 3600
_LARGEST_LEAP = 2**32


@dataclass(frozen=True, slots=True)
class Pledge:
    holder: str = ""
    token: int = 0
    highest: int = 0
    duration_s: float = 0.0


PLEDGES = Table("pledges", Pledge)
RECALLED = Table("recalled", Nothing)
"""Empty on a node that never lost its state. Otherwise `_LOST`, and the replicas that it is sure of again."""
_LOST = _FORGOTTEN = ""


class Voter:
    def __init__(self, knowledge: Knowledge) -> None:
        self._k = knowledge
        self._pledges = knowledge.journal.load(PLEDGES)
        self._stored = dict(self._pledges)
        self._ends_at = {
            key: knowledge.clock.now() + pledge.duration_s for key, pledge in self._pledges.items()
        }
        self._changed_at: dict[str, float] = {}
        self._recalled = set(knowledge.journal.load(RECALLED))
        self._recalling: set[str] = set()
        self._forgot_at = -math.inf
        self._on_gaps()
        if self._recalled:  # It may have been restarted while it sat out.
            self._forgot_at = knowledge.clock.now()
        knowledge.journal.on_gaps.append(self._on_gaps)
        knowledge.ledger.watch(Request, self._on_request)
        knowledge.router.add(calls.PLEAD, self._on_plea)

    def _on_gaps(self) -> None:
        journal = self._k.journal
        if journal.has_gaps:
            for key in sorted(self._recalled):
                journal.put(RECALLED, key, None)
            journal.put(RECALLED, _LOST, Nothing())
            self._recalled, self._forgot_at = {_LOST}, self._k.clock.now()

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if old and old.record.voters not in ((), new.record.voters):
            self._changed_at[new.record.stack.name] = self._k.clock.now()

    async def _on_plea(self, caller: str, plea: Plea) -> Vote:
        k, key = self._k, f"{plea.stack}/{plea.service}/{plea.replica}"
        old, now = self._pledge(key), k.clock.now()
        is_unsure = bool(self._recalled) and key not in self._recalled
        if plea.wish is Wish.RECALL:
            return Vote(False, old.highest, is_unsure=is_unsure)
        if is_unsure and now < self._forgot_at + plea.duration_s:
            return Vote(False, old.highest)
        if not 0 < plea.duration_s <= _LONGEST_S or plea.token > old.highest + _LARGEST_LEAP:
            raise ProtocolError("that lease is too long, or its token too high")
        is_holder = old.holder == caller
        if plea.wish is Wish.RELEASE:
            if is_holder and old.token == plea.token:
                self._ends_at.pop(key, None)
            return Vote(False, old.highest)
        if is_unsure and key not in self._recalling and self._is_entitled(plea):
            self._recalling.add(key)
            k.routines.spawn(self._recall(key, plea)).add_done_callback(lambda _: self._recalling.remove(key))
        if not is_holder and now < self._ends_at.get(key, -math.inf):
            return Vote(False, old.highest, old.holder)
        # A renewal may have a lower token: its container still runs, so a higher one has won no majority.
        # Not even the holder gets a token twice, since it may have forgotten that it has used it.
        is_stale = is_unsure or plea.token <= old.highest
        if not self._is_entitled(plea) or (plea.wish is Wish.ACQUIRE and is_stale):
            return Vote(False, old.highest)
        if key not in self._pledges:
            self._forget_removed()
        token, duration_s = plea.token, plea.duration_s
        if is_holder:  # A late message must not take back what a later one was given.
            token, duration_s = max(token, old.token), max(duration_s, old.duration_s)
        pledge = self._pledges[key] = Pledge(caller, token, max(token, old.highest), duration_s)
        self._ends_at[key] = now + duration_s
        if self._stored.get(key) != pledge:
            self._stored.pop(key, None)
            k.journal.put(PLEDGES, key, pledge)
            await k.journal.flush()
            if self._pledges[key] is pledge:
                self._stored[key] = pledge
        return Vote(True, pledge.highest)

    async def _recall(self, key: str, plea: Plea) -> None:
        k, others = self._k, [voter for voter in plea.voters if voter != self._k.me]
        votes, silent = await k.ask_each(others, calls.PLEAD, replace(plea, wish=Wish.RECALL))
        is_sure = sum(not vote.is_unsure for vote in votes.values()) > len(others) - len(plea.voters) // 2
        if silent and not is_sure:
            return
        old = self._pledge(key)
        highest = max([old.highest, *(vote.token for vote in votes.values())])
        if not is_sure:
            message = f"too few voters remember the tokens of {key}, so those above {highest} may repeat"
            k.events.record("tokens-forgotten", message, plea.stack)
        self._pledges[key] = replace(old, highest=highest)
        self._stored.pop(key, None)
        self._recalled.add(key)
        k.journal.put(PLEDGES, key, self._pledges[key])
        k.journal.put(RECALLED, key, Nothing())

    def _pledge(self, key: str) -> Pledge:
        return self._pledges.get(key) or self._pledges.get(_FORGOTTEN, Pledge())

    def _forget_removed(self) -> None:
        """One number stands for all their tokens, so a stack that comes back gets none of them again."""
        k = self._k
        for key in [key for key in self._pledges if key and self._ends_at.get(key, 0) <= k.clock.now()]:
            stack, service, _ = key.split("/")
            if stack in k.ledger.requests and service not in k.ledger.requests[stack].record.stack.services:
                highest = max(self._pledges.pop(key).highest, self._pledge(_FORGOTTEN).highest)
                self._pledges[_FORGOTTEN] = Pledge(highest=highest)
                self._stored.pop(key, None)
                self._ends_at.pop(key, None)
                self._recalled.discard(key)
                k.journal.put(PLEDGES, _FORGOTTEN, self._pledges[_FORGOTTEN])
                k.journal.put(PLEDGES, key, None)
                k.journal.put(RECALLED, key, None)

    def _is_entitled(self, plea: Plea) -> bool:
        request = self._k.ledger.requests.get(plea.stack)
        if (
            self._k.journal.has_gaps
            or not request
            or request.record.voters != plea.voters
            or self._k.me not in plea.voters
        ):
            return False
        if self._k.clock.now() < self._changed_at.get(plea.stack, -math.inf) + plea.duration_s:
            return False
        groups = (*request.record.stack.groups, *request.record.earlier)
        return any(g.is_fenced and service.name == plea.service for g in groups for service in g.services)
