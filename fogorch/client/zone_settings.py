"""What an administrator sets for a whole zone."""

import re
from dataclasses import replace

from fogorch.client.record_client import RecordClient
from fogorch.errors import InputError, NotFoundError, UnreachableError
from fogorch.records.zone_settings import ZoneSettings, zone_settings_key
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Wanted
from fogorch.spec.names import check_name, suggestion

_RATE = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(?:([kKMG])(i?))?(B|bit)/s", re.ASCII)
_LOWEST_BYTES_PER_S, _HIGHEST_BYTES_PER_S = 1000, 10**12


def parse_rate(text: str) -> int:
    """Returns bytes per second, or 0 for `none`. As providers of links count, a kB is 1,000 bytes."""
    if text == "none":
        return 0
    if not (match := _RATE.fullmatch(text.strip())):
        raise InputError(f"{text[:40]!r} is not a rate; write it like 200kB/s or 2Mbit/s, or as none")
    unit: int = (1024 if match[3] else 1000) ** " KMG".index((match[2] or " ").upper())
    return max(1, round(float(match[1]) * unit / (8 if match[4] == "bit" else 1)))


def set_rate(records: RecordClient, zone: str, bytes_per_s: int) -> None:
    if bytes_per_s and not _LOWEST_BYTES_PER_S <= bytes_per_s <= _HIGHEST_BYTES_PER_S:
        raise InputError(f"a zone's rate goes from 1kB/s to 1000GB/s, so {bytes_per_s} B/s cannot be used")
    try:
        found = records.connection.call(
            calls.FIND, Wanted((zone_settings_key(check_name("zone", zone)),), zone)
        )
    except UnreachableError:
        report = records.connection.call(calls.LIST_NODES, Nothing())
        zones = {node.zone for node in report.nodes}
        if zone in zones or f"zone {zone}" in report.unreachable:
            raise
        raise NotFoundError(f"there is no zone {zone!r}{suggestion(zone, zones)}") from None
    entries = [records.trust.verify(ZoneSettings, signed) for signed in found.records]
    for entry in entries:
        entry.record.check_author(entry.author, records.trust)
    last = entries[0].record if entries else ZoneSettings(zone)
    records.update(
        replace(last, zone=zone, counter=last.counter + 1, bytes_per_s=bytes_per_s), f"zone {zone}"
    )
