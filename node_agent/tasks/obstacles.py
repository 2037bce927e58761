"""What keeps this node from running a group, however much room it has."""

from dataclasses import dataclass

from fogorch.records.bids import BidRequest, Refusal
from fogorch.security.grants import lacking
from fogorch.security.identity import Role
from fogorch.spec.stack import Group
from fogorch.spec.versions import PROTOCOL
from node_agent.clock import Clock
from node_agent.runtime.engine import Engine
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.table import LocalTask
from node_agent.volumes.manager import VolumeManager

_BACK_OFF_S = 300.0


@dataclass(eq=False, repr=False)
class Obstacles:
    _keyring: Keyring
    _clock: Clock
    _buffer: WriteBuffer
    _records: RecordStore
    _engine: Engine
    _volumes: VolumeManager

    def __post_init__(self) -> None:
        self._backed_off: dict[tuple[str, int, str], tuple[float, str]] = {}

    def check(self, asked: BidRequest) -> Refusal | None:
        engine, group = self._engine, asked.group
        if self._keyring.identity.key in self._records.revoked:
            return Refusal("that has been removed")
        if engine.failure:
            return Refusal("without a working runtime", engine.failure)
        if self._buffer.failure:
            return Refusal("unable to write to disk", str(self._buffer.failure))
        if self._buffer.has_gaps:
            return Refusal("recovering its state")
        if (instance := self._records.instances.get(asked.stack)) and instance.request.protocol > PROTOCOL:
            return Refusal("with too old a release of fogorch")
        if self._volumes.awaits_purge(asked.stack):
            return Refusal("still deleting the stack's old data")
        if missing := self._missing_grant(asked.stack, group):
            return Refusal("that may not run it", missing)
        for service in group.services:
            if objection := engine.runtime.objection(service):
                reason = f"unable to run {service.name} with --runtime {engine.runtime.kind}"
                return Refusal(reason, objection, is_unsupported=True)
        external = (volume.engine_name(asked.stack, 0) for volume in group.volumes if volume.external)
        for name in (*asked.volumes, *external):
            if name not in engine.survey.volumes:
                return Refusal(f"without the volume {name}")
        until, error = self._backed_off.get(self._try_of(asked.stack, group), (0.0, ""))
        if error and self._clock.now() < until:
            return Refusal("that could not start it", error)
        return None

    def check_new(self, stack: str, group: Group) -> Refusal | None:
        """What keeps off only work that is not here yet."""
        if self._engine.is_stalled:
            return Refusal("whose runtime is slow to answer")
        return self._check_compose(stack, group)

    def _check_compose(self, stack: str, group: Group) -> Refusal | None:
        """Both would write to the same volumes, and the data of one with no name would be left behind."""
        found = self._volumes.of_compose(stack, group)
        if not found:
            return None
        unnamed = " and ".join(f"{each.service}:{path}" for each in found for path in each.unnamed)
        first = f"copy {unnamed} into a named volume, and then " if unnamed else ""
        advice = f"{first}run `docker compose down`"
        return Refusal(f"where Docker Compose still has {found[0].service} ({advice})")

    def back_off(self, local: LocalTask, error: str) -> None:
        """Stops bidding for what could not be started here, so that it does not bounce between nodes."""
        if not local.is_tied:
            now = self._clock.now()
            self._backed_off = {key: value for key, value in self._backed_off.items() if value[0] > now}
            self._backed_off[self._try_of(local.task.stack, local.group)] = (now + _BACK_OFF_S, error)

    def _try_of(self, stack: str, group: Group) -> tuple[str, int, str]:
        """Each deploy is a new try, since its user may have mended the cause."""
        instance = self._records.instances.get(stack)
        return stack, instance.request.last_deploy if instance else 0, group.revision

    def _missing_grant(self, stack: str, group: Group) -> str:
        """Each host checks for itself, so that a provider gains nothing by a stolen node."""
        instance = self._records.instances.get(stack)
        if not instance or instance.entry.author.role is not Role.PROVIDER:
            return ""
        owner, signed = instance.entry.author.name, instance.request.specs
        asked = [each for each in signed if each.revision == group.revision]  # Or else this is a preview.
        return lacking(owner, asked, self._records.grants_of(owner), runtime=self._engine.runtime.kind)
