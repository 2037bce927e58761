"""What a federation's rounds read from the database and write to it. Each function is one transaction."""

from collections.abc import Sequence
from dataclasses import replace

from controller.federations.lineage import credited
from controller.federations.store import StoredFederation
from controller.federations.work_queue import MemberReply
from controller.registry.store import RESULTS_KEPT, StoredModel
from fogorch.codec.wire import Json
from fogorch.errors import BusyError, InputError
from fogorch.learning import judging
from fogorch.learning.federated.federations import Federation, RoundReport, Status
from fogorch.learning.federated.messages import WORST_LOSS, Evaluation
from fogorch.learning.federated.registry import ModelVersion
from fogorch.learning.federated.transfers import Payload
from fogorch.learning.reasons import MAX_MODEL_BYTES
from fogorch.learning.rounds import Round

_MAX_METRICS = 32
_LONGEST_NAME = 64


def model_of(stored: StoredFederation) -> StoredModel:
    return StoredModel.for_reader(stored.records, stored.federation.definition.model, stored.federation.owner)


def load(stored: StoredFederation, number: int) -> Payload:
    model = model_of(stored)
    if (version := model.info.version(number)).size > MAX_MODEL_BYTES:
        raise InputError(f"version {number} of {model.info.name} is too large for a federation")
    return model.load(version)


def check_room(stored: StoredFederation, size: int, space_bytes: int) -> None:
    """Checks that the registry has room for all the results that the federation will keep at once."""
    model, federation = model_of(stored), stored.federation
    kept = sum(version.federation == federation.name for version in model.info.versions)
    wanted = min(RESULTS_KEPT + 1 - kept, federation.definition.rounds - federation.round)
    if wanted > 0:
        model.check_room(size, space_bytes, wanted)


def store(stored: StoredFederation, result: Payload, wall: float, report: RoundReport | None = None) -> None:
    """The result becomes an interim version, and the next round's base. The first has no `report`."""
    federation = _running(stored)
    number = report.number if report else federation.round
    version = ModelVersion(
        0, result.sha512, len(result.data), federation.owner, wall, federation=federation.name, round=number
    )
    version = model_of(stored).add(version, result.data)
    stored.federation = replace(federation, round=number, version=version.number)
    stored.put_members(*credited(federation.members, report.traces if report else ()))
    if report:
        stored.put_report(replace(report, version=version.number))


def conclude(stored: StoredFederation, incumbent: int, current: Round[MemberReply]) -> bool:
    """Promotes the last result if it is no worse than version `incumbent`, which is 0 if none is in use."""
    evaluations = [reply.result.evaluation for reply in current.replies.values() if reply.result.evaluation]
    model, found = model_of(stored), judging.judge(evaluations, len(current.invited))
    candidate = _running(stored).version
    is_promoted = found.is_accepted and model.info.current == incumbent
    if not found.has_quorum:
        reason = str(found)
    elif model.info.current != incumbent:
        reason = f"version {model.info.current} was promoted meanwhile"
    else:
        reason = f"{found} than version {incumbent}" if incumbent else "the first"
    loss, metrics = found.loss if found.has_quorum else None, _metrics(evaluations)
    verdict = f"{'promoted' if is_promoted else 'interim'}: {reason}"
    model.judge(candidate, promotes=is_promoted, loss=loss, verdict=verdict, metadata=metrics)
    report = stored.report(stored.federation.round)
    if report and report.version == candidate:
        stored.put_report(replace(report, loss=loss, metrics=metrics, verdict=verdict))
    return is_promoted


def finish(stored: StoredFederation) -> None:
    if _running(stored).round >= stored.federation.definition.rounds:
        stored.change(status=Status.FINISHED)


def _running(stored: StoredFederation) -> Federation:
    if stored.federation.status is not Status.RUNNING:
        raise BusyError(f"it is {stored.federation.status}")
    return stored.federation


def _metrics(evaluations: Sequence[Evaluation]) -> Json:
    """The consensus on each metric that more than half of the evaluations have."""
    figures: dict[str, list[float]] = {}
    for evaluation in evaluations:
        for name, value in evaluation.metrics.items():
            if isinstance(value, int | float) and abs(value) <= WORST_LOSS and len(name) <= _LONGEST_NAME:
                figures.setdefault(name, []).append(value)
    common = [
        name for name in sorted(figures) if 2 * len(figures[name]) > len(evaluations) and name.isascii()
    ]
    return {name: judging.consensus(figures[name]) for name in common[:_MAX_METRICS]}
