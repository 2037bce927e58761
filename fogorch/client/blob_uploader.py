"""Uploads blobs to the nodes that are to keep them. It checks for itself that those nodes may read them."""

from dataclasses import replace

from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, ProtocolError, StoreError
from fogorch.records.blobs import BLOB_COPIES, Audience, Blob, BlobUpload, seal_key
from fogorch.records.members import NodeLabels, NodeRecord, with_labels
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.security.signing import Verified

_SMALL_BYTES = 64 * 1024


class BlobUploader:
    def __init__(self, records: RecordClient) -> None:
        self._records = records
        self._holders: dict[Audience, list[Verified[NodeRecord]]] = {}

    def holders(self, audience: Audience) -> list[Verified[NodeRecord]]:
        if audience not in self._holders:
            records = self._records
            found = records.connection.call(calls.FIND_HOLDERS, audience).records
            nodes = [records.verified(NodeRecord, signed) for signed in found if signed.is_a(NodeRecord)]
            labels = [records.verified(NodeLabels, s).record for s in found if not s.is_a(NodeRecord)]
            for node in nodes:
                if check_facts(
                    facts_of(node.record, with_labels(node.author, *labels)), audience.constraints
                ):
                    raise ProtocolError(f"{node.author.name} was named to keep secrets that it may not read")
            self._holders[audience] = nodes
        return self._holders[audience]

    def upload(self, blob: Blob, key: bytes) -> tuple[str, int]:
        """Returns the zone that keeps it, and the number of copies."""
        holders, trust, call = self.holders(blob.audience), self._records.trust, self._records.connection.call
        if not holders:
            wanted = " and ".join(map(str, blob.audience.constraints))
            raise FogorchError(f"no live node meets {wanted}, so none may keep the stack's files and secrets")
        keys = {node.author.name: seal_key(key, blob.name, trust.key_of(node.signed)) for node in holders}
        upload, copies = BlobUpload(blob.name, blob.audience, holders[0].author.zone, keys), 0
        if len(blob.data) > _SMALL_BYTES:
            copies = call(calls.UPLOAD_BLOB, upload).copies
        if copies < min(BLOB_COPIES, len(holders)):
            copies = call(calls.UPLOAD_BLOB, replace(upload, blob=blob)).copies
        if not copies:
            raise StoreError(f"none of {', '.join(keys)} could store the stack's files and secrets")
        return upload.zone, copies
