"""Finds the nodes that may read a group's private content, and exchanges keys with them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from fogorch.blobs.keys import box_key_of, keys_in, open_box, seal_keys, unwrap
from fogorch.blobs.readers import Readers, readers_in
from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, NotFoundError, StoreError, UnreachableError
from fogorch.records.blobs import Audience
from fogorch.records.keys import KeyOrder, KeyQuery, KeyReply, KeyUpload
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.security.signing import Signed
from fogorch.spec.stack import Stack


class KeyClient:
    """Serves one command, and asks about each audience once."""

    def __init__(self, records: RecordClient) -> None:
        self._records = records
        self._readers: dict[Audience, Readers] = {}

    def readers(self, audience: Audience) -> Readers:
        if audience not in self._readers:
            found = self._records.connection.call(calls.FIND_HOLDERS, audience)
            self._readers[audience] = readers_in(found, audience, self._records.trust)
        return self._readers[audience]

    def collect(
        self, request: Request, signed: Signed | None, names: Iterable[str], past: Iterable[Stack] = ()
    ) -> dict[str, bytes]:
        """Returns those of the keys that can be had. Nodes are asked only for what this user cannot open."""
        records, keys, wanted = self._records, dict[str, bytes](), tuple(names)
        for stack in (request.stack, *past):
            secret = unwrap(stack.secret, records.credentials.key)
            for box in stack.key_boxes:
                keys |= open_box(box, box_key_of(secret, box.constraints, box.names))
        boxes, gathered = request.stack.key_boxes, KeyReply()
        for zone in dict.fromkeys(
            [request.home, *(z for box in boxes for z in box.zones), *request.blob_zones]
        ):
            if lacking := tuple(name for name in wanted if name not in keys):
                order = records.sign(KeyOrder(request.stack.name))
                query = KeyQuery(request.stack.name, lacking, order, (signed,) if signed else (), zone)
                with suppress(UnreachableError, NotFoundError):
                    gathered = KeyReply(
                        gathered.sealed + records.connection.call(calls.FIND_KEYS, query).sealed, lacking
                    )
                    keys |= keys_in(gathered, boxes, records.credentials.key)
        return {name: keys[name] for name in wanted if name in keys}

    def hand_over(self, audience: Audience, keys: Mapping[str, bytes]) -> None:
        """For keys that no new request is going to carry."""
        if not (readers := self.readers(audience).alive):
            wanted = " and ".join(map(str, audience.constraints))
            raise FogorchError(f"no live node meets {wanted}, so none may be given the stack's keys")
        zone = readers[0].identity.zone
        sealed = {
            each.identity.name: seal_keys(keys, each.key) for each in readers if each.identity.zone == zone
        }
        if not self._records.connection.call(calls.UPLOAD_KEYS, KeyUpload(audience, zone, sealed)).copies:
            raise StoreError(f"none of {', '.join(sealed)} could store the stack's keys")
