"""The estimator's versions. Nodes say where the controllers are, and the client dials those itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from fogorch.client.connection import Connection
from fogorch.core.calls import Call
from fogorch.core.errors import InputError, NotFoundError, StoreError, UnreachableError
from fogorch.core.members import ControllerCard
from fogorch.core.messages import Nothing
from fogorch.core.signing import Signed, Trust
from fogorch.learning import calls
from fogorch.learning.messages import MAX_COUNT
from fogorch.learning.reports import Choice, LearnerInfo, RegistryReport

Q = TypeVar("Q")


@dataclass(frozen=True, slots=True)
class ModelReport:
    """With no controller to ask there is no `registry`, and `trouble` says why."""

    registry: RegistryReport | None
    trouble: str
    learners: tuple[LearnerInfo, ...]
    unreachable: tuple[str, ...]


def report(connection: Connection, trust: Trust) -> ModelReport:
    nodes = connection.call(calls.LIST_LEARNERS, Nothing())
    try:
        registry, trouble = _ask(connection, trust, nodes.controllers, calls.LIST_MODELS, Nothing()), ""
    except (NotFoundError, UnreachableError) as error:
        registry, trouble = None, str(error)
    return ModelReport(registry, trouble, nodes.learners, nodes.unreachable)


def choose(
    connection: Connection, trust: Trust, version: int | None, *, pinned: bool, back: bool = False
) -> RegistryReport:
    """Without a version it is the one in force or, with `back`, the one that that was trained from."""
    if version is not None and not 0 <= version <= MAX_COUNT:
        raise InputError(f"there can be no version {version}")
    cards = connection.call(calls.LIST_LEARNERS, Nothing()).controllers
    if version is None:
        registry = _ask(connection, trust, cards, calls.LIST_MODELS, Nothing())
        version = _parent(registry) if back else registry.current
    return _ask(connection, trust, cards, calls.CHOOSE, Choice(version, pinned))


def _parent(registry: RegistryReport) -> int:
    made_in = next(info.round for info in registry.versions if info.number == registry.current)
    base = next((info.base for info in registry.rounds if info.number == made_in), registry.current - 1)
    earlier = [info.number for info in registry.versions if info.number <= base and not info.is_damaged]
    if not earlier:
        raise NotFoundError(f"there is no version before {registry.current} to go back to")
    return earlier[-1]


def _ask(
    connection: Connection, trust: Trust, cards: Iterable[Signed], call: Call[Q, RegistryReport], argument: Q
) -> RegistryReport:
    causes = []
    for signed in cards:
        card = trust.verify(ControllerCard, signed)
        card.record.check_author(card.author, trust)
        try:
            return connection.call_controller(card.record, call, argument)
        except (UnreachableError, StoreError) as error:
            causes.append(str(error))
    if not causes:
        raise NotFoundError("the cluster has no controller, so each zone learns alone")
    raise UnreachableError(f"no controller could answer: {'; '.join(causes)}")
