"""The order in which the kernel kills containers when their host runs out of memory.

Linux kills the process with the highest badness: its memory, plus its `oom_score_adj` in thousandths of the
host's memory. Taking the reservation off leaves what a container uses beyond it. So one that stays within its
reservation goes after every one that does not, and after the host's other programs.
"""

from fogorch.spec.stack import Service

NEVER_KILLED = -1000
_SCALE = 1000


def oom_score_adj(service: Service, host_bytes: int) -> int:
    """A score in the service's file stands. Providers need a grant for that."""
    stated: int | None = service.option("oom_score_adj")
    if stated is not None:
        return stated
    return max(NEVER_KILLED + 1, -_SCALE * service.reservations.memory_bytes // host_bytes)


def badness(used_bytes: float, score: int, host_bytes: int) -> float:
    return used_bytes + score * host_bytes / _SCALE
