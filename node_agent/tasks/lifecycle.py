"""The life of one container: when it is started again, and when it is left alone."""

from dataclasses import dataclass

from fogorch.records.tasks import FINAL, ServiceStatus, State, UpdateHealth
from fogorch.spec.stack import Restart, Service
from node_agent.runtime.interface import Container, Health

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 60.0
_STABLE_AFTER_S = 30.0
STARTS_BEFORE_GIVING_UP = 3
_FAILURES_THAT_FAIL = 3
FAILED_SUPPLIES_THAT_STALL = 6
MAX_DETAIL = 300
_SHOWN: dict[Health | None, State] = {Health.STARTING: State.CHECKING, Health.UNHEALTHY: State.UNHEALTHY}


@dataclass(slots=True)
class Run:
    """What the supervisor knows of one revision of a container, through all of its restarts."""

    revision: str
    state: State = State.STARTING
    detail: str = ""
    restarts: int = 0
    up_since: float | None = None
    has_started: bool = False
    not_before: float = 0.0
    back_offs: int = 0
    """Counted in a row. Each doubles the pause before the next start."""
    failed_starts: int = 0
    crashes: int = 0
    """Since it was last stopped from outside. `max_restarts` counts these."""
    health: Health | None = None
    sound_since: float | None = None
    failures: int = 0
    """Crashes and failed starts."""
    last_failure: str = ""
    verdict: UpdateHealth = UpdateHealth.PENDING
    is_paused: bool = False
    is_old_serving: bool = False
    is_old_down: bool = False
    """These two are of the container that it is to replace."""
    expects_stop: bool = False
    """An agent has asked the engine to stop it, and may not have seen that through."""
    boot: int | None = None
    """The engine's boot number when it last ran."""
    ended_under: int = 0
    """The version of its stack under which it failed, or was stopped by hand."""
    waits_since: float | None = None
    """When it began to wait for its dependencies."""

    @property
    def shown(self) -> State:
        if self.state is not State.RUNNING:
            return self.state
        if self.is_paused:
            return State.STOPPED
        return _SHOWN.get(self.health, self.state)

    @property
    def remark(self) -> str:
        if self.state is State.RUNNING and self.is_paused:
            return "by `docker pause`"
        if self.shown is State.UNHEALTHY:
            return "its health check fails"
        return self.detail or (self.last_failure if self.verdict is UpdateHealth.FAILED else "")

    @property
    def has_given_up(self) -> bool:
        """Whether another node should try. A program that starts and then crashes would do so anywhere."""
        return self.failed_starts >= STARTS_BEFORE_GIVING_UP

    def status(self, service: str) -> ServiceStatus:
        ended_under = self.ended_under if self.state in (State.FAILED, State.STOPPED) else 0
        return ServiceStatus(
            service,
            self.shown,
            self.remark,
            self.restarts,
            (),
            self.verdict,
            self.crashes,
            ended_under,
            is_old_serving=self.is_old_serving,
        )

    def resume(self, status: ServiceStatus, boot: int | None, version: int) -> None:
        """Continues from the status that was stored before the agent restarted."""
        self.restarts, self.crashes, self.boot = status.restarts, status.crashes, boot
        self.ended_under = status.ended_under or version
        if status.update_health is UpdateHealth.PASSED:
            self.verdict = UpdateHealth.PASSED
        self.expects_stop = status.state is State.RESTARTING and not status.crashes
        if status.state in FINAL or self.expects_stop:
            self.state, self.detail, self.has_started = status.state, status.detail, True
        elif status.ended_under:
            self.stopped_by_hand(status.ended_under)

    def judge(self, now: float, monitor_s: float) -> UpdateHealth:
        """A container that has once been sound for `monitor_s` has passed for good."""
        if self.verdict is not UpdateHealth.PASSED:
            has_lasted = self.sound_since is not None and now >= self.sound_since + monitor_s
            if self.state is State.DONE or has_lasted:
                self.verdict = UpdateHealth.PASSED
            elif self.shown in (State.FAILED, State.UNHEALTHY) or self.failures >= _FAILURES_THAT_FAIL:
                self.verdict = UpdateHealth.FAILED
            elif self.verdict is not UpdateHealth.FAILED:
                is_stalled = self.failed_starts >= FAILED_SUPPLIES_THAT_STALL
                self.verdict = UpdateHealth.UNSUPPLIED if is_stalled else UpdateHealth.PENDING
        return self.verdict

    def started(
        self, now: float, boot: int, health: Health | None = None, *, is_paused: bool = False
    ) -> None:
        if self.state in (*FINAL, State.STOPPED):  # By hand.
            self.crashes = 0
        self.boot, self.is_paused, self.waits_since = boot, is_paused, None
        if self.up_since is None:
            self.up_since = now
        is_sound, self.health = health not in _SHOWN, health
        if not is_sound or self.sound_since is None:
            self.sound_since = now if is_sound else None
        self.state, self.detail, self.has_started, self.failed_starts = State.RUNNING, "", True, 0

    def ended(self, service: Service, container: Container, now: float, version: int) -> None:
        """Notes that the container has exited by itself."""
        assert self.up_since is not None
        if now - self.up_since >= _STABLE_AFTER_S:
            self.back_offs = 0
        self.up_since = self.sound_since = None
        how = "ran out of memory" if container.oom_killed else f"exited with {container.exit_code}"
        if self._is_restarted(service, container):
            self.crashes += 1
            self.failures, self.last_failure = self.failures + 1, how
            self._back_off(how, now)
        else:
            self.state, self.detail = State.DONE if container.exit_code == 0 else State.FAILED, how
            self.ended_under = version

    def stopped_by_hand(self, version: int) -> None:
        self.up_since, self.sound_since, self.has_started = None, None, True
        self.state, self.detail, self.ended_under = State.STOPPED, "by `docker stop`", version

    def interrupted(self, why: str, now: float, *, expects_stop: bool = False) -> None:
        """It did not choose to stop, so that is neither completion nor failure, whatever its policy says."""
        self.up_since, self.sound_since, self.back_offs, self.crashes = None, None, 0, 0
        self.expects_stop = expects_stop
        if self.state is State.FAILED:
            self.failures, self.verdict = 0, UpdateHealth.PENDING
        self._back_off(why, now)

    def could_not_start(self, error: str, now: float, *, is_failure: bool) -> None:
        """A failed pull is no failure, nor is lost data: they say nothing about the container."""
        self.failed_starts += 1
        if is_failure:
            self.failures, self.last_failure = self.failures + 1, error[:MAX_DETAIL]
        self._back_off(error[:MAX_DETAIL], now)

    def _is_restarted(self, service: Service, container: Container) -> bool:
        if service.restart is Restart.NO or 0 < service.max_restarts <= self.crashes:
            return False
        return service.restart is Restart.ALWAYS or container.exit_code != 0

    def _back_off(self, detail: str, now: float) -> None:
        self.state, self.detail = State.RESTARTING, detail
        self.not_before = now + pause_after(self.back_offs)
        self.back_offs += 1
        self.restarts += 1


def pause_after(back_offs: int) -> float:
    return min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2.0 ** min(back_offs, 16))
