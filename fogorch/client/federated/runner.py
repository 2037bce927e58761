"""Fetches a member's work items, and submits the results, until the federation is over."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fogorch.client.controllers import Controllers
from fogorch.client.federated.roles import Round
from fogorch.codec.wire import Json, write_json
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated import calls
from fogorch.learning.federated.messages import (
    LONGEST_WAIT_S,
    SILENCE_S,
    WORST_LOSS,
    Evaluation,
    WorkItem,
    WorkKind,
    WorkRequest,
    WorkResult,
)
from fogorch.learning.federated.transfers import BlobRef, Payload, Piece, Ticket, download, upload
from fogorch.rpc.calls import Call, Q, R

_MODELS_KEPT = 2


class PendingResult(NamedTuple):
    """A result whose update has yet to be sent."""

    result: WorkResult
    update: Payload | None = None


class AbandonedError(Exception):
    """The work item cannot be finished, through no fault of this member's."""


@dataclass(eq=False, repr=False)
class Runner:
    """`_code` is the user's own object. A subclass says what to do with it."""

    _controllers: Controllers
    _federation: str
    _seat: str
    _code: Any
    _patience_s: float
    _tell: Callable[[str], None]

    def __post_init__(self) -> None:
        self._models: dict[str, bytes] = {}
        self._losses: dict[str, float] = {}
        self._item = WorkItem(WorkKind.WAIT)
        self._ticket: Ticket | None = None
        self._is_at_work = False
        self._request = partial(WorkRequest, self._federation, self._seat)
        self._call_zone = self._controllers.call_zone_aggregator

    def run(self) -> None:
        result = None
        with self._heartbeat():
            while True:
                item = self._call(calls.WORK, self._request(result, LONGEST_WAIT_S))
                result = None
                if item.kind is WorkKind.END:
                    return
                if item.refusal:
                    self._tell(f"round {self._item.round}: the update was refused, for {item.refusal}")
                if item.kind is not WorkKind.WAIT:
                    result = self._work_on(item)

    def _do(self, item: WorkItem) -> PendingResult:
        if item.kind is WorkKind.VALIDATE:
            return PendingResult(WorkResult(item.id, evaluation=self._evaluate_candidate(item)))
        if (
            item.kind is WorkKind.INITIALIZE
            and hasattr(self._code, "weights")
            and (weights := self._code.weights())
        ):
            return PendingResult(WorkResult(item.id), packed(weights))
        return PendingResult(WorkResult(item.id, skip_reason=f"it cannot {item.kind}"))

    def _work_on(self, item: WorkItem) -> WorkResult | None:
        self._item, self._is_at_work = item, True
        self._ticket = self._controllers.trust.verify(Ticket, item.ticket).record if item.ticket else None
        try:
            return self._submit(self._do(item))
        except AbandonedError as error:
            self._tell(f"round {item.round}: {error}")
            return WorkResult(item.id, skip_reason=str(error)[:200])
        except Exception as error:
            failure = WorkResult(item.id, skip_reason=f"it failed with {type(error).__name__}")
            with suppress(FogorchError):  # The round need not wait for it.
                self._controllers.call_known(calls.WORK, self._request(failure), LONGEST_WAIT_S)
            raise
        finally:
            self._is_at_work = False

    def _submit(self, done: PendingResult) -> WorkResult | None:
        """Returns the result to send with the next call, unless the zone aggregator has taken it."""
        result, update = done
        item, ticket = self._item, self._ticket
        if not update:
            return result
        if item.base and update.sha512 == item.base.sha512 and item.kind is not WorkKind.SERVE:
            return replace(result, update=update.blob())
        if ticket and ticket.rule:
            with suppress(FogorchError):
                blob = self._send(update, partial(self._call_zone, ticket.zone, calls.UPLOAD_VIA_ZONE))
                request = self._request(replace(result, update=blob), ticket=item.ticket)
                self._call_zone(ticket.zone, calls.SUBMIT_VIA_ZONE, request, item.remaining_s)
                return None
        try:
            return replace(
                result, update=self._send(update, partial(self._call_in_round, calls.UPLOAD_IN_ROUND))
            )
        except InputError:  # It is too large, and the controller says so when it is named.
            return replace(result, update=update.blob())

    def _send(self, payload: Payload, call: Callable[[Piece], Any]) -> BlobRef:
        blob = payload.blob(inline=True)
        if not blob.data:
            upload(call, self._piece(blob), payload.piece)
        return blob

    def _weights(self, blob: BlobRef | None, *, keep: bool = True) -> Arrays:
        """Fresh arrays, which the user's code may change."""
        assert blob
        data = blob.data or self._models.pop(blob.sha512, b"") or self._fetch(blob)
        if keep:
            self._keep(Payload(blob.sha512, data))
        return models.from_file(data)

    def _keep(self, payload: Payload) -> None:
        self._models = dict([*self._models.items(), payload][-_MODELS_KEPT:])

    def _fetch(self, blob: BlobRef) -> bytes:
        if self._ticket and blob in self._ticket.blobs:
            with suppress(FogorchError):
                via_zone = partial(self._call_zone, self._ticket.zone, calls.DOWNLOAD_VIA_ZONE)
                found = Payload.of(b"".join(download(via_zone, self._piece(blob))))
                if found.sha512 == blob.sha512:
                    return found.data
        return b"".join(download(partial(self._call_in_round, calls.DOWNLOAD_IN_ROUND), self._piece(blob)))

    def _piece(self, blob: BlobRef) -> Piece:
        return Piece(self._federation, blob, seat=self._seat, ticket=self._item.ticket)

    def _evaluate_candidate(self, item: WorkItem) -> Evaluation | None:
        base, candidate, incumbent = item.base, item.candidate, item.incumbent
        if not candidate or not hasattr(self._code, "evaluate"):
            return None
        after, metrics = self._evaluate(
            self._weights(base if base and base.sha512 == candidate.sha512 else candidate)
        )
        if after is None:
            return None
        before = self._losses.get(incumbent.sha512) if incumbent else after
        if incumbent and before is None:
            before, _ = self._evaluate(self._weights(incumbent, keep=False))
        if before is None:
            return None
        self._losses = {candidate.sha512: after} | ({incumbent.sha512: before} if incumbent else {})
        return Evaluation(before, after, metrics)

    def _evaluate(self, weights: Arrays) -> tuple[float | None, Json]:
        found = self._code.evaluate(weights, self._round())
        loss, metrics = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
        if loss is None:
            return None, {}
        try:
            number = float(loss)
        except (TypeError, ValueError):
            raise InputError("`evaluate` must return a loss, or a loss and a dict of metrics") from None
        number = WORST_LOSS if math.isnan(number) else max(-WORST_LOSS, min(WORST_LOSS, number))
        return number, figures(metrics, "evaluate")

    def _round(self) -> Round:
        return Round(self._item.round, self._item.settings, self._item.method, self._item.mu)

    def _call(self, call: Call[Q, R], argument: Q, timeout_s: float = 120) -> R:
        return self._controllers.call(
            call, argument, timeout_s=timeout_s, patience_s=self._patience_s, on_trouble=self._tell
        )

    def _call_in_round(self, call: Call[Q, R], argument: Q, timeout_s: float = 120) -> R:
        try:
            return self._call(call, argument, timeout_s)
        except NotFoundError as error:
            raise AbandonedError(str(error)) from None

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Lets the controller tell a member that takes long from one that has died."""
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(SILENCE_S / 4):
                with suppress(FogorchError, ValueError):  # The second is for a channel that has been closed.
                    if self._is_at_work:
                        self._controllers.call_known(calls.WORK, self._request(), SILENCE_S / 4)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()


def packed(weights: Arrays, like: Arrays | None = None) -> Payload:
    """Arrays take the types that they have in `like`."""
    if not isinstance(weights, Mapping):
        raise InputError(f"weights are a dict of names and arrays, and no {type(weights).__name__}")
    types = {name: array.dtype for name, array in (like or {}).items()}
    try:
        with np.errstate(all="ignore"):
            arrays = {name: np.asarray(a, types.get(name)) for name, a in weights.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"weights must be arrays of numbers: {error}") from None
    return Payload.of(models.to_file(arrays))


def figures(given: Any, method: str) -> Json:
    """The metadata or metrics that a user's `method` has returned."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"`{method}` may add a dict to what it returns, but no {type(given).__name__}")
    content: Json = plain(given or {})
    try:
        write_json(content)
    except (TypeError, ValueError) as error:
        raise InputError(f"the dict that `{method}` has returned cannot be sent: {error}") from None
    return content


def plain(value: Any) -> Any:
    """As JSON can hold it: with Python's own numbers and lists, and None for what is not finite."""
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
