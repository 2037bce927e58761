"""A zone's part in a backup, in a restore, and in the inventory that a revocation is made from."""

from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.backups import BackupPage
from fogorch.records.invitations import Invitation
from fogorch.records.members import Liveness, NodeRecord
from fogorch.records.requests import Request
from fogorch.records.revocations import Inventory, Revocation
from fogorch.records.tasks import TaskList
from fogorch.records.topology import Pulse, Topology
from fogorch.records.zones import ZoneRecord
from fogorch.rpc.messages import News, Stored
from fogorch.security.signing import Signed
from node_agent.api.intake import Intake
from node_agent.clock import sleep
from node_agent.gossip import broadcast
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore

_PASSING = (TaskList, Topology, Pulse, Invitation)
_OF_THE_OLD_NODES = (NodeRecord, ZoneRecord)
_GOSSIP_ROUNDS = 10


@dataclass(eq=False, repr=False)
class Backups:
    _zone: str
    _keyring: Keyring
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _intake: Intake

    async def on_dump(self, caller: str, question: BackupPage) -> BackupPage:
        entries = self._records.entries
        keys = sorted(key for key in entries if key > question.after)
        keys = [key for key in keys if not isinstance(entries[key].record, _PASSING)]
        records = next(broadcast.pages(entries[key].signed for key in keys))
        return BackupPage(self._zone, keys[len(records) - 1] if len(records) < len(keys) else "", records)

    async def on_restore(self, caller: str, page: BackupPage) -> Stored:
        """Whatever the zone holds that is newer stays."""
        self._records.receive(
            (signed for signed in page.records if not signed.is_a(*_OF_THE_OLD_NODES)), caller
        )
        signatures = {signed.signature for signed in page.records}
        taken = [entry for entry in self._records.entries.values() if entry.signed.signature in signatures]
        copies = await self._intake.secure(taken, News(tuple(e.signed for e in taken))) if taken else 0
        return Stored(copies, superseded=False)

    async def on_cut_off(self, caller: str, signed: Signed) -> Inventory:
        """The pause lets the revocation reach the zone, and the key's last records reach this node."""
        entry = self._records.verify(signed)
        if not isinstance(entry.record, Revocation):
            raise ProtocolError("that is no revocation")
        self._records.add(entry)
        await sleep(_GOSSIP_ROUNDS * self._timing.gossip_interval_s)
        if 2 * len(self._membership.named(Liveness.ALIVE)) <= len(self._membership.members):
            return Inventory(unreachable=(f"most of zone {self._zone}",))
        own = (
            held.signed for held in self._records.entries.values() if held.author.key == entry.record.holder
        )
        homes = filter(None, (request.record.home_record for request in self._records.all(Request)))
        carried = (each for each in homes if self._is_by(entry.record.holder, each))
        return Inventory(tuple(each.digest for each in (*own, *carried)), (self._zone,))

    def _is_by(self, key: str, signed: Signed) -> bool:
        with suppress(DeniedError):
            return self._keyring.trust.holder_of(signed.certificate).key == key
        return False
