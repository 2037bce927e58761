"""The round engine: whose update counts, when a round is over, and what its result is.

A zone's leader and the controller run the estimator's rounds on it. The controller, a zone's gateway and an
owner's aggregator run users' federations on it. They carry the messages, read the clock and store the result;
nothing here waits or does I/O.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

from fogorch.learning import aggregation, models
from fogorch.learning.aggregation import Contribution, Merged, Rule, Voices
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import Update
from fogorch.learning.reasons import DropReason, InvalidModelError

Strategy = Callable[[Arrays, Mapping[str, Contribution]], Merged]


@dataclass(frozen=True, slots=True)
class Reply:
    """With neither an update nor a reason for dropping one, the member had nothing to give."""

    update: Contribution | None = None
    dropped: DropReason | None = None
    group: str = ""
    """Members whose updates were merged on their way here share one `update`, which goes by this name."""
    zone: str = ""
    """Where that was done. A zone has several groups if some of its members were late."""


R = TypeVar("R", bound=Reply)


class Round(Generic[R]):
    """Updates must be shaped like `base`, if there is one. Messages name the round by its `key`."""

    def __init__(
        self,
        base: Arrays | None,
        invited: Iterable[str] = (),
        *,
        key: Hashable = None,
        deadline: float = math.inf,
        quorum: int = 0,
    ) -> None:
        self.base = base
        self.deadline = deadline
        self.is_closed = False
        self._key = key
        self._quorum = quorum
        self._members: dict[str, R | None] = dict.fromkeys(invited)

    @property
    def invited(self) -> list[str]:
        return list(self._members)

    @property
    def pending(self) -> set[str]:
        return {member for member, reply in self._members.items() if not reply}

    @property
    def replies(self) -> dict[str, R]:
        return {member: reply for member, reply in self._members.items() if reply}

    @property
    def updates(self) -> dict[str, Contribution]:
        """By member, or by group."""
        return {reply.group or member: reply.update for member, reply in self.replies.items() if reply.update}

    @property
    def contributors(self) -> list[str]:
        return [member for member, reply in self.replies.items() if reply.update]

    @property
    def has_quorum(self) -> bool:
        return len(self.contributors) >= self._quorum

    def invite(self, member: str, reply: R | None = None) -> None:
        """Adds a member, perhaps with its reply. Any earlier reply of that member is forgotten."""
        self._members[member] = reply

    def remove(self, member: str) -> None:
        del self._members[member]

    def awaits(self, member: str) -> bool:
        return not self.is_closed and member in self._members and not self._members[member]

    def check(self, member: str, key: Hashable) -> DropReason | None:
        """Says whether a message is worth reading, before any work is spent on it."""
        if self.is_closed or key != self._key:
            return DropReason.STALE
        return None if self.awaits(member) else DropReason.UNEXPECTED

    def validate(self, data: bytes | None, samples: int) -> Contribution:
        """Raises `InvalidModelError`. It changes nothing, so it may run on another thread.

        The checksum of `data` must have been verified. None stands for the base, unchanged.
        """
        if not samples:
            raise InvalidModelError(DropReason.NO_SAMPLES)
        if data is None:
            assert self.base is not None
            return Contribution(self.base, samples)
        return Contribution(models.from_file(data, self.base), samples)

    def accept(self, member: str, reply: R) -> None:
        """A member's first reply stands, and none counts once the round is closed."""
        if self.awaits(member):
            self._members[member] = reply

    def receive(self: "Round[Reply]", member: str, update: Update) -> DropReason | None:
        """Checks, validates and accepts an update that came in one message. Returns why it was dropped."""
        if reason := self.check(member, (update.round, update.base)):
            return reason
        self.accept(member, reply := self.read(update))
        return reply.dropped

    def read(self, update: Update) -> Reply:
        if not update.model:
            return Reply()
        try:
            return Reply(self.validate(models.verified(update.model), update.samples))
        except InvalidModelError as error:
            return Reply(dropped=error.reason)

    def is_over(
        self, now: float, is_present: Callable[[str], bool] = lambda _: True, eligible: Set[str] | None = None
    ) -> bool:
        """It is over at its deadline, or once all who are present have replied.

        Short of a quorum it also waits for those who have gone silent, unless others could take their place
        in a new attempt. `eligible` are all who may take part by now, if those are not just the invited.
        """
        eligible = self._members.keys() if eligible is None else eligible
        if now >= self.deadline or not (pending := self.pending & eligible):
            return True
        if any(map(is_present, pending)):
            return False
        return self.has_quorum or any(map(is_present, eligible - self._members.keys()))

    def close(self) -> None:
        self.is_closed = True

    def aggregate(self, strategy: Rule | Strategy, faulty: float = 0) -> Merged:
        """Screens and merges the updates, by a built-in rule or by a user's code. With none, the base stays.

        `faulty` is the share of bad updates that the trimmed mean and Multi-Krum are to withstand. The result
        scores each update that reached the merge, and a group appears under its own name.
        """
        assert self.base is not None
        dropped = dict.fromkeys(sorted(self.pending), DropReason.LATE)
        dropped |= {member: reply.dropped for member, reply in self.replies.items() if reply.dropped}
        if not (updates := self.updates):
            return Merged(self.base, 0, {}, dropped)
        if isinstance(strategy, Rule):
            merged = aggregation.merge(self.base, updates, strategy, faulty, self._voices())
        else:
            merged = strategy(self.base, updates)
        scores = {name: merged.scores.get(name, 0) for name in sorted(updates)}
        return merged._replace(scores=scores, dropped={**dropped, **merged.dropped})

    def _voices(self) -> dict[str, Voices]:
        groups = Counter((reply.group or member, reply.zone) for member, reply in self.replies.items())
        zones = Counter(reply.zone for reply in self.replies.values() if reply.zone)
        return {name: Voices(size, zones[zone] or size) for (name, zone), size in groups.items()}
