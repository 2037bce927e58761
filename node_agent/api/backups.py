"""A zone's part in a backup, in a restore, and in the inventory that a revocation is made from."""

from contextlib import suppress

from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.backups import Page
from fogorch.records.invitations import Invitation
from fogorch.records.members import Liveness, NodeRecord
from fogorch.records.requests import Request
from fogorch.records.revocations import Inventory, Revocation
from fogorch.records.tasks import TaskList
from fogorch.records.topology import Pulse, Topology
from fogorch.records.zones import ZoneRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Stored
from fogorch.security.signing import Signed
from node_agent.api.intake import Intake
from node_agent.gossip import broadcast
from node_agent.membership.knowledge import Knowledge

_PASSING = (TaskList, Topology, Pulse, Invitation)
_OF_THE_OLD_NODES = (NodeRecord, ZoneRecord)
_GOSSIP_ROUNDS = 10


class Backups:
    def __init__(self, knowledge: Knowledge, intake: Intake) -> None:
        self._k = knowledge
        self._intake = intake
        knowledge.for_zone.add(calls.DUMP, self._on_dump)
        knowledge.for_zone.add(calls.RESTORE, self._on_restore)
        knowledge.for_zone.add(calls.CUT_OFF, self._on_cut_off)

    async def _on_dump(self, caller: str, question: Page) -> Page:
        entries = self._k.records.entries
        keys = sorted(key for key in entries if key > question.after)
        keys = [key for key in keys if not isinstance(entries[key].record, _PASSING)]
        records = next(broadcast.pages(entries[key].signed for key in keys))
        return Page(self._k.zone, keys[len(records) - 1] if len(records) < len(keys) else "", records)

    async def _on_restore(self, caller: str, page: Page) -> Stored:
        """Whatever the zone holds that is newer stays."""
        store = self._k.records
        store.receive((signed for signed in page.records if not signed.is_a(*_OF_THE_OLD_NODES)), caller)
        signatures = {signed.signature for signed in page.records}
        taken = [entry for entry in store.entries.values() if entry.signed.signature in signatures]
        copies = await self._intake.secure(taken, News(tuple(e.signed for e in taken))) if taken else 0
        return Stored(copies, superseded=False)

    async def _on_cut_off(self, caller: str, signed: Signed) -> Inventory:
        """The pause lets the revocation reach the zone, and the key's last records reach this node."""
        k = self._k
        entry = k.records.verify(signed)
        if not isinstance(entry.record, Revocation):
            raise ProtocolError("that is no revocation")
        k.records.add(entry)
        await k.clock.sleep(_GOSSIP_ROUNDS * k.timing.gossip_interval_s)
        if 2 * len(k.membership.named(Liveness.ALIVE)) <= len(k.membership.members):
            return Inventory(unreachable=(f"most of zone {k.zone}",))
        own = (held.signed for held in k.records.entries.values() if held.author.key == entry.record.holder)
        homes = filter(None, (request.record.home_record for request in k.records.all(Request)))
        carried = (each for each in homes if self._is_by(entry.record.holder, each))
        return Inventory(tuple(each.digest for each in (*own, *carried)), (k.zone,))

    def _is_by(self, key: str, signed: Signed) -> bool:
        with suppress(DeniedError):
            return self._k.trust.holder_of(signed.certificate).key == key
        return False
