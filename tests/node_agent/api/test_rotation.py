"""The authority's key is replaced with nothing restarted, and the old key then makes nobody a member."""

from contextlib import closing, suppress
from dataclasses import replace

import pytest

from fogorch.client import DeniedError, FogorchError, InputError, UnreachableError
from fogorch.records.backups import Backup
from fogorch.records.requests import Request
from fogorch.records.revocations import Revocation
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Renewal
from fogorch.security.identity import Identity, Role, new_key, to_der
from fogorch.security.rotation import AuthorityKey, Rotation, holder_in
from fogorch.security.signing import Trust
from fogorch.spec.stack import Stack
from node_agent.api.join_endpoint import ISSUED
from sim.hardware import SimClock
from sim.releases import OlderRelease
from sim.stacks import compose_of, group_of_one
from sim.world import SimConnection
from tests.support.zones import Zones

PHRASE = "a long passphrase"


def rotations(world):
    """For each machine, how many keys lie between its stored certificate and the first key."""
    return {name: len(machine.enrolment.credentials.links) for name, machine in world.machines.items()}


def has_dropped(world, node):
    return world.machines[node].enrolment.credentials.root is not None


def rotate_fully(world, via=""):
    world.client(via).rotate_authority()
    report = world.client(via).rotate_authority(finish=True)
    world.run_for(5)
    return report


def mint(world, identity, key=None):
    """As a thief with the first key."""
    return world.authority.issue(identity, key or new_key(), SimClock.calendar_offset_s + world.now)


def hand(world, node, signed):
    """As a stolen neighbour could. Returns whether the node took it."""
    agent = world.machines[node].agent
    world.complete(agent.peers.call(node, calls.PUSH, News((signed,))))
    return signed in [entry.signed for entry in agent.records.entries.values()]


def plant(world, author, node="a"):
    home = world.machines[node].identity.zone
    request = Request(Stack("loot", (group_of_one("miner"),)), 1, home=home)
    return hand(world, node, world.trust.sign(request, author))


def rival_rotation(world, sponsor, counter=99):
    authority = replace(world.authority, key=new_key())
    keys = (AuthorityKey.succeeding(world.authority, authority.key, sponsor),)
    rotation = Rotation(keys, counter, True, (holder_in(to_der(sponsor.certificate)),))
    return world.trust.sign_rotation(rotation, authority, sponsor.identity.name)


def newest_keys(world):
    return {to_der(m.agent.keyring.trust.newest_root) for m in world.machines.values() if m.agent}


@pytest.mark.parametrize("returns_after_finish", [False, True])
def test_the_key_is_replaced_while_a_node_is_offline_and_nothing_restarts(zone, returns_after_finish):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.cut_off("e")
    zone.run_for(60)
    began = zone.client().rotate_authority()
    assert (began.not_renewed, began.signers, began.admins) == (("e",), ("a",), ("admin",))
    if returns_after_finish:
        assert zone.client().rotate_authority(finish=True).not_renewed == ("e",)
        zone.run_for(5)
        assert has_dropped(zone, "b")
    zone.heal()
    zone.run_for(30)
    assert rotations(zone) == dict.fromkeys("abcde", 1)
    ended = zone.client().rotate_authority(finish=True)
    zone.settle()
    assert (ended.key, ended.is_finished, ended.not_renewed, zone.starts()) == (began.key, True, (), 5)
    assert all(has_dropped(zone, node) for node in "abcde")
    assert zone.machines["a"].enrolment.authority.key.public_key() != zone.authority.key.public_key()
    assert not zone.events("renewal-failed")


def test_from_the_start_of_a_rotation_the_old_key_signs_nothing_that_is_accepted(zone):
    viewer = zone.add_user("vera", "viewer")
    zone.client().rotate_authority()
    thieves = [
        mint(zone, Identity(Role.ADMIN, "admin")),
        mint(zone, Identity(Role.ADMIN, "vera"), viewer.key),
        mint(
            zone,
            replace(zone.machines["b"].identity, signer=True),
            zone.machines["b"].enrolment.credentials.key,
        ),
    ]
    for thief in thieves:
        assert not plant(zone, thief)
        with pytest.raises(DeniedError, match="a key that has been replaced"):
            zone.complete(
                zone.call("c", calls.CERTIFY, zone.trust.sign(Renewal(), zone.user), thief.identity)
            )
        with pytest.raises(DeniedError, match="a key that has been replaced"):
            zone.complete(zone.call("a", calls.RENEW, zone.trust.sign(Renewal(), thief)))
    assert len(zone.client(user=viewer).nodes()) == 5


