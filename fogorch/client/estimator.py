"""The estimator's versions."""

from dataclasses import dataclass

from fogorch.client.controllers import Controllers
from fogorch.errors import InputError, NotFoundError, UnreachableError
from fogorch.learning import calls
from fogorch.learning.messages import MAX_COUNT
from fogorch.learning.reports import Choice, LearnerInfo, ReleaseReport
from fogorch.rpc.messages import Nothing

_TIMEOUT_S = 8.0


@dataclass(frozen=True, slots=True)
class EstimatorReport:
    """With no controller to ask there is no `releases`, and `trouble` says why."""

    releases: ReleaseReport | None
    trouble: str
    learners: tuple[LearnerInfo, ...]
    unreachable: tuple[str, ...]


def report(controllers: Controllers) -> EstimatorReport:
    nodes = controllers.connection.call(calls.LIST_LEARNERS, Nothing())
    try:
        releases, trouble = controllers.call(calls.LIST_RELEASES, Nothing(), timeout_s=_TIMEOUT_S), ""
    except NotFoundError:
        releases, trouble = None, "the cluster has no controller, so each zone learns alone"
    except UnreachableError as error:
        releases, trouble = None, str(error)
    return EstimatorReport(releases, trouble, nodes.learners, nodes.unreachable)


def choose(
    controllers: Controllers, version: int | None, *, pinned: bool, back: bool = False
) -> ReleaseReport:
    """Without a version it is the one in force or, with `back`, the one that that was trained from."""
    if version is not None and not 0 <= version <= MAX_COUNT:
        raise InputError(f"there can be no version {version}")
    if version is None:
        releases = controllers.call(calls.LIST_RELEASES, Nothing())
        version = _parent(releases) if back else releases.current
    return controllers.call(calls.CHOOSE, Choice(version, pinned))


def _parent(releases: ReleaseReport) -> int:
    made_in = next(info.round for info in releases.versions if info.number == releases.current)
    base = next((info.base for info in releases.rounds if info.number == made_in), releases.current - 1)
    earlier = [info.number for info in releases.versions if info.number <= base and not info.is_damaged]
    if not earlier:
        raise NotFoundError(f"there is no version before {releases.current} to go back to")
    return earlier[-1]
