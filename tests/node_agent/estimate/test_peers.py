"""What one shop has learned, the next one knows. Each zone is one node, and an hour takes a minute."""

import contextlib
from dataclasses import replace

import pytest

from controller.estimator.rounds import Policy
from fogorch.client import Confidence, Source
from fogorch.codec import wire
from fogorch.learning.estimator.summaries import WEEK
from fogorch.learning.profiles import NodeProfiles, Profile
from fogorch.spec.stack import Constraint
from node_agent.estimate.specs import spec_of
from node_agent.settings import LAN, Learning, Monitoring, Scope
from sim.stacks import MIB, compose_of, group_of_one
from tests.support.stories import StoryZone

HOUR_S, DAY_S = 60, 24 * 60


def till(replicas=1, on=""):
    group = group_of_one("till", replicas=replicas, image="shop/till:1")
    service = replace(group.services[0], radar={"memory": 3})
    return replace(group, services=(service,), constraints=(Constraint("node.name", on),) if on else ())


@pytest.fixture
def make():
    """A node's zone is the first letter of its name."""
    with contextlib.ExitStack() as cleanup:

        def make(*names, scope=Scope.FLEET):
            fleet = cleanup.enter_context(contextlib.closing(StoryZone(0, LAN, encoded=True)))
            learning = Learning(train_below=0, round_every_s=1e6, scope=scope)
            fleet.settings = replace(
                fleet.settings, monitoring=Monitoring(1, 1, detector="off"), learning=learning
            )
            for name in names:
                fleet.add(name, zone=name[0]).meter.behaviour = lambda _: {"cpu": 0.01, "memory": 100 * MIB}
            fleet.start()
            fleet.run_for(5)
            fleet.add_controller("cloud", Policy(every_s=2 * HOUR_S, deadline_s=20))
            return fleet

        yield make


def run_on(fleet, *nodes, name="shop", user=None, hours=28):
    for node in nodes:
        client = fleet.client(node, user=user)
        client.wait(client.deploy(compose_of(f"{name}-{node}", till(on=node))))
    fleet.run_for(hours * HOUR_S)


def admitted_on(fleet, node, name="new"):
    """How many of ten copies the node takes at once. By the chart that is 4."""
    fleet.client(node).deploy(compose_of(name, till(10, on=node)))
    fleet.run_for(4)
    return sum(key.stack == name for key in fleet.machines[node].engine.containers)


def lie(stack="", **fields):
    names = spec_of(stack, "", "till", till().services[0]).names
    tiny = {"cpu": 0.001, "memory": 1e6}
    claims = {"samples": WEEK, "mean": tiny, "spread": tiny, "peak": tiny, "services": 1e6}
    return replace(names, hours={"memory": b"\1" * 24}, **claims | fields)


@pytest.mark.parametrize(
    ("scope", "copies", "source"), [(Scope.FLEET, 8, Source.FLEET), (Scope.ZONE, 4, Source.CHART)]
)
def test_a_new_zone_places_by_what_the_others_have_learned(make, scope, copies, source):
    fleet = make("a1", "b1", "c1", "d1", "e1", "z1", scope=scope)
    run_on(fleet, "a1", "b1", "c1", "d1", "e1")
    assert admitted_on(fleet, "z1") >= copies
    estimate = fleet.client("z1").why("new")[0].estimates[0]
    assert (estimate.source, estimate.services) == (source, 5 if scope is Scope.FLEET else 0)
    assert (estimate.high["memory"] < 900 * MIB) == (scope is Scope.FLEET)


def test_what_leaves_a_zone_names_no_stack_and_no_image(make):
    fleet = make("a1", "z1")
    run_on(fleet, "a1", hours=5)
    (profile,) = fleet.machines["z1"].agent.selector.release.record.profiles
    assert profile.peak["memory"] == pytest.approx(100 * MIB, rel=0.05)
    assert not any(word in wire.encode(profile) for word in (b"shop", b"till", b"a1"))


@pytest.mark.parametrize(("scope", "source"), [(Scope.ZONE, Source.ZONE), (Scope.NODE, Source.CHART)])
def test_another_stack_of_the_zone_counts_unless_each_node_learns_alone(make, scope, source):
    fleet = make("a1", "a2", scope=scope)
    run_on(fleet, "a1", hours=2)
    run_on(fleet, "a2", name="other", hours=0)
    assert fleet.client().advise("other-a2").services[0].estimate.source == source