def test_all_that_was_signed_before_stays_valid_even_for_a_node_that_joins_afterwards(zone, written):
    client, old_token = zone.client(), zone.client().token()
    former = zone.add_user("former", "admin")
    database = written("{services: {db: {image: 'db:1', volumes: ['data:/data']}}, volumes: {data: {}}}")
    zone.client(user=former).wait(zone.client(user=former).deploy(database))
    zone.client(user=former).label("b", {"vault": "yes"})
    client.revoke_user("former")
    client.wait(zone.deploy("web"))
    client.wait(client.scale("web", {"app": 2}))
    before = set(zone.machines["c"].agent.records.entries)
    rotate_fully(zone)
    zone.join("f", old_token)
    zone.join("g", client.token())
    for node in "abcde":
        zone.stop_agent(node)
        zone.start(node)
    zone.settle()
    assert before <= zone.machines["f"].agent.records.entries.keys()
    assert (zone.starts(), rotations(zone)["g"], len(client.history("web"))) == (3, 1, 2)
    assert not plant(zone, former)
    assert not [kind for kind in zone.event_kinds() if "damaged" in kind]


def test_what_a_thief_gave_to_a_node_that_had_not_heard_is_dropped_when_it_hears(make_zone):
    zone = make_zone(checked=False)
    zone.cut_off("e")
    zone.run_for(60)
    rotate_fully(zone)
    thief = mint(zone, Identity(Role.ADMIN, "admin"))
    zone.trust.tolerated = {holder_in(to_der(thief.certificate))}  # So that the checks can read its request.
    assert plant(zone, thief, node="e")
    lockout = Revocation(zone.user.identity.key, thief.identity.key, "admin", Role.ADMIN)
    hand(zone, "e", zone.trust.sign(lockout, thief))
    zone.heal()
    zone.run_for(60)
    assert (zone.running("loot"), len(zone.client("e").nodes())) == ([], 5)
    assert len({machine.agent.records.digest for machine in zone.machines.values()}) == 1


def test_a_key_without_an_account_must_be_decided_on(make_zone):
    zone = make_zone(checked=False)
    plant(zone, mint(zone, Identity(Role.ADMIN, "ghost")))
    zone.run_for(10)
    assert zone.running("loot")
    with pytest.raises(FogorchError, match="vouched for the key of the admin ghost"):
        zone.client().rotate_authority()
    assert zone.client().rotate_authority(dry_run=True, keep=["ghost"]).key == zone.trust.cluster
    zone.client().rotate_authority(drop=["ghost"])
    zone.run_for(30)
    assert zone.running("loot") == []


def test_a_thiefs_own_rotation_is_refused_by_every_node_that_has_heard_of_the_real_one(zone):
    zone.client().rotate_authority()
    keys, forged = newest_keys(zone), rival_rotation(zone, mint(zone, Identity(Role.ADMIN, "admin")))
    real = zone.trust.rotation.record
    thief = mint(zone, Identity(Role.ADMIN, "thief"))
    widened = replace(real, counter=99, holders=(*real.holders, holder_in(to_der(thief.certificate))))
    for signed in (forged, zone.trust.sign(widened, thief), zone.trust.sign(widened, zone.user)):
        hand(zone, "b", signed)
    zone.run_for(10)
    assert (newest_keys(zone), plant(zone, thief, node="b")) == (keys, False)


def test_a_node_that_a_thief_has_reached_first_is_named(make_zone):
    zone = make_zone(checked=False)
    zone.cut_off("e")
    zone.run_for(60)
    zone.client().rotate_authority()
    hand(zone, "e", rival_rotation(zone, mint(zone, Identity(Role.ADMIN, "x"))))
    zone.heal()
    zone.run_for(60)
    assert zone.client("a").rotate_authority(finish=True).not_renewed == ("e",)
    assert [rotations(zone)[node] for node in "abcd"] == [1] * 4


def test_two_administrators_who_begin_on_two_sides_of_a_partition_end_with_one_key(zone):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.client().promote("e")
    other = zone.add_user("other", "admin")
    zone.run_for(30)
    zone.partition("abc", "de")
    zone.run_for(60)
    clients = [zone.client("a"), zone.client("e", user=other)]
    for client in clients:
        client._records.trust = Trust(zone.authority.certificate)
        client.rotate_authority()
    assert len(newest_keys(zone)) == 2
    zone.heal()
    zone.run_for(90)
    assert len(newest_keys(zone)) == 1
    assert [client.rotate_authority(finish=True).not_renewed for client in clients] == [(), ()]
    assert zone.starts() == 5


def test_every_signer_gets_the_new_key_but_one_that_was_removed(zone, written):
    """The removed one's certificate lives on in the binding of its data."""
    for node in "bc":
        zone.client().promote(node)
    zone.run_for(30)
    on_c = "deploy: {placement: {constraints: [node.hostname == c]}}"
    text = (
        f"{{services: {{db: {{image: 'db:1', volumes: ['data:/data'], {on_c}}}}}, volumes: {{data: {{}}}}}}"
    )
    zone.client().wait(zone.client().deploy(written(text)))
    zone.machines["b"].power_off()
    zone.machines["c"].power_off()
    zone.run_for(60)
    zone.client().remove_node("c", force=True)
    assert rotate_fully(zone).signers == ("a", "b")
    assert zone.trust.lists(zone.machines["c"].identity.certificate)
    assert zone.machines["c"].identity.key not in zone.trust.rotation.record.sealed_keys
    zone.machines["a"].power_off()
    zone.start("b")
    zone.run_for(90)
    assert zone.trust.is_newest(zone.machines["b"].enrolment.authority)
    zone.join("f", zone.client().token(), "b")
    assert rotations(zone)["f"] == 1


