"""A zone's part in a backup, in a restore, and in the inventory that a revocation is made from."""

from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import DeniedError
from fogorch.records.backups import BackupPage
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeRecord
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

_NOT_BACKED_UP = (TaskList, Topology, Pulse, Invitation)
_NOT_RESTORED = (NodeRecord, ZoneRecord)
_GOSSIP_ROUNDS = 10


@dataclass(eq=False, repr=False)
class Backups:
    _keyring: Keyring
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _intake: Intake

    async def on_dump(self, caller: str, question: BackupPage) -> BackupPage:
        entries = self._records.entries
        keys = sorted(key for key in entries if key > question.after)
        keys = [key for key in keys if not isinstance(entries[key].record, _NOT_BACKED_UP)]
        records = next(broadcast.pages(entries[key].signed for key in keys))
        after = keys[len(records) - 1] if len(records) < len(keys) else ""
        return BackupPage(self._records.zone, after, records)

    async def on_restore(self, caller: str, page: BackupPage) -> Stored:
        """Where the zone has a newer record than the backup, that one stays."""
        self._records.receive((each for each in page.records if not each.is_a(*_NOT_RESTORED)), caller)
        signatures = {signed.signature for signed in page.records}
        taken = [entry for entry in self._records.entries.values() if entry.signed.signature in signatures]
        copies = await self._intake.store(taken, News(tuple(e.signed for e in taken))) if taken else 0
        return Stored(copies, superseded=False)

    async def on_cut_off(self, caller: str, signed: Signed) -> Inventory:
        """The pause lets the revocation reach the zone, and the key's last records reach this node."""
        revocation = self._records.verify_as(Revocation, signed)
        self._records.add(revocation)
        await sleep(_GOSSIP_ROUNDS * self._timing.gossip_interval_s)
        zone, key = self._records.zone, revocation.record.holder
        if 2 * len(self._membership.alive) <= len(self._membership.members):
            return Inventory(unreachable=(f"most of zone {zone}",))
        own = (entry.signed for entry in self._records.entries.values() if entry.author.key == key)
        homes = (request.record.home_record for request in self._records.all(Request))
        carried = (home for home in homes if home and self._is_by(key, home))
        found = [*own, *carried]
        return Inventory(tuple(each.digest for each in found), (zone,), (), tuple(e.hash for e in found))

    def _is_by(self, key: str, signed: Signed) -> bool:
        with suppress(DeniedError):
            return self._keyring.trust.holder_of(signed.certificate).key == key
        return False
