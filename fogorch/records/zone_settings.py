"""What an administrator has set for one zone."""

from dataclasses import dataclass

from fogorch.codec.tags import tagged
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author


@tagged("ZoneSettings")
@dataclass(frozen=True, slots=True)
class ZoneSettings:
    """`bytes_per_s` limits the transfers of blobs into the zone and out of it, together. 0 is no limit."""

    zone: str
    counter: int = 0
    bytes_per_s: int = 0

    @property
    def key(self) -> str:
        return zone_settings_key(self.zone)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    @property
    def protocol(self) -> int:
        return 1

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "a zone's settings")


def zone_settings_key(zone: str) -> str:
    return f"zone-settings/{zone}"
