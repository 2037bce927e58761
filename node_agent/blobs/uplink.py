"""The limit that an administrator has set on a zone's transfers."""

from dataclasses import dataclass

from fogorch.blobs.pacing import RateLimit
from fogorch.records.zone_settings import ZoneSettings, zone_settings_key
from node_agent.store.records import RecordStore


@dataclass(eq=False, repr=False)
class Uplink:
    """Chunks enter and leave a zone through its gateway, so one node's count is the zone's."""

    _records: RecordStore

    def __post_init__(self) -> None:
        self._limit = RateLimit()

    def pause_s(self, size_bytes: int, sent_at: float) -> float:
        """Returns how long after `sent_at` the next bytes may follow these."""
        settings = self._records.get(ZoneSettings, zone_settings_key(self._records.zone))
        return self._limit.pause_s(size_bytes, settings.record.bytes_per_s if settings else 0, sent_at)
