"""Answers gateways, leaders and administrators about the estimator. Each call is one transaction."""

from collections.abc import Callable
from dataclasses import replace

from controller.context import Context
from controller.database import Records
from controller.estimator.rounds import Policy, Rounds
from fogorch.learning import calls
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import CheckIn, Release, RoundStatus, Update, Verdicts
from fogorch.learning.reports import Choice, ReleaseReport
from fogorch.records.revocations import Revocation
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import Nothing
from fogorch.security.identity import Identity


class EstimatorService:
    def __init__(self, context: Context, first: Arrays, policy: Policy) -> None:
        self._context = context
        self._trust = context.trust

        def add(call: Call[Q, R], handler: Callable[[Rounds, Identity, Q], R]) -> None:
            def handle(records: Records, caller: Identity, argument: Q) -> R:
                rounds = Rounds(records, first, policy, context.wall())
                reply = handler(rounds, caller, argument)
                rounds.save()
                return reply

            context.answer(call, handle)

        add(calls.CHECK_IN, self._check_in)
        add(calls.REPORT, self._report)
        add(calls.SEND_VERDICTS, self._vote)
        add(calls.LIST_RELEASES, self._list)
        add(calls.CHOOSE, self._choose)

    def _check_in(self, rounds: Rounds, caller: Identity, request: CheckIn) -> RoundStatus:
        if request.release:
            held = self._trust.verify(Release, request.release)
            held.record.check_author(held.author, self._trust)
            if held.record.serial > rounds.releases.current.serial:
                rounds.cancel(f"cancelled: version {held.record.number} was restored from {caller.name}")
                rounds.releases.restore(held.record)
        release = rounds.releases.release()
        if request.serial == release.serial and request.checksum != release.model.checksum:
            # The caller has this serial number from an earlier database, so issue a new one.
            rounds.releases.choose(release.number, pinned=release.pinned)
            release = rounds.releases.release()
        # A caller that is ahead of this database must not open a round from our outdated model.
        if request.serial <= release.serial:
            rounds.check_in(caller.zone)
        status = _status(rounds, caller, with_candidate=request.wants_candidate)
        is_news = release.serial > request.serial
        signed = self._context.sign(release) if is_news else None
        return replace(status, release=signed, revoked=len(rounds.records.sizes(Revocation)))

    def _report(self, rounds: Rounds, caller: Identity, update: Update) -> RoundStatus:
        rounds.report(caller, update)
        return _status(rounds, caller, with_candidate=True)

    def _vote(self, rounds: Rounds, caller: Identity, verdicts: Verdicts) -> RoundStatus:
        rounds.vote(caller.zone, verdicts, self._trust)
        return _status(rounds, caller, with_candidate=False)

    def _list(self, rounds: Rounds, caller: Identity, _: Nothing) -> ReleaseReport:
        release, name = rounds.releases.release(), self._context.name
        return ReleaseReport(
            name, release.number, release.pinned, rounds.releases.versions(), rounds.history()
        )

    def _choose(self, rounds: Rounds, caller: Identity, choice: Choice) -> ReleaseReport:
        rounds.releases.choose(choice.number, pinned=choice.pinned)
        rounds.cancel(f"cancelled: {caller.name} chose version {choice.number}")
        return self._list(rounds, caller, Nothing())


def _status(rounds: Rounds, caller: Identity, *, with_candidate: bool) -> RoundStatus:
    state = (rounds.current.number, rounds.current.phase, rounds.remaining_s, rounds.is_due(caller.zone))
    return RoundStatus(
        *state, rounds.releases.current.serial, candidate=rounds.candidate if with_candidate else None
    )
