"""A host that is broken or slow keeps no other waiting, and says nothing about a version."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.spec.stack import OnFailure
from node_agent.runtime.interface import ContainerKey, Ending
from sim.stacks import group_of_one
from tests.support.updates import fail_on, images, on, serve, web
from tests.support.zones import Zones

BREAKS = {
    "its engine dies": lambda engine: engine.halt(),
    "it is stopped by hand": lambda engine: engine.exit(
        ContainerKey("shop", "web", 0), 143, ending=Ending.STOPPED
    ),
}


def slow_pulls(zone, nodes, seconds):
    for node in nodes:
        zone.machines[node].engine.pull_delay_s = (seconds, seconds)


@pytest.mark.parametrize("how", BREAKS)
def test_another_canary_follows_one_that_is_broken(make_zone, how):
    zone = make_zone("abcde", checked=False)
    serve(zone, web(everywhere=True))
    slow_pulls(zone, "abde", 20)
    zone.deploy("shop", web("app:2", everywhere=True))
    while "app:2" not in images(zone):
        zone.run_for(0.1)
    zone.run_for(0.2)
    BREAKS[how](zone.machines["c"].engine)
    zone.run_for(60)
    assert images(zone) == ["app:2"] * 4


@pytest.mark.parametrize("how", BREAKS)
def test_a_broken_host_does_not_stall_a_rollback(make_zone, how):
    zone = make_zone("abcd", checked=False)
    serve(zone, web(everywhere=True))
    slow_pulls(zone, "d", 300)
    slow_pulls(zone, "c", 30)
    fail_on(zone, "c", "app:2")
    zone.deploy("shop", web("app:2", everywhere=True))
    zone.run_for(5)
    BREAKS[how](zone.machines["d"].engine)
    zone.run_for(120)
    assert images(zone) == ["app:1"] * 3


def test_a_disk_that_fills_up_before_its_turn_stalls_no_other(zone):
    serve(zone, web(everywhere=True))
    zone.deploy("shop", web("app:2", everywhere=True, delay_s=20))
    zone.run_for(10)
    zone.machines[zone.nodes_of("web")[images(zone).index("app:1")]].store.is_full = True
    zone.run_for(120)
    assert images(zone).count("app:2") == 4


def test_a_data_replica_whose_engine_is_down_keeps_no_other_waiting(make_zone):
    zone = make_zone("abc", checked=False)
    serve(zone, group_of_one("web", replicas=3, has_data=True))
    zone.machines[zone.nodes_of("web")[2]].engine.halt()
    zone.run_for(60)
    zone.deploy("shop", group_of_one("web", replicas=3, has_data=True, image="app:2"))
    zone.run_for(60)
    assert images(zone) == ["app:2"] * 2


def test_a_slow_host_does_not_make_a_rollback_skip_the_versions_that_worked(make_zone):
    zone = make_zone("abc")
    serve(zone, web(everywhere=True))
    slow_pulls(zone, "c", 3000)
    for image in ("app:2", "app:3", "sickens:1"):
        zone.deploy("shop", web(image, everywhere=True))
        zone.run_for(150)
    assert images(zone) == ["app:3", "app:3", "app:1"]


def test_a_slow_host_does_not_let_a_late_zone_roll_the_fleet_back():
    with closing(Zones("a1 a2 a3 b1")) as fleet:
        serve(fleet, web(everywhere=True))
        slow_pulls(fleet, ["a3"], 3000)
        fail_on(fleet, ["b1"], "app:2")
        fleet.isolate("b")
        fleet.deploy("shop", web("app:2", everywhere=True))
        fleet.run_for(300)
        fleet.heal()
        fleet.run_for(120)
        assert images(fleet) == ["app:2", "app:2", "app:1", "app:1"]


def test_nothing_is_rolled_back_while_the_node_that_took_over_is_still_pulling(make_zone):
    zone = make_zone("ab")
    serve(zone, web(replicas=1))
    zone.machines[host := zone.host_of("shop")].engine.unpullable.add("app:2")
    slow_pulls(zone, zone.other_than(host), 60)
    zone.deploy("shop", web("app:2", replicas=1))
    zone.run_for(200)
    assert (images(zone), zone.events("rolled-back")) == (["app:2"], [])


def test_a_home_that_has_lost_its_uplink_does_not_blame_the_image():
    with closing(Zones("a1 b1 b2 b3")) as fleet:
        serve(fleet, web(everywhere=True))
        fleet.machines["a1"].engine.unpullable.add("app:2")
        slow_pulls(fleet, fleet.members("b"), 10)
        fleet.deploy("shop", web("app:2", everywhere=True))
        fleet.run_for(2)
        fleet.isolate("a")
        fleet.run_for(200)
        fleet.heal()
        fleet.machines["a1"].engine.unpullable.clear()
        fleet.run_for(200)
        assert images(fleet) == ["app:2"] * 4


def test_a_host_that_has_lost_its_data_does_not_roll_the_others_back(make_zone):
    zone = make_zone("abc")
    serve(zone, group_of_one("web", everywhere=True, has_data=True))
    zone.machines["a"].kill_agent()
    zone.complete(zone.machines["a"].engine.remove(ContainerKey("shop", "web", 0)))
    zone.machines["a"].engine.volumes.clear()
    zone.start("a")
    zone.deploy("shop", group_of_one("web", everywhere=True, has_data=True, image="app:2"))
    zone.run_for(300)
    assert (images(zone), zone.events("rolled-back")) == (["app:2"] * 2, [])


def test_hosts_on_which_a_port_comes_free_later_still_change_at_the_pace(make_zone):
    zone, other = make_zone("abcd"), group_of_one("other", replicas=3, port=8080)
    serve(zone, web(everywhere=True), other)
    zone.deploy("shop", web("app:2", everywhere=True, port=8080, delay_s=20), other)
    zone.run_for(200)
    zone.deploy("shop", web("app:2", everywhere=True, port=8080, delay_s=20), replace(other, replicas=0))
    zone.run_for(10)
    assert images(zone).count("app:2") == 2
    zone.run_for(60)
    assert images(zone) == ["app:2"] * 4


def test_a_pause_does_not_keep_a_host_in_a_version_that_it_could_never_start(make_zone):
    zone = make_zone("abc", checked=False)
    serve(zone, on(web(everywhere=True), "node.name", "c", negated=True))
    zone.machines["c"].engine.unpullable.add("app:1")
    zone.deploy("shop", web(everywhere=True))
    zone.run_for(60)
    slow_pulls(zone, "c", 30)
    fail_on(zone, "ab", "app:2")
    zone.deploy("shop", web("app:2", everywhere=True, on_failure=OnFailure.PAUSE))
    zone.run_for(200)
    assert (zone.nodes_of("web"), len(zone.events("paused"))) == (["a", "b", "c"], 1)
