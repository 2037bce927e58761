"""Dials out to the controllers. They share one database, so any that answers will do."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import FogorchError
from fogorch.learning import calls
from fogorch.learning.messages import CheckIn, RoundStatus
from fogorch.records.members import ControllerRecord
from fogorch.rpc.calls import Call, Q
from fogorch.rpc.messages import News
from fogorch.security.signing import Verified
from node_agent.clock import Wakeup
from node_agent.estimate.model_selector import ModelSelector
from node_agent.estimate.model_transfer import MODEL_BYTES
from node_agent.gossip import broadcast
from node_agent.store.event_log import EventLog
from node_agent.store.records import Entry, RecordStore
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class ControllerClient:
    _me: str
    _zone: str
    _events: EventLog
    _records: RecordStore
    _peers: Peers
    _selector: ModelSelector

    def __post_init__(self) -> None:
        self.news = Wakeup()
        """Set when a controller is new, or has moved."""
        self._addresses: dict[str, str] = {}
        self._answered = ""

    async def check_in(self, *, wants_candidate: bool = False) -> RoundStatus | None:
        """A controller that has lost its database is given back the model that is in force."""
        held = self._selector.release
        serial, checksum = (held.record.serial, held.record.model.checksum) if held else (0, "")
        status = await self.call(calls.CHECK_IN, CheckIn(serial, None, wants_candidate, checksum))
        if status and status.revoked < len(self._records.revoked):
            await self._send_revocations()
        if status and held and status.serial < held.record.serial:
            return await self.call(calls.CHECK_IN, CheckIn(serial, held.signed, wants_candidate, checksum))
        return status

    async def call(self, call: Call[Q, RoundStatus], argument: Q) -> RoundStatus | None:
        """None if no controller answers. A release in the reply spreads to the zone by gossip."""
        causes, timeout_s = [], self._peers.timeout_s(2 * MODEL_BYTES)
        for name, address in sorted(self._addresses.items(), key=lambda p: (p[0] != self._answered, p)):
            try:
                status = await self._peers.call(Peer(name, address), call, argument, timeout_s)
            except FogorchError as error:
                causes.append(str(error))
                continue
            if name != self._answered:
                self._events.record("controller-reached", f"{self._me} is in touch with {name}")
            self._answered = name
            self._records.receive(filter(None, [status.release]), name)
            return status
        if self._answered:
            self._events.record("controller-lost", f"zone {self._zone} learns alone: {'; '.join(causes)}")
        log.debug("no controller answers: %s", causes)
        self._answered = ""
        return None

    def on_revocation(self, *_: object) -> None:
        self.news.set()

    def on_controller(self, old: Verified[ControllerRecord] | None, new: Verified[ControllerRecord]) -> None:
        self._addresses[new.record.name] = new.record.address
        self.news.set()

    def on_void(self, entry: Entry) -> None:
        if isinstance(entry.record, ControllerRecord):
            del self._addresses[entry.record.name]

    async def _send_revocations(self) -> None:
        """A controller has no record store, so it hears of revocations from gateways."""
        address = self._addresses.get(self._answered, "")
        records = [next(iter(each.values())).signed for each in self._records.revoked.values()]
        with suppress(FogorchError):
            for page in broadcast.pages(records) if address else ():
                timeout_s = self._peers.timeout_s(broadcast.size_of(page))
                await self._peers.call(
                    Peer(self._answered, address), calls.SEND_REVOCATIONS, News(page), timeout_s
                )
