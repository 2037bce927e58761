"""Updates while nodes and zones are away. The simulator's checks hold each story to its pace."""

from contextlib import closing

import pytest

from fogorch.client import NotRunningError
from fogorch.records.rollouts import Turn
from fogorch.rpc import calls
from fogorch.spec.ranking import rank
from fogorch.spec.stack import OnFailure
from sim.stacks import group_of_one
from tests.support.updates import fail_on, images, on, serve, settle_cleanly, web
from tests.support.zones import Zones


@pytest.fixture
def fleet():
    """Its stacks are at home in zone a."""
    with closing(Zones("a1 a2 b1 b2 b3")) as fleet:
        yield fleet


def cut_off_in_mid_update(zone, node, group):
    zone.deploy("shop", group)
    zone.run_for(0.3)
    zone.cut_off(node)


@pytest.mark.parametrize("node", "abcde")
@pytest.mark.parametrize("everywhere", [False, True])
def test_an_update_stands_though_one_node_is_cut_off_and_cannot_pull(zone, node, everywhere):
    serve(zone, web(replicas=5, everywhere=everywhere))
    zone.machines[node].engine.unpullable.add("app:2")
    cut_off_in_mid_update(zone, node, web("app:2", replicas=5, everywhere=everywhere))
    zone.run_for(900 if node == "a" else 120)
    zone.heal()
    zone.machines[node].engine.unpullable.clear()
    settle_cleanly(zone)
    assert (images(zone), zone.events("rolled-back")) == (["app:2"] * 5, [])


def test_an_update_stands_though_it_fails_on_a_node_while_that_is_cut_off(zone):
    serve(zone, web(everywhere=True))
    fail_on(zone, "e", "app:2")
    zone.machines["e"].engine.pull_delay_s = (5, 5)
    cut_off_in_mid_update(zone, "e", web("app:2", everywhere=True))
    zone.run_for(120)
    zone.heal()
    settle_cleanly(zone)
    assert images(zone) == ["app:2"] * 4 + ["app:1"]


def test_a_node_that_has_taken_over_all_replicas_alone_does_not_replace_them_on_its_return(zone):
    serve(zone, web(replicas=5))
    cut_off_in_mid_update(zone, "e", web("app:2", replicas=5, delay_s=600))
    zone.run_for(900)
    assert zone.nodes_of("web").count("e") == 5
    outdated = images(zone).count("app:1")
    zone.heal()
    zone.run_for(120)
    assert (outdated, images(zone).count("app:1")) == (2, 2)
    assert zone.nodes_of("web").count("e") < 4
    zone.run_for(1300)
    assert images(zone) == ["app:2"] * 5


@pytest.mark.parametrize("node", "abcde")
def test_a_paused_update_stays_paused_when_a_node_returns(zone, node):
    serve(zone, web(everywhere=True))
    zone.machines[node].engine.behaviour = None  # The new version works there alone.
    cut_off_in_mid_update(zone, node, web("sickens:1", everywhere=True, on_failure=OnFailure.PAUSE))
    zone.run_for(60)
    zone.heal()
    settle_cleanly(zone)
    assert images(zone).count("app:1") >= 3
    assert zone.client().status("shop").updates[0].startswith("web update paused: web/0 on")


@pytest.mark.parametrize("is_changed_again", [False, True])
def test_nodes_that_return_after_an_update_change_at_its_pace(zone, is_changed_again):
    serve(zone, web(everywhere=True))
    zone.partition("abc", "de")
    zone.deploy("shop", web("app:2", everywhere=True), via="a")
    zone.run_for(30)
    assert zone.events("rolled-out")
    if is_changed_again:  # That version has nothing to say about the first group.
        zone.deploy("shop", web("app:2", everywhere=True), group_of_one("other"), via="a")
    zone.run_for(30)
    zone.heal()
    settle_cleanly(zone)
    assert images(zone) == ["app:2"] * 5


def test_a_shop_of_two_boxes_is_updated_while_one_is_down(make_zone):
    zone = make_zone("ab")
    serve(zone, web(everywhere=True))
    zone.machines["b"].power_off()
    zone.run_for(10)
    zone.deploy("shop", web("app:2", everywhere=True), via="a")
    zone.run_for(30)
    assert zone.events("rolled-out")
    assert images(zone) == ["app:2"]


def update_while_offline(fleet, *groups):
    fleet.isolate("b")
    for group in groups:
        receipt = fleet.deploy("shop", group)
        fleet.run_for(60)
    return receipt


def test_a_zone_that_was_offline_is_updated_at_the_pace(fleet):
    serve(fleet, web(everywhere=True))
    update_while_offline(fleet, web("app:2", everywhere=True, delay_s=5))
    fleet.heal()
    settle_cleanly(fleet)
    assert images(fleet) == ["app:2"] * 5


