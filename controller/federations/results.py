"""What a federation's rounds read from the database and write to it. Each function is one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from controller.federations.books import Book
from controller.federations.lineage import credited
from controller.registry.shelves import RESULTS_KEPT, Shelf
from fogorch.codec.wire import Json
from fogorch.errors import BusyError, InputError
from fogorch.learning import judging
from fogorch.learning.federated.federations import Federation, RoundReport, Status
from fogorch.learning.federated.messages import WORST_LOSS, Appraisal
from fogorch.learning.federated.registry import ModelVersion
from fogorch.learning.federated.transfers import Payload
from fogorch.learning.reasons import MAX_MODEL_BYTES

_MAX_METRICS = 32
_LONGEST_NAME = 64


class Validation(NamedTuple):
    """Of the version `candidate`, against the version `incumbent`, which is 0 if none is in use."""

    candidate: int
    incumbent: int
    appraisals: Sequence[Appraisal]
    asked: int


def shelf_of(book: Book) -> Shelf:
    return Shelf.for_reader(book.records, book.federation.definition.model, book.federation.owner)


def load(book: Book, number: int) -> Payload:
    shelf = shelf_of(book)
    if (version := shelf.info.version(number)).size > MAX_MODEL_BYTES:
        raise InputError(f"version {number} of {shelf.info.name} is too large for a federation")
    return shelf.load(version)


def check_room(book: Book, size: int, space_bytes: int) -> None:
    """For all the results that the federation will keep at once."""
    shelf, federation = shelf_of(book), book.federation
    kept = sum(version.federation == federation.name for version in shelf.info.versions)
    wanted = min(RESULTS_KEPT + 1 - kept, federation.definition.rounds - federation.round)
    if wanted > 0:
        shelf.check_room(size, space_bytes, wanted)


def store(book: Book, result: Payload, wall: float, report: RoundReport | None = None) -> None:
    """It becomes an interim version, and the next round's base. With no `report` it is the first."""
    federation = _running(book)
    number = report.number if report else federation.round
    version = ModelVersion(
        0, result.sha512, len(result.data), federation.owner, wall, federation=federation.name, round=number
    )
    version = shelf_of(book).add(version, result.data)
    book.federation = replace(federation, round=number, version=version.number)
    book.seat(*credited(federation.members, report.traces if report else ()))
    if report:
        book.file(replace(report, version=version.number))


def conclude(book: Book, validation: Validation) -> bool:
    """Returns whether the candidate was promoted."""
    shelf, found = shelf_of(book), judging.judge(validation.appraisals, validation.asked)
    _running(book)
    is_promoted = found.is_accepted and shelf.info.current == validation.incumbent
    if not found.has_quorum:
        reason = str(found)
    elif shelf.info.current != validation.incumbent:
        reason = f"version {shelf.info.current} was promoted meanwhile"
    else:
        reason = f"{found} than version {validation.incumbent}" if validation.incumbent else "the first"
    loss, metrics = found.loss if found.has_quorum else None, _metrics(validation.appraisals)
    verdict = f"{'promoted' if is_promoted else 'interim'}: {reason}"
    shelf.judge(validation.candidate, promotes=is_promoted, loss=loss, verdict=verdict, metadata=metrics)
    report = book.report(book.federation.round)
    if report and report.version == validation.candidate:
        book.file(replace(report, loss=loss, metrics=metrics, verdict=verdict))
    return is_promoted


def finish(book: Book) -> None:
    if _running(book).round >= book.federation.definition.rounds:
        book.change(status=Status.FINISHED)


def _running(book: Book) -> Federation:
    if book.federation.status is not Status.RUNNING:
        raise BusyError(f"it is {book.federation.status}")
    return book.federation


def _metrics(appraisals: Sequence[Appraisal]) -> Json:
    """The figures that most of them have reported."""
    figures: dict[str, list[float]] = {}
    for appraisal in appraisals:
        for name, value in appraisal.metrics.items():
            if isinstance(value, int | float) and abs(value) <= WORST_LOSS and len(name) <= _LONGEST_NAME:
                figures.setdefault(name, []).append(value)
    common = [name for name in sorted(figures) if 2 * len(figures[name]) > len(appraisals) and name.isascii()]
    return {name: judging.consensus(figures[name]) for name in common[:_MAX_METRICS]}
