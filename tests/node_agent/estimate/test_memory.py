"""Memory is not CPU: too little of it kills. Nodes have 4 GiB, and a day takes 24 minutes of virtual time."""

from dataclasses import replace

import numpy as np
import pytest

from fogorch.learning.estimator.cycles import hours_of_day
from fogorch.learning.profiles import NodeProfiles
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Pace
from node_agent.settings import WAN, Learning, Monitoring, Responses
from sim.stacks import MIB, compose_of, group_of_one
from sim.world import SMALL_BOX

HOUR_S, DAY_S = 60, 24 * 60
GIB = 1024 * MIB


def app(name="app", replicas=1, image="app:1", on="", **fields):
    group = group_of_one(name, replicas=replicas, image=image)
    constraints = (Constraint("node.name", on),) if on else ()
    return replace(group, services=(replace(group.services[0], **fields),), constraints=constraints)


@pytest.fixture
def make(make_zone):
    """A service uses `zone.mib(subject, hour)`, where hours count from the start. `kills` has their hours."""

    def make(names="a", **learning):
        zone = make_zone(
            names,
            monitoring=Monitoring(sample_s=1, step_s=1, detector="off"),
            learning=Learning(**{"round_every_s": 1e6} | learning),
            responses=Responses(cool_down_s=15, shed_after_s=5),
        )
        zone.mib, zone.kills = lambda *_: 20, []
        for machine in zone.machines.values():
            machine.meter.behaviour = lambda s: {"cpu": 0.01, "memory": zone.mib(s, zone.now / HOUR_S) * MIB}
            machine.oom_killer.regrow_s = 2
            machine.oom_killer.on_kill.append(lambda *_: zone.kills.append(zone.now / HOUR_S))
        return zone

    return make


def deploy_each(zone, count, name="s", **fields):
    for number in range(count):
        zone.deploy(f"{name}{number}", app(image=f"{name}{number}:1", **fields))


def running(zone):
    return sum(c.running for machine in zone.machines.values() for c in machine.engine.containers.values())


def reserved_mib(zone, node="a"):
    return (
        next(r.reserved.memory_bytes for r in zone.client().usage().rows if r.node == node and not r.stack)
        / MIB
    )


@pytest.mark.parametrize("round_every_s", [1e6, 2 * HOUR_S], ids=["no rounds", "rounds"])
def test_hours_of_quiet_admit_nothing_and_a_quiet_day_does(make, round_every_s):
    zone = make(round_every_s=round_every_s)
    deploy_each(zone, 14, radar={"memory": 3})
    zone.run_for(5)
    at_first = running(zone)
    assert 4 <= at_first <= 5
    zone.run_for(22 * HOUR_S)
    assert running(zone) == at_first
    assert zone.client().usage("s0").rows[0].reserved.memory_bytes > 0.75 * GIB
    zone.run_for(6 * HOUR_S)
    assert running(zone) >= at_first + 3


def test_a_limit_with_no_chart_stands_for_the_chart(make):
    zone = make()
    deploy_each(zone, 12, limits=Resources(0, GIB))
    zone.run_for(4 * HOUR_S)
    assert 4 <= running(zone) <= 5


def test_limits_that_no_node_could_hold_go_to_the_roomiest_with_a_warning(make):
    zone = make("abc")
    zone.machines["a"].meter.load = zone.machines["c"].meter.load = Resources(memory_bytes=GIB)
    zone.run_for(3)
    receipt = zone.deploy("big", app(limits=Resources(0, 12 * GIB)))
    zone.client().wait(receipt)
    assert (zone.host_of("big"), len(zone.events("oversized"))) == ("b", 1)
    assert "its limits are more than any node has" in receipt.warnings[0]
    zone.client().wait(zone.deploy("small", app(on="b")))
    zone.client().wait(zone.deploy("big", app(image="app:2", limits=Resources(0, 12 * GIB))))


