"""Decides whether a new model is no worse, from what nodes have found on their held-back samples."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple, Protocol

from fogorch.errors import DeniedError, ProtocolError
from fogorch.learning.messages import Verdict
from fogorch.security.identity import Role
from fogorch.security.signing import Signed, Trust

TOO_FEW = "too few judged it"


class Losses(Protocol):
    @property
    def before(self) -> float: ...

    @property
    def after(self) -> float: ...


class Judgement(NamedTuple):
    """`change` is that of the loss, as a share."""

    is_accepted: bool
    loss: float
    change: float
    reason: str


def genuine(
    trust: Trust, signed: Iterable[Signed], zone: str, number: int, checksum: str
) -> dict[str, Verdict]:
    """By node. Each signs its own, so a leader can leave verdicts out but cannot make them up."""
    verdicts = {}
    for each in signed:
        with suppress(DeniedError, ProtocolError):
            entry = trust.verify(Verdict, each)
            found = (entry.author.role, entry.author.zone, entry.record.round, entry.record.checksum)
            if found == (Role.NODE, zone, number, checksum):
                verdicts[entry.author.name] = entry.record
    return verdicts


def judge(verdicts: Collection[Losses], trained: int) -> Judgement:
    """It takes verdicts from half as many as have trained."""
    if not verdicts or 2 * len(verdicts) < trained:
        return Judgement(False, 0, 0, TOO_FEW)
    change = consensus([(v.after - v.before) / max(abs(v.before), 1e-9) for v in verdicts])
    reason = f"{abs(change):.1%} {'worse' if change > 0 else 'better'}"
    return Judgement(change <= 0, consensus([verdict.after for verdict in verdicts]), change, reason)


def consensus(figures: list[float]) -> float:
    """The mean without the highest and the lowest quarter. Each has one voice, whatever it claims."""
    cut = (len(figures) + 1) // 4
    return fmean(sorted(figures)[cut : len(figures) - cut])
