"""The order in which the kernel kills containers when their host runs out of memory.

Linux kills the process with the highest badness: its memory, plus its `oom_score_adj` in thousandths of the
host's memory. Taking the reservation off leaves what a container uses beyond it. So one that stays within its
reservation goes after every one that does not, and after the host's other programs.

Only a privileged process may lower a score. Without that right all scores are raised alike instead, which
keeps the order among containers, but puts them all before the other programs.
"""

import math

from fogorch.spec.stack import Service

NEVER_KILLED = -1000
_SCALE = 1000


def oom_score_adj(
    service: Service, host_bytes: int, *, may_lower: bool = True, elsewhere_bytes: float = 0
) -> int:
    """A score in the service's file stands. Providers need a grant for that.

    The kernel looks at one process at a time. `elsewhere_bytes` is what the container uses outside its
    largest, and has so spent of its reservation already.
    """
    stated: int | None = service.option("oom_score_adj")
    if stated is not None:
        return stated
    reserved = service.reservations.memory_bytes
    shift = math.floor(_SCALE * (elsewhere_bytes - reserved) / host_bytes) if host_bytes else 0
    return min(_SCALE, max(NEVER_KILLED + 1, shift) + (0 if may_lower else _SCALE))


def badness(used_bytes: float, score: int, host_bytes: int) -> float:
    return used_bytes + score * host_bytes / _SCALE