def test_large_limits_wait_for_a_node_that_could_hold_them(make):
    zone = make("a")
    zone.add("rack", replace(SMALL_BOX, memory_bytes=32 * GIB))
    zone.start("rack")
    zone.run_for(5)
    zone.client().wait(zone.deploy("filler", app(reservations=Resources(0, 31 * GIB))))
    receipt = zone.deploy("big", app(limits=Resources(0, 12 * GIB)))
    zone.run_for(20)
    assert (zone.running("big"), receipt.warnings) == ([], ())
    zone.client().remove("filler")
    zone.run_for(20)
    assert zone.host_of("big") == "rack"


def test_a_failover_two_minutes_after_a_deploy_waits_for_room(make_zone):
    zone = make_zone("ab", monitoring=Monitoring(detector="off"))
    for machine in zone.machines.values():
        machine.meter.behaviour = lambda _: {"cpu": 0.01, "memory": 900 * MIB}
    deploy_each(zone, 6)
    zone.run_for(120)
    zone.machines["b"].power_off()
    zone.run_for(120)
    assert (running(zone) in (3, 4), zone.machines["a"].oom_killer.kills) == (True, 0)
    assert any("short of memory" in reason for number in range(6) for reason in zone.waiting(f"s{number}"))


def nightly(mib, hours=(3,), length=0.5):
    return lambda subject, hour: mib if any(0 <= (hour - start) % 24 < length for start in hours) else 100


@pytest.mark.parametrize("length", [0.1, 0.5], ids=["6 minutes", "30 minutes"])
def test_a_nightly_peak_kills_at_most_on_its_first_night(make, length):
    zone = make("ab")
    zone.mib = nightly(1500, length=length)
    zone.client().taint("b", "later")
    deploy_each(zone, 4)
    zone.run_for(10)
    zone.client().untaint("b", "later")
    zone.run_for(3 * DAY_S)
    assert (min(zone.kills) >= 3, max(zone.kills) < 4, running(zone)) == (True, True, 4)
    assert 3000 <= reserved_mib(zone) <= 4096


def test_a_peak_that_has_been_seen_is_planned_for_through_an_update_and_a_restart(make):
    zone = make()
    zone.mib = nightly(1500)
    deploy_each(zone, 2)
    zone.run_for(30 * HOUR_S)
    assert reserved_mib(zone) >= 3000
    zone.stop_agent("a")
    zone.start("a")
    zone.client().wait(zone.deploy("s0", app(image="s0:2")))
    zone.run_for(5 * HOUR_S)
    zone.deploy("late", app(reservations=Resources(0, 1500 * MIB)))
    zone.run_for(5)
    assert (reserved_mib(zone) >= 2900, zone.running("late")) == (True, [])


def test_peaks_at_different_hours_share_a_node(make):
    zone = make()
    zone.mib = lambda s, hour: nightly(1500, hours=[2 + 4 * int(s.stack[1:])])(s, hour)
    deploy_each(zone, 4)
    zone.run_for(2 * DAY_S)
    assert (zone.kills, 1800 <= reserved_mib(zone) < 3600) == ([], True)


def test_a_weekly_peak_is_still_planned_for_six_days_later(make_zone):
    zone = make_zone(
        "a", timing=WAN, monitoring=Monitoring(1, 1, detector="off"), learning=Learning(train_below=0)
    )
    zone.machines["a"].meter.behaviour = lambda _: {"memory": (1500 if 300 < zone.now < 320 else 100) * MIB}
    deploy_each(zone, 2)
    zone.run_for(6.5 * DAY_S)
    assert reserved_mib(zone) >= 3000


def test_programs_outside_fogorch_count_against_capacity(make):
    zone = make()
    zone.machines["a"].meter.load = Resources(memory_bytes=2 * GIB)
    zone.run_for(3)
    deploy_each(zone, 4, reservations=Resources(0, 900 * MIB))
    zone.run_for(10)
    assert running(zone) == 2


