"""Nodes keep and pass on what a later release writes, and release 0.1.0 takes nothing that it cannot run."""

from contextlib import closing
from dataclasses import replace

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.client import InputError
from fogorch.codec import wire
from fogorch.codec.tags import TAGS
from fogorch.errors import ProtocolError
from fogorch.records.invitations import Invitation
from fogorch.records.members import Liveness, Rumor
from fogorch.records.requests import Request
from fogorch.records.taints import Effect, Taint, TaintOrder
from fogorch.rpc import calls
from fogorch.rpc.leases import LeaseAction, LeaseRequest
from fogorch.rpc.messages import News
from fogorch.security.signing import Header
from fogorch.spec.stack import Mount, MountKind, Stack
from fogorch.spec.versions import PROTOCOL
from node_agent.store import opaque
from node_agent.store.records import RECORDS
from sim.releases import NOVELTY, NewerRelease, OlderRelease, Release
from sim.stacks import group_of_one
from tests.support.zones import Zones

NEEDS_PROTOCOL = "{services: {app: {image: 'app:2', restart: unless-stopped, deploy: {mode: global}}}}"


def restart_as(world, release, *nodes):
    for node in nodes:
        world.stop_agent(node)
        world.machines[node].release = release
        world.start(node)
    world.run_for(30)


def records_of(world, node):
    return world.machines[node].agent.records


def unread(world, node):
    return sorted(opaque.stated_key(key) for key in records_of(world, node).entries if opaque.is_opaque(key))


def later(world, author, key, number=1, kind=NOVELTY, payload=b""):
    header = Header(kind, key, (number,), author.identity.key, PROTOCOL + 1)
    return world.trust.sign_payload(kind, payload, header, author)


def own_credentials(world, node):
    return world.machines[node].enrolment.credentials


def test_what_a_newer_node_writes_is_kept_and_passed_on_and_its_work_counts():
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        restart_as(fleet, NewerRelease, "n2")
        fleet.run("web", via="n1", replicas=4)
        fleet.run_for(120)
        fleet.stop_agent("s2")
        fleet.start("s2")
        assert "n2" in fleet.nodes_of("app")
        assert [str(task.state) for task in fleet.client("s1").tasks("web")] == ["running"] * 4
        assert unread(fleet, "n1") == ["novelty/fleet/n2", "novelty/zone/n2"]
        assert unread(fleet, "s1") == unread(fleet, "s2") == ["novelty/fleet/n2"]
        fleet.settle()
        assert fleet.starts() == 4


def test_an_unread_record_takes_effect_after_an_upgrade_unless_its_author_may_not_sign_it(zone, monkeypatch):
    """Here it is invitations that a later release has brought."""
    for node in "bcde":
        del records_of(zone, node)._kinds[TAGS[Invitation]]
    good, forged = Invitation("good"), Invitation("good", withdrawn=True)
    records_of(zone, "a").receive([zone.trust.sign(good, zone.user)], "")
    zone.run_for(5)
    zone.network.reset_counts()
    zone.run_for(20)
    assert (unread(zone, "e"), zone.network.calls["Compare"]) == ([good.key], 0)

    records_of(zone, "e").receive([zone.trust.sign(forged, own_credentials(zone, "d"))], "")
    zone.machines["a"].power_off()
    zone.stop_agent("e")
    zone.start("e")
    assert records_of(zone, "e").get(Invitation, good.key).record == good
    zone.run_for(40)
    assert not [key for key in zone.machines["e"].store.table(RECORDS) if opaque.is_opaque(key)]
    assert not [kind for kind in zone.event_kinds() if "damaged" in kind]


def test_nobody_can_shadow_a_record_that_way(zone):
    zone.client().wait(zone.deploy("web"))
    thief, store = own_credentials(zone, "b"), records_of(zone, "a")
    real = later(zone, zone.user, "novelty/x")
    for kind in (NOVELTY, TAGS[Request]):
        store.receive(
            [real, *(later(zone, thief, key, 99, kind) for key in ("request/web", "novelty/x"))], ""
        )
    zone.settle()
    zone.client().wait(zone.client().scale("web", {"app": 2}))
    assert real in [entry.signed for entry in records_of(zone, "e").entries.values()]


def test_a_header_must_say_what_its_record_does(zone):
    record = Invitation("one")
    header = Header.of(record, zone.user.identity.key)
    for wrong in ({"key": "request/web"}, {"version": (9,)}, {"kind": "Request"}, {"author": "another"}):
        signed = zone.trust.sign_payload(
            header.kind, wire.encode(record), replace(header, **wrong), zone.user
        )
        records_of(zone, "a").receive([signed], "")
    assert not [key for key in records_of(zone, "a").entries if "invitation" in key or "request" in key]


