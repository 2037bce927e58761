"""The product's faults that the checks find, and that have yet to be mended.

Each has a narrow signature, and a story in `tests/sim/test_known_faults.py` that is expected to fail. When
one is mended, delete its class and that story's mark. A signature may read the product's own records: it
decides only which fault a violation is counted under, and never whether a run is clean.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fogorch.records.rollouts import Direction
from node_agent.store.tables import LOSSES
from sim.checks.capacity import OvercommittedError
from sim.checks.pace import PaceError
from sim.checks.versions import WrongVersionError, unchanged_since
from sim.checks.violations import ViolationError
from sim.engine import UNKNOWN_IMAGE

if TYPE_CHECKING:
    from sim.safety import Safety


class KnownFaultError(ViolationError):
    name: str

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        raise NotImplementedError


def recognise(violation: ViolationError, safety: Safety) -> KnownFaultError | None:
    faults = (fault for fault in KnownFaultError.__subclasses__() if fault.explains(violation, safety))
    return next((fault(f"at {safety.world.now:.3f} s, {violation}") for fault in faults), None)


class FailedPullError(KnownFaultError):
    name = "one node's failed pulls undo a version that has passed"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        return any(UNKNOWN_IMAGE in reason for reason in _failures(violation, safety))


class LostPauseError(KnownFaultError):
    name = "a paused update goes on when a node that was away returns"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        if not isinstance(violation, PaceError):
            return False
        change = violation.changes[-1]
        decisions = safety.statements.decisions(change.version, change.group.name)
        paused = {each.digest for each in decisions if each.update.direction is Direction.PAUSED}
        stewards = (
            e.steward for e in decisions if e.digest in paused and e.update.direction is Direction.FORWARD
        )
        return any(safety.outages.was_away(steward, change.version.sent_at) for steward in stewards)


class LateRoomError(KnownFaultError):
    name = "a replica that had no room at its turn changes out of turn"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        changes = violation.changes if isinstance(violation, PaceError) else ()
        return any((each.run.node, each.group.revision) in safety.statements.refused for each in changes)


class LateNodeError(KnownFaultError):
    name = "a node that was away during an update changes out of turn"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        changes = violation.changes if isinstance(violation, PaceError) else ()
        for change in changes:
            decisions = safety.statements.decisions(change.version, change.group.name)
            enders = (each.steward for each in decisions if each.update.is_over)
            if any(safety.outages.was_away(n, change.version.sent_at) for n in (change.run.node, *enders)):
                return True
        return False


class UntriedVersionError(KnownFaultError):
    name = "a bad version stays if its replicas were away when the update ended"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        if not isinstance(violation, WrongVersionError) or violation.is_good:
            return False
        first, group = unchanged_since(violation.version, violation.group)[-1], violation.group
        is_over = any(each.update.is_over for each in safety.statements.decisions(first, group.name))
        service = (first.stack.name, group.services[0].name)
        machines = safety.world.machines.values()
        hosts = (m.name for m in machines if any(key[:2] == service for key in m.engine.containers))
        return is_over and any(safety.outages.was_away(host, first.sent_at) for host in hosts)


class LostReservationError(KnownFaultError):
    name = "a node that has lost its state takes back more than it has room for"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        return isinstance(violation, OvercommittedError) and bool(violation.machine.store.table(LOSSES))


def _failures(violation: ViolationError, safety: Safety) -> list[str]:
    """Why stewards have stopped the update to a version that should have won."""
    if not isinstance(violation, WrongVersionError) or not violation.is_good:
        return []
    first = unchanged_since(violation.version, violation.group)[-1]
    return [each.update.reason for each in safety.statements.decisions(first, violation.group.name)]