def test_a_nightly_program_outside_fogorch_is_planned_for(make):
    zone = make()
    zone.deploy("first", app())
    for mib, hours in ((100, 2), (3000, 1), (100, 6)):
        zone.machines["a"].meter.load = Resources(memory_bytes=mib * MIB)
        zone.run_for(hours * HOUR_S)
    zone.deploy("late", app(reservations=Resources(0, 2 * GIB)))
    zone.run_for(5)
    assert zone.running("late") == []


def test_a_raise_belongs_to_the_version_that_was_killed(make):
    zone = make("ab")
    limited = {"replicas": 2, "radar": {"memory": 2}, "limits": Resources(0, 3 * GIB)}
    zone.client().wait(zone.deploy("shop", app(**limited)))
    zone.run_for(HOUR_S)
    zone.client().wait(zone.deploy("shop", app(image="app:2", **limited)))
    leaky, began = (
        {c.revision for m in zone.machines.values() for c in m.engine.containers.values()},
        zone.now / HOUR_S,
    )
    zone.mib = lambda subject, hour: 2000 * (hour - began) if subject.revision in leaky else 20
    zone.run_for(2 * HOUR_S)
    assert (bool(zone.kills), reserved_mib(zone) > 2500) == (True, True)
    zone.client().wait(zone.deploy("shop", app(**limited)))
    zone.run_for(HOUR_S)
    assert max(reserved_mib(zone, node) for node in "ab") < 400


def test_a_raise_never_keeps_the_last_copy_from_running(make):
    zone = make("ab")
    zone.client().wait(
        zone.client().deploy(compose_of("db", app(on="b", reservations=Resources(0, 3 * GIB))))
    )
    zone.client().wait(zone.deploy("shop", app(limits=Resources(0, 3 * GIB), radar={"memory": 2})))
    zone.run_for(5 * HOUR_S)
    for mib in (2500, 3100, 20):
        zone.mib = lambda subject, _, mib=mib: mib if subject.stack == "shop" else 20
        zone.run_for(3)
    zone.run_for(HOUR_S)
    assert (bool(zone.kills), zone.host_of("shop")) == (True, "a")
    zone.machines["a"].power_off()
    zone.run_for(30)
    assert (zone.host_of("shop"), len(zone.events("last-copy"))) == ("b", 1)


@pytest.mark.parametrize(
    ("radar", "use"), [({"cpu": 4}, {"cpu": 2}), ({"memory": 4}, {"memory": 3900 * MIB})]
)
def test_a_burst_of_services_with_true_charts_overloads_nothing(make_zone, radar, use):
    zone = make_zone("", monitoring=Monitoring(1, 1, detector="off"))
    machine = zone.add("rack", replace(SMALL_BOX, cpu_millis=16_000, memory_bytes=32 * GIB))
    machine.meter.behaviour = lambda _: {"cpu": 0.01, "memory": MIB} | use
    zone.start()
    zone.run_for(3)
    deploy_each(zone, 20, radar=radar)
    zone.run_for(30 * HOUR_S)
    assert (7 <= running(zone) <= 8, machine.oom_killer.kills) == (True, 0)


def test_a_spike_of_a_minute_is_planned_for_while_it_recurs_and_then_forgotten(make):
    zone = make()
    zone.mib = lambda _, hour: 3000 if hour < 48 and 3.02 < hour % 24 < 3.04 else 100
    zone.deploy("shop", app())
    zone.run_for(50 * HOUR_S)
    assert reserved_mib(zone) >= 3000
    zone.run_for(6 * HOUR_S)
    assert reserved_mib(zone) < 3000


def test_a_cpu_limit_beyond_the_node_leaves_the_memory_limit_standing(make):
    zone = make()
    deploy_each(zone, 12, limits=Resources(16_000, GIB))
    zone.run_for(2 * HOUR_S)
    assert running(zone) == 4


