"""Lets one controller at a time run a federation's rounds.

Clocks only decide when another may take over. Whoever writes a result checks in that same transaction that
the term is still its own, so one that was frozen, or whose clock is wrong, can do no harm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from controller.context import Context
from controller.database import Records
from controller.federations.store import StoredFederation
from fogorch.codec.tags import tagged
from fogorch.errors import BusyError
from fogorch.learning.federated.federations import Federation
from fogorch.records.revocations import Revocation

RENEW_S, LAPSE_S = 2.0, 8.0

R = TypeVar("R")


@tagged("Tenure")
@dataclass(frozen=True, slots=True)
class LeaderLease:
    controller: str
    term: int
    at: float


class Leadership:
    """This controller's hold on one federation. `federation` is as the last transaction left it."""

    federation: Federation

    def __init__(self, context: Context, name: str, term: int) -> None:
        self.context = context
        self._name = name
        self._term = term

    async def take(self) -> None:
        def claim(records: Records) -> Federation:
            stored = StoredFederation.open(records, self._name, None)
            held = records.get(LeaderLease, self._name)
            now = self.context.wall()
            if held and held.controller != self.context.name and abs(now - held.at) < LAPSE_S:
                raise BusyError(f"{held.controller} runs the rounds of {self._name}")
            self._stamp(records)
            return stored.federation

        self.federation = await self.context.transact(claim)

    async def renew(self) -> None:
        await self.transact(lambda stored: self._stamp(stored.records))

    async def transact(self, work: Callable[[StoredFederation], R]) -> R:
        def fenced(records: Records) -> tuple[R, Federation]:
            held = records.get(LeaderLease, self._name)
            if not held or (held.controller, held.term) != (self.context.name, self._term):
                raise BusyError(f"this controller no longer runs the rounds of {self._name}")
            stored = StoredFederation.open(records, self._name, None)
            return work(stored), stored.federation

        result, self.federation = await self.context.transact(fenced)
        return result

    def _stamp(self, records: Records) -> None:
        records.put(LeaderLease(self.context.name, self._term, self.context.wall()), self._name)
        self.context.revoked.update(records.sizes(Revocation))
