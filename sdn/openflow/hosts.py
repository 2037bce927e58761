"""Which host is where, and whom to ask for next. Time is counted in rounds."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address

from sdn.openflow.flows import End

MAX_ADDRESSES = 4000
QUIET_ROUNDS = 15
FORGET_ROUNDS = 60
SEARCHES_PER_ROUND = 64

_ASK_EVERY = 5
_WANTED_PAUSE = 30
_SCAN_PAUSE = 300


@dataclass(frozen=True, slots=True)
class Sighting:
    mac: str
    round: int


class Hosts:
    def __init__(self, scanned: Sequence[str]) -> None:
        self.ends: dict[str, End] = {}
        self.addresses: dict[str, Sighting] = {}
        self._scanned = scanned
        self._lost: dict[str, None] = {}
        self._searches: dict[str, tuple[int, int]] = {}

    def see(self, mac: str, address: str, end: End, now: int) -> None:
        if address in self.addresses or len(self.addresses) < MAX_ADDRESSES:
            self.ends[mac], self.addresses[address] = end, Sighting(mac, now)

    def keep(self, edges: Collection[End], now: int) -> None:
        """Forgets those that have been silent for long, or whose port no longer leads to hosts."""
        for address, seen in list(self.addresses.items()):
            if now - seen.round > FORGET_ROUNDS or self.ends[seen.mac] not in edges:
                del self.addresses[address]
                self._lost[address] = None
        self._lost = dict.fromkeys([a for a in self._lost if a not in self.addresses][-MAX_ADDRESSES:])
        self.ends = {seen.mac: self.ends[seen.mac] for seen in self.addresses.values()}

    def search_afresh(self) -> None:
        self._searches.clear()

    def to_confirm(self, now: int) -> list[tuple[str, str]]:
        """Addresses that have fallen silent, each with its MAC address."""
        silences = ((address, seen, now - seen.round) for address, seen in self.addresses.items())
        return [
            (a, seen.mac) for a, seen, quiet in silences if quiet >= QUIET_ROUNDS and not quiet % _ASK_EVERY
        ]

    def to_search(self, wanted: Iterable[str], now: int) -> list[str]:
        """Missing addresses whose turn it is. The pause between two tries doubles, but they never end."""
        longest = dict.fromkeys([*self._scanned, *self._lost], _SCAN_PAUSE)
        longest |= dict.fromkeys(filter(_can_answer, wanted), _WANTED_PAUSE)
        searches = self._searches = {
            a: self._searches.get(a, (now, 1)) for a in longest if a not in self.addresses
        }
        due = sorted(
            (a for a in searches if searches[a][0] <= now), key=lambda a: searches[a][0] + longest[a]
        )
        for address in due[:SEARCHES_PER_ROUND]:
            pause = searches[address][1]
            searches[address] = (now + pause, min(2 * pause, longest[address]))
        return due[:SEARCHES_PER_ROUND]


def _can_answer(host: str) -> bool:
    with suppress(ValueError):
        return not IPv4Address(host).is_loopback
    return False
