"""Takes blobs to the nodes that are to keep them. It takes no node's word for who may read what."""

from dataclasses import replace

from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, ProtocolError, StoreError
from fogorch.records.blobs import KEEPERS, Audience, Blob, BlobUpload, seal_key
from fogorch.records.members import NodeLabels, NodeRecord, with_labels
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.security.signing import Verified

_SMALL_BYTES = 64 * 1024


class BlobUploader:
    def __init__(self, author: RecordClient) -> None:
        self._author = author
        self._found: dict[Audience, list[Verified[NodeRecord]]] = {}

    def find(self, audience: Audience) -> list[Verified[NodeRecord]]:
        if audience not in self._found:
            author = self._author
            records = author.connection.call(calls.FIND_KEEPERS, audience).records
            node_records = [
                author.verified(NodeRecord, signed) for signed in records if signed.is_a(NodeRecord)
            ]
            labellings = [author.verified(NodeLabels, s).record for s in records if not s.is_a(NodeRecord)]
            for node_record in node_records:
                facts = facts_of(node_record.record, with_labels(node_record.author, *labellings))
                if check_facts(facts, audience.constraints):
                    raise ProtocolError(
                        f"{node_record.author.name} was named to keep secrets that it may not read"
                    )
            self._found[audience] = node_records
        return self._found[audience]

    def deposit(self, blob: Blob, key: bytes) -> tuple[str, int]:
        """Returns the zone that keeps it, and the number of copies."""
        keepers, trust, call = self.find(blob.audience), self._author.trust, self._author.connection.call
        if not keepers:
            wanted = " and ".join(map(str, blob.audience.constraints))
            raise FogorchError(f"no live node meets {wanted}, so none may keep the stack's files and secrets")
        keys = {
            node_record.author.name: seal_key(key, blob.name, trust.key_of(node_record.signed))
            for node_record in keepers
        }
        upload, copies = BlobUpload(blob.name, blob.audience, keepers[0].author.zone, keys), 0
        if len(blob.data) > _SMALL_BYTES:
            copies = call(calls.DEPOSIT, upload).copies
        if copies < min(KEEPERS, len(keepers)):
            copies = call(calls.DEPOSIT, replace(upload, blob=blob)).copies
        if not copies:
            raise StoreError(f"none of {', '.join(keys)} could store the stack's files and secrets")
        return upload.zone, copies
