"""The stacks that this zone knows, with their updates and their data, as they are in effect."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fogorch.errors import NotFoundError
from fogorch.records.bindings import Binding, binding_key
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import Course, GroupUpdate, Rollout, in_effect, rollout_key, updates_of
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Verified
from fogorch.spec.names import NO_STACK, suggestion
from fogorch.spec.stack import Pace
from node_agent.store.zone_tasks import ZoneTasks


class Instances:
    def __init__(
        self,
        zone: str,
        entries: Mapping[str, Verified[Any]],
        other_zones: Mapping[str, ZoneRecord],
        zone_tasks: ZoneTasks,
    ) -> None:
        self.zone = zone
        self.entries = entries
        self.zone_tasks = zone_tasks
        self.other_zones = other_zones
        self.requests: dict[str, Verified[Request]] = {}
        """A group that is rolled back has its earlier spec here, whatever was signed."""
        self._bindings: dict[str, dict[str, Verified[Binding]]] = {}

    def find(self, stack: str) -> Verified[Request]:
        if stack not in self.requests:
            known = (name for name, request in self.requests.items() if not request.record.deleted)
            raise NotFoundError(f"{NO_STACK} {stack[:80]!r}{suggestion(stack, known)}")
        return self.requests[stack]

    def updates_of(self, stack: str) -> tuple[GroupUpdate, ...]:
        request = self.requests[stack]
        rollout = self.entries.get(rollout_key(stack)) if request.record.earlier else None
        return updates_of(request.record, request.digest, rollout.record if rollout else None)

    def pace_of(self, stack: str, update: GroupUpdate) -> Pace:
        """The way back, too, is as the newest file says."""
        signed = self.entries.get(request_key(stack))
        group = signed.record.stack.group(update.group) if signed else None
        return (group.rollback if update.course is Course.BACK else group.update) if group else Pace()

    def bindings_of(self, stack: str) -> Mapping[str, Verified[Binding]]:
        """As they are in effect."""
        return self._bindings.get(stack, {})

    def bindings_for(self, stack: str, claims: Iterable[str], replica: int) -> list[Verified[Binding]]:
        """Leaves out the claims that were never bound."""
        known = self.bindings_of(stack)
        return [known[key] for claim in claims if (key := binding_key(stack, claim, replica)) in known]

    def index(self, entry: Verified[Any]) -> None:
        match record := entry.record:
            case Request():
                stack = record.stack.name
                purge_before = self._purge_of(stack)
                self.requests[stack] = entry
                self._give_effect(stack)
                if record.purge != purge_before:
                    for key in self.bindings_of(stack):
                        self._index_binding(self.entries[key])
            case Rollout():
                self._give_effect(record.stack)
            case Binding():
                self._index_binding(entry)

    def drop(self, binding: Binding) -> None:
        del self._bindings[binding.stack][binding.key]

    def _give_effect(self, stack: str) -> None:
        """The entry stays the same object unless its content changes."""
        signed = self.entries.get(request_key(stack))
        if signed and signed.record.earlier:
            effective = in_effect(signed.record, self.updates_of(stack))
            if effective != self.requests[stack].record:
                self.requests[stack] = replace(signed, record=effective)

    def _purge_of(self, stack: str) -> int:
        request = self.requests.get(stack)
        return request.record.purge if request else 0

    def _index_binding(self, entry: Verified[Any]) -> None:
        record = entry.record.after(self._purge_of(entry.record.stack))
        effective = entry if record is entry.record else replace(entry, record=record)
        self._bindings.setdefault(record.stack, {})[entry.key] = effective
