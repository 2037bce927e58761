"""Stories about work that must stay with its data."""

from dataclasses import replace

import pytest

from fogorch.client import FogorchError
from fogorch.rpc import calls
from fogorch.spec.stack import Constraint
from node_agent.runtime.interface import ContainerKey
from node_agent.scheduler.planners.stateful import StatefulPlanner
from sim.stacks import compose_of, group_of_one


@pytest.fixture
def home(zone):
    zone.deploy("db", has_data=True)
    zone.settle()
    return zone.host_of("db")


def copy_volume(zone, node):
    zone.machines[node].engine.volumes.add("db_app")
    zone.machines[node].engine.resume()
    zone.run_for(1)


def test_work_with_data_waits_out_an_outage_and_keeps_its_container(zone, home):
    zone.cut_off(home)
    zone.run_for(600)
    (task,) = zone.client().tasks("db")
    assert (task.state, task.detail) == ("unknown", f"{home} is down or cut off")
    zone.heal()
    zone.settle()
    assert (zone.host_of("db"), zone.starts()) == (home, 1)


def test_a_service_finds_its_data_after_an_update_a_rename_and_a_removal(zone, home):
    zone.deploy(
        "filler", replace(group_of_one("app", memory_mib=3000), constraints=(Constraint("node.name", home),))
    )
    zone.deploy("db", has_data=True, image="app:2")
    zone.settle()
    assert zone.host_of("db") == home
    zone.client().remove("db")
    zone.settle()
    assert "db_app" in zone.machines[home].engine.volumes

    old = group_of_one("app", has_data=True)
    zone.deploy("db", replace(old, name="renamed", services=(replace(old.services[0], name="renamed"),)))
    zone.settle()
    assert zone.host_of("db") == home


def test_a_service_waits_for_room_beside_its_data_rather_than_start_empty(zone, home):
    zone.client().remove("db")
    zone.deploy(
        "filler", replace(group_of_one("app", memory_mib=4000), constraints=(Constraint("node.name", home),))
    )
    zone.settle()
    zone.deploy("db", has_data=True, memory_mib=500)
    zone.run_for(60)
    assert zone.waiting("db") == [f"its data is on {home}, a node short of memory"]
    zone.client().remove("filler")
    zone.run_for(5)
    assert zone.host_of("db") == home


def test_a_bound_volume_that_is_missing_is_an_error_until_the_user_accepts_that(zone, home):
    zone.client().remove("db")
    zone.settle()
    zone.machines[home].engine.volumes.clear()
    zone.deploy("db", has_data=True)
    zone.run_for(30)
    assert (zone.running("db"), zone.machines[home].engine.volumes) == ([], set())
    assert f"volume db_app is missing on {home}" in zone.client().tasks("db")[0].detail

    zone.client().move("db", "app", to=home, allow_empty=True)
    zone.run_for(5)
    assert zone.host_of("db") == home


def test_both_sides_of_a_partition_start_it_only_once(zone):
    zone.deploy("db", has_data=True, replicas=0)
    zone.settle()
    zone.partition("ab", "cde")
    zone.run_for(10)
    zone.client("c", forgetful=True).scale("db", {"app": 1})
    zone.client("a", forgetful=True).scale("db", {"app": 1})
    zone.run_for(60)
    assert zone.host_of("db") in "ab"
    assert (
        zone.client("c").tasks("db")[0].detail.startswith("a, which chooses the node for its data, is down")
    )


def test_a_move_needs_the_volume_on_the_new_node(zone, home):
    target = zone.other_than(home)[0]
    with pytest.raises(FogorchError, match=f"{target} is a node without volume db_app.*--allow-empty"):
        zone.client().move("db", "app", to=target)
    copy_volume(zone, target)
    client = zone.client()
    with pytest.raises(FogorchError, match=r"older copy of volume db_app.*stop the service"):
        client.move("db", "app")
    assert [task.node for task in client.wait(client.move("db", "app", use_existing=True))] == [target]
    assert "db_app" in zone.machines[home].engine.volumes


def test_data_can_be_moved_while_it_is_scaled_down(zone, home):
    target, client = zone.other_than(home)[0], zone.client()
    client.wait(client.scale("db", {"app": 0}))
    copy_volume(zone, target)
    client.move("db", "app", to=target)
    client.wait(client.scale("db", {"app": 1}))
    assert zone.host_of("db") == target


