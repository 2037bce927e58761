"""Why an update is left out of a round."""

from enum import StrEnum

from fogorch.errors import ProtocolError
from fogorch.spec.resources import format_size

MAX_MODEL_BYTES = 256 * 2**20


class DropReason(StrEnum):
    """The values are what users read, and what nodes and controllers report to each other."""

    STALE = "a stale round"
    UNEXPECTED = "not awaited"
    LATE = "no update in time"
    NO_SAMPLES = "no samples"
    TOO_LARGE = f"more than {format_size(MAX_MODEL_BYTES)}"
    WRONG_CHECKSUM = "a wrong checksum"
    UNREADABLE = "no arrays that NumPy can read"
    WRONG_SHAPES = "wrong shapes"
    NOT_FINITE = "numbers that are not finite"
    OUTLIER = "far from the others"
    HARMFUL = "harmful on the validation data"
    REJECTED_BY_OWNER = "left out by the owner's aggregator"


class InvalidModelError(ProtocolError):
    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason)
        self.reason = reason
