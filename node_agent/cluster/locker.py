"""The parcels on this node's disk. It gives one out only with its key sealed for a node of its audience."""

from collections.abc import Callable
from dataclasses import dataclass

from fogorch.core import calls
from fogorch.core.errors import DeniedError, NotFoundError, ProtocolError, StoreError
from fogorch.core.members import Card
from fogorch.core.messages import Stored
from fogorch.core.parcels import Audience, Consignment, Handout, Parcel, Pickup, seal_key, unpack, unseal_key
from fogorch.core.resources import format_size
from fogorch.core.sites import check_facts, facts_of
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.store import Table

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
        if len(parcel.data) + sum(docket.size_bytes for docket in self.dockets.values()) > MAX_BYTES:
            raise StoreError(f"{k.me} keeps {format_size(MAX_BYTES)} of stacks' files already")
        docket = Docket(parcel.audience, key, len(parcel.data))
        k.journal.put(PARCELS, name, parcel)
        k.journal.put(DOCKETS, name, docket)
        await k.journal.flush()
        self.dockets[name], self.wanted_at[name] = docket, k.clock.now()
        for listener in self.on_put:
            listener(parcel.audience.stack)

    async def open(self, name: str) -> bytes:
        return unpack(*await self._read(name))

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
        card = k.trust.verify(Card, pickup.card)
        card.record.check_author(card.author, k.trust)
        if refusal := check_facts(facts_of(card.record, card.author), docket.audience.constraints):
            raise DeniedError(
                f"{card.author.name} may not read that of {docket.audience.stack}: it is a node {refusal}"
            )
        parcel, key = await self._read(pickup.name)
        return Handout(docket.size_bytes, parcel, seal_key(key, pickup.name, k.trust.key_of(pickup.card)))
