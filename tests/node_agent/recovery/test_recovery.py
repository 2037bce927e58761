"""A node whose state is damaged keeps its containers and its data, and breaks no promise."""

from dataclasses import replace

import pytest

from fogorch.errors import BusyError
from fogorch.rpc import calls
from fogorch.rpc.messages import Renewal
from fogorch.spec.stack import Constraint
from node_agent.blobs.store import BLOBS
from node_agent.leases.holder import TOKEN_VARIABLE
from node_agent.store.records import RECORDS
from node_agent.store.tables import LOSSES
from node_agent.task_table.table import LOCAL_TASKS
from sim.faults.runs import run_faults
from sim.stacks import MIB, compose_of, group_of_one

SHOP = (
    group_of_one("web", replicas=5),
    group_of_one("db", has_data=True),
    group_of_one("log", everywhere=True),
)


def lose(zone, node, left=None):
    zone.machines[node].kill_agent()
    zone.machines[node].store.damage(left or {})
    zone.start(node)


def without(machine, table):
    return machine.store.copy() | {table: {}}


def processes(zone):
    return {(n, key): c.pid for n, m in zone.machines.items() for key, c in m.engine.containers.items()}


def token(zone):
    (launch,) = zone.launches("app")
    return int(launch.service.environment[TOKEN_VARIABLE])


@pytest.mark.parametrize("lost", ["everything", "tasks", "records", "the latest"])
def test_each_node_that_loses_its_state_keeps_the_same_containers(make_zone, lost):
    zone = make_zone("abc")
    zone.client().wait(zone.deploy("shop", *SHOP))
    older = {name: machine.store.copy() for name, machine in zone.machines.items()}
    zone.client().wait(zone.deploy("shop", group_of_one("web", replicas=4, image="app:2"), *SHOP[1:]))
    zone.client().wait(zone.deploy("valve", is_fenced=True))
    before, starts = processes(zone), zone.starts()
    for name, machine in zone.machines.items():
        left = {
            "tasks": without(machine, LOCAL_TASKS),
            "records": without(machine, RECORDS),
            "the latest": older[name],
        }
        lose(zone, name, left.get(lost))
        zone.run_for(15)
        zone.settle()
        assert not machine.store.table(LOSSES)
    assert (processes(zone), zone.starts()) == (before, starts)
    assert sorted(event.node for event in zone.events("recovered"))[-1] == "c"
    assert "its disk is damaged" in zone.events("state-damaged")[-1].message


def test_a_node_that_reaches_nobody_keeps_its_containers_through_restarts_and_then_obeys(zone):
    zone.client().wait(zone.deploy("shop", has_data=True))
    zone.client().wait(zone.deploy("gone", everywhere=True))
    node = zone.host_of("shop")
    before = dict(zone.machines[node].engine.containers)
    zone.cut_off(node)
    zone.client(zone.other_than(node)[0]).remove("gone")
    lose(zone, node)
    zone.run_for(150)
    zone.machines[node].kill_agent()
    zone.start(node)
    zone.run_for(5)
    assert zone.machines[node].engine.containers == before
    zone.heal()
    zone.settle()
    assert zone.machines[node].engine.containers == {k: c for k, c in before.items() if k.stack == "shop"}


def test_after_a_power_cut_with_no_peer_in_reach_it_starts_the_tasks_that_it_can_still_read(zone):
    zone.client().wait(zone.deploy("shop", has_data=True))
    machine = zone.machines[zone.host_of("shop")]
    zone.cut_off(machine.name)
    machine.power_off()
    lose(zone, machine.name, machine.store.copy())
    zone.run_for(3)
    assert zone.host_of("shop") == machine.name


def test_an_older_copy_does_not_start_work_whose_data_has_moved_since(zone):
    zone.client().wait(zone.deploy("shop", has_data=True))
    old = zone.host_of("shop")
    older, new = zone.machines[old].store.copy(), zone.other_than(old)[0]
    zone.client().wait(zone.client().move("shop", "app", to=new, allow_empty=True))
    zone.cut_off(old)
    lose(zone, old, older)
    zone.run_for(30)
    zone.heal()
    zone.settle()
    assert (zone.host_of("shop"), zone.starts()) == (new, 2)


def test_a_container_that_the_state_does_not_know_gives_away_a_restored_folder(zone):
    older = zone.machines["b"].store.copy()
    zone.client().wait(zone.deploy("shop", everywhere=True))
    before = processes(zone)
    zone.machines["b"].kill_agent()
    zone.machines["b"].store.damage(older)
    zone.machines["b"].store.table(LOSSES).clear()
    zone.start("b")
    zone.settle()
    assert processes(zone) == before
    assert "does not know the container shop/app/0" in zone.events("state-damaged")[0].message


