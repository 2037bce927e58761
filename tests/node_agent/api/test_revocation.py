"""Revoking a user, and removing a node."""

from contextlib import closing

import pytest

from controller.estimator.rounds import Policy
from fogorch.client import DeniedError, FogorchError, InputError, RevokedError
from fogorch.learning.calls import LIST_RELEASES
from fogorch.records.requests import Request
from fogorch.records.revocations import Revocation
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from fogorch.security.identity import ANY_CONTROLLER, Role
from fogorch.spec.stack import Stack
from sim.stacks import compose_of, group_of_one
from tests.support.zones import Zones


def web(name, **shape):
    return compose_of(name, group_of_one("app", **shape))


def names(zone):
    return [node.name for node in zone.client().nodes()]


def record_stores(zone, *nodes):
    return {zone.machines[node].agent.records.digest for node in nodes}


def test_a_revoked_user_is_refused_in_every_zone_and_its_stacks_run_on_and_heal():
    with closing(Zones("n1 n2 n3 s1 s2")) as fleet:
        key = fleet.add_user("acme")
        fleet.client("n2", user=key).deploy(web("acme", replicas=2))
        assert fleet.client().revoke_user("acme") == ()
        for node in fleet.machines:
            with pytest.raises(RevokedError, match="the provider acme has been revoked"):
                fleet.client(node, user=key).tasks()
        fleet.machines[fleet.running("acme")[0][1]].power_off()
        fleet.run_for(30)
        assert fleet.running_slots("acme") == [0, 1]
        assert [user.is_revoked for user in fleet.client().users()] == [True, False]


def test_a_revoked_key_gets_nothing_in_through_a_stolen_node_and_its_tokens_end(zone):
    key = zone.add_user("mallory", "admin")
    token = zone.client(user=key).token()
    zone.client(user=key).deploy(web("shop"))
    zone.client().revoke_user("mallory")
    removal = zone.trust.sign(Request(Stack("shop"), 9, deleted=True), key)
    pardon = Revocation(key.identity.key, key.identity.key, "mallory", Role.ADMIN, 99, (removal.digest,))
    zone.as_node("e", "a", calls.PUSH, News((zone.trust.sign(pardon, key), removal)))
    zone.run_for(10)
    assert len(zone.running("shop")) == 1
    with pytest.raises(DeniedError, match="withdrawn"):
        zone.join("f", token)
    with pytest.raises(InputError, match="your own key"):
        zone.client().revoke_user("admin")


def test_what_a_user_slipped_in_behind_a_partition_is_undone_when_it_heals(make_zone):
    zone = make_zone(checked=False)
    key = zone.add_user("acme")
    acme = zone.client("e", user=key)
    acme.wait(acme.deploy(web("acme")))
    zone.partition("abc", "de")
    zone.run_for(30)
    zone.client("a").revoke_user("acme")
    acme.deploy(web("acme", image="miner"))
    acme.deploy(web("acme-miner", everywhere=True))
    acme.deploy(web("acme-store", has_data=True))
    zone.run_for(30)
    assert len(zone.running("acme-miner")) == 2
    zone.heal()
    zone.run_for(60)
    assert [launch.service.image for launch in zone.launches("app")] == ["app:1"]
    assert len(record_stores(zone, *"abcde")) == 1
    for node in "de":
        zone.stop_agent(node)
        zone.start(node)
    zone.client("e").wait(zone.deploy("acme-miner", via="e"))


def test_a_taint_that_a_revoked_user_slipped_in_is_lifted(zone):
    mallory = zone.client("e", user=zone.add_user("mallory", "admin"))
    zone.partition("abcd", "e")
    zone.client("a").revoke_user("mallory")
    mallory.drain("e")
    zone.heal()
    zone.run_for(30)
    assert zone.taints("e") == []


def test_revoking_through_a_node_that_is_cut_off_warns_and_loses_no_stack(zone):
    acme = zone.client("a", user=zone.add_user("acme"))
    zone.partition("abcd", "e")
    zone.run_for(30)
    acme.wait(acme.deploy(web("acme", has_data=True)))
    (warning,) = zone.client("e").revoke_user("acme")
    zone.heal()
    zone.run_for(30)
    assert (warning.startswith("most of zone default"), len(zone.running("acme"))) == (True, 1)


def test_a_revoked_administrator_cannot_retaliate_through_another_user(zone):
    mallory, other = zone.add_user("mallory", "admin"), zone.client(user=zone.add_user("eve", "admin"))
    zone.client().revoke_user("mallory")
    revenge = Revocation(zone.user.identity.key, mallory.identity.key, "admin", Role.ADMIN)
    with pytest.raises(RevokedError):
        other._records.submit([zone.trust.sign(revenge, mallory)])