def test_unread_records_cannot_fill_a_disk_or_crowd_out_an_administrators(make_zone, monkeypatch):
    monkeypatch.setattr(opaque, "POOL_BYTES", 2 * opaque.AUTHOR_BYTES)
    zone, padding = make_zone("abc", checked=False), b"\x0a\x80\x80\x06" + bytes(96 * 1024)
    store = records_of(zone, "a")
    sizes = []
    for author in (*(own_credentials(zone, node) for node in "abc"), zone.user):
        store.receive([later(zone, author, f"novelty/{n}", payload=padding) for n in range(15)], "")
        sizes.append(len(unread(zone, "a")) - sum(sizes))
    assert sizes == [10, 10, 1, 15]
    with pytest.raises(ProtocolError, match="later release of fogorch; upgrade a first"):
        zone.complete(zone.call("a", calls.SUBMIT, News((later(zone, zone.user, "novelty/new"),))))


def test_an_unknown_value_spoils_no_message_and_is_mistaken_for_no_known_one(make_zone):
    zone = make_zone("ab", checked=False)
    odd = Rumor("b", 5, wire.unknown_member(Liveness, 99))
    assert wire.decode(Rumor, wire.encode(odd)) == odd
    order = TaintOrder("a", Taint("new", wire.unknown_member(Effect, 99)), 1)
    zone.as_node("b", "a", calls.PUSH, News((zone.trust.sign(order, zone.user),), (odd,)))
    zone.run_for(5)
    assert (zone.taints("a"), zone.machines["a"].agent.membership.alive) == (["new:unknown-99"], ["a", "b"])
    zone.client().wait(zone.deploy("web", replicas=2))
    assert zone.nodes_of("app") == ["b", "b"]
    asked = LeaseRequest("web", "app", 0, ("a",), wire.unknown_member(LeaseAction, 99), 1, 10.0)
    with pytest.raises(ProtocolError, match="99 is no LeaseAction"):
        zone.as_node("b", "a", calls.REQUEST_LEASE, asked)


def test_a_provider_cannot_slip_an_unknown_value_past_its_grants(zone):
    mount = Mount(wire.unknown_member(MountKind, 99), "/", "/host")
    stack = Stack("acme_web", (group_of_one("app"),)).with_services(lambda s: replace(s, mounts=(mount,)))
    with pytest.raises(ProtocolError, match="99 is no MountKind"):
        records_of(zone, "a").verify(zone.trust.sign(Request(stack, 1), zone.add_user("acme")))


@pytest.mark.parametrize("protocol", [0, 1])
def test_release_0_1_0_finds_the_signature_right_only_if_it_can_run_the_request(zone, protocol):
    signed = zone.trust.sign(Request(Stack("web"), 1, protocol=protocol), zone.user)
    message = f"fogorch/1 {zone.trust.cluster} Request ".encode() + signed.payload
    try:
        zone.user.key.public_key().verify(signed.signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        assert protocol
    else:
        assert not protocol


@pytest.mark.parametrize("is_away", [False, True])
def test_another_zone_with_an_old_node_is_named(written, is_away):
    with closing(Zones("n1 s1 s2")) as fleet:
        restart_as(fleet, OlderRelease, "s2")
        if is_away:
            fleet.isolate("s")
        with pytest.raises(InputError, match="upgrade the nodes of zone s first"):
            fleet.client("n1").deploy(written(NEEDS_PROTOCOL))
        fleet.heal()
        restart_as(fleet, Release, "s2")
        fleet.client("n1").wait(fleet.client("n1").deploy(written(NEEDS_PROTOCOL)), timeout_s=120)


def test_an_old_node_that_comes_later_takes_nothing_and_is_named(written):
    with closing(Zones("n1 n2", checked=False)) as fleet:
        fleet.client().wait(fleet.client().deploy(written(NEEDS_PROTOCOL)))
        for name in ("n3", "n4"):
            fleet.enrol(name)
            fleet.machines[name].release = OlderRelease
            fleet.start(name)
        fleet.run_for(60)
        assert fleet.nodes_of("app") == ["n1", "n2"]
        assert "shop" not in records_of(fleet, "n3").instances
        told = {event.message for event in fleet.events("node-outdated")}
        assert told == {f"{name} needs a later release of fogorch to run shop" for name in ("n3", "n4")}
        fleet.network.reset_counts()
        fleet.run_for(30)
        assert fleet.network.calls["Fetch"] == fleet.network.calls["Push"] == 0
        restart_as(fleet, Release, "n3", "n4")
        assert fleet.nodes_of("app") == ["n1", "n2", "n3", "n4"]


def test_no_message_uses_the_number_of_the_header():
    taken = {kind: wire._message_class(kind).DESCRIPTOR.fields_by_number for kind in TAGS}
    assert not [kind for kind, numbers in taken.items() if 2047 in numbers]
