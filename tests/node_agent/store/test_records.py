"""The record store's memory and its disk agree, and chosen digests cannot keep two stores apart."""

import asyncio
import hashlib
import zlib
from dataclasses import replace
from functools import reduce
from operator import xor
from types import SimpleNamespace

import pytest

from fogorch.errors import StoreError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.invitations import Invitation
from fogorch.records.revocations import EVERY_ZONE, Revocation
from fogorch.records.rollouts import Rollout
from fogorch.security.identity import Role
from fogorch.security.signing import Signed
from node_agent.store.digests import BUCKETS, HashTree, checksum, is_checksum_of
from node_agent.store.records import RECORDS


def decision(stack, epoch):
    return ZoneAssignment(stack, "default", epoch)


def held(zone, *keys):
    """What node a has under each key in memory, once that is the same as on its disk."""
    zone.run_for(1)
    machine = zone.machines["a"]
    entries = [machine.agent.records.entries.get(key) for key in keys]
    assert [machine.store.table(RECORDS).get(key) for key in keys] == [e and e.signed for e in entries]
    return [entry and entry.record for entry in entries]


@pytest.fixture
def alone(make_zone):
    return make_zone("a", checked=False)


def test_a_promise_that_loses_leaves_the_winner_on_the_disk(alone):
    records = alone.machines["a"].agent.records
    for epoch in (5, 4):
        alone.complete(records.promise([decision("x", epoch), orphan := Rollout("nowhere", 1, 1)]))
    assert held(alone, decision("x", 0).key, orphan.key) == [decision("x", 5), None]


@pytest.mark.parametrize(("is_writing", "expected"), [(False, None), (True, decision("y", 1))])
def test_a_promise_is_whole_or_void_whenever_another_record_comes(alone, is_writing, expected):
    agent = alone.machines["a"].agent

    async def story():
        if not is_writing:
            agent.routines.spawn(agent.records.promise([decision("ahead", 1)]))
        promise = agent.routines.spawn(agent.records.promise([decision("x", 1), decision("y", 1)]))
        await asyncio.sleep(0)
        agent.records.add(agent.records.sign(decision("x", 2)))
        await promise

    alone.complete(story())
    assert held(alone, decision("x", 0).key, decision("y", 0).key) == [decision("x", 2), expected]


def test_a_promise_that_a_full_disk_refuses_is_not_written_later(alone):
    machine = alone.machines["a"]
    machine.store.is_full = True
    with pytest.raises(StoreError):
        alone.complete(machine.agent.records.promise([decision("x", 1)]))
    machine.store.is_full = False
    alone.run_for(5)
    assert held(alone, decision("x", 0).key) == [None]


def test_a_promise_that_is_cancelled_after_its_write_is_taken_back(alone):
    machine = alone.machines["a"]

    async def story():
        promise = asyncio.ensure_future(machine.agent.records.promise([decision("x", 1)]))
        machine.store.on_written.append(lambda _: promise.cancel())
        await asyncio.wait([promise])

    alone.complete(story())
    assert held(alone, decision("x", 0).key) == [None]


def test_a_listener_with_a_bug_stops_neither_the_write_nor_the_others(alone):
    records, heard = alone.machines["a"].agent.records, []
    records.added.subscribe(lambda entry, _: 1 / (entry.record != decision("x", 1)))
    records.changes(ZoneAssignment).subscribe(lambda _, new: heard.append(new.record))

    async def story():
        records.add(records.sign(decision("x", 1)))

    with pytest.raises(ZeroDivisionError):
        alone.complete(story())
    assert heard == held(alone, decision("x", 0).key) == [decision("x", 1)]


@pytest.fixture
def twins(zone, monkeypatch):
    """Two records of one key and version with the same digest, as 2^32 tries would find."""

    def colliding(signed):
        full = hashlib.sha256(signed.payload).digest()
        return bytes(8) + full[8:] if signed.is_a(Invitation) else full

    monkeypatch.setattr(Signed, "hash", property(colliding))
    return [zone.trust.sign(Invitation("one", zone=name), zone.user) for name in ("north", "south")]


def test_nodes_that_hold_two_records_with_one_digest_come_to_agree(zone, twins):
    zone.partition("ab", "cde")
    for name, signed in zip("ac", twins, strict=True):
        zone.machines[name].agent.records.receive([signed], "")
    zone.run_for(2)
    zone.heal()
    zone.settle()
    winners = {machine.agent.records.entries["invitation/one"].signed for machine in zone.machines.values()}
    assert winners == {max(twins, key=lambda signed: signed.hash)}


def test_a_revocation_keeps_a_record_and_not_its_twin(twins):
    kept = Revocation("key", "by", "name", Role.ADMIN, 2, (twins[0].digest,), (EVERY_ZONE,), (twins[0].hash,))
    assert [kept.allows(signed.hash, "default") for signed in twins] == [True, False]
    assert replace(kept, hashes=()).allows(twins[0].hash, "default"), "as release 0.1.0 has stored it"


def test_records_whose_hashes_cancel_out_still_show():
    hashes = [hashlib.sha256(bytes([number])).digest() for number in range(3)]
    hashes.append(reduce(xor, map(int.from_bytes, hashes)).to_bytes(32))
    tree, empty = HashTree(), HashTree().root
    keys = (key for key in map(str, range(999)) if zlib.crc32(key.encode()) % BUCKETS == 0)
    for each in hashes:
        tree.add(SimpleNamespace(key=next(keys), hash=each))
    assert tree.root != empty
    assert len({checksum(tree.root, salt) % 2**48 for salt in range(9)}) == 9
    assert (
        is_checksum_of(tree.root, checksum(tree.root, 7)),
        is_checksum_of(empty, checksum(tree.root, 7)),
    ) == (True, False)