def test_limits_that_fit_only_while_outside_programs_rest_count_as_oversized(make):
    zone = make()
    for mib in (1500, 100):
        zone.machines["a"].meter.load = Resources(memory_bytes=mib * MIB)
        zone.run_for(2 * HOUR_S)
    zone.client().wait(zone.deploy("big", app(limits=Resources(0, 3 * GIB))), timeout_s=20)
    assert len(zone.events("oversized")) == 1


def test_the_largest_replica_says_how_much_room_a_failover_needs(make):
    zone = make("abcd")
    zone.mib = lambda s, _: 2300 if s.stack == "other" or s.replica == 0 else 100
    zone.client().wait(zone.deploy("other", app(on="d", image="other:1")))
    zone.client().taint("d", "later")
    zone.client().wait(zone.deploy("db", replace(app(replicas=3), max_per_node=1)))
    zone.client().untaint("d", "later")
    zone.run_for(3 * HOUR_S)
    zone.machines[dict(zone.running("db"))[0]].power_off()
    zone.run_for(HOUR_S)
    assert (zone.kills, len(zone.running("db"))) == ([], 2)


def test_one_step_in_use_does_not_close_the_node_for_days(make):
    zone = make()
    zone.mib = lambda _, hour: 50 if hour < 2 else 900
    zone.deploy("shop", app())
    zone.run_for(DAY_S)
    assert zone.client().estimator().learners[0].risk.scale["memory"] < 1.15


def test_a_peak_keeps_its_hour_through_the_agents_downtime(make):
    zone = make()
    zone.mib = nightly(1500)
    zone.deploy("first", app())
    zone.run_for(8 * HOUR_S)
    zone.stop_agent("a")
    zone.run_for(6 * HOUR_S)
    zone.start("a")
    zone.run_for(2 * HOUR_S)
    estimator = zone.machines["a"].agent.estimator
    (samples,) = map(estimator.samples_of, estimator.held)
    calendar_hour = (zone.machines["a"].clock.calendar_offset_s // HOUR_S + 3) % 24
    assert np.nanargmax(hours_of_day(samples.week)[1]) == pytest.approx(calendar_hour, abs=1)


def test_a_floor_lapses_on_a_node_that_was_restarted_with_no_tasks(make):
    zone = make()
    zone.mib = lambda *_: 500
    zone.deploy("shop", app(limits=Resources(0, 400 * MIB)))
    zone.run_for(20)
    zone.client().wait(zone.client().remove("shop"))
    zone.stop_agent("a")
    zone.start("a")

    def floors():
        return [
            p.floor
            for entry in zone.machines["a"].agent.records.all(NodeProfiles)
            for p in entry.record.profiles
        ]

    assert floors()[0]
    zone.run_for(DAY_S + HOUR_S)
    assert floors() == []


def test_two_versions_on_one_node_do_not_take_turns_publishing(make):
    zone = make()
    zone.mib = lambda *_: 300
    slowly = {"update": Pace(parallelism=1, delay_s=1000)}
    zone.client().wait(zone.deploy("shop", replace(app(replicas=2), **slowly)))
    zone.deploy("shop", replace(app(replicas=2, image="app:2"), **slowly))
    zone.run_for(20)
    news = []
    zone.machines["a"].agent.records.changes(NodeProfiles).subscribe(lambda *_: news.append(1))
    zone.run_for(100)
    assert (
        len({launch.service.image for launch in zone.machines["a"].engine.launches.values()}),
        len(news) <= 3,
    ) == (2, True)


def test_a_replica_that_returns_to_its_node_goes_by_its_siblings_whole_day(make):
    zone = make("ab")
    zone.client().wait(zone.deploy("shop", replace(app(replicas=2, radar={"memory": 3}), max_per_node=1)))
    zone.run_for(3 * HOUR_S)
    zone.machines["b"].power_off()
    zone.run_for(DAY_S)
    zone.start("b")
    zone.run_for(2 * HOUR_S)
    assert [row.reserved.memory_bytes < 300 * MIB for row in zone.client().usage("shop").rows] == [True] * 2