def test_a_record_with_a_wrong_signature_is_fetched_again(make_zone):
    zone = make_zone("abc", checked=False)
    zone.client().wait(zone.deploy("shop", everywhere=True))
    before, records = processes(zone), zone.machines["b"].store.table(RECORDS)
    zone.machines["b"].kill_agent()
    records["request/shop"] = replace(records["request/shop"], payload=b"rot")
    zone.start("b")
    zone.run_for(3)
    zone.settle()
    assert processes(zone) == before


def test_a_node_that_is_its_whole_cluster_keeps_its_containers_until_they_are_deployed_again(make_zone):
    zone = make_zone("a")
    zone.client().wait(zone.deploy("shop", replicas=2))
    before = processes(zone)
    lose(zone, "a")
    zone.run_for(130)
    assert "no request names shop/app/0, shop/app/1" in zone.events("recovered")[0].message
    zone.client().wait(zone.deploy("shop", replicas=2))
    assert processes(zone) == before
    zone.client().wait(zone.client().remove("shop"))
    assert not processes(zone)


def test_a_binder_that_has_forgotten_its_offer_makes_no_second_one(zone):
    zone.client().cordon("b")
    zone.cut_off("e")
    zone.run_for(10)
    zone.client().wait(zone.deploy("shop", has_data=True, via="b"))
    host, left = zone.host_of("shop"), zone.machines["b"].store.copy()
    left[RECORDS] = {key: signed for key, signed in left[RECORDS].items() if key[:4] in ("card", "requ")}
    zone.machines["b"].kill_agent()
    zone.heal()
    zone.partition("be", "acd")
    lose(zone, "b", left)
    zone.run_for(60)
    assert not zone.machines["b"].agent.records.instances.bindings.get("shop")
    zone.heal()
    zone.settle()
    assert (zone.host_of("shop"), zone.starts()) == (host, 1)


def test_an_old_purge_mark_deletes_no_newer_data_and_a_later_purge_still_works(make_zone):
    zone = make_zone("abc", checked=False)
    client, machine = zone.client(), zone.machines["b"]
    for node in "ac":
        client.cordon(node)
    client.wait(zone.deploy("shop", has_data=True))
    older = machine.store.copy()
    client.wait(client.remove("shop", volumes=True))
    client.wait(zone.deploy("shop", has_data=True))
    lose(zone, "b", older)
    zone.run_for(10)
    assert (machine.engine.volumes, zone.starts()) == ({"shop_app"}, 2)
    client.wait(client.remove("shop", volumes=True))
    zone.run_for(3)
    assert not machine.engine.volumes


@pytest.mark.parametrize("lost", ["everything", "blobs"])
def test_lost_blobs_are_fetched_before_they_are_needed(zone, written, lost):
    text = "services: {web: {image: app:1, secrets: [key]}}\nsecrets: {key: {file: ./key.txt}}"
    zone.client().wait(zone.client().deploy(written(text, files={"key.txt": "secret"})))
    machine = zone.machines[zone.host_of("shop")]
    lose(zone, machine.name, without(machine, BLOBS) if lost == "blobs" else None)
    zone.run_for(3)
    zone.cut_off(machine.name)
    machine.power_off()
    zone.start(machine.name)
    zone.run_for(1)
    assert machine.name in zone.nodes_of("web")


def test_a_signer_that_may_have_forgotten_a_revocation_renews_no_key(zone):
    zone.partition("a", "bcde")
    lose(zone, "a")
    zone.run_for(30)
    with pytest.raises(BusyError):
        zone.loop.run(zone.call("a", calls.RENEW, zone.trust.sign(Renewal(), zone.user)))


@pytest.fixture
def fenced(make_zone):
    """The holder's lease rests on itself and on `witness` alone."""
    zone = make_zone("abc")
    zone.client().wait(zone.deploy("valve", is_fenced=True))
    holder = zone.host_of("valve")
    witness, third = zone.other_than(holder)
    zone.partition([holder], [third])
    zone.run_for(15)
    return zone, holder, witness, third


def test_a_voter_that_has_lost_its_lease_grants_helps_nobody_to_an_old_token(fenced):
    zone, holder, witness, _ = fenced
    zone.machines[holder].engine.exit(next(iter(zone.machines[holder].engine.containers)), 1)
    zone.run_for(5)
    assert (zone.host_of("valve"), token(zone)) == (holder, 2)
    zone.cut_off(holder)
    lose(zone, witness)
    zone.run_for(40)
    assert not zone.running("valve")
    zone.heal()
    zone.settle()
    assert (token(zone) > 2, zone.events("tokens-forgotten")) == (True, [])


