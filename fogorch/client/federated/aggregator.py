"""The owner's side of a federation, for what takes its data or its code."""

from collections.abc import Mapping
from functools import partial

from fogorch.client.federated.runner import AbandonedError, PendingResult, Runner, packed
from fogorch.errors import InputError
from fogorch.learning import aggregation, screening
from fogorch.learning.aggregation import Contribution, Merged, Rule
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import Definition, Method, findings_of
from fogorch.learning.federated.messages import FederationRef, WorkItem, WorkKind, WorkResult
from fogorch.learning.reasons import DropReason
from fogorch.learning.rounds import Reply, Round


def check_code(terms: Definition, code: object) -> None:
    needs = {
        "evaluate": terms.rule is Rule.VALIDATION,
        "aggregate": terms.rule is Rule.OWN,
        "serve": terms.method is Method.SPLIT,
    }
    if not terms.needs_aggregator:
        raise InputError(f"the controller runs all of {terms.name}, so it needs no aggregator of yours")
    for method in (method for method, is_needed in needs.items() if is_needed and not hasattr(code, method)):
        raise InputError(f"the aggregator of {terms.name} needs a method `{method}`")


class AggregatorRunner(Runner):
    _served: tuple[int, Arrays] | None = None
    """The weights that split learning has led to, in one try at a round."""

    def _do(self, item: WorkItem) -> PendingResult:
        match item.kind:
            case WorkKind.MERGE:
                return self._merge(item)
            case WorkKind.SERVE:
                return self._serve(item)
            case WorkKind.GET_WEIGHTS:
                return PendingResult(
                    WorkResult(item.id), packed(self._being_served(item), self._weights(item.base))
                )
        return super()._do(item)

    def _merge(self, item: WorkItem) -> PendingResult:
        terms = self._call(calls.LIST_FEDERATIONS, FederationRef(self._federation)).federations[0].definition
        base = self._weights(item.base)
        current = Round[Reply](base)
        for each in item.updates:
            current.invite(
                each.member, Reply(Contribution(self._weights(each.blob, keep=False), each.samples))
            )
        by_loss = partial(screening.merge, loss_of=self._loss)
        result = current.aggregate(self._merge_by_own if terms.rule is Rule.OWN else by_loss)
        self._keep(payload := packed(result.weights, base))
        count = len(item.updates)
        self._tell(f"round {item.round}: merged {count - len(result.dropped)} of {count} updates")
        return PendingResult(WorkResult(item.id, traces=findings_of(result)), payload)

    def _merge_by_own(self, base: Arrays, found: Mapping[str, Contribution]) -> Merged:
        usual = aggregation.merge(base, found, Rule.MEAN)
        made = self._code.aggregate(dict(base), dict(found))
        weights, given = made if isinstance(made, tuple) else (made, {})
        scores = {name: float(given.get(name, score)) for name, score in usual.scores.items()}
        dropped = {name: DropReason.REJECTED_BY_OWNER for name in scores if scores[name] < 0}
        return Merged(weights, usual.samples, scores, dropped)

    def _loss(self, weights: Arrays) -> float:
        loss, _ = self._evaluate({name: array.copy() for name, array in weights.items()})
        if loss is None:
            raise InputError("the aggregator's `evaluate` must return a loss")
        return loss

    def _serve(self, item: WorkItem) -> PendingResult:
        """A batch comes from a participant, so one that `serve` fails on must not end this program."""
        weights, batch = self._being_served(item), self._weights(item.updates[0].blob, keep=False)
        try:
            return PendingResult(
                WorkResult(item.id), packed(self._code.serve(weights, batch, self._round()) or {})
            )
        except Exception as error:  # noqa: BLE001
            self._tell(
                f"round {item.round}: `serve` failed on a batch of {item.updates[0].member}: {error!r}"
            )
            return PendingResult(WorkResult(item.id, skip_reason=f"{type(error).__name__} on that batch"))

    def _being_served(self, item: WorkItem) -> Arrays:
        if not self._served or self._served[0] != item.attempt:
            if item.is_continued:
                raise AbandonedError("it has restarted, and lost what it had learned in this round")
            self._served = (item.attempt, self._weights(item.base))
        return self._served[1]
