"""The parcels on this node's disk. It gives one out only with its key sealed for a node of its audience."""

from collections.abc import Callable
from dataclasses import dataclass

from fogorch.errors import DeniedError, NotFoundError, ProtocolError, StoreError
from fogorch.records.backups import BackupOrder
from fogorch.records.blobs import Audience, Consignment, Handout, Parcel, Pickup, seal_key, unpack, unseal_key
from fogorch.records.members import Card, Commission, as_commissioned
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.rpc.messages import Stored
from fogorch.spec.names import owner_of
from fogorch.spec.resources import format_size
from node_agent.membership.knowledge import Knowledge
from node_agent.store.tables import Table

MAX_BYTES = 512 * 2**20


@dataclass(frozen=True, slots=True)
class Docket:
    audience: Audience
    key: bytes
    size_bytes: int


DOCKETS = Table("dockets", Docket)
PARCELS = Table("parcels", Parcel)


class Locker:
    def __init__(self, knowledge: Knowledge) -> None:
        self.dockets = knowledge.journal.load(DOCKETS)
        self.wanted_at: dict[str, float] = {}
        """When each was last sent here, or found to be needed."""
        self._k = knowledge
        self.on_put: list[Callable[[str], None]] = []
        """Told the stack."""
        knowledge.router.add(calls.HOLD, self._on_hold)
        knowledge.router.add(calls.SHARE, self._on_share)

    async def put(self, name: str, parcel: Parcel, key: bytes) -> None:
        """`key` is sealed for this node."""
        k = self._k
        if parcel.name != name:
            raise ProtocolError(f"that is not the parcel {name[:12]}")
        unpack(parcel, unseal_key(key, name, k.credentials.key))
        self._check_room(parcel)
        docket = Docket(parcel.audience, key, len(parcel.data))
        k.journal.put(PARCELS, name, parcel)
        k.journal.put(DOCKETS, name, docket)
        await k.journal.flush()
        self.dockets[name], self.wanted_at[name] = docket, k.clock.now()
        for listener in self.on_put:
            listener(parcel.audience.stack)

    async def open(self, name: str, stack: str) -> bytes:
        """A request can name any hash, so a parcel is given only to the stack that it was made for."""
        parcel, key = await self._read(name)
        if parcel.audience.stack != stack:
            raise DeniedError(f"the parcel {name[:12]} is another stack's")
        return unpack(parcel, key)

    def drop(self, name: str) -> None:
        del self.dockets[name]
        self.wanted_at.pop(name, None)
        self._k.journal.put(DOCKETS, name, None)
        self._k.journal.put(PARCELS, name, None)

    async def _read(self, name: str) -> tuple[Parcel, bytes]:
        docket, parcel = self.dockets.get(name), await self._k.journal.read(PARCELS, name)
        if not docket or not parcel or parcel.name != name:
            if name in self.dockets:
                self.drop(name)  # It is damaged, and will be fetched again.
            raise NotFoundError(f"{self._k.me} has no parcel {name[:12]}")
        return parcel, unseal_key(docket.key, name, self._k.credentials.key)

    async def _on_hold(self, caller: str, consignment: Consignment) -> Stored:
        name = consignment.name
        if name in self.dockets:
            self.wanted_at[name] = self._k.clock.now()
        elif consignment.parcel:
            await self.put(name, consignment.parcel, consignment.keys.get(self._k.me, b""))
        return Stored(int(name in self.dockets), superseded=False)

    async def _on_share(self, caller: str, pickup: Pickup) -> Handout:
        k, docket = self._k, self.dockets.get(pickup.name)
        if not docket or pickup.peeks:
            return Handout(docket.size_bytes if docket else 0)
        if pickup.reader.is_a(BackupOrder):
            order = k.ledger.vouch(BackupOrder, pickup.reader)
            order.record.check_author(order.author, k.trust)
        else:
            self._check_reader(pickup, docket.audience)
        parcel, key = await self._read(pickup.name)
        return Handout(docket.size_bytes, parcel, seal_key(key, pickup.name, k.trust.key_of(pickup.reader)))

    def _check_reader(self, pickup: Pickup, audience: Audience) -> None:
        """By the newer of the labels that it shows and those that this zone knows."""
        k = self._k
        card = k.ledger.verify(pickup.reader)
        if not isinstance(card.record, Card):
            raise ProtocolError("a parcel's reader must show its card")
        shown = (k.commission_of(card.author.name), pickup.commission and k.ledger.verify(pickup.commission))
        commissions = (each.record for each in shown if each and isinstance(each.record, Commission))
        facts = facts_of(card.record, as_commissioned(card.author, *commissions))
        if refusal := check_facts(facts, audience.constraints):
            raise DeniedError(
                f"{card.author.name} may not read that of {audience.stack}: it is a node {refusal}"
            )

    def _check_room(self, parcel: Parcel) -> None:
        """A provider gets a part, so that it cannot keep the others out."""
        owner, dockets = owner_of(parcel.audience.stack), self.dockets.values()
        if len(parcel.data) + sum(docket.size_bytes for docket in dockets) > MAX_BYTES:
            raise StoreError(f"{self._k.me} keeps {format_size(MAX_BYTES)} of stacks' files already")
        account = self._k.provider(owner)
        own = sum(docket.size_bytes for docket in dockets if owner_of(docket.audience.stack) == owner)
        if account and len(parcel.data) + own > MAX_BYTES / 4:
            raise StoreError(f"{self._k.me} keeps {format_size(MAX_BYTES / 4)} of {owner}'s files already")