def test_a_voter_that_has_lost_its_lease_grants_sits_out_one_lease(fenced):
    zone, holder, witness, third = fenced
    zone.client(witness).move("valve", "app", to=third)
    zone.cut_off(holder)
    lose(zone, witness)
    zone.heal()
    zone.partition([holder], [third])
    zone.run_for(25)
    assert zone.host_of("valve") == third


def test_a_holder_that_has_forgotten_its_token_does_not_use_it_again(make_zone):
    zone = make_zone("abc")
    zone.client().wait(zone.deploy("valve", is_fenced=True))
    machine = zone.machines[zone.host_of("valve")]
    machine.power_off()
    lose(zone, machine.name)
    zone.run_for(5)
    assert (zone.host_of("valve"), token(zone) > 1) == (machine.name, True)


def test_voters_that_have_all_forgotten_say_that_tokens_may_repeat(make_zone):
    zone = make_zone("abc", checked=False)
    zone.client().wait(
        zone.client().deploy(compose_of("valve", group_of_one("app", is_fenced=True)), voters=["b"])
    )
    lose(zone, "b")
    zone.run_for(25)
    assert len(zone.running("valve")) == 1
    assert "valve/app/0" in zone.events("tokens-forgotten")[0].message


@pytest.mark.parametrize(("seed", "fence"), [(2, False), (0, True), (1, True), (2, True)])
def test_a_zone_stays_safe_and_recovers_though_a_node_keeps_losing_its_state(seed, fence):
    assert run_faults(seed, fence=fence, amnesia=True).faults > 0


def test_containers_that_match_two_specs_are_restored_within_the_nodes_capacity(make_zone):
    zone = make_zone("abc", memory_mib=1024)
    zone.partition("a", "bc")
    for memory_mib in (64, 600):
        group = replace(
            group_of_one("app", memory_mib=memory_mib), constraints=(Constraint("node.name", "a"),)
        )
        for stack in ("one", "two"):
            zone.deploy(stack, group, via="a")
        zone.run_for(30)
    before, records = processes(zone), zone.machines["a"].store.copy()[RECORDS]
    lose(zone, "a", {RECORDS: {key: signed for key, signed in records.items() if key != "tasks/a"}})
    zone.heal()
    zone.run_for(60)
    held = zone.machines["a"].store.table(LOCAL_TASKS).values()
    assert sorted(h.group.services[0].reservations.memory_bytes // MIB for h in held) == [64, 600]
    assert processes(zone) == before


@pytest.mark.parametrize("needs", [{"memory_mib": 600}, {"port": 8080}])
@pytest.mark.parametrize("outdated", ["early", "shop"])
def test_a_container_of_a_forgotten_version_takes_no_room_from_one_that_is_current(
    make_zone, needs, outdated
):
    def on_c(**shape):
        return replace(group_of_one("app", **shape), constraints=(Constraint("node.name", "c"),))

    zone = make_zone("abc", memory_mib=1024)
    zone.client().wait(zone.deploy(outdated, on_c(memory_mib=64)))
    zone.client().wait(zone.deploy("other", on_c(**needs)))
    current = {place: pid for place, pid in processes(zone).items() if place[1].stack == "other"}
    zone.machines["c"].kill_agent()
    zone.machines["c"].store.damage({})
    zone.client().remove(outdated)
    for number in range(2, 14):
        zone.deploy(outdated, on_c(image=f"app:{number}", **needs))
    zone.start("c")
    zone.run_for(60)
    assert processes(zone) == current
    assert [event.stack for event in zone.events("not-recovered")] == [outdated]

    zone.client().remove("other")
    zone.settle()
    assert [launch.service.image for launch in zone.launches("app")] == ["app:13"]


def test_a_global_service_does_not_start_empty_where_both_state_and_volume_are_lost(make_zone):
    zone = make_zone("abc")
    zone.client().wait(zone.deploy("shop", group_of_one("log", everywhere=True, has_data=True)))
    zone.run_for(5)
    machine = zone.machines["c"]
    machine.kill_agent()
    machine.engine.containers.clear()
    machine.engine.volumes.clear()
    machine.store.damage({})
    zone.start("c")
    zone.run_for(60)
    (task,) = (task for task in zone.client().tasks("shop") if task.node == "c")
    assert "is missing on c" in task.detail
    assert not machine.engine.volumes
