"""Hands the keys of blobs and environments to those who may have them, and asks for this node's own.

Promise: a node gets a key only if it meets the constraints of a group that names the key, in the newest
request that the giver knows, and if its zone is the stack's home or has been assigned that group.
The same goes for that group's past versions, since a task may still be of one.
A user gets one only if they may change the stack. Keys travel sealed for their reader, so whoever passes one
on learns nothing. The giver need not be up to date, since the question brings the signed request along.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from fogorch.blobs.keys import keys_in, open_box, seal_keys, unseal_keys, unwrap
from fogorch.errors import DeniedError, FogorchError, NotFoundError, UnreachableError
from fogorch.records.assignments import ZoneAssignment, assignment_key
from fogorch.records.bindings import Binding
from fogorch.records.blobs import Audience
from fogorch.records.keys import KeyOrder, KeyQuery, KeyReply, KeyUpload
from fogorch.records.members import NodeLabels, NodeRecord, labels_key, node_key, with_labels
from fogorch.records.node_view import check_facts, facts_of
from fogorch.records.requests import Request, request_key
from fogorch.rpc import calls
from fogorch.rpc.messages import Stored
from fogorch.security.signing import Signed, Verified
from node_agent.blobs.assigned import assigned_to, past_groups
from node_agent.blobs.key_store import KeyStore
from node_agent.membership.members import Membership
from node_agent.store.keyring import Keyring
from node_agent.store.records import R, RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient

_WAVES = (2, 8)
_MAX_PROOFS = 32
_MAX_ZONES = 8


@dataclass(eq=False, repr=False)
class KeyExchange:
    _me: str
    _keyring: Keyring
    _rng: Random
    _buffer: WriteBuffer
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient
    _keys: KeyStore

    async def fetch(self, audience: Audience, names: Sequence[str]) -> None:
        """Asks this zone first. Raises `UnreachableError` if keys are lacking and anyone was silent."""
        stack, zone = audience.stack, self._records.zone
        instance = self._records.instances.get(stack)
        boxes = instance.stack.key_boxes if instance else ()
        zones = [zone, audience.home, *(each for box in boxes for each in box.zones)]
        if instance:
            zones += (*instance.request.blob_zones, *instance.assignment.followers[:_MAX_ZONES])
        gathered, silence = KeyReply(), None
        for asked in dict.fromkeys(zones):
            if not (lacking := tuple(name for name in names if not self._keys.has(stack, name))):
                return
            query = KeyQuery(stack, lacking, self._own_record(), self._proofs(audience, asked), asked)
            try:
                reply = await self._zone_client.call_slow(asked, calls.FIND_KEYS, query)
            except FogorchError as error:
                silence = error if isinstance(error, UnreachableError) else silence
                continue
            if reply.is_partial:
                silence = silence or UnreachableError(
                    "nodes that may have the key do not answer; if those are gone, deploy it again"
                )
            gathered = KeyReply((*gathered.sealed, *reply.sealed), lacking)
            self._keys.add(audience, keys_in(gathered, boxes, self._keyring.credentials.key))
        if not all(self._keys.has(stack, name) for name in names):
            raise silence or NotFoundError(
                "no node has the key to its environment, files or secrets; deploy it again"
            )

    async def on_find(self, caller: str, query: KeyQuery) -> KeyReply:
        """Asks ever more of the zone's nodes, beginning with those that the request has keys for."""
        request, members = self._newest(Request, request_key(query.stack), query), self._membership.members
        boxes = request.stack.key_boxes if request else ()
        readers = {reader for box in boxes for reader in box.key.seals}
        nodes = [node for node in self._membership.present if node != self._me]
        self._rng.shuffle(nodes)
        nodes.sort(key=lambda n: (not self._membership.is_alive(n), members[n].identity.key not in readers))
        replies = [await self.on_read(caller, query)]
        for size in (*_WAVES, len(nodes)):
            wave, nodes, found = nodes[:size], nodes[size:], {name for each in replies for name in each.names}
            rest = replace(query, names=tuple(name for name in query.names if name not in found))
            if rest.names:
                replies += (await self._peers.try_each(wave, calls.READ_KEYS, rest)).values()
        names = dict.fromkeys(name for each in replies for name in each.names)
        is_partial = len(replies) < len(members) and not names.keys() >= {*query.names}
        return KeyReply(tuple(part for each in replies for part in each.sealed), tuple(names), is_partial)

    async def on_read(self, caller: str, query: KeyQuery) -> KeyReply:
        request, own = self._newest(Request, request_key(query.stack), query), self._keyring.credentials.key
        allowed, boxes = self._allowed(query, request), request.stack.key_boxes if request else ()
        names = allowed.intersection(query.names)
        keys = {name: key for name in sorted(names) if (key := self._keys.get(query.stack, name))}
        halves: dict[str, bytes] = {}
        for box in (box for box in boxes if names.intersection(box.names) - keys.keys()):
            keys |= {name: key for name, key in open_box(box, unwrap(box.key, own)).items() if name in names}
            if allowed.issuperset(box.names):
                halves |= {each.point.hex(): half for each in box.halves if (half := unwrap(each, own))}
        if not keys and not halves:
            return KeyReply()
        sealed = seal_keys(keys | halves, self._keyring.trust.key_of(query.reader))
        return KeyReply((sealed,), tuple(sorted(keys)))

    async def on_upload(self, caller: str, upload: KeyUpload) -> Stored:
        replies, _ = await self._peers.ask_each(upload.sealed, calls.STORE_KEYS, upload)
        return Stored(len(replies), superseded=False)

    async def on_store(self, caller: str, upload: KeyUpload) -> Stored:
        keys = unseal_keys(upload.sealed.get(self._me, b""), self._keyring.credentials.key)
        self._keys.add(upload.audience, keys)
        await self._buffer.flush()
        return Stored(1, superseded=False)

    def _allowed(self, query: KeyQuery, request: Request | None) -> set[str]:
        """Returns names that the reader may have keys for. A user may have any."""
        if query.reader.is_a(KeyOrder):
            order = self._records.vouch(KeyOrder, query.reader)
            order.record.check_author(order.author, self._keyring.trust)
            if order.record.stack != query.stack:
                raise DeniedError("that order is for another stack's keys")
            boxes = request.stack.key_boxes if request else ()
            return {*query.names, *(name for box in boxes for name in box.names)}
        reader = self._records.verify_as(NodeRecord, query.reader)
        if not request:
            return set()
        assignment = self._newest(ZoneAssignment, assignment_key(query.stack, request.home), query)
        assigned = assigned_to(
            reader.author.zone,
            request,
            assignment or ZoneAssignment(query.stack, request.home),
            self._bindings(query, request),
        )
        labels = self._newest(NodeLabels, labels_key(reader.author.name), query)
        facts = facts_of(reader.record, with_labels(reader.author, *filter(None, [labels])))
        groups = [group for group in assigned if not check_facts(facts, group.constraints)]
        present, past = (
            {group.name for group in groups},
            past_groups(self._records.instances.get(query.stack)),
        )
        groups += (each for each in past if each.name in present and not check_facts(facts, each.constraints))
        return {name for group in groups for name in group.key_names}

    def _bindings(self, query: KeyQuery, request: Request) -> list[Binding]:
        """Returns the newest binding of each claim, of this node's and those among the proofs."""
        instance = self._records.instances.get(query.stack)
        entries = (*(instance.bindings.values() if instance else ()), *self._shown(Binding, query))
        known = (entry.record.after(request.purge) for entry in entries if entry.record.stack == query.stack)
        return [*{each.key: each for each in sorted(known, key=lambda each: each.version)}.values()]

    def _newest(self, kind: type[R], key: str, query: KeyQuery) -> R | None:
        """Returns this node's record with that key or the one among the proofs, whichever is newer."""
        entries = (e for e in (self._records.get(kind, key), *self._shown(kind, query)) if e and e.key == key)
        newest = max(entries, key=lambda entry: entry.order, default=None)
        return newest.record if newest else None

    def _shown(self, kind: type[R], query: KeyQuery) -> Iterator[Verified[R]]:
        for signed in (signed for signed in query.proofs[:_MAX_PROOFS] if signed.is_a(kind)):
            with suppress(DeniedError):
                yield self._records.verify_as(kind, signed)

    def _proofs(self, audience: Audience, asked: str) -> tuple[Signed, ...]:
        """This zone and the stack's home have the stack's records already."""
        keys, stack, entries = [labels_key(self._me)], audience.stack, self._records.entries
        instance = self._records.instances.get(stack)
        if instance and asked not in (self._records.zone, audience.home):
            bindings = instance.bindings.values()
            here = {
                entry.record.claim: entry.key for entry in bindings if entry.record.zone == self._records.zone
            }
            keys += (request_key(stack), assignment_key(stack, audience.home), *here.values())
        return tuple(entries[key].signed for key in keys[:_MAX_PROOFS] if key in entries)

    def _own_record(self) -> Signed:
        if not (entry := self._records.get(NodeRecord, node_key(self._me))):
            raise NotFoundError(f"{self._me} has yet to announce itself")
        return entry.signed
