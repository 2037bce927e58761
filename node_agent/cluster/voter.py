"""Grants the leases of fenced services.

Promise: this node never lets two hosts believe at once that they have its vote for one replica, and never
grants a new lease under a token that it has granted before. A pledge is on its disk before its holder hears
of it. After a restart it treats each stored pledge as just renewed, so it sits out one lease for all but that
holder. It also sits out one lease when it sees a stack's voters change, for a holder that is cut off.
"""

import math
from dataclasses import dataclass

from fogorch.core import calls
from fogorch.core.errors import ProtocolError
from fogorch.core.leases import Plea, Vote, Wish
from fogorch.core.requests import Request
from fogorch.core.signing import Verified
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.store import Table

_LONGEST_S = 3600
_LARGEST_LEAP = 2**32


@dataclass(frozen=True, slots=True)
class Pledge:
    holder: str = ""
    token: int = 0
    highest: int = 0
    duration_s: float = 0.0


PLEDGES = Table("pledges", Pledge)


class Voter:
    def __init__(self, knowledge: Knowledge) -> None:
        self._k = knowledge
        self._pledges = knowledge.journal.load(PLEDGES)
        self._stored = dict(self._pledges)
        self._ends_at = {
            key: knowledge.clock.now() + pledge.duration_s for key, pledge in self._pledges.items()
        }
        self._changed_at: dict[str, float] = {}
        knowledge.ledger.watch(Request, self._on_request)
        knowledge.router.add(calls.PLEAD, self._on_plea)

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if old and old.record.voters not in ((), new.record.voters):
            self._changed_at[new.record.stack.name] = self._k.clock.now()

    async def _on_plea(self, caller: str, plea: Plea) -> Vote:
        k, key = self._k, f"{plea.stack}/{plea.service}/{plea.replica}"
        old, now = self._pledges.get(key, Pledge()), k.clock.now()
        if not 0 < plea.duration_s <= _LONGEST_S or plea.token > old.highest + _LARGEST_LEAP:
            raise ProtocolError("that lease is too long, or its token too high")
        is_holder = old.holder == caller
        if plea.wish is Wish.RELEASE:
            if is_holder and old.token == plea.token:
                self._ends_at.pop(key, None)
            return Vote(False, old.highest)
        if not is_holder and now < self._ends_at.get(key, -math.inf):
            return Vote(False, old.highest, old.holder)
        # A renewal may have a lower token: its container still runs, so a higher one has won no majority.
        is_stale = plea.token <= old.highest and not (is_holder and plea.token == old.token == old.highest)
        if not self._is_entitled(plea) or (plea.wish is Wish.ACQUIRE and is_stale):
            return Vote(False, old.highest)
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

    def _is_entitled(self, plea: Plea) -> bool:
        request = self._k.ledger.requests.get(plea.stack)
        if not request or request.record.voters != plea.voters or self._k.me not in plea.voters:
            return False
        if self._k.clock.now() < self._changed_at.get(plea.stack, -math.inf) + plea.duration_s:
            return False
        groups = (*request.record.stack.groups, *request.record.earlier)
        return any(g.is_fenced and service.name == plea.service for g in groups for service in g.services)
