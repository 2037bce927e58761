"""The life of one container: when it is started again, and when it is left alone."""

from dataclasses import dataclass

from fogorch.core.stack import Restart, Service
from fogorch.core.tasks import State
from node_agent.execute.runtime import Container

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 60.0
_STABLE_AFTER_S = 30.0
_STARTS_BEFORE_GIVING_UP = 3
_MAX_DETAIL = 300


@dataclass(slots=True)
class Run:
    revision: str
    state: State = State.STARTING
    detail: str = ""
    restarts: int = 0
    up_since: float | None = None
    has_started: bool = False
    not_before: float = 0.0
    setbacks: int = 0
    """In a row. Each doubles the pause before the next start."""
    failed_starts: int = 0
    exits: int = 0

    @property
    def is_hopeless(self) -> bool:
        """Whether another node should try. A program that starts and then crashes would do so anywhere."""
        return self.failed_starts >= _STARTS_BEFORE_GIVING_UP

    def started(self, now: float) -> None:
        if self.up_since is None:
            self.up_since = now
        self.state, self.detail, self.has_started, self.failed_starts = State.RUNNING, "", True, 0

    def ended(self, service: Service, container: Container | None, now: float) -> None:
        assert self.up_since is not None
        if now - self.up_since >= _STABLE_AFTER_S:
            self.setbacks = 0
        self.up_since = None
        if container is None:
            self._set_back("its container was removed", now)
            return
        how = "ran out of memory" if container.oom_killed else f"exited with {container.exit_code}"
        if self._is_restarted(service, container):
            self.exits += 1
            self._set_back(how, now)
        else:
            self.state, self.detail = State.DONE if container.exit_code == 0 else State.FAILED, how

    def interrupted(self, why: str, now: float) -> None:
        """It was stopped to be started again, whatever its policy says."""
        self.up_since, self.setbacks = None, 0
        self._set_back(why, now)

    def could_not_start(self, error: str, now: float) -> None:
        self.failed_starts += 1
        self._set_back(error[:_MAX_DETAIL], now)

    def _is_restarted(self, service: Service, container: Container) -> bool:
        if service.restart is Restart.NO or 0 < service.max_restarts <= self.exits:
            return False
        return service.restart is Restart.ALWAYS or container.exit_code != 0

    def _set_back(self, detail: str, now: float) -> None:
        self.state, self.detail = State.RESTARTING, detail
        self.not_before = now + min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(self.setbacks, 16))
        self.setbacks += 1
        self.restarts += 1
