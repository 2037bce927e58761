"""Takes a user's signed records and encrypted blobs to the zone that they concern.

They need no further authority. Calls whose answers are private go through `UserCalls` instead.
"""

from dataclasses import dataclass
from typing import Any

from fogorch.errors import NotFoundError
from fogorch.records.backups import BackupPage
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeLabels
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.records.taints import TaintOrder
from fogorch.records.zone_settings import ZoneSettings
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import News, Stored
from node_agent.api.signers import Signers
from node_agent.gossip.broadcast import PAGE_BYTES
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator

FORWARDED: tuple[Call[Any, Any], ...] = (
    *(calls.FIND_ENDPOINTS, calls.RESTORE),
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
        if isinstance(argument, BackupPage):
            return await self._zone_client.call(
                argument.zone, call, argument, self._peers.timeout_s(PAGE_BYTES)
            )
        return await self._zone_client.call_slow(argument.zone, call, argument)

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