def test_a_zone_that_loses_its_link_again_finishes_the_update_by_itself(fleet):
    serve(fleet, web(everywhere=True))
    update_while_offline(fleet, web("app:2", everywhere=True, delay_s=20))
    fleet.heal()
    while images(fleet).count("app:2") < 3:
        fleet.run_for(1)
    fleet.isolate("b")
    fleet.run_for(120)
    assert images(fleet) == ["app:2"] * 5


def test_a_late_zone_goes_back_to_its_own_last_version_and_says_so(fleet):
    serve(fleet, web(everywhere=True))
    fail_on(fleet, fleet.members("b"), "app:3")
    receipt = update_while_offline(fleet, web("app:2", everywhere=True), web("app:3", everywhere=True))
    starts, client = fleet.starts(), fleet.client()
    fleet.heal()
    with pytest.raises(NotRunningError, match=r"version 3 of shop/web has failed in zone b: web/0 on b"):
        client.wait(receipt)
    settle_cleanly(fleet)
    assert (images(fleet), fleet.starts() - starts) == (["app:3"] * 2 + ["app:1"] * 3, 2)
    home, late = client.status("shop").zones
    assert (home.version, late.version, late.health) == (3, 1, "healthy")
    assert "version 3 failed here, and was undone: web: its health check fails" in late.detail
    assert client.history("shop")[-1].outcome.startswith("web failed: web/0 on b")
    assert sum("version 3 has failed on b" in task.detail for task in client.tasks("shop")) == 2

    for node in fleet.members("b"):
        fleet.machines[node].kill_agent()
        fleet.start(node)
    fleet.run_for(60)
    assert fleet.starts() - starts == 2
    fail_on(fleet, fleet.members("b"), "")
    client.wait(fleet.deploy("shop", web("app:3", everywhere=True)))
    assert images(fleet) == ["app:3"] * 5
    assert [version.outcome[:10] for version in client.history("shop")] == ["", "", "web failed", ""]


def test_a_version_that_no_host_could_try_is_rolled_back_when_one_does(fleet):
    serve(fleet, on(web(everywhere=True), "node.zone", "b"), group_of_one("other"))
    fleet.isolate("b")
    fleet.deploy("shop", on(web("sickens:1", everywhere=True), "node.zone", "b"), group_of_one("other"))
    fleet.run_for(120)
    fleet.heal()
    settle_cleanly(fleet)
    assert images(fleet) == ["app:1"] * 3
    assert fleet.client().history("shop")[-1].outcome.startswith("web rolled back")


def test_a_home_that_has_lost_its_uplink_does_not_give_up_the_update_for_want_of_the_image():
    with closing(Zones("a1 b1 g1")) as fleet:
        serve(fleet, web(everywhere=True))
        fleet.isolate("a")
        fleet.machines["a1"].engine.unpullable.add("app:2")
        fleet.deploy("shop", web("app:2", everywhere=True))
        fleet.run_for(300)
        fleet.heal()
        fleet.machines["a1"].engine.unpullable.clear()
        settle_cleanly(fleet)
        assert images(fleet) == ["app:2"] * 3


@pytest.mark.parametrize("is_home_restarted", [False, True])
def test_an_offline_zone_is_named_and_fails_the_wait(fleet, is_home_restarted):
    serve(fleet, web(everywhere=True))
    fleet.run_for(60)
    client = fleet.client()
    left_at = client._connection.wall()
    receipt = update_while_offline(fleet, web("app:2", everywhere=True))
    for node in fleet.members("a") if is_home_restarted else ():
        fleet.machines[node].kill_agent()
        fleet.start(node)
    with pytest.raises(NotRunningError, match="2 of 5 ready, 3 unknown; no answer from zone b"):
        client.wait(receipt, timeout_s=30)
    for tasks in (client.tasks("shop"), client.tasks()):
        assert [(t.node, t.state, t.version) for t in tasks if t.zone == "b"] == [
            (node, "unknown", 1) for node in fleet.members("b")
        ]
    home, offline = client.status("shop").zones
    assert (home.version, home.health, offline.version, offline.health) == (2, "healthy", 1, "offline")
    assert left_at - 11 < offline.last_seen <= left_at
    with pytest.raises(NotRunningError, match="no answer from zone b"):
        client.wait(client.remove("shop"), timeout_s=30)


def test_an_offline_node_that_is_behind_is_named_and_fails_the_wait(zone):
    serve(zone, web(everywhere=True))
    zone.cut_off("e")
    zone.run_for(30)
    client, receipt = zone.client(), zone.deploy("shop", web("app:2", everywhere=True))
    with pytest.raises(NotRunningError, match="4 of 5 ready, 1 outdated; web/0: e is down or cut off"):
        client.wait(receipt, timeout_s=60)
    (found,) = client.status("shop").zones
    assert (found.version, found.health, found.ready, found.wanted) == (1, "degraded", 4, 5)
    client.remove_node("e")
    assert len(client.wait(receipt)) == 4