def test_a_move_waits_for_the_old_node_to_stop_it(zone, home):
    target = zone.other_than(home)[0]
    submit = zone.call

    def cut_off_at_the_last_moment(node, call, *rest):
        if call is calls.SUBMIT:
            zone.cut_off(home)
        return submit(node, call, *rest)

    zone.call = cut_off_at_the_last_moment
    zone.client(target).move("db", "app", to=target, allow_empty=True)
    zone.run_for(60)
    assert zone.host_of("db") == home
    assert zone.waiting("db") == [f"it moves once {home} has stopped it"]
    zone.heal()
    zone.settle()
    assert zone.host_of("db") == target


def test_only_force_takes_it_from_a_dead_node_which_then_lets_go(make_zone):
    zone = make_zone(checked=False)
    zone.deploy("db", has_data=True)
    zone.settle()
    home = zone.host_of("db")
    zone.machines[home].power_off()
    zone.run_for(10)
    with pytest.raises(FogorchError, match=f"{home} does not answer.*--force"):
        zone.client().move("db", "app", allow_empty=True)
    zone.client().move("db", "app", allow_empty=True, force=True)
    zone.settle()
    new_home = zone.host_of("db")
    zone.start(home)
    zone.settle()
    assert zone.host_of("db") == new_home != home


def test_force_places_new_data_without_a_binder_that_is_gone(zone):
    zone.deploy("db", has_data=True, replicas=0, via="a")
    zone.machines["a"].power_off()
    zone.client().scale("db", {"app": 1})
    zone.run_for(10)
    assert zone.running("db") == []
    zone.client().move("db", "app", force=True)
    zone.settle()
    assert zone.running_slots("db") == [0]


@pytest.mark.parametrize("stop", [lambda user: user.scale("db", {"app": 0}), lambda user: user.remove("db")])
def test_a_service_is_not_reported_stopped_while_its_node_is_cut_off(zone, home, stop):
    zone.cut_off(home)
    zone.run_for(10)
    receipt = stop(zone.client())
    with pytest.raises(FogorchError, match=f"{home} is down or cut off"):
        zone.client().wait(receipt, timeout_s=30)
    zone.heal()
    assert zone.client(zone.other_than(home)[0]).wait(receipt) == ()
    assert zone.running("db") == []


def test_rm_with_volumes_also_frees_a_binding_that_its_author_had_not_heard_of(zone):
    for name in zone.machines:
        zone.client().cordon(name)
    zone.deploy("db", has_data=True, via="a")
    zone.run_for(5)
    zone.partition("ab", "cde")
    zone.client("a").uncordon("b")
    zone.run_for(30)
    assert zone.host_of("db") == "b"
    zone.client("c").remove("db", volumes=True)
    zone.heal()
    zone.settle()
    assert not zone.machines["b"].engine.volumes

    zone.client().cordon("b")
    zone.client().uncordon("d")
    zone.deploy("db", has_data=True)
    zone.run_for(30)
    assert zone.host_of("db") == "d"


def test_rm_with_volumes_also_frees_data_that_was_moved_unseen(zone, home):
    stray, target, *_ = zone.other_than(home)
    zone.partition([stray], zone.other_than(stray))
    zone.client(home).move("db", "app", to=target, allow_empty=True)
    zone.run_for(20)
    zone.client(stray).remove("db", volumes=True)
    zone.heal()
    zone.settle()
    (task,) = zone.client().wait(zone.deploy("db", has_data=True))
    assert task.attempt == 1


def test_a_node_that_is_behind_cannot_make_a_user_undo_their_own_rm_with_volumes(zone, home):
    stray = zone.other_than(home)[0]
    zone.partition([stray], zone.other_than(stray))
    zone.client(stray).remove("db", volumes=True)
    for act in (zone.client(home).preview, zone.client(home).deploy):
        with pytest.raises(FogorchError, match=f"{home} does not have your version 2 of db.*`rm --volumes`"):
            act(compose_of("db", group_of_one("app", has_data=True)))
    zone.client(home).wait(zone.client(home).remove("db", volumes=True))
    assert not zone.machines[home].engine.volumes


