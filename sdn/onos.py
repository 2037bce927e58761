"""ONOS's northbound REST API as a source. It only reads."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.auth import HTTPBasicAuth

from fogorch.errors import DeniedError, FogorchError, InputError, ProtocolError, UnreachableError
from fogorch.records.topology import Link, Position, Topology, Vertex
from sdn.source import Counters, names_of

POLL_S = 5.0
_TIMEOUT_S = 10.0
_BYTES_PER_MBIT = 125_000

End = tuple[str, str]
Items = Sequence[Mapping[str, Any]]
log = logging.getLogger(__name__)


class Onos:
    def __init__(self, url: str, user: str = "", password: str = "") -> None:
        if "@" in url:
            raise InputError(
                "keep credentials out of --onos: give --onos-user, and set FOGORCH_SDN_ONOS_PASSWORD"
            )
        try:
            parts = urlsplit(url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise InputError(f"--onos {url[:80]!r} is not a URL; write it like http://10.0.0.9:8181")
        self._base = url.rstrip("/").removesuffix("/v1").removesuffix("/onos") + "/onos/v1"
        self._session = requests.Session()
        if user:
            self._session.auth = HTTPBasicAuth(os.fsencode(user), os.fsencode(password))
        self._counters: dict[End, Counters] = {}
        self._graph: Topology | None = None
        self._poll_at = -math.inf
        self._trouble = ""

    def look(self, wanted: Sequence[str], now: float) -> Topology | None:
        if now >= self._poll_at:
            self._poll_at = now + POLL_S
            try:
                self._graph, self._trouble = self._poll(now), ""
            except FogorchError as error:
                if str(error) != self._trouble:
                    log.warning("%s", error)
                self._graph, self._trouble = None, str(error)
        return self._graph

    def _poll(self, now: float) -> Topology:
        try:
            readings = _readings(self._get("statistics/ports")["statistics"])
            self._counters = {end: self._counters.get(end) or Counters() for end in readings}
            for end, reading in readings.items():
                self._counters[end].note(now, *reading)
            devices, ports, links, hosts = (
                self._get(path)[path.rpartition("/")[2]]
                for path in ("devices", "devices/ports", "links", "hosts")
            )
            return _graph(devices, ports, links, hosts, self._counters)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ProtocolError(f"{self._base} does not answer as ONOS does: {error!r:.100}") from None

    def _get(self, resource: str) -> Any:
        url = f"{self._base}/{resource}"
        try:
            reply = self._session.get(url, timeout=_TIMEOUT_S, allow_redirects=False)
        except requests.RequestException as error:
            raise UnreachableError(f"cannot reach ONOS at {self._base}: {type(error).__name__}") from None
        if reply.status_code in (401, 403):
            raise DeniedError("ONOS refuses the credentials; see --onos-user")
        if reply.status_code != 200:
            raise ProtocolError(f"{url} answers with status {reply.status_code}")
        return reply.json()


def _readings(statistics: Items) -> dict[End, tuple[int, int]]:
    """ONOS's schema names the switch `deviceId`, and its code names it `device`."""
    return {
        _end(item.get("device") or item["deviceId"], port["port"]): (
            int(port["bytesSent"]),
            int(port["bytesReceived"]),
        )
        for item in statistics
        for port in item["ports"]
    }


def _graph(
    devices: Items, ports: Items, links: Items, hosts: Items, counters: Mapping[End, Counters]
) -> Topology:
    switches = {device["id"]: device for device in devices if device["available"]}
    machines = {
        host["id"]: host
        for host in hosts
        if not host.get("suspended") and any(place["elementId"] in switches for place in host["locations"])
    }
    names = names_of({key: _notes(item).get("name", "") for key, item in (switches | machines).items()})
    speeds_mbit = {_end(port["element"], port["port"]): int(port["portSpeed"]) for port in ports}

    def link(end: End, other: str, notes: Mapping[str, str]) -> Link:
        speed = max(speeds_mbit.get(end, 0), 0) * _BYTES_PER_MBIT
        load = counters[end].load(speed) if end in counters else 0.0
        return Link(names[end[0]], names[other], float(notes.get("latency", 0)) / 1e6, load, speed)

    # ONOS lists each direction, and either may carry the annotations.
    cables: dict[tuple[End, End], dict[str, str]] = {}
    for item in links:
        one, other = sorted(_end(item[side]["device"], item[side]["port"]) for side in ("src", "dst"))
        if item["state"] == "ACTIVE" and one[0] != other[0] and {one[0], other[0]} <= switches.keys():
            cables.setdefault((one, other), {}).update(_notes(item))
    found = [link(one, other[0], notes) for (one, other), notes in sorted(cables.items())]
    vertices = [Vertex(names[key], position=_position(switches[key])) for key in sorted(switches)]
    for key, host in sorted(machines.items()):
        vertices.append(
            Vertex(names[key], True, tuple(sorted(map(str, host["ipAddresses"]))), _position(host))
        )
        ends = sorted(_end(place["elementId"], place["port"]) for place in host["locations"])
        found += [link(end, key, {}) for end in ends if end[0] in switches]
    return Topology("", 0, tuple(vertices), tuple(found))


def _end(device: str, port: object) -> End:
    """A port with a name is written `[eth1](1)`, but not in statistics."""
    return device, re.sub(r"^\[.*\]\((\d+)\)$", r"\1", str(port))


def _notes(item: Mapping[str, Any]) -> Mapping[str, str]:
    return item.get("annotations") or {}


def _position(item: Mapping[str, Any]) -> Position | None:
    notes = _notes(item)
    has_both = "longitude" in notes and "latitude" in notes
    return Position(float(notes["longitude"]), float(notes["latitude"])) if has_both else None