@pytest.mark.parametrize("apart_s", [1.5, 20])
def test_an_update_through_a_node_that_last_saw_the_service_starting_is_still_paced(zone, apart_s):
    zone.deploy("shop", on(web(everywhere=True), "node.name", "a", negated=True))
    zone.run_for(0.8)
    zone.partition("a", "bcde")
    zone.run_for(apart_s)
    zone.deploy("shop", on(web("app:2", everywhere=True), "node.name", "a", negated=True), via="a")
    zone.heal()
    settle_cleanly(zone)
    assert images(zone) == ["app:2"] * 4


def test_replicas_that_had_to_wait_for_a_port_change_at_the_updates_pace(make_zone):
    zone = make_zone("abc")
    zone.deploy("other", everywhere=True, port=8080)
    serve(zone, web(everywhere=True))
    zone.deploy("shop", web("app:2", everywhere=True, port=8080))
    zone.run_for(20)
    zone.client().remove("other")
    settle_cleanly(zone)
    assert images(zone) == ["app:2"] * 3


def test_a_slow_download_keeps_no_other_host_waiting(zone):
    serve(zone, web(everywhere=True))
    zone.machines["a"].engine.pull_delay_s = (600, 600)
    zone.deploy("shop", web("app:2", everywhere=True))
    zone.run_for(30)
    assert images(zone) == ["app:1"] + ["app:2"] * 4
    assert zone.client().status("shop").zones[0].detail == "web/0 on a: version 2: pulling app:2"


def test_a_node_that_cannot_pull_the_update_still_starts_its_old_version_after_a_reboot(zone):
    serve(zone, web(everywhere=True))
    zone.machines["e"].engine.unpullable.add("app:2")
    zone.deploy("shop", web("app:2", everywhere=True))
    zone.run_for(60)
    zone.machines["e"].power_off()
    zone.start("e")
    zone.run_for(30)
    assert images(zone) == ["app:2"] * 4 + ["app:1"]


def test_a_copy_that_has_passed_never_goes_back_by_itself(zone):
    serve(zone, web(everywhere=True))
    zone.client().wait(zone.deploy("shop", web("app:2", everywhere=True)))
    fail_on(zone, "e", "app:2")
    zone.machines["e"].power_off()
    zone.start("e")
    zone.run_for(60)
    assert images(zone) == ["app:2"] * 5


def test_a_turn_that_comes_late_does_nothing(zone):
    serve(zone, web(everywhere=True))
    zone.deploy("shop", web("app:2", everywhere=True, delay_s=600))
    zone.run_for(10)
    steward, *others = rank("shop", zone.machines)
    node = next(n for n in others if zone.machines[n].agent._table.tasks()[0].pending)
    turn = Turn("shop", "web", 0, node, zone.machines[node].agent._table.tasks()[0].pending.ticket)
    zone.machines[node].kill_agent()
    zone.start(node)
    zone.run_for(10)
    zone.as_node(steward, node, calls.TAKE_TURN, turn)
    zone.run_for(10)
    assert images(zone).count("app:2") == 1


def test_an_engine_that_is_down_fails_no_update(make_zone):
    zone = make_zone("a")
    serve(zone, web(replicas=1))
    zone.machines["a"].engine.pull_delay_s = (2, 2)
    zone.deploy("shop", web("app:2", replicas=1))
    zone.run_for(1)
    zone.machines["a"].engine.halt()
    zone.run_for(120)
    zone.machines["a"].engine.resume()
    settle_cleanly(zone)
    assert (images(zone), zone.events("rolled-back")) == (["app:2"], [])


def test_no_container_changes_before_the_disk_has_its_new_spec(make_zone):
    zone = make_zone("a")
    serve(zone, web(replicas=1))
    machine = zone.machines["a"]
    pull = machine.engine.pull

    async def pull_until_full(*arguments):
        await pull(*arguments)
        machine.store.is_full = True

    machine.engine.pull = pull_until_full
    zone.deploy("shop", web("app:2", replicas=1))
    zone.run_for(60)
    assert images(zone) == ["app:1"]
    machine.store.is_full = False
    settle_cleanly(zone)
    assert images(zone) == ["app:2"]


def test_a_start_first_update_goes_on_past_the_failures_that_it_allows(zone):
    serve(zone, web(replicas=2))
    zone.safety.is_fault_run = True
    zone.deploy("shop", web("crashes:1", replicas=2, starts_first=True, max_failure_ratio=0.5))
    zone.run_for(120)
    assert images(zone) == ["app:1"] * 2
    assert zone.events("rolled-back")


def test_the_history_calls_no_earlier_update_under_way(zone):
    serve(zone, web())
    for image in ("app:2", "app:3"):
        zone.deploy("shop", web(image))
    outcomes = [version.outcome for version in zone.client().history("shop")]
    assert outcomes == ["", "web was still being updated", "web being updated"]