def test_a_zone_that_was_away_keeps_the_users_stacks_and_shuts_it_out_when_back():
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        key = fleet.add_user("acme")
        fleet.run_for(15)
        fleet.isolate("s")
        fleet.client("s1", user=key).deploy(web("acme"))
        (warning,) = fleet.client("n1").revoke_user("acme")
        assert "zone s does not answer" in warning
        fleet.heal()
        fleet.run_for(60)
        with pytest.raises(RevokedError):
            fleet.client("s2", user=key).tasks()
        assert fleet.client("n1").revoke_user("acme") == ()
        fleet.run_for(30)
        assert fleet.zones_of("acme") == "s"


def test_a_revoked_users_name_can_have_a_new_key_which_takes_over_its_stacks(zone):
    zone.client(user=zone.add_user("acme")).deploy(web("acme"))
    zone.client().revoke_user("acme")
    again = zone.client(user=zone.add_user("acme"))
    again.wait(again.scale("acme", {"app": 2}))
    assert [version.author for version in again.history("acme")] == ["acme", "acme"]


def test_a_controller_hears_of_a_revocation(zone):
    zone.add_controller("cloud", Policy(3600, 60))
    key = zone.add_user("mallory", "admin")
    controller = zone.controllers[0].record
    zone.client().revoke_user("mallory")
    zone.run_for(10)
    with pytest.raises(RevokedError):
        zone.client(user=key)._connection.call_at(
            controller.address, ANY_CONTROLLER, LIST_RELEASES, Nothing(), 5
        )
    zone.client().remove_node("cloud")
    zone.run_for(5)
    assert "has no controller" in zone.client().estimator().trouble


def test_a_removed_node_ends_its_work_which_runs_elsewhere_and_its_name_is_free(zone):
    zone.client().wait(zone.deploy("web", replicas=5))
    with pytest.raises(FogorchError, match="drain e --wait"):
        zone.client().remove_node("e")
    with pytest.raises(FogorchError, match="the only signer"):
        zone.client().remove_node("a")
    zone.client().cordon("e")
    zone.client().remove_node("e", force=True)
    zone.run_for(20)
    assert (names(zone), zone.running_slots("web")) == (list("abcd"), [0, 1, 2, 3, 4])
    assert "has been removed" in str(zone.loop.run(zone.machines["e"].agent.failure()))
    with pytest.raises(RevokedError):
        zone.as_node("e", "a", calls.READ_TASKS, Nothing())

    zone.machines["e"].power_off()
    zone.join("e", zone.client().token())
    zone.settle()
    assert (names(zone), zone.taints("e"), len(record_stores(zone, *"abcde"))) == (list("abcde"), [], 1)


def test_a_node_that_was_removed_while_off_learns_of_it_and_stops_its_containers(zone):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.machines["e"].power_off()
    zone.run_for(30)
    zone.client().remove_node("e")
    zone.machines["d"].power_off()
    zone.start()
    zone.run_for(30)
    assert [node for _, node in zone.running("web")] == names(zone) == list("abcd")


def test_a_refusal_without_proof_does_not_make_a_node_give_up(zone):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.machines["e"].agent.router.revoked = {m.identity.key for m in zone.machines.values()}
    zone.run_for(60)
    assert len(zone.running("web")) == 5


def test_a_node_that_joined_and_never_published_a_record_can_be_removed(zone):
    token = zone.client().token()
    zone.partition(["f"], "abcde")
    zone.join("f", token)
    zone.client().remove_node("f")
    zone.heal()
    zone.run_for(30)
    assert (names(zone), zone.machines["f"].agent.is_removed) == (list("abcde"), True)


def test_zones_stay_in_touch_when_their_gateways_are_removed():
    with closing(Zones("n1 n2 n3 s1 s2 s3")) as fleet:
        gateways = [name for name, m in fleet.machines.items() if m.agent.membership.is_gateway]
        for gateway in gateways:
            fleet.client().remove_node(gateway, force=True)
        fleet.run_for(60)
        left = fleet.other_than(*gateways)
        assert [[node.name for node in fleet.client(via).nodes()] for via in left] == [left] * 4


def test_removing_a_node_says_what_depends_on_it(zone):
    zone.client().cordon("a")
    zone.client().wait(zone.deploy("db", via="e", has_data=True))
    zone.deploy("lock", is_fenced=True)
    host = zone.host_of("db")
    zone.client().drain(host, timeout_s=60)
    with pytest.raises(FogorchError, match=f"{host} holds data of db"):
        zone.client().remove_node(host)
    assert [warning.split(" until")[0] for warning in zone.client().remove_node("e", force=True)] == [
        "new data of db takes `fogorch move --force`",
        "a voter of lock is missing",
    ]


def test_a_removal_can_be_finished_later_and_a_zone_goes_with_its_last_node():
    with closing(Zones("n1 n2 n3 s1")) as fleet:
        fleet.isolate("s")
        assert len(fleet.client("n1").remove_node("n3")) == 1
        fleet.heal()
        fleet.run_for(60)
        assert fleet.client("n1").remove_node("n3") == ()
        fleet.client("n1").remove_node("s1")
        fleet.machines["s1"].power_off()
        fleet.run_for(60)
        silent = []
        fleet.client("n2").nodes(on_silence=silent.extend)
        assert silent == []