def test_a_node_that_was_off_through_two_rotations_renews(zone):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.machines["e"].kill_agent()
    zone.run_for(60)
    rotate_fully(zone)
    second = zone.machines["a"].enrolment.authority
    rotate_fully(zone)
    zone.start("e")
    zone.run_for(30)
    zone.settle()
    assert (rotations(zone), zone.starts()) == (dict.fromkeys("abcde", 2), 5)
    assert not plant(zone, second.issue(Identity(Role.ADMIN, "admin"), new_key(), SimClock.calendar_offset_s))


def test_a_zone_that_was_away_keeps_running_and_is_counted_when_it_returns():
    """No signer remembers having admitted its nodes, so only its gateway is known."""
    with closing(Zones("n1 n2 s1 s2 s3")) as fleet:
        assert not fleet.machines["n1"].store.table(ISSUED)
        fleet.run("web", via="s1", replicas=3)
        fleet.isolate("s")
        fleet.run_for(60)
        assert rotate_fully(fleet, "n1").uncounted == ("s",)
        fleet.heal()
        fleet.run_for(600)
        assert sorted(rotations(fleet).values()) == [0, 0, 1, 1, 1]
        assert not plant(fleet, mint(fleet, Identity(Role.ADMIN, "admin")), node="s2")
        fleet.stop_agent("s2")
        fleet.start("s2")
        report = fleet.client("n1").rotate_authority(finish=True)
        fleet.run_for(610)
        assert (report.uncounted, {*rotations(fleet).values()}) == ((), {1})
        fleet.settle()
        assert (fleet.starts(), fleet.events("node-lost")) == (3, [])


@pytest.mark.parametrize("step", range(5, 28, 2))
def test_a_rotation_that_is_cut_short_anywhere_is_finished_by_running_it_again(make_zone, monkeypatch, step):
    """The client dies once its call has been made, and every agent crashes a moment later."""
    zone, call, made = make_zone("abc", seed=step), SimConnection.call, []
    zone.client().wait(zone.deploy("web", everywhere=True))

    def dying(connection, *question):
        made.append(call(connection, *question))
        if len(made) == step:
            raise UnreachableError("killed")
        return made[-1]

    with monkeypatch.context() as patch, suppress(UnreachableError):
        patch.setattr(SimConnection, "call", dying)
        rotate_fully(zone)
    zone.run_for(zone.rng.uniform(0, 0.05))
    for machine in zone.machines.values():
        machine.kill_agent()
    zone.start()
    zone.run_for(10)
    report = rotate_fully(zone)
    zone.settle()
    assert (report.not_renewed, len(newest_keys(zone)), zone.starts()) == ((), 1, 3)


def test_backups_from_before_and_after_restore(zone, tmp_path):
    client = zone.client()
    former = zone.client(user=zone.add_user("former", "admin"))
    former.wait(former.deploy(compose_of("web", group_of_one("app"))))
    client.back_up(tmp_path / "before", PHRASE)
    client.wait(client.scale("web", {"app": 2}))
    client.revoke_user("former")
    zone.add_user("former", "admin")  # Now only the backup knows the first key of that name.
    rotate_fully(zone)
    client.back_up(tmp_path / "after", PHRASE)
    for name, is_newest in (("before", False), ("after", True)):
        assert client.restore(tmp_path / name, PHRASE).stacks == ("web",)
        assert zone.trust.is_newest(Backup.read(tmp_path / name, PHRASE).authority) is is_newest


def test_it_is_refused_while_a_node_could_not_follow_and_to_others_than_administrators(zone):
    with pytest.raises(InputError, match="no rotation has begun"):
        zone.client().rotate_authority(finish=True)
    with pytest.raises(DeniedError):
        zone.client(user=zone.add_user("acme")).rotate_authority()
    zone.stop_agent("d")
    zone.machines["d"].release = OlderRelease
    zone.start("d")
    zone.run_for(5)
    with pytest.raises(InputError, match="upgrade d first"):
        zone.client().rotate_authority()


def echo(process):
    process.write(b"still here")
    return next(iter(process)).data


def test_a_session_that_a_thief_has_open_ends(zone):
    zone.client().wait(zone.deploy("web"))
    thief = zone.client(user=mint(zone, Identity(Role.ADMIN, "ghost")))
    own, stolen = (client.execute("web", "app", ["cat"], stdin=True) for client in (zone.client(), thief))
    zone.client().rotate_authority()
    assert echo(own) == b"still here"
    with pytest.raises(UnreachableError):
        echo(stolen)
