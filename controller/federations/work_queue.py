"""Where members fetch work items and hand in outcomes. Nobody is ever called: they all dial out.

All of this is in memory. After a restart the round is simply asked for again, and members that have done it
send what they have.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from controller.context import Context, pause
from fogorch.errors import InputError, NotFoundError, ProtocolError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated.federations import MAX_MODEL_BYTES, Method
from fogorch.learning.federated.messages import SILENCE_S, Chore, Outcome, WorkItem
from fogorch.learning.federated.transfers import PIECE_BYTES, BlobRef, Inbox, Offset, Payload, Piece
from fogorch.spec.resources import format_size

_HEADER_SLACK_BYTES = 2**16


@dataclass(frozen=True, slots=True, eq=False)
class Answer:
    """It has `weights`, or else a `refusal`, or an excuse. Those of a zone share its `pool` instead."""

    outcome: Outcome
    weights: Arrays | None = None
    refusal: str = ""
    pool: "Answer | None" = None
    node: str = ""

    @property
    def counts(self) -> bool:
        return (self.pool or self).weights is not None


@dataclass(slots=True, eq=False)
class Question:
    """An update must be shaped `like` the base. `zone` is set if blobs may go through a zone aggregator."""

    item: WorkItem
    payloads: dict[str, Payload]
    due_at: float
    like: Arrays | None = None
    zone: str = ""
    is_pooled: bool = False
    answer: Answer | None = None
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    """One for the member, and one for each node that acts for it."""

    def receive(self, piece: Piece, sender: str = "") -> Offset:
        if piece.blob.size > self._largest:
            raise InputError(self._too_large)
        if sender not in self.inboxes:
            self.inboxes = {name: box for name, box in self.inboxes.items() if not name} | {sender: Inbox()}
        return self.inboxes[sender].add(piece)

    async def unpack(self, context: Context, blob: BlobRef, like: Arrays | None, sender: str = "") -> Arrays:
        """Raises `ProtocolError` with the reason to refuse it."""
        if like is not None and self.item.base and blob.sha512 == self.item.base.sha512:
            return like
        if like is not None and blob.size > self._largest:
            raise ProtocolError(self._too_large)
        data = self.inboxes.get(sender, Inbox()).take(blob)
        if len(data) <= PIECE_BYTES:
            return models.from_file(data, like)
        return await context.compute(lambda: models.from_file(data, like))

    @property
    def _largest(self) -> int:
        """A batch of split learning has a size of its own."""
        base = self.item.base if self.item.method is not Method.SPLIT else None
        return base.size + _HEADER_SLACK_BYTES if base else MAX_MODEL_BYTES

    @property
    def _too_large(self) -> str:
        return (
            "wrong shapes" if self._largest < MAX_MODEL_BYTES else f"more than {format_size(MAX_MODEL_BYTES)}"
        )


class WorkQueue:
    def __init__(self, context: Context) -> None:
        self.questions: dict[str, Question] = {}
        self._context = context
        self._heard_at: dict[str, float] = {}
        self._asked: dict[str, asyncio.Event] = {}
        self._waiters: set[asyncio.Event] = set()
        self.now = asyncio.get_running_loop().time

    def hear(self, member: str) -> None:
        was_present, self._heard_at[member] = self.is_present(member), self.now()
        if not was_present:
            self.stir()

    def expect(self, members: Iterable[str], *, anew: bool) -> None:
        """Those who have had no reason to call yet are given time for that."""
        self._heard_at |= {name: self.now() for name in members if anew or name not in self._heard_at}

    def is_present(self, member: str) -> bool:
        return self.now() - self._heard_at.get(member, -SILENCE_S) < SILENCE_S

    @property
    def is_deserted(self) -> bool:
        return self.now() - max(self._heard_at.values(), default=-SILENCE_S) > 4 * SILENCE_S

    def ask(self, member: str, question: Question) -> Question:
        self.questions[member] = question
        if member in self._asked:
            self._asked[member].set()
        return question

    def clear(self) -> None:
        """Ends all questions, and has every waiting member look up."""
        self.questions = {}
        for asked in self._asked.values():
            asked.set()

    def stir(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], object], due_at: float = float("inf")) -> None:
        self._waiters.add(waiter := asyncio.Event())
        try:
            while not condition() and self.now() < due_at:
                await pause(waiter, min(1, due_at - self.now()))  # Silence stirs nothing.
        finally:
            self._waiters.remove(waiter)

    def open_question(self, member: str, item: int | None = None) -> Question | None:
        question = self.questions.get(member)
        return question if question and not question.answer and item in (None, question.item.id) else None

    def require_question(self, member: str) -> Question:
        if not (question := self.open_question(member)):
            raise NotFoundError("the round has moved on")
        return question

    async def await_question(self, member: str, wait_s: float) -> Question | None:
        if not self.open_question(member):
            asked = self._asked.setdefault(member, asyncio.Event())
            asked.clear()
            await pause(asked, wait_s)
        return self.open_question(member)

    async def accept(self, member: str, outcome: Outcome) -> str:
        """Returns why it was refused, if it was. One that comes late, or again, is ignored."""
        if not (question := self.open_question(member, outcome.item)):
            return ""
        answer = Answer(bare(outcome))
        try:
            if outcome.update and question.item.chore is Chore.TRAIN and not outcome.samples:
                raise ProtocolError("no samples")
            if outcome.update:
                weights = await question.unpack(self._context, outcome.update, question.like)
                answer = replace(answer, weights=weights)
        except NotFoundError:
            return ""  # Pieces are missing, so the member is asked again.
        except ProtocolError as error:
            answer = replace(answer, refusal=str(error))
        self.settle(question, answer)
        return answer.refusal

    def settle(self, question: Question, answer: Answer) -> None:
        question.answer, question.inboxes = question.answer or answer, {}
        self.stir()


def bare(outcome: Outcome) -> Outcome:
    return replace(outcome, update=replace(outcome.update, data=b"")) if outcome.update else outcome
