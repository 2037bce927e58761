"""Decides whether a new model is no worse, from what nodes have found on their held-back samples."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from fogorch.errors import DeniedError, ProtocolError
from fogorch.learning.federated.messages import Evaluation
from fogorch.learning.messages import Verdict
from fogorch.security.identity import Role
from fogorch.security.signing import Signed, Trust


class Judgement(NamedTuple):
    """`change` is the relative change of the loss."""

    has_quorum: bool
    loss: float = 0
    change: float = 0

    @property
    def is_accepted(self) -> bool:
        return self.has_quorum and self.change <= 0

    def __str__(self) -> str:
        if not self.has_quorum:
            return "too few judged it"
        return f"{abs(self.change):.1%} {'worse' if self.change > 0 else 'better'}"


def genuine(
    trust: Trust, signed: Iterable[Signed], zone: str, number: int, checksum: str
) -> dict[str, Verdict]:
    """The valid verdicts, by node. Nodes sign them, so a leader can leave some out but make none up."""
    verdicts = {}
    for each in signed:
        with suppress(DeniedError, ProtocolError):
            entry = trust.verify(Verdict, each)
            found = (entry.author.role, entry.author.zone, entry.record.round, entry.record.checksum)
            if found == (Role.NODE, zone, number, checksum):
                verdicts[entry.author.name] = entry.record
    return verdicts


def judge(verdicts: Collection[Verdict | Evaluation], trained: int) -> Judgement:
    """A quorum is half as many verdicts as there were members who trained."""
    if not verdicts or 2 * len(verdicts) < trained:
        return Judgement(has_quorum=False)
    change = consensus([(v.after - v.before) / max(abs(v.before), 1e-9) for v in verdicts])
    return Judgement(True, consensus([verdict.after for verdict in verdicts]), change)


def consensus(figures: list[float]) -> float:
    """The mean without the highest and the lowest quarter. Each has one voice, whatever it claims."""
    cut = (len(figures) + 1) // 4
    return fmean(sorted(figures)[cut : len(figures) - cut])
