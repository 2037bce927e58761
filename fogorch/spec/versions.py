"""Which nodes can run which requests, while a fleet has several releases."""

from collections.abc import Sequence

from fogorch.errors import InputError

RELEASE = "0.1.0"

PROTOCOL = 1
"""It rises with each field, value or kind that a node must know to act on a record.

Release 0.1.0 states none, which reads as 0.
"""


def too_old(nodes: Sequence[str]) -> InputError:
    return InputError(
        f"this needs a later release of fogorch; upgrade {', '.join(nodes[:20])} first, or use "
        "`fogorch node rm` for one that is gone"
    )
