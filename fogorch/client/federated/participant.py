"""A participant's side of a federation."""

import numbers
from dataclasses import replace
from functools import partial

import psutil

from fogorch.client.federated.runner import AbandonedError, PendingResult, Runner, figures, packed
from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import Method
from fogorch.learning.federated.messages import WorkItem, WorkKind, WorkResult
from fogorch.learning.messages import MAX_COUNT


class ParticipantRunner(Runner):
    train_below: float | None = None
    """A percentage of this machine's cores."""
    _last: tuple[tuple[int, str], PendingResult] | None = None

    def _do(self, item: WorkItem) -> PendingResult:
        if item.kind is not WorkKind.TRAIN or not item.base:
            return super()._do(item)
        key = (item.round, item.base.sha512)
        if self._last and self._last[0] == key:  # The controller has restarted, or the round is tried again.
            (_, done), self._last = self._last, None
            return done._replace(result=replace(done.result, item=item.id))
        self._last = None
        if not self._is_quiet_within(item.remaining_s / 2):
            self._tell(f"round {item.round}: skipped, since this machine is busy")
            return PendingResult(WorkResult(item.id, skip_reason="its machine was busy"))
        evaluation, base = self._evaluate_candidate(item), self._weights(item.base)
        is_split = item.method is Method.SPLIT
        fitted = self._code.fit(
            dict(base), replace(self._round(), consult=self._consult) if is_split else self._round()
        )
        if not (
            isinstance(fitted, tuple) and len(fitted) in (2, 3) and isinstance(fitted[1], numbers.Integral)
        ):
            raise InputError("`fit` must return the weights and the number of samples, and may add a dict")
        weights, samples, metadata = fitted[0], int(fitted[1]), fitted[2] if len(fitted) == 3 else None
        result = WorkResult(item.id, None, min(samples, MAX_COUNT), figures(metadata, "fit"), evaluation)
        if samples <= 0:
            return PendingResult(replace(result, samples=0, skip_reason="it had no samples"))
        done = PendingResult(result, packed(weights, base))
        self._tell(f"round {item.round}: trained on {samples} samples")
        self._last = None if is_split else (key, done)
        return done

    def _consult(self, batch: Arrays) -> Arrays:
        blob = self._send(packed(batch), partial(self._call_in_round, calls.UPLOAD_IN_ROUND))
        request = self._request(WorkResult(self._item.id, blob))
        try:
            return self._weights(
                self._call_in_round(calls.CONSULT, request, self._item.remaining_s + 60).base, keep=False
            )
        except InputError as error:
            raise AbandonedError(str(error)) from None

    def _is_quiet_within(self, patience_s: float) -> bool:
        give_up_at = self._controllers.connection.now() + patience_s
        while self.train_below is not None and psutil.cpu_percent(min(1, patience_s)) > self.train_below:
            if self._controllers.connection.now() >= give_up_at:
                return False
        return True
