"""Whom a group's keys may be sealed for. A node only proposes them: certificates and signed labels decide."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fogorch.blobs.keys import PublicKey
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bindings import Binding, Stage
from fogorch.records.blobs import Audience
from fogorch.records.members import NodeLabels, NodeRecord, with_labels
from fogorch.records.node_view import check_facts, facts_of
from fogorch.records.users import Account
from fogorch.records.zones import ZoneRecord
from fogorch.rpc.messages import News
from fogorch.security.identity import Identity, Role, from_point
from fogorch.security.signing import R, Trust, Verified
from fogorch.spec.names import owner_of
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group


class Reader(NamedTuple):
    identity: Identity
    key: PublicKey
    runtime: str
    is_alive: bool


@dataclass(frozen=True, slots=True)
class Readers:
    """The `eligible` nodes may run the group, and the `others` may not. The `users` may change the stack.

    The `candidates` meet its constraints too, but in zones that have not been given it.
    """

    eligible: list[Reader]
    others: list[Reader]
    users: list[PublicKey]
    candidates: list[Reader] = field(default_factory=list)

    @property
    def alive(self) -> list[Reader]:
        return [reader for reader in self.eligible if reader.is_alive]

    @property
    def signers(self) -> list[Reader]:
        return [reader for reader in (*self.others, *self.candidates) if reader.identity.signer]


def zones_given(group: Group, assignment: ZoneAssignment, bindings: Iterable[Binding]) -> set[str]:
    """Returns the home, and the zones that have a slot of the group or its data, or that stand by for it."""
    slots = (slot for slot in assignment.slots if slot.group == group.name)
    bound = (each for each in bindings if each.claim in group.claims and each.stage is not Stage.RELEASED)
    return {
        assignment.zone,
        *(zone for slot in slots for zone in (slot.zone, slot.former)),
        *(binding.zone for binding in bound),
        *(assignment.followers if group.everywhere else ()),
        assignment.standby if group.outlives_zone else "",
    } - {""}


def readers_in(found: News, audience: Audience, trust: Trust) -> Readers:
    def verified(kind: type[R]) -> list[Verified[R]]:
        entries = [trust.verify(kind, signed) for signed in found.records if signed.is_a(kind)]
        for entry in entries:
            entry.record.check_author(entry.author, trust)  # type: ignore[attr-defined]
        return entries

    labels, absent = [entry.record for entry in verified(NodeLabels)], {r.node for r in found.rumors}
    nodes = [(e.author, e.signed, e.record, e.author.name not in absent) for e in verified(NodeRecord)]
    for entry in verified(ZoneRecord):  # Of a zone that is silent, only its gateway's certificate is known.
        record = NodeRecord(entry.author.name, entry.record.contacts[0].address, Resources(), "", "", "")
        nodes.append((entry.author, entry.signed, record, False))
    readers, seen = Readers([], [], []), set()
    for author, signed, record, is_alive in nodes:
        if author.key not in seen:
            seen.add(author.key)
            refusal = check_facts(facts_of(record, with_labels(author, *labels)), audience.constraints)
            side = readers.others if refusal else readers.eligible
            side.append(Reader(author, trust.key_of(signed), record.runtime, is_alive))
    accounts = (entry.record for entry in verified(Account))
    readers.users.extend(from_point(a.public_key) for a in accounts if may_change(a, audience.stack))
    return readers


def may_change(account: Account, stack: str) -> bool:
    return account.role is Role.ADMIN or (account.role, account.name) == (Role.PROVIDER, owner_of(stack))
