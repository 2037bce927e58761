"""A node whose link keeps failing is left alone until it is steady, and leaves the others alone too."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.spec.ranking import rank
from fogorch.spec.stack import Constraint
from node_agent.settings import LAN
from sim.stacks import group_of_one
from tests.support.zones import Zones

STEWARD, *_, LAST = rank("web", "abcde")
ALL = list(range(10))


def flap(zone, nodes, times, down_s=30, up_s=30):
    for _ in range(times):
        zone.partition(nodes, zone.other_than(*nodes))
        zone.run_for(down_s)
        zone.heal()
        zone.run_for(up_s)


def slots_without(zone, *nodes):
    return [replica for replica, node in zone.running("web") if node not in nodes]


@pytest.fixture
def serving(zone):
    zone.deploy("web", replicas=10)
    zone.settle()
    return zone


@pytest.mark.parametrize("node", [STEWARD, LAST])
@pytest.mark.parametrize(("down_s", "up_s"), [(30, 30), (8, 60)])
def test_after_its_second_cut_a_node_causes_no_more_starts(serving, node, down_s, up_s):
    flap(serving, node, 2, down_s, up_s)
    starts = serving.starts()
    assert starts - len(ALL) < 10
    assert (slots_without(serving, node), serving.taints(node)) == (ALL, ["flapping:avoid"])
    flap(serving, node, 6, down_s, up_s)
    assert (serving.starts(), serving.running_slots("web")) == (starts, ALL)


def test_a_flapping_node_gets_only_work_that_needs_it_until_it_is_steady(serving):
    flap(serving, "c", 2)
    serving.deploy("more", replicas=10)
    serving.deploy("own", replace(group_of_one("till"), constraints=(Constraint("node.name", "c"),)))
    serving.deploy("all", group_of_one("log", everywhere=True))
    serving.settle()
    assert [sorted({*serving.nodes_of(name)}) for name in ("app", "till", "log")] == [
        [*"abde"],
        ["c"],
        [*"abcde"],
    ]
    serving.run_for(2 * LAN.absence_s)
    assert serving.taints("c") == []


def test_a_flapping_steward_that_is_in_touch_replaces_a_lost_node_as_fast_as_ever(serving):
    flap(serving, STEWARD, 3)
    serving.machines[LAST].power_off()
    serving.run_for(4.5)
    assert serving.running_slots("web") == ALL


def test_a_flapping_node_takes_over_in_the_end_if_the_others_are_really_gone(serving):
    flap(serving, "c", 3)
    for node in "abde":
        serving.machines[node].power_off()
    serving.run_for(50)
    assert serving.running("web") == []
    serving.run_for(200)
    assert serving.running_slots("web") == ALL


def test_in_a_zone_of_two_both_nodes_keep_their_copies_until_the_link_is_steady(make_zone):
    zone = make_zone("ab")
    zone.deploy("web", replicas=2)
    zone.settle()
    before = zone.running("web")
    flap(zone, "a", 8)
    assert (zone.starts(), zone.running_slots("web")) == (2 + 4, [0, 0, 1, 1])
    zone.run_for(2 * LAN.absence_s)
    assert zone.running("web") == before


def test_the_reboots_of_its_only_peer_do_not_count_against_a_node(make_zone):
    zone = make_zone("ab")
    for _ in range(3):
        zone.machines["b"].power_off()
        zone.run_for(30)
        zone.start("b")
        zone.run_for(30)
    assert zone.taints("a") == []


def test_a_switch_that_keeps_failing_starts_nothing_after_its_first_failure(serving):
    for times in range(6):
        starts = serving.starts()
        serving.partition(*"abcde")
        serving.run_for(30)
        serving.heal()
        serving.run_for(30)
        assert not times or serving.starts() == starts
    serving.settle()


def test_a_standby_zone_keeps_its_copy_between_the_cuts_of_a_flapping_home():
    with closing(Zones("a1 b1")) as fleet:
        fleet.run("web", replace(group_of_one("app"), outlives_zone=True), via="a1")
        fleet.run_for(30)
        flap(fleet, ["a1"], 6, down_s=90, up_s=120)
        assert fleet.machines["b1"].engine.starts.total() == 2
        fleet.settle()
        assert fleet.host_of("web") == "a1"


def test_a_flapping_home_keeps_the_standby_that_it_has():
    with closing(Zones("a1 a2 a3 b1 c1 d1 e1")) as fleet:
        fleet.run("web", replace(group_of_one("app"), outlives_zone=True), via="a1")
        fleet.run_for(30)
        flap(fleet, home := fleet.members("a"), 12, down_s=50, up_s=10)
        assert sum(fleet.machines[node].engine.starts.total() > 0 for node in fleet.other_than(*home)) == 1
