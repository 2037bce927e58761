"""The product's faults that the checks find, and that have yet to be mended.

Each has a narrow signature, and a story in `tests/sim/test_known_faults.py` that is expected to fail. When
one is mended, delete its class and that story's mark. A signature may read the product's own records: it
decides only which fault a violation is counted under, and never whether a run is clean.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_agent.store.tables import LOSSES
from sim.checks.capacity import OvercommittedError
from sim.checks.violations import ViolationError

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


class LostReservationError(KnownFaultError):
    name = "a node that has lost its state takes back more than it has room for"

    @staticmethod
    def explains(violation: ViolationError, safety: Safety) -> bool:
        return isinstance(violation, OvercommittedError) and bool(violation.machine.store.table(LOSSES))
