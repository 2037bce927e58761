"""Stories about estimates in bids and reservations. A row is a second here, so an hour takes a minute."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from fogorch.spec.resources import AXES, Resources
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Learning, Monitoring
from sim.stacks import MIB, group_of_one

FAST = Monitoring(sample_s=1, step_s=1, detector="off")
DAY_S = 24 * 60


def app(replicas=1, name="app", image="app:1", **fields):
    group = group_of_one(name, replicas=replicas, image=image)
    return replace(group, services=(replace(group.services[0], **fields),))


@pytest.fixture
def make(make_zone):
    def make(names="a", cpu=0.02, memory_mib=30, **learning):
        settings = Learning(**{"round_every_s": 1e6} | learning)
        zone, rng = make_zone(names, monitoring=FAST, learning=settings), Random(0)
        for machine in zone.machines.values():
            machine.meter.behaviour = lambda _: {"cpu": cpu * rng.gauss(1, 0.05), "memory": memory_mib * MIB}
        return zone

    return make


def reserved(zone, stack="shop"):
    return zone.client().usage(stack).rows[0].reserved


def test_work_that_waits_by_its_chart_is_admitted_once_the_node_has_seen_what_it_uses(make):
    zone = make()
    zone.deploy("shop", app(replicas=12, radar={"cpu": 3, "memory": 3}))
    zone.run_for(3)
    assert 3 <= len(zone.running("shop")) <= 5
    zone.run_for(1.2 * DAY_S)
    assert len(zone.running("shop")) >= 8
    assert 30 * MIB <= reserved(zone).memory_bytes < 100 * MIB


def test_with_no_risk_a_chart_is_set_aside_in_full_for_good(make):
    zone = make(risk=0)
    zone.deploy("shop", app(replicas=12, radar={"memory": 3}))
    zone.run_for(300)
    assert (len(zone.running("shop")), zone.client().nodes()[0].reserved.memory_bytes) == (4, 4096 * MIB)


@pytest.mark.parametrize("then", ["its node dies", "it is removed and deployed again"])
def test_a_service_that_needs_more_than_its_chart_says_is_known_for_that_everywhere(make, then):
    zone = make("ab", memory_mib=1500)
    zone.deploy("shop", app())
    zone.run_for(40)
    if then == "its node dies":
        zone.machines[zone.host_of("shop")].power_off()
    else:
        zone.client().wait(zone.client().remove("shop"))
    zone.run_for(15)
    zone.deploy("shop", app(replicas=9, image="app:2"))
    zone.run_for(4)
    assert 1 <= len(zone.running("shop")) <= 4
    assert "short of memory" in zone.waiting("shop")[0]


def test_memory_that_is_unknown_is_never_learnt_as_zero(make):
    zone = make()
    machine = zone.machines["a"]
    machine.meter.behaviour = lambda _: {"cpu": 0.02}
    zone.deploy("shop", app(radar={"memory": 3}))
    zone.run_for(200)
    (history,) = machine.agent.estimator.histories()
    assert np.isnan(history.series[:, AXES.index("memory")]).all()
    assert reserved(zone).memory_bytes >= 500 * MIB


def test_an_estimate_outlives_the_agent(make):
    zone = make()
    zone.deploy("shop", app(radar={"memory": 3}))
    zone.run_for(200)
    before = zone.client().advise("shop").services[0]
    zone.stop_agent("a")
    zone.start("a")
    zone.run_for(1)
    after = zone.client().advise("shop").services[0]
    assert (after.measured_s, after.reserved["memory"]) == pytest.approx(
        (before.measured_s, before.reserved["memory"]), rel=0.2
    )


def kill(zone, node, **cause):
    zone.machines[node].engine.exit(
        next(iter(zone.machines[node].engine.containers)), 137, oom_killed=True, **cause
    )
    zone.run_for(1.5)


@pytest.mark.parametrize("limit_mib", [0, 1000])
def test_a_kill_raises_the_estimate_in_proportion_at_once_everywhere_and_for_a_day(make, limit_mib):
    zone = make("ab", memory_mib=200)
    zone.deploy("shop", app(replicas=2, radar={"memory": 2}, limits=Resources(0, limit_mib * MIB)))
    zone.run_for(DAY_S + 100)
    assert reserved(zone).memory_bytes < 280 * MIB
    kill(zone, "b", has_hit_limit=bool(limit_mib))
    zone.run_for(3)
    assert [row.reserved.memory_bytes for row in zone.client().usage("shop").rows] == [300 * MIB] * 2
    assert {launch.service.limits.memory_bytes for launch in zone.machines["b"].engine.launches.values()} == {
        limit_mib * MIB
    }
    assert "ran out of memory" in zone.client().advise("shop").services[0].notes[-1]
    zone.run_for(DAY_S + 100)
    assert reserved(zone).memory_bytes < 280 * MIB


def test_kills_at_its_own_limit_raise_a_replica_up_to_that_limit_and_the_others_in_proportion(make):
    zone = make("ab", memory_mib=200)
    zone.deploy("shop", app(replicas=2, radar={"memory": 2}, limits=Resources(0, 600 * MIB)))
    zone.run_for(100)
    for _ in range(4):
        kill(zone, "b", has_hit_limit=True)
        zone.run_for(20)
    found = {row.node: row.reserved.memory_bytes for row in zone.client().usage("shop").rows}
    assert found == {"a": 300 * MIB, "b": 600 * MIB}


def test_a_floor_lapses_though_the_node_that_raised_it_is_gone(make):
    zone = make("ab", memory_mib=200)
    zone.deploy("shop", app(replicas=2, radar={"memory": 2}))
    zone.run_for(300)
    kill(zone, "b")
    zone.machines["b"].power_off()
    zone.run_for(DAY_S / 2)
    assert reserved(zone).memory_bytes == 300 * MIB
    zone.run_for(DAY_S / 2 + 100)
    assert reserved(zone).memory_bytes < 280 * MIB


def test_a_limit_beyond_the_node_is_not_blamed_for_a_kill(make):
    zone = make("a")
    zone.deploy("shop", app(limits=Resources(0, 2**36)))
    zone.run_for(300)
    zone.machines["a"].engine.exit(ContainerKey("shop", "app", 0), 137, oom_killed=True)
    zone.run_for(2)
    assert reserved(zone).memory_bytes < 200 * MIB


def test_sustained_throttling_raises_the_estimate_to_the_limit_and_a_moment_of_it_does_not(make):
    zone = make()
    zone.deploy("shop", app(limits=Resources(1500)))
    zone.run_for(100)
    for duration_s, is_raised in ((2, False), (4, True)):
        zone.machines["a"].meter.throttled = lambda _: 0.6
        zone.run_for(duration_s)
        zone.machines["a"].meter.throttled = lambda _: 0
        zone.run_for(1)
        assert (reserved(zone).cpu_millis == 1500) == is_raised
    assert (zone.client().nodes()[0].reserved.cpu_millis, len(zone.events("estimate-raised"))) == (1500, 1)


def test_work_that_has_outgrown_its_node_is_still_updated_in_place_and_replaced_elsewhere(make):
    zone = make("ab", cpu=3.9)
    zone.deploy("shop", app())
    zone.run_for(40)
    host = zone.host_of("shop")
    zone.client().wait(zone.deploy("shop", app(image="app:2")), timeout_s=10)
    assert zone.host_of("shop") == host
    zone.machines[host].power_off()
    zone.run_for(30)
    assert [zone.host_of("shop")] == zone.other_than(host)


def test_a_steady_service_costs_the_zone_next_to_no_gossip(make):
    zone = make("ab")
    zone.deploy("shop", app(replicas=2))
    zone.run_for(600)
    store = zone.machines["a"].agent.records
    news = []
    store.added.subscribe(lambda entry, _: news.append(entry))
    zone.run_for(600)
    assert len(news) <= 6


def test_advice_sets_what_was_asked_beside_what_is_used_and_proposes_a_chart(make):
    zone = make(cpu=0.1, memory_mib=200)
    zone.deploy("shop", app(radar={"cpu": 4, "net_in": 2}), app(0, "idle"))
    zone.run_for(100)
    used, idle = zone.client().advise("shop").services
    assert (used.asked["cpu"], used.mean["cpu"], used.peak["memory"]) == pytest.approx(
        (2, 0.1, 200 * MIB), rel=0.05
    )
    assert used.proposed == {"cpu": 2, "memory": 2, "net_in": 2}
    assert (idle.proposed, idle.mean, idle.notes) == ({}, {}, ("it has not been measured yet",))


def test_a_node_that_has_erred_sets_more_aside_shows_it_and_remembers(make):
    """The service is quiet for its first hour, and then uses four times its chart."""
    zone, began = make(risk=0.02), {}
    zone.machines["a"].meter.behaviour = lambda s: {
        "cpu": 2 if zone.now > began.setdefault(s, zone.now) + 60 else 0.1
    }
    zone.deploy("shop", app(radar={"cpu": 3}))
    zone.run_for(DAY_S / 4)
    (before,) = (info.risk for info in zone.client().estimator().learners)
    assert (before.promised, before.observed) == (0.02, 0)
    assert (before.exceeded > 0.05, before.scale["cpu"] > 1.2) == (True, True)
    assert zone.client().usage().rows[0].reserved.cpu_millis > 2200
    zone.stop_agent("a")
    zone.start("a")
    assert zone.client().estimator().learners[0].risk.scale["cpu"] == pytest.approx(
        before.scale["cpu"], abs=0.02
    )


def test_the_time_for_which_a_node_was_short_is_shown_beside_the_risk(make):
    zone = make()
    zone.machines["a"].meter.behaviour = lambda _: {"cpu": 4 if 100 <= zone.now < 150 else 0.1}
    zone.deploy("shop", app())
    zone.run_for(500)
    assert zone.client().estimator().learners[0].risk.observed == pytest.approx(0.1, abs=0.02)
