"""Round-trip times, taken from a fresh graph, or else a measurement, or else a stale graph."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from fogorch.records.paths import Paths
from fogorch.records.topology import STALE_S, GraphInfo, Pulse, Topology
from fogorch.security.signing import Verified
from fogorch.spec.addresses import Address
from node_agent.clock import Clock
from node_agent.monitor.meter import Meter
from node_agent.settings import Timing
from node_agent.store.records import Entry

_TRIES = 3
_KEPT_PROBE_INTERVALS = 20
_MAX_MEASURED = 512

_paths_of = lru_cache(maxsize=8)(Paths)


@dataclass(eq=False, repr=False)
class Distances:
    _timing: Timing
    _clock: Clock
    _meter: Meter
    _address: str

    def __post_init__(self) -> None:
        self._host = Address.parse(self._address).host
        self._graphs: dict[str, tuple[Topology, Paths]] = {}
        self._heard_at: dict[str, float] = {}
        self._measured: dict[str, tuple[float, float | None]] = {}

    @property
    def graphs(self) -> tuple[GraphInfo, ...]:
        ages = {source: self._clock.now() - self._heard_at[source] for source in sorted(self._graphs)}
        return tuple(GraphInfo(self._graphs[source][0], age, age > STALE_S) for source, age in ages.items())

    def round_trip_ms(self, addresses: Iterable[str]) -> float | None:
        """Returns the round trip to the nearest of the addresses, without measuring anything."""
        return _least(map(self._to, addresses))

    def between_ms(self, address: str, others: Iterable[str]) -> float | None:
        """Returns the round trip from another address, which only a graph can tell."""
        host = Address.parse(address).host
        return _least(self._by_graph(other, STALE_S, host) for other in others)

    async def learn(self, addresses: Iterable[str]) -> None:
        """Measures the addresses that no fresh graph has, unless that was done a short while ago."""
        since = self._clock.now() - _KEPT_PROBE_INTERVALS * self._timing.probe_interval_s
        unknown = (address for address in addresses if self._by_graph(address, STALE_S) is None)
        due = [a for a in unknown if a not in self._measured or self._measured[a][0] < since]
        await asyncio.gather(*map(self.measure, due))

    async def measure(self, address: str) -> float | None:
        """Takes the best of a few tries at once, so that one lost packet keeps no node out."""
        target, timeout_s = Address.parse(address), self._timing.call_timeout_s / 2
        tries = await asyncio.gather(*(self._meter.round_trip_s(target, timeout_s) for _ in range(_TRIES)))
        found = min((1000 * seconds for seconds in tries if seconds is not None), default=None)
        self._measured.pop(address, None)
        self._measured[address] = (self._clock.now(), found)
        if len(self._measured) > _MAX_MEASURED:
            del self._measured[next(iter(self._measured))]
        return found

    def on_graph(self, old: Verified[Topology] | None, new: Verified[Topology]) -> None:
        self._graphs[new.record.source] = (new.record, _paths_of(new.record))
        self._heard_at[new.record.source] = self._clock.now()

    def on_pulse(self, old: Verified[Pulse] | None, new: Verified[Pulse]) -> None:
        self._heard_at[new.record.source] = self._clock.now()

    def on_void(self, entry: Entry) -> None:
        if isinstance(entry.record, Topology):
            self._graphs.pop(entry.record.source, None)

    def _to(self, address: str) -> float | None:
        found = self._by_graph(address, STALE_S)
        if found is None and address in self._measured:
            found = self._measured[address][1]
        return self._by_graph(address, float("inf")) if found is None else found

    def _by_graph(self, address: str, oldest_s: float, host: str = "") -> float | None:
        return _least(
            paths.round_trip_ms(host or self._host, Address.parse(address).host)
            for source, (_, paths) in self._graphs.items()
            if self._clock.now() - self._heard_at[source] <= oldest_s
        )


def _least(trips: Iterable[float | None]) -> float | None:
    return min((trip for trip in trips if trip is not None), default=None)
