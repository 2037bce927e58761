"""Keeps the list of members in step with the records of nodes and of their labels."""

from dataclasses import dataclass

from fogorch.records.members import NodeLabels, NodeRecord, node_key, with_labels
from fogorch.security.signing import Verified
from node_agent.membership.members import Membership
from node_agent.store.records import Entry, RecordStore


@dataclass(eq=False, repr=False)
class MemberRecords:
    _records: RecordStore
    _membership: Membership

    def on_record(self, old: object, new: Verified[NodeRecord | NodeLabels]) -> None:
        self._update(new.record.node)

    def on_void(self, entry: Entry) -> None:
        if isinstance(entry.record, NodeRecord):
            self._membership.forget(entry.record.node)
        elif isinstance(entry.record, NodeLabels):
            self._update(entry.record.node)

    def _update(self, node: str) -> None:
        if entry := self._records.get(NodeRecord, node_key(node)):
            labels = self._records.labels_of(node)
            identity = with_labels(entry.author, labels.record) if labels else entry.author
            self._membership.meet(entry.record, identity)
