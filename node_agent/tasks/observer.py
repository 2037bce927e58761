"""Compares what the supervisor believes of a container with what the engine shows, and builds its status.

A container may have ended by itself, or have been stopped by a person, another tool or a reboot.
"""

import math
from dataclasses import dataclass, replace

from fogorch.records.tasks import FINAL, ServiceStatus, State, UpdateHealth
from fogorch.spec.stack import Restart
from node_agent.clock import Clock
from node_agent.leases.holder import LeaseHolder
from node_agent.monitor.samples import Subject
from node_agent.runtime.engine import Engine
from node_agent.runtime.image_names import image_name
from node_agent.runtime.interface import Container, ContainerKey, Ending, Health, Launch, OomCause
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask
from node_agent.tasks.lifecycle import Run
from node_agent.volumes.manager import VolumeManager
from node_agent.volumes.storage import image_volumes_in


@dataclass(frozen=True, slots=True)
class WantedContainer:
    local: LocalTask
    launch: Launch
    run: Run
    former: Launch | None = None
    """The launch of the container that it replaces, if this agent has known it."""

    @property
    def key(self) -> ContainerKey:
        return self.launch.key


@dataclass(eq=False, repr=False)
class Observer:
    _clock: Clock
    _events: EventLog
    _instances: Instances
    _engine: Engine
    _volumes: VolumeManager
    _leases: LeaseHolder

    def __post_init__(self) -> None:
        self.out_of_memory: Signal[[Subject, OomCause]] = Signal()

    def observe(self, wanted: WantedContainer) -> None:
        run, key, now, boot = wanted.run, wanted.key, self._clock.now(), self._engine.boot
        container = self._engine.survey.containers.get(key)
        if container and container.running and wanted.local.group.is_fenced:
            self._leases.adopt(key)
        old = container if container and container.revision != run.revision else None
        run.is_old_serving = old is not None and old.running and old.health in (None, Health.HEALTHY)
        if old:
            has_completed = old.exit_code == 0 and wanted.launch.service.restart is not Restart.ALWAYS
            run.is_old_down = not old.running and not has_completed
            return
        has_ended = container is not None and container.exit_code is not None
        if container and (container.running or has_ended):
            self._volumes.record_storage(wanted.local, key, container)
        if container and container.running:
            run.started(now, boot, container.health, is_paused=container.paused)
        elif run.state in (*FINAL, State.STOPPED):
            if why := self._reason_to_resume(wanted):
                run.interrupted(why, now)
        else:
            if has_ended and not run.has_started and not run.failed_starts:  # No agent was looking.
                run.started(now, boot if run.boot is None else run.boot)
            if run.up_since is not None:
                self._account_for_end(wanted, container)

    def resume(self, wanted: WantedContainer, stored: ServiceStatus, boot: int | None) -> None:
        wanted.run.resume(stored, boot, self._instances[wanted.key.stack].request.counter)

    def judge(self, wanted: WantedContainer, local: LocalTask) -> float:
        """Judges the container's health in an update, and returns when to judge it again.

        A verdict is news for the whole zone, so none is given unless an update depends on it.
        """
        run, group = wanted.run, local.group
        if wanted.key.service in local.task.on_trial:
            verdict = run.judge(self._clock.now(), group.update.monitor_s)
            if verdict is not UpdateHealth.PASSED and run.sound_since is not None:
                return run.sound_since + group.update.monitor_s
        return math.inf

    def status(self, wanted: WantedContainer, last: ServiceStatus) -> ServiceStatus:
        """Returns what to publish about the container. `last` is what was published before."""
        engine, run = self._engine, wanted.run
        status, container = run.status(wanted.key.service), engine.survey.containers.get(wanted.key)
        current = container if container and container.revision == run.revision else None
        if found := self._found_volumes(wanted, current) if current else last.found_volumes:
            status = replace(status, found_volumes=found)
        if engine.failure and run.state not in FINAL:
            return replace(status, state=State.UNKNOWN, detail=engine.failure)
        if current:
            image = engine.survey.images.get(image_name(wanted.launch.service.pinned_image))
            is_outdated = bool(image and current.image_id) and image != current.image_id
            return replace(status, ports=current.ports, is_image_outdated=is_outdated)
        if container and container.running:
            detail = f"{status.detail}; the old container still runs" if status.detail else ""
            return replace(status, ports=container.ports, detail=detail)
        return status

    def _found_volumes(self, wanted: WantedContainer, container: Container) -> tuple[str, ...]:
        if not container.volumes or wanted.local.group.roams:
            return ()
        paths = image_volumes_in(self._engine.runtime, wanted.key, container)
        return tuple(sorted({*paths} - {*wanted.launch.service.image_volumes}))

    def _account_for_end(self, wanted: WantedContainer, container: Container | None) -> None:
        run, key, now, events = wanted.run, wanted.key, self._clock.now(), self._events
        is_fenced = wanted.local.group.is_fenced
        if is_fenced and self._leases.has_lapsed(key):
            run.interrupted("its lease ended", now)
            events.record("fenced", f"{key} was stopped, because its lease ended", key.stack)
            return
        version = self._instances[key.stack].request.counter
        if not container:
            run.interrupted("its container was removed", now)
        elif run.boot != self._engine.boot:
            run.interrupted("its engine or its machine was restarted", now)
        elif run.expects_stop and container.ending is not Ending.OWN:
            run.interrupted("its agent stopped it", now)
        elif container.ending is Ending.STOPPED and not is_fenced:  # `docker start` cannot run a fenced one.
            run.stopped_by_hand(version)
            events.record("stopped-by-hand", f"{key} stays so until `docker start` or a deploy", key.stack)
            return
        elif container.ending is not Ending.OWN:
            run.interrupted("it was killed", now)
        else:
            run.ended(wanted.launch.service, container, now, version)
        is_clean = container is not None and container.exit_code == 0
        events.record("exited", f"{key}: {run.detail}", key.stack, is_routine=is_clean)
        if container and container.oom_killed:
            cause = OomCause.LIMIT if container.has_hit_limit else OomCause.HOST
            self.out_of_memory.emit(Subject(*key, run.revision), cause)

    def _reason_to_resume(self, wanted: WantedContainer) -> str:
        run, service = wanted.run, wanted.launch.service
        request = self._instances[wanted.key.stack].request
        if request.resumes(run.status(service.name)):
            return "its stack was deployed again"
        is_for_good = service.restart is not Restart.ALWAYS or service.stays_stopped
        if run.state is State.STOPPED and not is_for_good and run.boot not in (None, self._engine.boot):
            return "its engine or its machine was restarted"
        return ""
