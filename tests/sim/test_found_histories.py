"""Histories that the checks have found."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.spec.ranking import rank
from fogorch.spec.stack import Constraint, OnFailure, OnLoss
from sim.stacks import group_of_one
from tests.support.updates import serve, web
from tests.support.zones import Zones


def settle_cleanly(zone):
    zone.safety.is_fault_run = True
    zone.run_for(60)
    zone.settle()


def on(group, key, value, negated=False):
    return replace(group, constraints=(Constraint(key, value, negated),))


def test_an_update_stands_though_one_node_is_cut_off_and_cannot_pull(zone):
    serve(zone, web(replicas=5))
    node = zone.nodes_of("web")[-1]
    zone.machines[node].engine.unpullable.add("app:2")
    zone.deploy("shop", web("app:2", replicas=5))
    zone.run_for(0.3)
    zone.cut_off(node)
    zone.run_for(200)
    zone.heal()
    zone.machines[node].engine.unpullable.clear()
    settle_cleanly(zone)


def test_nodes_that_return_after_an_update_change_at_its_pace(zone):
    serve(zone, web(everywhere=True))
    zone.partition("abc", "de")
    zone.deploy("shop", web("app:2", everywhere=True), via="a")
    zone.run_for(60)
    zone.heal()
    settle_cleanly(zone)


def test_a_paused_update_stays_paused_when_a_node_returns(zone):
    serve(zone, web(everywhere=True))
    node = rank("shop", zone.machines)[-1]
    zone.machines[node].engine.behaviour = None  # The new version works there alone.
    zone.deploy("shop", web("sickens:1", everywhere=True, on_failure=OnFailure.PAUSE))
    zone.run_for(0.3)
    zone.cut_off(node)
    zone.run_for(60)
    zone.heal()
    settle_cleanly(zone)


def test_a_zone_that_was_offline_goes_back_from_a_bad_version():
    with closing(Zones("a1 b1")) as fleet:
        serve(fleet, on(web(everywhere=True), "node.zone", "b"), group_of_one("other"))
        fleet.isolate("b")
        fleet.deploy("shop", on(web("sickens:1", everywhere=True), "node.zone", "b"), group_of_one("other"))
        fleet.run_for(120)
        fleet.heal()
        settle_cleanly(fleet)


@pytest.mark.parametrize("apart_s", [1.5, 20])
def test_an_update_through_a_node_that_last_saw_the_service_starting_is_still_paced(zone, apart_s):
    zone.deploy("shop", on(web(everywhere=True), "node.name", "a", negated=True))
    zone.run_for(0.8)
    zone.partition("a", "bcde")
    zone.run_for(apart_s)
    zone.deploy("shop", on(web("app:2", everywhere=True), "node.name", "a", negated=True), via="a")
    zone.heal()
    settle_cleanly(zone)


def test_replicas_that_had_to_wait_for_a_port_change_at_the_updates_pace(make_zone):
    zone = make_zone("abc")
    zone.deploy("other", everywhere=True, port=8080)
    serve(zone, web(everywhere=True))
    zone.deploy("shop", web("app:2", everywhere=True, port=8080))
    zone.run_for(20)
    zone.client().remove("other")
    settle_cleanly(zone)


def test_the_whole_delay_passes_between_batches(make_zone):
    zone = make_zone("abc")
    serve(zone, web(replicas=6))
    zone.deploy("shop", web("app:2", replicas=6, delay_s=4))
    settle_cleanly(zone)


def test_a_node_that_has_lost_its_state_deletes_its_data_when_told(zone):
    zone.client().wait(zone.deploy("db", on(group_of_one("app", has_data=True), "node.name", "c")))
    zone.machines["e"].power_off()
    zone.machines["c"].kill_agent()
    zone.machines["c"].store.damage({})
    zone.run_for(10)
    zone.start("c")
    zone.run_for(30)
    zone.client().remove("db", volumes=True)
    settle_cleanly(zone)


def test_a_bad_version_that_gives_its_port_to_another_group_harms_only_the_first_node(make_zone):
    zone = make_zone("abc")
    serve(zone, web(port=8080, everywhere=True))
    zone.deploy("shop", web("sickens:1", everywhere=True), group_of_one("proxy", port=8080, everywhere=True))
    zone.run_for(120)
    assert sorted(launch.service.image for launch in zone.launches("web")) == ["app:1", "app:1", "sickens:1"]


def test_a_new_steward_keeps_the_delay(zone):
    steward = rank("shop", zone.machines)[0]
    serve(zone, on(web(replicas=3), "node.name", steward, negated=True))
    zone.deploy("shop", on(web("app:2", replicas=3, delay_s=30), "node.name", steward, negated=True))
    zone.run_for(10)
    zone.machines[steward].power_off()
    zone.run_for(15)
    assert sorted(launch.service.image for launch in zone.launches("web")) == ["app:1", "app:1", "app:2"]
    zone.run_for(80)
    assert {launch.service.image for launch in zone.launches("web")} == {"app:2"}


def test_a_fenced_copy_that_cannot_run_makes_way_though_its_successor_is_bad(make_zone):
    zone, fenced = make_zone("abc"), {"on_loss": OnLoss.FENCE}
    serve(zone, replace(web(replicas=1), **fenced))
    (old,) = zone.nodes_of("web")
    zone.machines[old].power_off()
    bad = replace(web("sickens:1", replicas=1, on_failure=OnFailure.PAUSE), **fenced)
    zone.deploy("shop", bad, via=zone.other_than(old)[0])
    zone.run_for(60)
    zone.start(old)
    settle_cleanly(zone)
    assert len([task for task in zone.client().tasks("shop") if task.node]) == 1
