"""Answers gateways, leaders and administrators. The daemon and the simulator hand it their own clock."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from controller.database import Database, Records
from controller.rounds import Policy, Rounds
from fogorch.core.calls import Call
from fogorch.core.errors import RevokedError
from fogorch.core.identity import Credentials, Identity
from fogorch.core.messages import News, Nothing
from fogorch.core.revocations import Revocation
from fogorch.core.router import Router
from fogorch.core.signing import Trust
from fogorch.learning import calls
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import Briefing, CheckIn, Release, Update, Verdicts
from fogorch.learning.reports import Choice, RegistryReport

Q = TypeVar("Q")
R = TypeVar("R")


class Controller:
    """Each call is one transaction, which `run` keeps off the event loop. `first` is version 0."""

    def __init__(
        self,
        credentials: Credentials,
        database: Database,
        first: Arrays,
        policy: Policy,
        *,
        wall: Callable[[], float],
        run: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self.router = Router()
        self._credentials = credentials
        self._records: Records
        """Those of the transaction that is under way."""
        self._trust = Trust(credentials.authority)
        database.prepare(self._trust.cluster)

        def transact(handler: Callable[[Rounds, Identity, Q], R], caller: Identity, argument: Q) -> R:
            with database.transaction() as records:
                if records.get(Revocation, caller.key):
                    raise RevokedError.of(caller.role, caller.name)
                rounds = Rounds(records, first, policy, wall())
                self._records = records
                reply = handler(rounds, caller, argument)
                rounds.save()
                return reply

        def add(call: Call[Q, R], handler: Callable[[Rounds, Identity, Q], R]) -> None:
            self.router.add_identified(
                call, lambda caller, argument: run(partial(transact, handler, caller, argument))
            )

        add(calls.ATTEND, self._attend)
        add(calls.REPORT, self._report)
        add(calls.VOTE, self._vote)
        add(calls.WARN, self._warn)
        add(calls.LIST_MODELS, self._list)
        add(calls.CHOOSE, self._choose)

    def _attend(self, rounds: Rounds, caller: Identity, check_in: CheckIn) -> Briefing:
        if check_in.release:
            held = self._trust.verify(Release, check_in.release)
            held.record.check_author(held.author, self._trust)
            if held.record.serial > rounds.registry.standing.serial:
                rounds.cancel(f"cancelled: version {held.record.number} was restored from {caller.name}")
                rounds.registry.restore(held.record)
        release = rounds.registry.release()
        if check_in.serial == release.serial and check_in.checksum != release.model.checksum:
            rounds.registry.choose(
                release.number, pinned=release.pinned
            )  # Its release is of an earlier database.
            release = rounds.registry.release()
        if check_in.serial <= release.serial:  # Or else it must not open a round from an outdated model.
            rounds.attend(caller.zone)
        briefing = _briefing(rounds, caller, with_candidate=check_in.wants_candidate)
        is_news = release.serial > check_in.serial
        signed = self._trust.sign(release, self._credentials) if is_news else None
        return replace(briefing, release=signed, revoked=len(self._records.all(Revocation)))

    def _warn(self, rounds: Rounds, caller: Identity, news: News) -> Nothing:
        for entry in (self._trust.verify(Revocation, signed) for signed in news.records):
            entry.record.check_author(entry.author, self._trust)
            self._records.put(replace(entry.record, kept=()), entry.record.holder)
        return Nothing()

    def _report(self, rounds: Rounds, caller: Identity, update: Update) -> Briefing:
        rounds.report(caller, update)
        return _briefing(rounds, caller, with_candidate=True)

    def _vote(self, rounds: Rounds, caller: Identity, verdicts: Verdicts) -> Briefing:
        rounds.vote(caller.zone, verdicts, self._trust)
        return _briefing(rounds, caller, with_candidate=False)

    def _list(self, rounds: Rounds, caller: Identity, _: Nothing) -> RegistryReport:
        release, name = rounds.registry.release(), self._credentials.identity.name
        return RegistryReport(
            name, release.number, release.pinned, rounds.registry.versions(), rounds.history()
        )

    def _choose(self, rounds: Rounds, caller: Identity, choice: Choice) -> RegistryReport:
        rounds.registry.choose(choice.number, pinned=choice.pinned)
        rounds.cancel(f"cancelled: {caller.name} chose version {choice.number}")
        return self._list(rounds, caller, Nothing())


def _briefing(rounds: Rounds, caller: Identity, *, with_candidate: bool) -> Briefing:
    state = (rounds.current.number, rounds.current.phase, rounds.remaining_s, rounds.is_due(caller.zone))
    return Briefing(
        *state, rounds.registry.standing.serial, candidate=rounds.candidate if with_candidate else None
    )
