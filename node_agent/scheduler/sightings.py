"""Notes in a stack's home what each other zone ran when it was last heard, for the time that it is silent."""

from dataclasses import dataclass, replace

from fogorch.records.assignments import PlacedTask, Sighting, sighting_key
from node_agent.clock import Clock
from node_agent.scheduler.status_exchange import ZoneView
from node_agent.store.records import RecordStore

_REFRESH_S = 86400


@dataclass(eq=False, repr=False)
class Sightings:
    """A sighting is written when a zone falls silent. In case no steward is there to see that, one is also
    written whenever the zone's tasks change their specs, and once a day.
    """

    _clock: Clock
    _records: RecordStore

    def note(self, stack: str, view: ZoneView) -> None:
        for zone, status in view.statuses.items():
            entry = self._records.get(Sighting, sighting_key(stack, zone))
            last = entry.record if entry else Sighting(stack, zone, 0, 0)
            seen_at = self._clock.wall() - (self._clock.now() - view.heard_at[zone])
            is_silent = zone in view.silent_since
            is_same = (is_silent, _specs(status.copies)) == (last.is_silent, _specs(last.copies))
            if not is_same or abs(seen_at - last.seen_at) > _REFRESH_S:
                copies = tuple(replace(c, task=replace(c.task, pending=None)) for c in status.copies)
                new = Sighting(stack, zone, last.number + 1, seen_at, copies, is_silent)
                self._records.add(self._records.sign(new))


def _specs(copies: tuple[PlacedTask, ...]) -> set[tuple[str, str]]:
    return {(copy.task.group, copy.task.revision) for copy in copies}