def outrank_the_other_side(zone, user, db=None):
    """Makes three versions that leave the database as it is, and heals the partition."""
    for replicas in (0, 1, 0):
        db = db or group_of_one("app", has_data=True)
        user.deploy(compose_of("db", db, group_of_one("other", replicas=replicas)))
    zone.heal()


def test_an_rm_with_volumes_that_loses_leaves_the_data_that_it_never_reached(zone, home):
    stray = zone.other_than(home)[0]
    zone.partition([stray], zone.other_than(stray))
    zone.client(stray).remove("db", volumes=True)
    outrank_the_other_side(zone, zone.client(home, forgetful=True))
    zone.settle()
    assert zone.host_of("db") == home
    assert zone.machines[home].engine.starts[ContainerKey("db", "app", 0)] == 1


def test_a_plain_rm_does_not_pick_up_a_deletion_that_its_author_has_outranked(zone, home):
    stray = zone.other_than(home)[0]
    zone.partition([stray], zone.other_than(stray))
    zone.client(stray, forgetful=True).remove("db", volumes=True)
    for replicas in (0, 1):
        zone.client(home).scale("db", {"app": replicas})
    with pytest.raises(FogorchError, match="differ by an `rm --volumes`"):
        zone.client(stray).remove("db")
    zone.heal()
    zone.settle()
    assert zone.machines[home].engine.volumes == {"db_app"}


def test_data_that_a_losing_rm_did_delete_is_missed_and_not_made_anew(zone, home):
    zone.partition([home], zone.other_than(home))
    zone.client(home).remove("db", volumes=True)
    zone.run_for(10)
    outrank_the_other_side(zone, zone.client(zone.other_than(home)[0], forgetful=True))
    zone.run_for(30)
    (task,) = zone.client().tasks("db")
    assert f"volume db_app is missing on {home}" in task.detail
    zone.client().move("db", "app", to=home, allow_empty=True)
    zone.settle()
    assert zone.host_of("db") == home


def test_no_replica_starts_while_a_losing_rm_is_still_deleting(zone):
    db = replace(group_of_one("app", has_data=True, replicas=2), constraints=(Constraint("node.name", "a"),))
    zone.client().wait(zone.deploy("db", db))
    engine, seen = zone.machines["a"].engine, []
    remove_data = engine.remove_data

    async def remove_slowly(*arguments, **options):
        await zone.loop.sleep(20)
        seen.append(zone.running("db"))
        await remove_data(*arguments, **options)

    engine.remove_data = remove_slowly
    zone.partition(["a"], zone.other_than("a"))
    zone.client("a").remove("db", volumes=True)
    outrank_the_other_side(zone, zone.client("b", forgetful=True), db)
    zone.run_for(60)
    assert seen == [[]]


def test_a_slot_that_was_declined_after_a_losing_rm_waits_for_a_user_and_finds_its_data(zone, home):
    for name in zone.machines:
        zone.client().cordon(name)
    zone.run_for(5)
    stray, third, *_ = zone.other_than(home)
    zone.partition([stray], zone.other_than(stray))
    zone.client(stray).remove("db", volumes=True)
    zone.deploy("db", has_data=True, via=stray)
    agent = zone.machines[stray].agent
    instance = agent.records.instances["db"]
    planner = StatefulPlanner(instance, instance.stack.groups[0], agent.membership)
    zone.loop.run(agent.records.promise(planner.offers([0], stray, agent.zone)))
    zone.run_for(10)
    outrank_the_other_side(zone, zone.client(home, forgetful=True))
    zone.run_for(30)
    (reason,) = zone.waiting("db")
    assert "`rm --volumes` lost to another change" in reason
    preview = zone.client().preview(compose_of("db", group_of_one("app", has_data=True)))
    assert [placement.summary for placement in preview.placements] == [f"would wait: {reason}"]

    for name in zone.machines:
        zone.client().uncordon(name)
    zone.run_for(5)
    with pytest.raises(FogorchError, match="a move copies no data"):
        zone.client().move("db", "app", to=third, force=True)
    zone.client().move("db", "app", force=True)
    zone.settle()
    assert zone.host_of("db") == home
