"""A simulated machine's kernel, when memory runs short: it stalls, and then it kills as Linux does.

A container counts as one process. Use is known only when the meter reads it, so that is when kills happen.
"""

from collections.abc import Callable, Mapping

from fogorch.spec.usage import Usage
from node_agent.clock import Clock
from node_agent.monitor.samples import Subject
from node_agent.runtime.interface import ContainerKey, OomCause
from node_agent.runtime.oom_scores import NEVER_KILLED, badness, oom_score_adj
from sim.engine import SimEngine

_KILLED = 137
_WORST_STALL = 0.5


class OomKiller:
    """`on_kill` is told of each kill, just before the container ends."""

    stalls_from = 0.95
    """Above this share of the memory, too little is left to cache the files of running programs."""
    regrow_s = 30.0
    """After a kill, a container's memory grows back evenly over this time from its next start."""

    def __init__(self, engine: SimEngine, clock: Clock) -> None:
        self.kills = 0
        self.killed_at: Mapping[str, float] = {}
        self.stalled_at: Mapping[str, float] = {}
        """By stack: when it last ran here while memory was so short that it stalled."""
        self.on_kill: list[Callable[[ContainerKey, OomCause], None]] = []
        self._engine = engine
        self._clock = clock
        self._limits: dict[Subject, int] | None = None
        self._restarted_at: dict[Subject, float | None] = {}
        """For those that were killed, until they have grown back. None while they are down."""
        engine.on_change.append(self._on_containers)

    def enforce(
        self, containers: dict[Subject, Usage], others_bytes: float, host_bytes: int
    ) -> tuple[float, tuple[Subject, ...]]:
        """Changes what the containers would use into what they do use.

        Those that it kills are taken out, since no real meter sees the size that was fatal. Returns the
        memory pressure, and the victims of the host's shortage.
        """
        if self._restarted_at:
            self._regrow(containers)
        if self._limits is None:
            self._limits = self._read_limits()
        for subject, limit in self._limits.items():
            if subject in containers and containers[subject].get("memory", 0) > limit:
                self._kill(subject, OomCause.LIMIT, containers)
        used = others_bytes + sum([usage.get("memory", 0) for usage in containers.values()])
        if used <= self.stalls_from * host_bytes:
            return 0.0, ()
        pressure = _WORST_STALL * min(1, (used / host_bytes - self.stalls_from) / (1 - self.stalls_from))
        self.stalled_at = {**self.stalled_at, **{subject.stack: self._clock.now() for subject in containers}}
        victims = []
        while used > host_bytes and (victim := self._choose(containers, others_bytes, host_bytes)):
            used -= containers[victim].get("memory", 0)
            self._kill(victim, OomCause.HOST, containers)
            victims.append(victim)
        return pressure, tuple(victims)

    def _choose(
        self, containers: Mapping[Subject, Usage], others_bytes: float, host_bytes: int
    ) -> Subject | None:
        """The other load stands for many small programs, which go before a container with no badness."""
        ranked = []
        for subject, usage in containers.items():
            launch, used = self._engine.launches.get(_key(subject)), usage.get("memory", 0)
            if launch and used and (score := oom_score_adj(launch.service, host_bytes)) != NEVER_KILLED:
                ranked.append((badness(used, score, host_bytes), subject))
        worst, victim = max(ranked, default=(0, None))
        return victim if worst > 0 or not others_bytes else None

    def _kill(self, subject: Subject, cause: OomCause, containers: dict[Subject, Usage]) -> None:
        del containers[subject]
        key = _key(subject)
        if (container := self._engine.containers.get(key)) and container.running:
            self.kills, self.killed_at = self.kills + 1, {**self.killed_at, subject.stack: self._clock.now()}
            self._restarted_at[subject] = None
            for listener in self.on_kill:
                listener(key, cause)
            self._engine.exit(key, _KILLED, oom_killed=True, has_hit_limit=cause is OomCause.LIMIT)

    def _regrow(self, containers: dict[Subject, Usage]) -> None:
        for subject, since in list(self._restarted_at.items()):
            share = 0 if since is None else (self._clock.now() - since) / self.regrow_s
            if share >= 1:
                del self._restarted_at[subject]
            elif usage := containers.get(subject):
                containers[subject] = {**usage, "memory": share * usage.get("memory", 0)}

    def _read_limits(self) -> dict[Subject, int]:
        return {
            Subject(*key, launch.revision): limit
            for key, launch in self._engine.launches.items()
            if (limit := launch.service.limits.memory_bytes)
        }

    def _on_containers(self) -> None:
        self._limits = None
        for subject, since in list(self._restarted_at.items()):
            container = self._engine.containers.get(_key(subject))
            if not container or container.revision != subject.revision:
                del self._restarted_at[subject]
            elif container.running and since is None:
                self._restarted_at[subject] = self._clock.now()


def _key(subject: Subject) -> ContainerKey:
    return ContainerKey(subject.stack, subject.service, subject.replica)
