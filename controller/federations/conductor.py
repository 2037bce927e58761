"""Runs one federation's rounds.

A round opens once a quorum is present, and closes when all who are present have answered, or at its
deadline. Short of a quorum then, it is tried again. Its result is stored before the next one opens, and is
validated during that one, since participants have to fetch it then anyway.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from controller.federations import accounts, results
from controller.federations.books import Book
from controller.federations.leadership import Leadership
from controller.federations.results import Validation
from controller.federations.work_queue import Answer, Question, WorkQueue
from controller.registry.service import topic_of
from fogorch.errors import InputError, NotFoundError, ProtocolError, StoreError
from fogorch.learning import aggregation, models
from fogorch.learning.aggregation import OUTLIER, Contribution, Rule
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated.federations import (
    ON_DEVICE,
    Definition,
    Method,
    RoundReport,
    Shape,
    Status,
    Trace,
    findings_of,
)
from fogorch.learning.federated.messages import AGGREGATOR, Chore, Offer, WorkItem
from fogorch.learning.federated.transfers import PIECE_BYTES, Payload

_RETRY_S = 5.0

R = TypeVar("R")
log = logging.getLogger(__name__)


class _Model(NamedTuple):
    weights: Arrays
    payload: Payload


class _Trial(NamedTuple):
    """The base is to be compared with the version `incumbent`."""

    incumbent: int
    payload: Payload | None


class _SetbackError(Exception):
    """This try at a round has failed. The text is for all members to read, so it names none."""


class Conductor:
    def __init__(self, leadership: Leadership, queue: WorkQueue, space_bytes: int) -> None:
        self._leadership = leadership
        self._queue = queue
        self._context = leadership.context
        self._space_bytes = space_bytes
        self._rng = random.Random()
        self._terms: Definition
        """As they were when this try at a round began."""
        self._base: _Model
        self._attempt = 0
        self._served_in = 0
        """The last try in which the aggregator learned from a batch."""
        self._misses: Counter[str] = Counter()
        """In how many tries at this round each member gave no update."""
        self._versions: dict[int, _Model] = {}
        """At most the base, and the one in use."""
        self._in_use: int | None = None

    async def run(self) -> None:
        leadership, queue = self._leadership, self._queue
        if leadership.federation.status is Status.CREATED:
            await queue.until(lambda: leadership.federation.status is not Status.CREATED)
            queue.expect([AGGREGATOR, *leadership.federation.active], anew=True)
        while leadership.federation.status is Status.RUNNING:
            self._terms, self._attempt = leadership.federation.definition, self._rng.getrandbits(63)
            try:
                await self._step()
            except (_SetbackError, InputError, NotFoundError, StoreError) as error:
                queue.questions = {}
                await self._note(f"round {self._round} will be tried again: {error}")
                await asyncio.sleep(min(_RETRY_S, self._terms.deadline_s))

    async def serve(self, member: str, batch: Arrays, due_at: float) -> Payload:
        """Has the aggregator learn from one batch of split learning, and returns its answer."""
        if self._queue.open_question(AGGREGATOR):
            await self._queue.until(lambda: not self._queue.open_question(AGGREGATOR), due_at)
        offer, attempt = await self._pack(batch), self._attempt
        try:
            answer = await self._ask_aggregator(Chore.SERVE, {member: (0, offer.payload)}, due_at=due_at)
        except _SetbackError as error:
            raise InputError(str(error)) from None
        self._served_in = attempt
        return (await self._pack(answer.weights or {})).payload

    @property
    def _round(self) -> int:
        return self._leadership.federation.round + 1

    async def _step(self) -> None:
        federation = self._leadership.federation
        if not federation.version:
            return await self._begin()
        if federation.version not in self._versions:
            size = len((await self._load(federation.version)).payload.data)
            try:
                await self._leadership.transact(
                    lambda book: results.check_room(book, size, self._space_bytes)
                )
            except InputError:
                self._versions.clear()
                raise
        self._base = self._versions[federation.version]
        is_last, trial = federation.round >= self._terms.rounds, await self._trial()
        if trial and (is_last or self._terms.rule is Rule.VALIDATION):
            await self._validate(trial)
            trial = None
        if is_last:
            return await self._commit(results.finish)
        return await self._train(trial)

    async def _begin(self) -> None:
        """With no version to begin from, the aggregator's weights are taken, or else a participant's."""
        for member in [AGGREGATOR] * self._terms.needs_aggregator + await self._quorum():
            question = self._ask(member, self._item(Chore.BEGIN), [])
            await self._await_all({member: question})
            if question.answer and question.answer.weights:
                first = await self._pack(question.answer.weights)
                return await self._commit(
                    partial(results.store, result=first.payload, wall=self._context.wall())
                )
        raise _SetbackError("nobody has given the first weights; start it with some")

    async def _trial(self) -> _Trial | None:
        """None unless the last round's result is still to be validated."""
        done, every = self._leadership.federation.round, self._terms.validate_every
        if not done or not (done >= self._terms.rounds or (every and done % every == 0)):
            return None

        def look(book: Book) -> tuple[bool, int]:
            info = results.shelf_of(book).info
            version = info.version(book.federation.version)
            is_own = (version.federation, version.round) == (book.federation.name, done)
            return is_own and version.is_interim and not version.verdict, info.current

        is_due, in_use = await self._leadership.transact(look)
        if not is_due:
            return None
        self._in_use = in_use
        try:
            duplicate = await self._load(in_use) if in_use else None
            if duplicate and not models.is_like(duplicate.weights, self._base.weights):
                raise InputError(f"version {in_use} has other shapes")
        except (InputError, StoreError) as error:
            await self._note(f"results stay interim until one is promoted by hand: {error}")
            return None
        return _Trial(in_use, duplicate.payload if duplicate else None)

    async def _validate(self, trial: _Trial) -> None:
        members = [AGGREGATOR] if self._terms.rule is Rule.VALIDATION else await self._quorum()
        if members == [AGGREGATOR]:
            await self._await_aggregator()
        item = self._item(Chore.VALIDATE, trial=trial)
        questions = {
            m: self._ask(m, item, [self._base.payload, trial.payload], is_shared=True) for m in members
        }
        await self._await_all(questions)
        validation = self._validation(trial, questions)
        await self._commit(lambda book: results.conclude(book, validation))

    async def _train(self, trial: _Trial | None) -> None:
        terms, queue = self._terms, self._queue
        if terms.needs_aggregator:
            await self._await_aggregator()
        members, shape = await self._quorum(), terms.shape_of(self._round)
        opened_at, began_at = self._context.wall(), queue.now()
        if shape is Shape.RING:
            questions, last = await self._in_turns(members, trial)
        else:
            questions, last = await self._at_once(members, trial, is_pooled=shape is Shape.HIERARCHY), None
        queue.questions = {}
        questions = {name: q for name, q in questions.items() if name in self._leadership.federation.active}
        if _counted(questions) < terms.quorum:
            self._misses.update(name for name, q in questions.items() if not (q.answer and q.answer.counts))
            reasons = sorted({q.answer.refusal for q in questions.values() if q.answer and q.answer.refusal})
            refused = f"; others had {' or '.join(reasons)}" if reasons else ""
            raise _SetbackError(
                f"{_counted(questions)} of the {terms.quorum} updates that it needs came{refused}"
            )
        self._misses.clear()
        weights, findings = await self._merge(questions, last)
        if not models.is_finite(weights):
            raise _SetbackError("its result has numbers that are not finite")
        result, traces = await self._pack(weights), accounts.traces_of(questions, findings, terms.reward)
        used = sum(not trace.left_out for trace in traces)
        report = RoundReport(
            self._round, shape, opened_at, queue.now() - began_at, 0, result.payload.sha512, used, traces
        )
        validation = self._validation(trial, questions) if trial else None

        def close(book: Book) -> bool:
            is_promoted = bool(validation and results.conclude(book, validation))
            results.store(book, result.payload, self._context.wall(), report)
            return is_promoted

        base = self._leadership.federation.version
        self._in_use = base if await self._commit(close) else self._in_use
        self._versions = {n: m for n, m in self._versions.items() if n == self._in_use}
        self._versions[self._leadership.federation.version] = result

    async def _at_once(
        self, members: list[str], trial: _Trial | None, *, is_pooled: bool
    ) -> dict[str, Question]:
        item, payloads = (
            self._item(Chore.TRAIN, self._base.payload, trial),
            [self._base.payload, trial and trial.payload],
        )
        questions = {m: self._ask(m, item, payloads, self._base.weights, is_shared=True) for m in members}
        for question in questions.values():
            question.is_pooled = is_pooled and bool(question.zone)
        await self._await_all(questions, self._terms.quorum)
        return questions

    async def _in_turns(self, members: list[str], trial: _Trial | None) -> tuple[dict[str, Question], Arrays]:
        """Each goes on from the one before. Also returns where the last one left off."""
        passed, questions = self._base, {}
        if self._terms.method is Method.SPLIT:
            passed = await self._pack(
                {name: a for name, a in passed.weights.items() if name.startswith(ON_DEVICE)}
            )
            if len(passed.weights) in (0, len(self._base.weights)):
                raise _SetbackError(
                    f"the names of some arrays, and not of all, must start with {ON_DEVICE!r}"
                )
        for member in members:
            payloads = [passed.payload, *((self._base.payload, trial.payload) if trial else ())]
            question = self._ask(
                member, self._item(Chore.TRAIN, passed.payload, trial), payloads, passed.weights
            )
            await self._await_all({member: question})
            questions[member], question.payloads = question, {}
            self._queue.questions.pop(member, None)
            if question.answer and question.answer.weights is not None:
                passed = await self._pack(question.answer.weights)
        return questions, passed.weights

    async def _merge(
        self, questions: Mapping[str, Question], last: Arrays | None
    ) -> tuple[Arrays, tuple[Trace, ...]]:
        terms, base = self._terms, self._base.weights
        if last is not None and terms.method is Method.FEDSGD:
            return last, ()
        if last is not None and terms.method is Method.SPLIT:
            return {**((await self._ask_aggregator(Chore.YIELD, {}, base)).weights or {}), **last}, ()
        answers = {
            accounts.source_of(m, q): q.answer.pool or q.answer for m, q in questions.items() if q.answer
        }
        found = {
            name: Contribution(a.weights, a.outcome.samples)
            for name, a in answers.items()
            if a.weights is not None
        }
        if terms.rule.is_built_in:
            voices = Counter(accounts.source_of(member, q) for member, q in questions.items())
            merged = await self._heavy(
                partial(aggregation.merge, base, found, terms.rule, terms.faulty, voices)
            )
            return merged.weights, findings_of(merged, OUTLIER)
        offers = {
            name: (each.samples, (await self._pack(each.weights)).payload) for name, each in found.items()
        }
        answer = await self._ask_aggregator(Chore.MERGE, offers, base)
        return answer.weights or base, answer.outcome.traces

    async def _ask_aggregator(
        self,
        chore: Chore,
        offers: Mapping[str, tuple[int, Payload]],
        like: Arrays | None = None,
        due_at: float = 0,
    ) -> Answer:
        listed = tuple(
            Offer(name, n, payload.blob(inline=len(offers) == 1)) for name, (n, payload) in offers.items()
        )
        item = replace(self._item(chore), base=self._base.payload.blob(), offers=listed)
        question = self._ask(AGGREGATOR, item, [self._base.payload, *(p for _, p in offers.values())], like)
        question.due_at = due_at or question.due_at
        await self._await_all({AGGREGATOR: question})
        if self._queue.questions.get(AGGREGATOR) is question:
            del self._queue.questions[AGGREGATOR]
        if not question.answer:
            raise _SetbackError("the aggregator did not answer")
        if question.answer.weights is None:
            raise _SetbackError(
                f"the aggregator failed: {question.answer.refusal or question.answer.outcome.excuse}"
            )
        return question.answer

    async def _quorum(self) -> list[str]:
        """Those whom a round is to ask, in the order of its ring."""
        leadership = self._leadership

        def present() -> list[str]:
            return [member for member in leadership.federation.ring if self._queue.is_present(member)]

        if len(present()) < self._terms.quorum:
            await self._note(f"round {self._round} waits for a quorum of {self._terms.quorum}")
            await self._queue.until(lambda: len(present()) >= leadership.federation.definition.quorum)
            self._terms = replace(
                self._terms, quorum=min(self._terms.quorum, leadership.federation.definition.quorum)
            )
        return sorted(present(), key=self._misses.__getitem__)[: self._terms.per_round or None]

    async def _await_aggregator(self) -> None:
        if not self._queue.is_present(AGGREGATOR):
            await self._note(f"round {self._round} waits for the owner's aggregator")
            await self._queue.until(lambda: self._queue.is_present(AGGREGATOR))

    async def _await_all(self, questions: Mapping[str, Question], quorum: int = 0) -> None:
        """Short of the `quorum`, it also waits for those who have gone silent, unless others could step
        in.
        """

        def is_over() -> bool:
            active = self._leadership.federation.active.keys() | {AGGREGATOR}
            unanswered = [
                name for name, question in questions.items() if not question.answer and name in active
            ]
            if any(map(self._queue.is_present, unanswered)):
                return False
            others = (
                name for name in active - questions.keys() - {AGGREGATOR} if self._queue.is_present(name)
            )
            return not unanswered or _counted(questions) >= quorum or any(others)

        await self._queue.until(is_over, max(question.due_at for question in questions.values()))

    def _item(self, chore: Chore, base: Payload | None = None, trial: _Trial | None = None) -> WorkItem:
        terms, candidate = self._terms, self._base.payload if trial else None
        return WorkItem(
            chore,
            self._rng.getrandbits(63),
            self._round,
            base.blob(inline=True) if base else None,
            candidate.blob(inline=not base) if candidate else None,
            trial.payload.blob() if trial and trial.payload else None,
            method=terms.method,
            mu=terms.mu * (terms.method is Method.FEDPROX),
            settings=terms.settings,
            attempt=self._attempt,
            is_continued=self._served_in == self._attempt,
        )

    def _ask(
        self,
        member: str,
        item: WorkItem,
        payloads: list[Payload | None],
        like: Arrays | None = None,
        *,
        is_shared: bool = False,
    ) -> Question:
        """What `is_shared` by many is fetched through their zones' zone aggregators."""
        seat = self._leadership.federation.active.get(member) if is_shared else None
        named = {payload.sha512: payload for payload in payloads if payload}
        due_at = self._queue.now() + self._terms.deadline_s
        return self._queue.ask(member, Question(item, named, due_at, like, seat.zone if seat else ""))

    def _validation(self, trial: _Trial, questions: Mapping[str, Question]) -> Validation:
        outcomes = [question.answer.outcome for question in questions.values() if question.answer]
        appraisals = [outcome.appraisal for outcome in outcomes if outcome.appraisal]
        return Validation(self._leadership.federation.version, trial.incumbent, appraisals, len(questions))

    async def _load(self, number: int) -> _Model:
        if number not in self._versions:
            payload = await self._leadership.transact(lambda book: results.load(book, number))
            try:
                self._versions[number] = _Model(
                    await self._context.compute(partial(models.from_file, payload.data)), payload
                )
            except ProtocolError as error:
                raise InputError(f"version {number} has {error}") from None
        return self._versions[number]

    async def _pack(self, weights: Arrays) -> _Model:
        return _Model(weights, await self._heavy(lambda: Payload.of(models.to_file(weights)), weights))

    async def _heavy(self, work: Callable[[], R], weights: Arrays | None = None) -> R:
        """For small models, a thread would cost more than it saves."""
        count = 1 if weights is not None else len(self._leadership.federation.members)
        size = count * sum(
            array.nbytes for array in (self._base.weights if weights is None else weights).values()
        )
        return work() if size <= 2 * PIECE_BYTES else await self._context.compute(work)

    async def _commit(self, work: Callable[[Book], R]) -> R:
        result = await self._leadership.transact(work)
        self._context.announce(f"federation/{self._terms.name}")
        self._context.announce(topic_of(self._terms.model))
        return result

    async def _note(self, text: str) -> None:
        log.info("%s: %s", self._terms.name, text)
        await self._commit(lambda book: book.note(self._context.wall(), text))


def _counted(questions: Mapping[str, Question]) -> int:
    return sum(bool(question.answer and question.answer.counts) for question in questions.values())
