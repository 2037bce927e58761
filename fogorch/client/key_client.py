"""Finds the nodes that may read a group's private content, and exchanges keys with them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from fogorch.blobs.keys import box_key_of, keys_in, open_box, seal_keys, unwrap
from fogorch.blobs.readers import Readers, readers_in, zones_given
from fogorch.client.record_client import RecordClient
from fogorch.codec import wire
from fogorch.errors import FogorchError, NotFoundError, StoreError, UnreachableError
from fogorch.records.assignments import ZoneAssignment, assignment_key
from fogorch.records.bindings import Binding
from fogorch.records.blobs import Audience
from fogorch.records.keys import KeyOrder, KeyQuery, KeyReply, KeyUpload
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Wanted
from fogorch.security.signing import Signed, Trust
from fogorch.spec.stack import Group, Stack


@dataclass(eq=False, repr=False)
class KeyClient:
    """Serves one command on one stack, and asks each question once.

    Unless it is given the `_assignment`, it asks the stack's home for that.
    """

    _records: RecordClient
    _request: Request
    _bindings: Sequence[Binding] = ()
    _assignment: ZoneAssignment | None = None

    def __post_init__(self) -> None:
        self._found: dict[Audience, Readers] = {}

    def readers(self, group: Group) -> Readers:
        """Of the nodes that are proposed, only those whose zone has the group, or is sure to, count."""
        stack, home = self._request.stack.name, self._request.home
        named = {each.key: each.canonical for each in group.constraints if not each.negated}
        zones = zones_given(group, self._assigned(), self._bindings) | {named.get("node.zone", home)}
        query = Audience(stack, home, group.constraints, tuple(sorted(zones - {home})))
        if query not in self._found:
            answer = self._records.connection.call(calls.FIND_HOLDERS, query)
            self._found[query] = readers_in(answer, query, self._records.trust)
        found = self._found[query]
        if group.everywhere or named.keys() & {"node.name", "node.hostname"}:
            return found
        return replace(
            found,
            eligible=[each for each in found.eligible if each.identity.zone in zones],
            candidates=[each for each in found.eligible if each.identity.zone not in zones],
        )

    def collect(
        self, signed: Signed | None, names: Iterable[str], past: Iterable[Stack] = ()
    ) -> dict[str, bytes]:
        """Returns those of the keys that can be had. Nodes are asked only for what this user cannot open."""
        records, request, keys, wanted = self._records, self._request, dict[str, bytes](), tuple(names)
        stacks = (request.stack, *past)
        secrets = {unwrap(stack.secret, records.credentials.key) for stack in stacks}
        for box, secret in product((box for stack in stacks for box in stack.key_boxes), secrets):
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

    def hand_over(self, group: Group, keys: Mapping[str, bytes]) -> None:
        """For keys that no new request is going to carry."""
        audience = Audience(self._request.stack.name, self._request.home, group.constraints)
        if not (readers := self.readers(group).alive):
            wanted = " and ".join(map(str, group.constraints))
            raise FogorchError(
                f"no live node meets {wanted} in a zone that has {group.name}, so none may be given its keys"
            )
        zone = readers[0].identity.zone
        sealed = {
            each.identity.name: seal_keys(keys, each.key) for each in readers if each.identity.zone == zone
        }
        if not self._records.connection.call(calls.UPLOAD_KEYS, KeyUpload(audience, zone, sealed)).copies:
            raise StoreError(f"none of {', '.join(sealed)} could store the stack's keys")

    def _assigned(self) -> ZoneAssignment:
        """If the home does not tell, no other zone counts as having a slot."""
        if not self._assignment:
            request, found = self._request, tuple[Signed, ...]()
            wanted = Wanted((assignment_key(request.stack.name, request.home),), request.home)
            with suppress(FogorchError):
                found = () if request.deleted else self._records.connection.call(calls.FIND, wanted).records
            self._assignment = assignment_in(found, request, self._records.trust)
        return self._assignment


def assignment_in(records: Iterable[Signed], request: Request, trust: Trust) -> ZoneAssignment:
    """Returns the newest that the stack's home has signed, or else an empty one."""
    empty = ZoneAssignment(request.stack.name, request.home)
    own = (each for each in records if each.is_a(ZoneAssignment))
    own = (each for each in own if wire.decode(ZoneAssignment, each.payload).key == empty.key)
    found = [trust.verify(ZoneAssignment, signed) for signed in own]
    for entry in found:
        entry.record.check_author(entry.author, trust)
    return max(found, key=lambda entry: entry.order).record if found else empty
