"""Lets any node answer for the whole fleet, by sending each call to the zone that it concerns.

A call about one stack goes to that stack's home. In a fleet of one zone, all of these are local calls.
"""

from dataclasses import dataclass, replace
from typing import Any

from fogorch.errors import NotFoundError, UnreachableError
from fogorch.records.backups import BackupPage
from fogorch.records.blobs import ImageQuery
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeLabels
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.records.taints import TaintOrder
from fogorch.records.zone_settings import ZoneSettings
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import News, Query, StackRecords, Stored
from fogorch.spec.names import suggestion
from node_agent.api.images import REGISTRY_TIMEOUT_S
from node_agent.api.signers import Signers
from node_agent.gossip.broadcast import PAGE_BYTES
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator

FORWARDED: tuple[Call[Any, Any], ...] = (
    *(calls.FIND, calls.PREVIEW, calls.GATHER_BIDS, calls.FIND_ENDPOINTS),
    *(calls.DUMP, calls.RESTORE, calls.RESOLVE),
    *(calls.FIND_BLOB, calls.DOWNLOAD_CHUNKS, calls.FIND_KEYS, calls.UPLOAD_KEYS),
)
"""The calls that are passed on unchanged to the zone that their argument names."""


@dataclass(eq=False, repr=False)
class FleetApi:
    _zone: str
    _records: RecordStore
    _peers: Peers
    _zone_client: ZoneClient
    _homes: HomeLocator
    _signers: Signers

    async def on_forward(self, call: Call[Any, Any], caller: str, argument: Any) -> Any:
        match argument:
            case BackupPage():
                slow_s = self._peers.timeout_s(PAGE_BYTES)
            case ImageQuery():
                slow_s = REGISTRY_TIMEOUT_S
            case Request():
                return await self._zone_client.call_slow(argument.home, call, argument)
            case _:
                return await self._zone_client.call_slow(argument.zone, call, argument)
        return await self._zone_client.call(argument.zone, call, argument, slow_s)

    async def on_submit(self, caller: str, news: News) -> Stored:
        match news.records and self._records.verify(news.records[0]).record:
            case Request(home=zone) | TaintOrder(zone=zone) | NodeLabels(zone=zone) | ZoneSettings(zone=zone):
                return await self._zone_client.call_slow(zone, calls.SUBMIT, news)
            case PastVersion(stack=stack):
                home, _ = await self._homes.home_of(stack.name)
                return await self._zone_client.call_slow(home, calls.SUBMIT, news)
            case Invitation(withdrawn=is_withdrawal):
                zones = await self._signers.zones()
                stored, silent = await self._zone_client.ask_each(zones, calls.SUBMIT, news)
                if silent and (is_withdrawal or not stored):
                    raise NotFoundError(
                        f"the signers of zone {silent[0]} have not heard of this; try again later"
                    )
                return Stored(sum(each.copies for each in stored.values()), superseded=False)
        return await self._zone_client.call_slow(self._zone, calls.SUBMIT, news)

    async def on_look_up(self, caller: str, query: Query) -> StackRecords:
        home, silent = await self._homes.home_of(query.stack)
        if not home and query.zone not in ("", self._zone):
            zones = [self._zone, *await self._zone_client.other_zones()]
            if query.zone not in zones:
                raise NotFoundError(f"there is no zone {query.zone[:80]!r}{suggestion(query.zone, zones)}")
        try:
            found = await self._zone_client.call_slow(home or query.zone, calls.LOOK_UP, query)
        except UnreachableError as error:
            raise UnreachableError(f"{error}, and it is the home of {query.stack}") from None
        return found if found.request else replace(found, unreachable=silent)