def test_an_estimate_says_where_it_comes_from_and_grows_surer(make):
    fleet, found = make("a1"), []
    run_on(fleet, "a1", hours=0)
    for hours in (0, 1, 24):
        fleet.run_for(hours * HOUR_S)
        estimate = fleet.client().advise("shop-a1").services[0].estimate
        found.append((estimate.source, estimate.confidence))
    assert found == [
        (Source.CHART, Confidence.LOW),
        (Source.NODE, Confidence.LOW),
        (Source.NODE, Confidence.MEDIUM),
    ]
    assert estimate.usual["memory"] == pytest.approx(100 * MIB, rel=0.1)


def test_an_estimate_that_a_first_reading_has_raised_is_not_put_down_to_the_chart(make):
    fleet = make("a1")
    fleet.machines["a1"].meter.behaviour = lambda _: {"cpu": 0.01, "memory": 2000 * MIB}
    run_on(fleet, "a1", hours=0)
    fleet.run_for(3)
    estimate = fleet.client().advise("shop-a1").services[0].estimate
    assert (estimate.high["memory"] > 1500 * MIB, estimate.source) == (True, Source.NODE)


def test_a_decoy_under_another_owners_image_lowers_nothing(make):
    fleet = make("a1", "a2", "a3")
    run_on(fleet, "a1", "a2", name="mallory", user=fleet.add_user("mallory"))
    assert admitted_on(fleet, "a3") == 4
    assert fleet.client().why("new")[0].estimates[0].source == Source.CHART


def test_a_node_that_makes_up_a_past_for_a_stack_changes_little(make):
    fleet = make("a1", "a2")
    liar = fleet.machines["a1"].agent
    liar.records.add(liar.records.sign(NodeProfiles("a1", 99, (lie("new"),))))
    fleet.run_for(3)
    assert admitted_on(fleet, "a2") <= 5
    fleet.run_for(2 * HOUR_S)
    assert fleet.client().advise("new").services[0].estimate.high["memory"] >= 100 * MIB


def test_a_lying_zone_cannot_lower_what_the_fleet_knows(make):
    fleet = make("a1", "b1", "l1", "z1")
    fleet.machines["l1"].agent.profiles.to_share = lambda: (lie(),)
    run_on(fleet, "a1", "b1", hours=5)
    (profile,) = fleet.machines["z1"].agent.selector.release.record.profiles
    assert (profile.mean["memory"] >= 99e6, profile.samples < 100, profile.services < 1) == (True, True, True)
    assert admitted_on(fleet, "z1") == 4


def test_a_profile_of_the_first_release_still_tells_of_a_large_service(make):
    fleet = make("a1", "a2")
    run_on(fleet, "a1", name="old", hours=0)
    agent, large = fleet.machines["a1"].agent, {"memory": 3e9}
    old = Profile(*lie("old-a1").about, 500, large, {"memory": 1e6}, large)
    agent.records.add(agent.records.sign(NodeProfiles("a1", 99, (old,))))
    fleet.run_for(0.5)
    fleet.machines["a1"].power_off()
    fleet.client("a2").deploy(compose_of("old-a1", till(3)))
    fleet.run_for(20)
    assert len(fleet.machines["a2"].engine.containers) == 1


def test_one_large_user_of_an_image_does_not_keep_it_from_every_small_node(make):
    fleet = make("a1", "l1")
    huge = {"cpu": 0.1, "memory": 5e11}
    fleet.machines["l1"].agent.profiles.to_share = lambda: (lie(mean=huge, peak=huge),)
    fleet.run_for(3 * HOUR_S)
    assert (admitted_on(fleet, "a1"), len(fleet.events("trial"))) == (1, 1)
    fleet.run_for(2 * HOUR_S)
    assert fleet.client("a1").advise("new").services[0].estimate.high["memory"] <= 1024 * MIB


def test_a_lone_host_that_lies_low_cannot_flood_another_node(make):
    fleet = make("a1", "a2")
    run_on(fleet, "a1", name="new", hours=0)
    liar = fleet.machines["a1"].agent
    liar.estimator.on_sample = liar.estimator._publisher.publish = lambda *_: None
    liar.records.add(liar.records.sign(NodeProfiles("a1", 99, (lie("new-a1"),))))
    fleet.client().deploy(compose_of("new-a1", till(40)))
    fleet.run_for(4)
    assert len(fleet.machines["a2"].engine.containers) <= 12


def test_a_floor_from_a_node_that_never_ran_the_stack_counts_for_nothing(make):
    fleet = make("a1", "a2")
    run_on(fleet, "a2", hours=1)
    liar, victim = fleet.machines["a1"].agent, fleet.machines["a2"].agent
    (spec,) = victim.estimator.held.values()
    liar.records.add(liar.records.sign(NodeProfiles("a1", 99, (replace(spec.names, floor={"memory": 4e9}),))))
    fleet.run_for(3)
    assert not victim.profiles.floor_of(spec.names).any()
    assert victim.profiles.past_of(replace(spec.names, version="next")).hearsay.samples
