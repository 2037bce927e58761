"""The audit trail: who changed what. An entry is written to the same disks as the change itself."""

from collections import deque
from dataclasses import astuple, dataclass

from fogorch.codec import wire
from fogorch.records.bindings import Binding
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeLabels
from fogorch.records.requests import ChangeKind, Request
from fogorch.records.revocations import Revocation
from fogorch.records.taints import TaintOrder
from fogorch.records.users import Account
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.rpc.relaying import in_order
from fogorch.rpc.reports import AuditEntry, AuditReport
from fogorch.security.rotation import Rotation
from node_agent.store.event_log import EventLog
from node_agent.store.records import Entry
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer
from node_agent.transport.peers import Peers

MAX_AUDIT_ENTRIES = 2000
AUDIT_ENTRIES = Table("deeds", AuditEntry)

_MAX_LENGTH = 300


@dataclass(eq=False, repr=False)
class Audit:
    """When the trail is full, the user with the most entries loses the oldest, and never another user."""

    _buffer: WriteBuffer
    _events: EventLog
    _peers: Peers

    def __post_init__(self) -> None:
        self._by_user: dict[str, deque[AuditEntry]] = {}
        for entry in sorted(self._buffer.load(AUDIT_ENTRIES).values(), key=astuple):
            self._by_user.setdefault(entry.user, deque()).append(entry)

    def record(self, user: str, kind: str, what: str, stack: str = "") -> AuditEntry:
        """Adds an entry to the trail, and to the event log as well."""
        event = self._events.record(kind, f"{user} {what}"[:_MAX_LENGTH], stack)
        entry = AuditEntry(event.time, event.node, user, kind, stack, event.message)
        self.keep(entry)
        return entry

    def record_entry(self, entry: Entry) -> AuditEntry | None:
        found = _describe(entry.record)
        return self.record(entry.author.name, *found) if found else None

    def keep(self, entry: AuditEntry) -> None:
        if len(wire.encode(entry)) > 8 * _MAX_LENGTH or entry in self._by_user.get(entry.user, ()):
            return
        self._by_user.setdefault(entry.user, deque()).append(entry)
        self._buffer.put(AUDIT_ENTRIES, wire.digest(entry), entry)
        if sum(map(len, self._by_user.values())) > MAX_AUDIT_ENTRIES:
            user = max(self._by_user, key=lambda user: len(self._by_user[user]))
            self._buffer.put(AUDIT_ENTRIES, wire.digest(self._by_user[user].popleft()), None)
            if not self._by_user[user]:
                del self._by_user[user]

    async def on_list(self, caller: str, query: Query) -> AuditReport:
        reports, silent = await self._peers.ask_each(self._peers.members, calls.READ_AUDIT, query)
        return AuditReport(in_order(entry for report in reports.values() for entry in report.deeds), silent)

    async def on_read(self, caller: str, query: Query) -> AuditReport:
        entries = (entry for each in self._by_user.values() for entry in each)
        return AuditReport(tuple(entry for entry in entries if query.stack in ("", entry.stack)))


def _describe(record: object) -> tuple[str, str, str] | None:
    """Returns the kind of audit entry, what the user did, and to which stack."""
    match record:
        case Request(deleted=True, stack=stack):
            data = " and its data" if ChangeKind.of(record.note) is ChangeKind.PURGE else ""
            return "removed", f"removed {stack.name}{data}", stack.name
        case Request(stack=stack):
            why = f" ({record.note})" if record.note not in ("", ChangeKind.DEPLOY) else ""
            return "requested", f"submitted version {record.counter} of {stack.name}{why}", stack.name
        case Binding():
            what = f"{record.claim} of {record.stack}, replica {record.replica},"
            return "moved", f"moved {what} to {record.node}", record.stack
        case TaintOrder(lifted=True):
            return "taint-lifted", f"lifted the taint {record.taint.name} from {record.node}", ""
        case TaintOrder():
            return "taint-set", f"gave {record.node} the taint {record.taint}", ""
        case Invitation(withdrawn=True):
            return "token-withdrawn", f"withdrew token {record.id[:8]}", ""
        case Invitation():
            return "token-made", f"made token {record.id[:8]}", ""
        case NodeLabels():
            labels = ", ".join(f"{key}={value}" for key, value in record.labels.items()) or "no labels"
            role = "signer" if record.signer else "node"
            return "node-changed", f"made {record.node} a {role} with {labels}", ""
        case Account():
            terms = ", ".join([*record.grants, *filter(None, [str(record.quota)])])
            made = f"made {record.name} {record.role}"
            return "user-changed", f"{made} with {terms}" if terms else made, ""
        case Rotation(is_finished=True):
            return (
                "authority-rotated",
                f"dropped the authority's keys before {record.keys[-1].fingerprint}",
                "",
            )
        case Rotation(counter=1):
            return "authority-rotated", f"gave the authority the new key {record.keys[-1].fingerprint}", ""
        case Revocation(counter=1):
            return "revoked", f"revoked the {record.role} {record.name}", ""
    return None
