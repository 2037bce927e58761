"""What is known of the switches, free of I/O.

Patience is counted in rounds of probes, so a pause of the application itself removes nothing.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fogorch.records.topology import Link, Topology, Vertex
from sdn.changes import delay_has_moved
from sdn.openflow import frames
from sdn.openflow.flows import End, Fabric, Role, assign_roles
from sdn.openflow.hosts import Hosts
from sdn.source import Counters, names_of

PROBES_TO_TRUST = 3
PROBES_TO_LOSE = 4
AWAY_ROUNDS = 15
"""Longer than the 8 s that Open vSwitch may wait before it dials again."""

_SETTLE_ROUNDS = PROBES_TO_TRUST + 2
_SAMPLES = 8


class PacketOut(NamedTuple):
    switch: int
    ports: tuple[int, ...]
    frame: bytes


def _samples() -> deque[float]:
    return deque(maxlen=_SAMPLES)


@dataclass
class _Switch:
    label: str
    away_since: int | None = None
    echoes_s: deque[float] = field(default_factory=_samples)


@dataclass
class _Port:
    since: int
    bytes_per_s: int
    counters: Counters = field(default_factory=Counters)


@dataclass
class _Direction:
    """One direction of a cable. Its trips include the way from and to the application."""

    round: int = 0
    trips_s: deque[float] = field(default_factory=_samples)


class Network:
    def __init__(self, scanned: Sequence[str] = ()) -> None:
        self._round = 0
        self._switches: dict[int, _Switch] = {}
        self._ports: dict[End, _Port] = {}
        self._roles: dict[End, Role] = {}
        self._inherited: set[End] = set()
        self._probes: dict[bytes, tuple[End, int, float]] = {}
        self._directions: dict[tuple[End, End], _Direction] = {}
        self._cables: dict[tuple[End, End], float] = {}
        self._hosts = Hosts(scanned)
        self._settled_at = _SETTLE_ROUNDS

    def connect(self, switch: int, label: str, speeds: Mapping[int, int], roles: Mapping[int, Role]) -> None:
        """`speeds` has the ports that are up, and `roles` is what the switch's own flows say of them."""
        self._switches[switch] = _Switch(label, echoes_s=self._switches.get(switch, _Switch("")).echoes_s)
        for end in [end for end in self._ports if end.switch == switch and end.port not in speeds]:
            self.port_down(end)
        for port, bytes_per_s in speeds.items():
            end = End(switch, port)
            if end not in self._ports and port in roles:
                self._roles[end] = roles[port]
                if roles[port] in (Role.TREE, Role.SPARE):
                    self._inherited.add(end)
                self._hosts.search_afresh()
            self.port_up(end, bytes_per_s)

    def disconnect(self, switch: int) -> None:
        self._switches[switch].away_since = self._round

    def port_up(self, end: End, bytes_per_s: int) -> None:
        self._ports.setdefault(end, _Port(self._round, 0)).bytes_per_s = bytes_per_s

    def port_down(self, end: End) -> None:
        peers = {peer for ends in self._directions if end in ends for peer in ends} - {end}
        self._forget(end)
        # One that stays up has a plain switch behind it, and perhaps hosts.
        for peer in peers.difference(*self._directions):
            self._roles.pop(peer, None)
            self._ports[peer].since = self._round

    def note_echo(self, switch: int, round_trip_s: float) -> None:
        self._switches[switch].echoes_s.append(round_trip_s)

    def note_counters(self, end: End, now: float, sent: int, received: int) -> None:
        if end in self._ports:
            self._ports[end].counters.note(now, sent, received)

    def note_frame(self, end: End, frame: bytes, now: float) -> None:
        if end not in self._ports:
            return
        if (nonce := frames.nonce_in(frame)) in self._probes:
            origin, sent_in, sent_at = self._probes[nonce]
            if origin != end and origin in self._ports:
                direction = self._directions.setdefault((origin, end), _Direction())
                if sent_in > direction.round:
                    direction.round = sent_in
                    direction.trips_s.append(now - sent_at)
                self._roles |= {
                    e: Role.SHUT for e in (origin, end) if self._roles.get(e) in (None, Role.EDGE)
                }
        elif self._roles.get(end) is Role.EDGE and (sender := frames.sender_of(frame)):
            self._hosts.see(*sender, end, self._round)

    def next_round(self) -> None:
        self._round += 1
        for switch, known in list(self._switches.items()):
            if known.away_since is not None and self._round - known.away_since > AWAY_ROUNDS:
                for end in [end for end in self._ports if end.switch == switch]:
                    self._forget(end)
                del self._switches[switch]
        if not self._switches:
            self._settled_at = self._round + _SETTLE_ROUNDS
        oldest = self._round - PROBES_TO_LOSE
        self._probes = {nonce: probe for nonce, probe in self._probes.items() if probe[1] >= oldest}
        for ends, direction in list(self._directions.items()):
            if any(self._is_away(end.switch) for end in ends):
                direction.round = self._round - 1
            elif direction.round < oldest:
                del self._directions[ends]
        for end, port in self._ports.items():
            if end not in self._roles and self._is_away(end.switch):
                port.since = self._round
            elif end not in self._roles and self._round - port.since > PROBES_TO_TRUST:
                self._roles[end] = Role.EDGE
                self._hosts.search_afresh()

    def probes(self, switch: int, now: float) -> list[PacketOut]:
        """A host sees only the nonces of its own port, so it cannot make up a link."""
        ends = [end for end in self._ports if end.switch == switch]
        ends.sort(key=lambda end: self._roles.get(end) is Role.EDGE)  # Those that are timed go first.
        nonces = {secrets.token_bytes(frames.NONCE_BYTES): end for end in ends}
        self._probes |= {nonce: (end, self._round, now) for nonce, end in nonces.items()}
        return [PacketOut(switch, (end.port,), frames.probe(nonce)) for nonce, end in nonces.items()]

    def arp_requests(self, wanted: Iterable[str]) -> list[PacketOut]:
        asked = []
        for address, mac in self._hosts.to_confirm(self._round):
            switch, port = self._hosts.ends[mac]
            asked.append(PacketOut(switch, (port,), frames.who_has(address, mac)))
        edges: dict[int, tuple[int, ...]] = {}
        for switch, port in self._edges():
            edges[switch] = (*edges.get(switch, ()), port)
        for frame in map(frames.who_has, self._hosts.to_search(wanted, self._round)):
            asked += [PacketOut(switch, ports, frame) for switch, ports in edges.items()]
        return asked

    def survey(self) -> Fabric | None:
        """None while switches that an earlier run linked are yet to dial in: their flows must stay."""
        self._hosts.keep(self._edges(), self._round)
        measured = {
            ends: ms
            for ends in self._directions
            if ends[0] < ends[1] and (ms := self._delay_ms(*ends)) is not None
        }
        self._cables = {
            ends: ms if delay_has_moved(self._cables.get(ends, -1), ms) else self._cables[ends]
            for ends, ms in sorted(measured.items())
        }
        linked = {end for ends in self._cables for end in ends}
        self._inherited = {
            e for e in self._inherited - linked if self._round - self._ports[e].since <= AWAY_ROUNDS
        }
        if self._inherited or self._round < self._settled_at:
            return None
        self._roles = assign_roles(self._roles, self._cables)
        return Fabric(frozenset(self._switches), dict(self._roles), self._cables, dict(self._hosts.ends))

    def graph(self) -> Topology:
        """As of the last survey."""
        ids = {switch: f"of:{switch:016x}" for switch in sorted(self._switches)}
        addresses: dict[str, list[str]] = {mac: [] for mac in sorted(self._hosts.ends)}
        for address, seen in sorted(self._hosts.addresses.items()):
            addresses[seen.mac].append(address)
        names = names_of({ids[s]: self._switches[s].label for s in ids} | dict.fromkeys(addresses, ""))

        def link(other: str, delay_ms: float, *ends: End) -> Link:
            speed = min((speed for end in ends if (speed := self._ports[end].bytes_per_s)), default=0)
            load = self._ports[ends[0]].counters.load(speed)
            return Link(names[ids[ends[0].switch]], other, delay_ms, load, speed)

        vertices = [Vertex(names[key]) for key in ids.values()]
        vertices += [Vertex(mac, True, tuple(found)) for mac, found in addresses.items()]
        links = [
            link(names[ids[b.switch]], ms, a, b)
            for (a, b), ms in self._cables.items()
            if a.switch != b.switch
        ]
        links += [link(mac, 0.0, self._hosts.ends[mac]) for mac in addresses]
        return Topology("", 0, tuple(vertices), tuple(links))

    def _forget(self, end: End) -> None:
        self._ports.pop(end, None)
        self._roles.pop(end, None)
        self._inherited.discard(end)
        self._directions = {
            ends: direction for ends, direction in self._directions.items() if end not in ends
        }

    def _edges(self) -> set[End]:
        return {end for end, role in self._roles.items() if role is Role.EDGE}

    def _is_away(self, switch: int) -> bool:
        return self._switches[switch].away_since is not None

    def _delay_ms(self, one: End, other: End) -> float | None:
        """There and back crosses the cable twice, and each switch's control channel once each way."""
        trips = [self._directions.get(ends, _Direction()).trips_s for ends in ((one, other), (other, one))]
        echoes = [self._switches[end.switch].echoes_s for end in (one, other)]
        if min(map(len, trips)) < PROBES_TO_TRUST or not all(echoes):
            return None
        return round(max(sum(map(min, trips)) - sum(map(min, echoes)), 0) * 1000 / 2, 2)
