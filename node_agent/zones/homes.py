"""Finds a stack's home from any zone, at a cost that does not grow with the fleet.

The two zones that follow a stack's name on the ring keep its home record. The home's gateway sees to that,
anew whenever the ring changes. Zones that cannot reach each other can both found a stack of one name. Each
then keeps its own, and the clash is reported when they meet.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from fogorch.errors import FogorchError
from fogorch.records.requests import Request
from fogorch.records.zones import HomeLocation, HomeRecord, home_record_key
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing, Query
from fogorch.security.signing import Signed, Verified
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.zones.client import ZoneClient
from node_agent.zones.gateway import ZONES_IN_STORE, Gateway

_COPIES = 2


@dataclass(eq=False, repr=False)
class HomeLocator:
    _zone: str
    _keyring: Keyring
    _timing: Timing
    _records: RecordStore
    _instances: Instances
    _gateway: Gateway
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self._kept: set[tuple[str, str]] = set()

    async def home_of(self, stack: str) -> tuple[str, tuple[str, ...]]:
        """Returns the home. If none is found, also returns the silent zones that might have known it."""
        instance = self._instances.get(stack)
        kept = self._records.get(HomeRecord, home_record_key(stack))
        if instance and not (instance.request.deleted and kept):
            return instance.home, ()
        if kept or not self._records.other_zones:
            return kept.record.zone if kept else "", ()
        try:
            found = await self._zone_client.ask_gateway(calls.LOCATE, Query(stack), self._far_s)
        except FogorchError:
            return "", tuple(self._records.other_zones)
        return self._zone_in(found, stack), found.unreachable

    async def announce(self, request: Verified[Request]) -> None:
        """Registers a new stack at once, so that the next command finds it through any node."""
        if self._records.other_zones:
            with suppress(FogorchError):
                await self._zone_client.ask_gateway(calls.REGISTER, News((request.signed,)), self._far_s)

    async def register_all(self) -> None:
        await self._register(instance.entry for instance in self._instances.values())

    async def on_locate(self, caller: str, query: Query) -> HomeLocation:
        directory = await self._gateway.synced_directory()
        # One more zone is asked than keeps it, in case one has just joined the ring. A small fleet is
        # asked whole.
        is_small = len(directory.zone_records) <= ZONES_IN_STORE
        count = len(directory.zone_records) if is_small else _COPIES + 1
        zones = list(islice(directory.successors(query.stack), count))
        replies, silent = await self._zone_client.ask_each(zones, calls.READ_HOME_RECORD, query)
        for zone in zones:
            if zone in replies and self._zone_in(replies[zone], query.stack):
                return replies[zone]
        return HomeLocation(unreachable=tuple(zone for zone in zones[:_COPIES] if zone in silent))

    async def on_read_home_record(self, caller: str, query: Query) -> HomeLocation:
        kept = self._records.get(HomeRecord, home_record_key(query.stack))
        instance = self._instances.get(query.stack)
        return HomeLocation(kept.signed if kept else instance.request.home_record if instance else None)

    async def on_register(self, caller: str, news: News) -> Nothing:
        await self._register([self._keyring.trust.verify(Request, signed) for signed in news.records])
        return Nothing()

    @property
    def _far_s(self) -> float:
        return 4 * self._timing.call_timeout_s

    def _zone_in(self, found: HomeLocation, stack: str) -> str:
        with suppress(FogorchError):
            record = found.home_record and self._records.verify(found.home_record).record
            if isinstance(record, HomeRecord) and record.stack == stack:
                return record.zone
        return ""

    async def _register(self, requests: Iterable[Verified[Request]]) -> None:
        due: dict[str, dict[str, Signed]] = defaultdict(dict)
        for request in (entry.record for entry in requests if entry.record.home == self._zone):
            stack = request.stack.name
            for zone in islice(self._gateway.directory.successors(stack), _COPIES):
                if request.home_record and self._records.other_zones and (stack, zone) not in self._kept:
                    due[zone][stack] = request.home_record
        await asyncio.gather(*(self._hand_to(z, due[z]) for z in due if not self._gateway.is_silent(z)))

    async def _hand_to(self, zone: str, homes: dict[str, Signed]) -> None:
        with suppress(FogorchError):
            await self._zone_client.call(zone, calls.SUBMIT, News(tuple(homes.values())))
            self._kept.update((stack, zone) for stack in homes)
