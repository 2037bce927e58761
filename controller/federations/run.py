"""Runs one federation's rounds.

A round opens once a quorum is present, and closes when all who are present have answered, or at its
deadline. Short of a quorum then, it is tried again. Its result is stored before the next one opens, and is
validated during that one, since participants have to fetch it then anyway.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from controller.federations import lineage, results
from controller.federations.leadership import Leadership
from controller.federations.store import StoredFederation
from controller.federations.work_queue import Assignment, MemberReply, WorkQueue
from controller.registry.service import topic_of
from fogorch.errors import InputError, NotFoundError, ProtocolError, StoreError
from fogorch.learning import models
from fogorch.learning.aggregation import Rule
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
from fogorch.learning.federated.messages import AGGREGATOR, UpdateRef, WorkItem, WorkKind
from fogorch.learning.federated.transfers import Payload
from fogorch.learning.rounds import Round

_RETRY_S = 5.0

R = TypeVar("R")
log = logging.getLogger(__name__)


class _Model(NamedTuple):
    weights: Arrays
    payload: Payload


class _Incumbent(NamedTuple):
    """The version in use, which a result is compared with. If there is none, its number is 0."""

    number: int
    payload: Payload | None


class _RetryError(Exception):
    """This attempt at a round has failed. The text is for all members to read, so it names none."""


class FederationRun:
    def __init__(self, leadership: Leadership, queue: WorkQueue, space_bytes: int) -> None:
        self._leadership = leadership
        self._queue = queue
        self._context = leadership.context
        self._space_bytes = space_bytes
        self._rng = random.Random()
        self._terms: Definition
        """The federation's definition, as it was when this attempt at a round began."""
        self._base: _Model
        self._attempt = 0
        self._served_in = 0
        """The last attempt in which the aggregator learned from a batch."""
        self._misses: Counter[str] = Counter()
        """In how many attempts at this round each member gave no update."""
        self._versions: dict[int, _Model] = {}
        """The versions that are in memory: at most the base, and the one in use."""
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
            except (_RetryError, InputError, NotFoundError, StoreError) as error:
                queue.assignments = {}
                await self._note(f"round {self._round} will be tried again: {error}")
                await asyncio.sleep(min(_RETRY_S, self._terms.deadline_s))

    async def serve(self, member: str, batch: Arrays, deadline: float) -> Payload:
        """Has the aggregator learn from one batch of split learning, and returns its answer."""
        await self._queue.until(lambda: not self._queue.find(AGGREGATOR), deadline)
        packed, attempt = await self._pack(batch), self._attempt
        try:
            answer, _ = await self._ask_aggregator(
                WorkKind.SERVE, {member: (0, packed.payload)}, None, deadline
            )
        except _RetryError as error:
            raise InputError(str(error)) from None
        self._served_in = attempt
        return (await self._pack(answer)).payload

    @property
    def _round(self) -> int:
        return self._leadership.federation.round + 1

    async def _step(self) -> None:
        federation = self._leadership.federation
        if not federation.version:
            return await self._initialize()
        if federation.version not in self._versions:
            size = len((await self._load(federation.version)).payload.data)
            try:
                await self._leadership.transact(
                    lambda stored: results.check_room(stored, size, self._space_bytes)
                )
            except InputError:
                self._versions.clear()
                raise
        self._base = self._versions[federation.version]
        is_last, incumbent = federation.round >= self._terms.rounds, await self._incumbent()
        if incumbent and (is_last or self._terms.rule is Rule.VALIDATION):
            await self._validate(incumbent)
            incumbent = None
        if is_last:
            return await self._commit(results.finish)
        return await self._train(incumbent)

    async def _initialize(self) -> None:
        """With no version to begin from, the aggregator's weights are taken, or else a participant's."""
        members = await self._select()
        for member in [AGGREGATOR, *members] if self._terms.needs_aggregator else members:
            update = (await self._collect(self._item(WorkKind.INITIALIZE), [member])).updates.get(member)
            if update and update.weights:
                first, wall = await self._pack(update.weights), self._context.wall()
                return await self._commit(partial(results.store, result=first.payload, wall=wall))
        raise _RetryError("nobody has given the first weights; start it with some")

    async def _incumbent(self) -> _Incumbent | None:
        """None unless the last round's result is still to be validated."""
        done, every = self._leadership.federation.round, self._terms.validate_every
        if not done or not (done >= self._terms.rounds or (every and done % every == 0)):
            return None

        def look(stored: StoredFederation) -> tuple[bool, int]:
            info = results.model_of(stored).info
            version = info.version(stored.federation.version)
            is_own = (version.federation, version.round) == (stored.federation.name, done)
            return is_own and version.is_interim and not version.verdict, info.current

        is_due, in_use = await self._leadership.transact(look)
        if not is_due:
            return None
        self._in_use = in_use
        try:
            model = await self._load(in_use) if in_use else None
            if model and not models.is_like(model.weights, self._base.weights):
                raise InputError(f"version {in_use} has other shapes")
        except (InputError, StoreError) as error:
            await self._note(f"results stay interim until one is promoted by hand: {error}")
            return None
        return _Incumbent(in_use, model.payload if model else None)

    async def _validate(self, incumbent: _Incumbent) -> None:
        members = [AGGREGATOR] if self._terms.rule is Rule.VALIDATION else await self._select()
        if members == [AGGREGATOR]:
            await self._await_aggregator()
        item = self._item(WorkKind.VALIDATE, None, incumbent)
        payloads = [self._base.payload, incumbent.payload]
        current = await self._collect(item, members, payloads, shape=Shape.STAR)
        await self._commit(lambda stored: results.conclude(stored, incumbent.number, current))

    async def _train(self, incumbent: _Incumbent | None) -> None:
        terms, queue, base = self._terms, self._queue, self._base
        if terms.needs_aggregator:
            await self._await_aggregator()
        members, shape = await self._select(), terms.shape_of(self._round)
        opened_at, began_at = self._context.wall(), queue.now()
        if shape is Shape.RING:
            current, last = await self._in_turns(members, incumbent)
        else:
            item = self._item(WorkKind.TRAIN, base.payload, incumbent)
            payloads = [base.payload, incumbent and incumbent.payload]
            current, last = await self._collect(item, members, payloads, base.weights, shape=shape), None
        self._require_quorum(current, self._terms.quorum)
        weights, findings = await self._aggregate(current, last)
        if not models.is_finite(weights):
            raise _RetryError("its result has numbers that are not finite")
        result, traces = await self._pack(weights), lineage.traces_of(current.replies, findings, terms.reward)
        used = sum(not trace.left_out for trace in traces)
        report = RoundReport(
            self._round, shape, opened_at, queue.now() - began_at, 0, result.payload.sha512, used, traces
        )

        def close(stored: StoredFederation) -> bool:
            is_promoted = bool(incumbent and results.conclude(stored, incumbent.number, current))
            results.store(stored, result.payload, self._context.wall(), report)
            return is_promoted

        validated = self._leadership.federation.version
        self._in_use = validated if await self._commit(close) else self._in_use
        self._versions = {n: m for n, m in self._versions.items() if n == self._in_use}
        self._versions[self._leadership.federation.version] = result

    async def _in_turns(
        self, members: list[str], incumbent: _Incumbent | None
    ) -> tuple[Round[MemberReply], Arrays]:
        """Each member trains on from the weights of the one before. Also returns the last weights."""
        passed = base = self._base
        if self._terms.method is Method.SPLIT:
            passed = await self._pack(
                {name: a for name, a in base.weights.items() if name.startswith(ON_DEVICE)}
            )
            if len(passed.weights) in (0, len(base.weights)):
                raise _RetryError(f"the names of some arrays, and not of all, must start with {ON_DEVICE!r}")
        whole = Round[MemberReply](base.weights)
        for member in members:
            item = self._item(WorkKind.TRAIN, passed.payload, incumbent)
            payloads = [passed.payload, *((base.payload, incumbent.payload) if incumbent else ())]
            turn = await self._collect(item, [member], payloads, passed.weights)
            whole.invite(member, turn.replies.get(member))
            if update := turn.updates.get(member):
                passed = await self._pack(update.weights)
        return whole, passed.weights

    def _require_quorum(self, current: Round[MemberReply], quorum: int) -> None:
        """Members that have left or been expelled meanwhile do not count."""
        for member in {*current.invited} - self._leadership.federation.active.keys():
            current.remove(member)
        if (count := len(current.contributors)) < quorum:
            self._misses.update({*current.invited} - {*current.contributors})
            reasons = sorted({reply.dropped for reply in current.replies.values() if reply.dropped})
            refused = f"; others had {' or '.join(reasons)}" if reasons else ""
            raise _RetryError(f"{count} of the {quorum} updates that it needs came{refused}")
        self._misses.clear()

    async def _aggregate(
        self, current: Round[MemberReply], last: Arrays | None
    ) -> tuple[Arrays, tuple[Trace, ...]]:
        terms, base = self._terms, self._base.weights
        if last is not None and terms.method is Method.FEDSGD:
            return last, ()
        if last is not None and terms.method is Method.SPLIT:
            served, _ = await self._ask_aggregator(WorkKind.GET_WEIGHTS, {}, base)
            return served | last, ()
        if terms.rule.is_built_in:
            size = len(self._leadership.federation.members) * len(self._base.payload.data)
            result = await self._context.compute(partial(current.aggregate, terms.rule, terms.faulty), size)
            return result.weights, findings_of(result)
        updates = {
            name: (each.samples, (await self._pack(each.weights)).payload)
            for name, each in current.updates.items()
        }
        return await self._ask_aggregator(WorkKind.MERGE, updates, base)

    async def _ask_aggregator(
        self,
        kind: WorkKind,
        updates: Mapping[str, tuple[int, Payload]],
        like: Arrays | None,
        deadline: float = 0,
    ) -> tuple[Arrays, tuple[Trace, ...]]:
        listed = tuple(
            UpdateRef(name, n, p.blob(inline=len(updates) == 1)) for name, (n, p) in updates.items()
        )
        item = replace(self._item(kind), base=self._base.payload.blob(), updates=listed)
        payloads = [self._base.payload, *(payload for _, payload in updates.values())]
        asked = await self._collect(item, [AGGREGATOR], payloads, like, deadline=deadline)
        if not (reply := asked.replies.get(AGGREGATOR)):
            raise _RetryError("the aggregator did not answer")
        if not reply.update:
            raise _RetryError(f"the aggregator failed: {reply.dropped or reply.result.skip_reason}")
        return reply.update.weights, reply.result.traces

    async def _select(self) -> list[str]:
        """Waits for a quorum, and returns those whom a round is to invite, in the order of its ring."""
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

    async def _collect(
        self,
        item: WorkItem,
        members: list[str],
        payloads: Sequence[Payload | None] = (),
        base: Arrays | None = None,
        *,
        shape: Shape = Shape.RING,
        deadline: float = 0,
    ) -> Round[MemberReply]:
        """Gives the members one work item, and returns their round once it is over.

        Except in a ring, many need the same payloads, so they fetch them through their zone aggregators.
        """
        queue, leadership, is_shared = self._queue, self._leadership, shape is not Shape.RING
        deadline = deadline or queue.now() + self._terms.deadline_s
        quorum = self._terms.quorum if is_shared and item.kind is WorkKind.TRAIN else 0
        current = Round[MemberReply](base, members, key=item.id, deadline=deadline, quorum=quorum)
        by_checksum = {payload.sha512: payload for payload in payloads if payload}
        zones = {name: each.zone for name, each in leadership.federation.active.items() if is_shared}
        for member in members:
            zone = zones.get(member, "")
            queue.assign(
                Assignment(member, item, current, by_checksum, zone, bool(zone) and shape is Shape.HIERARCHY)
            )

        def is_over() -> bool:
            eligible = None if members == [AGGREGATOR] else leadership.federation.active.keys()
            return current.is_over(queue.now(), queue.is_present, eligible)

        await queue.until(is_over, deadline)
        queue.close(current)
        return current

    def _item(
        self, kind: WorkKind, base: Payload | None = None, incumbent: _Incumbent | None = None
    ) -> WorkItem:
        terms = self._terms
        return WorkItem(
            kind,
            self._rng.getrandbits(63),
            self._round,
            base.blob(inline=True) if base else None,
            self._base.payload.blob(inline=not base) if incumbent else None,
            incumbent.payload.blob() if incumbent and incumbent.payload else None,
            method=terms.method,
            mu=terms.mu if terms.method is Method.FEDPROX else 0,
            settings=terms.settings,
            attempt=self._attempt,
            is_continued=self._served_in == self._attempt,
        )

    async def _load(self, number: int) -> _Model:
        if number not in self._versions:
            payload = await self._leadership.transact(lambda stored: results.load(stored, number))
            try:
                weights = await self._context.compute(
                    partial(models.from_file, payload.data), len(payload.data)
                )
            except ProtocolError as error:
                raise InputError(f"version {number} has {error}") from None
            self._versions[number] = _Model(weights, payload)
        return self._versions[number]

    async def _pack(self, weights: Arrays) -> _Model:
        size = sum(array.nbytes for array in weights.values())
        return _Model(weights, await self._context.compute(lambda: Payload.of(models.to_file(weights)), size))

    async def _commit(self, work: Callable[[StoredFederation], R]) -> R:
        result = await self._leadership.transact(work)
        self._context.announce(f"federation/{self._terms.name}")
        self._context.announce(topic_of(self._terms.model))
        return result

    async def _note(self, text: str) -> None:
        log.info("%s: %s", self._terms.name, text)
        await self._commit(lambda stored: stored.note(self._context.wall(), text))
