"""Simulated machines kill for memory as Linux does."""

from dataclasses import replace

import pytest

from fogorch.spec.resources import Resources
from node_agent.monitor.samples import Subject
from node_agent.runtime.interface import OomCause
from sim.stacks import MIB, group_of_one


@pytest.fixture
def box(make_zone):
    """One node of 4 GiB. Services use the MiB in `sizes`, and `killed` lists the kills."""

    def box(*groups):
        zone = make_zone("a")
        zone.sizes, zone.killed, zone.box = {}, [], zone.machines["a"]
        zone.box.meter.behaviour = lambda subject: {"memory": zone.sizes.get(subject.service, 1) * MIB}
        zone.box.oom_killer.on_kill.append(lambda key, cause: zone.killed.append((key.service, cause)))
        zone.client().wait(zone.deploy("shop", *groups))
        return zone

    return box


def sample(zone):
    containers = zone.box.engine.containers
    running = {Subject(*key, c.revision): None for key, c in containers.items() if c.running}
    return zone.loop.run(zone.box.meter.read(running))


def changed(group, **fields):
    return replace(group, services=(replace(group.services[0], **fields),))


@pytest.mark.parametrize(
    ("a", "victims"),
    [
        (group_of_one("a"), "a"),
        (group_of_one("a", memory_mib=500), "a"),
        (group_of_one("a", memory_mib=1000), "bc"),
        (changed(group_of_one("a"), options={"oom_score_adj": "-1000"}), "bcd"),
    ],
)
def test_those_furthest_beyond_their_reservations_are_killed_until_the_rest_fits(box, a, victims):
    zone = box(a, *map(group_of_one, "bcd"))
    zone.sizes = {"a": 4000 if "d" in victims else 2300, "b": 1600, "c": 1500, "d": 900}
    zone.run_for(5)
    assert zone.killed == [(name, OomCause.HOST) for name in victims]
    assert zone.box.oom_killer.kills == len(victims)
    assert len([e for e in zone.events("exited") if "ran out of memory" in e.message]) == len(victims)


def test_a_container_above_its_limit_is_killed_again_each_time_that_it_has_grown_back(box):
    zone = box(changed(group_of_one("a"), limits=Resources(memory_bytes=500 * MIB)))
    zone.sizes = {"a": 1000}
    zone.run_for(15)
    assert zone.killed == [("a", OomCause.LIMIT)]
    assert 0 < sample(zone).host["memory"] < 500 * MIB
    zone.run_for(40)
    assert zone.killed == 3 * [("a", OomCause.LIMIT)]


def test_other_load_counts_but_takes_nothing_that_is_reserved(box):
    zone = box(group_of_one("a", memory_mib=1000), group_of_one("b"))
    zone.sizes, zone.box.meter.load = {"a": 1000, "b": 10}, Resources(memory_bytes=3500 * MIB)
    zone.run_for(5)
    assert zone.killed == [("b", OomCause.HOST)]


def test_pressure_comes_before_the_kill(box):
    zone, pressures = box(group_of_one("a")), []
    for size in (3800, 3950, 4090):
        zone.sizes = {"a": size}
        zone.run_for(5)
        pressures.append(sample(zone).memory_pressure)
    assert 0 == pressures[0] < pressures[1] < pressures[2]
    assert not zone.killed
