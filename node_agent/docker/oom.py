"""Tells from the kernel's counters which containers were killed for want of memory.

An engine misses some such kills, because a container's cgroup vanishes as it ends. But on cgroup v2 the
parent goes on counting them. So the parent's count, less those of the children that remain, is the number of
kills in cgroups that have vanished, and it rises just as such a container goes. On cgroup v1, and for a
container that was never seen running, the count of the whole machine stands in for the parent's.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from node_agent.monitor.cgroup_mounts import UNIFIED, find_cgroups
from node_agent.monitor.cgroups import read_table
from node_agent.runtime.interface import Container

_SIGKILLED = 128 + 9


class _Sighting(NamedTuple):
    """`kills` are those outside the cgroup and its siblings, when the cgroup was last seen."""

    cgroup: Path | None
    kills: int


class OomKills:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._sightings: dict[Hashable, _Sighting] = {}
        self._verdicts: dict[Hashable, bool] = {}
        self._before = _Sighting(None, self._kills_beside(None))
        """The count to compare with for a container that has started since the last survey."""

    def review(self, runs: Mapping[Hashable, Container]) -> set[Hashable]:
        """Returns the keys of those that were killed. Give it each survey, with a new key for each start."""
        kills_beside, claimed = cache(self._kills_beside), Counter[Path | None]()
        sightings, verdicts = {}, {}
        # Those that the engine knows of go first, so that no other is blamed for the same kill.
        for key, run in sorted(runs.items(), key=lambda item: not item[1].oom_killed):
            last = self._sightings.get(key, self._before)
            if run.exit_code is None:
                cgroup = last.cgroup or self._find(run)
                now = _Sighting(cgroup, kills_beside(cgroup and cgroup.parent))
                is_there = (cgroup or self._root / f"proc/{run.pid}").exists()  # Asked after the count.
                sightings[key] = now if is_there else last
            elif key in self._verdicts:
                verdicts[key] = self._verdicts[key]
            elif last.cgroup and (own := _kills_in(last.cgroup)) is not None:
                verdicts[key] = run.exit_code == _SIGKILLED and own > 0
            else:
                parent = last.cgroup and last.cgroup.parent
                is_unclaimed = kills_beside(parent) - last.kills > claimed[parent]
                verdicts[key] = run.oom_killed or (run.exit_code == _SIGKILLED and is_unclaimed)
                claimed.update({parent, None} if verdicts[key] else ())
        self._sightings, self._verdicts = sightings, verdicts
        self._before = _Sighting(None, kills_beside(None))
        return {key for key, was_killed in verdicts.items() if was_killed or runs[key].oom_killed}

    def _find(self, run: Container) -> Path | None:
        folders = find_cgroups(run.pid, run.id, self._root)
        return folders.get("memory") or folders.get(UNIFIED)

    def _kills_beside(self, parent: Path | None) -> int:
        """All kills but those that the children of `parent` still count."""
        total = _count(parent / "memory.events") if parent else None
        if total is None:
            total = _count(self._root / "proc/vmstat") or 0
        with suppress(OSError):
            total -= sum(_kills_in(child) or 0 for child in (parent.glob("*/") if parent else ()))
        return total


def _kills_in(cgroup: Path) -> int | None:
    on_v2 = _count(cgroup / "memory.events")
    return _count(cgroup / "memory.oom_control") if on_v2 is None else on_v2


def _count(path: Path) -> int | None:
    with suppress(OSError):
        return read_table(path.read_text()).get("oom_kill")
    return None
