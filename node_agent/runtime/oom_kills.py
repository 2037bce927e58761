"""Tells from the kernel's counters which containers were killed for want of memory.

An engine misses some such kills, because a container's cgroup vanishes as it ends. But on cgroup v2 the
parent goes on counting them. So the parent's count, less those of the children that remain, is the number of
kills in cgroups that have vanished, and it rises just as such a container goes. On cgroup v1, and for a
container that was never seen running, the count of the whole machine stands in for the parent's.

In the same way, v2 counts how often a container's own limit was the cause. Where that count is missing, the
limit is the cause if the host could now give the container all of it.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from node_agent.monitor import memory
from node_agent.runtime.interface import Container, OomCause

K = TypeVar("K", bound=Hashable)

_SIGKILLED = 128 + 9


class _Sighting(NamedTuple):
    """The counts are those outside the cgroup and its siblings, when the cgroup was last seen."""

    cgroup: Path | None
    kills: int
    limit_hits: int | None = None


def as_killed(container: Container, cause: OomCause | None) -> Container:
    return replace(container, oom_killed=True, has_hit_limit=cause is OomCause.LIMIT) if cause else container


class OomKills:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._sightings: dict[Hashable, _Sighting] = {}
        self._verdicts: dict[Hashable, OomCause | None] = {}
        self._before = _Sighting(None, self._kills_beside(None))
        """The count to compare with for a container that has started since the last survey."""

    def review(self, runs: Mapping[K, Container], limits: Mapping[K, int]) -> dict[K, OomCause]:
        """Returns those that were killed. Give it each survey, with a new key for each start."""
        kills_beside, hits_beside = cache(self._kills_beside), cache(_limit_hits_beside)
        sightings, verdicts, claimed = {}, {}, Counter[Path | None]()
        # Those that the engine knows of go first, so that no other is blamed for the same kill.
        for key, run in sorted(runs.items(), key=lambda item: not item[1].oom_killed):
            last = self._sightings.get(key, self._before)
            if run.exit_code is None:
                cgroup = last.cgroup or memory.find_memory_cgroup(run.pid, run.id, self._root)
                parent = cgroup and cgroup.parent
                now = _Sighting(
                    cgroup, kills_beside(parent), hits_beside(parent) if limits.get(key) else None
                )
                is_there = (cgroup or self._root / f"proc/{run.pid}").exists()  # Asked after the count.
                sightings[key] = now if is_there else last
                continue
            if key in self._verdicts:
                was_killed = bool(self._verdicts[key])
            elif last.cgroup and (own := memory.kills_in(last.cgroup)) is not None:
                was_killed = run.exit_code == _SIGKILLED and own > 0
            else:
                parent = last.cgroup and last.cgroup.parent
                is_unclaimed = kills_beside(parent) - last.kills > claimed[parent]
                was_killed = run.oom_killed or (run.exit_code == _SIGKILLED and is_unclaimed)
                claimed.update({parent, None} if was_killed else ())
            verdicts[key] = self._verdicts.get(key)
            if (was_killed or run.oom_killed) and not verdicts[key]:
                verdicts[key] = OomCause.LIMIT if self._has_hit(limits.get(key, 0), last) else OomCause.HOST
        self._sightings, self._verdicts = dict(sightings.items()), dict(verdicts.items())
        self._before = _Sighting(None, kills_beside(None))
        return {key: cause for key, cause in verdicts.items() if cause}

    def _has_hit(self, limit_bytes: int, last: _Sighting) -> bool:
        if not limit_bytes:
            return False
        if last.cgroup and (own := memory.read_count(last.cgroup / "memory.events", "oom")) is not None:
            return own > 0
        parent = last.cgroup and last.cgroup.parent
        if last.limit_hits is not None and (hits := _limit_hits_beside(parent)) is not None:
            return hits > last.limit_hits
        return memory.available_bytes(parent, self._root) >= limit_bytes

    def _kills_beside(self, parent: Path | None) -> int:
        """All kills but those that the children of `parent` still count."""
        total = memory.read_count(parent / "memory.events", "oom_kill") if parent else None
        if total is None:
            total = memory.kills_on_machine(self._root)
        return total - sum(memory.kills_in(child) or 0 for child in _children(parent))


def _limit_hits_beside(parent: Path | None) -> int | None:
    """Those of the children that have vanished. The parent's own limit is the host's."""
    total = memory.read_count(parent / "memory.events", "oom") if parent else None
    if not parent or total is None:
        return None
    others = (parent / "memory.events.local", *(child / "memory.events" for child in _children(parent)))
    return total - sum(memory.read_count(path, "oom") or 0 for path in others)


def _children(parent: Path | None) -> list[Path]:
    with suppress(OSError):
        return list(parent.glob("*/")) if parent else []
    return []
