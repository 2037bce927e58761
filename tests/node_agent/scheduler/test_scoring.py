from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fogorch.learning.estimator.charts import Chart, resources_of
from fogorch.learning.plugins import Plugin
from fogorch.records.bids import Bid, Refusal, Score
from fogorch.records.node_view import NodeView
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Group, Port, Service
from node_agent.scheduler import agreement, scoring
from node_agent.scheduler.exclusions import exclusion

MIB = 2**20
SLOT = Slot("shop", "web", 0)
GROUP = Group("web", (Service("web", ports=(Port(80, 8080),), container_name="web"),))
NEED = Resources(100, 100)
VIEW = NodeView(
    {"node.platform.arch": "arm64", "node.labels.gpu": "True"}, Resources(1000, 1000, 1000, 1000, 1000)
)


def winner(**views):
    return agreement.winner(
        SLOT, [scoring.bid(node, view, GROUP, [NEED], 1, Plugin()) for node, view in views.items()]
    )


# For each term: a node that it prefers, and one that is a little better at everything else.
DUELS = {
    scoring.room: (replace(VIEW), replace(VIEW, reserved=Resources(400, 400), images_present=1)),
    scoring.idle: (replace(VIEW), replace(VIEW, used=Resources(700), images_present=1)),
    scoring.balance: (replace(VIEW, reserved=Resources(520, 520)), replace(VIEW, reserved=Resources(500))),
    scoring.spread: (replace(VIEW, reserved=Resources(100, 100)), replace(VIEW, copies=1)),
    scoring.image: (replace(VIEW, reserved=Resources(50, 50), images_present=1), replace(VIEW)),
}


@pytest.mark.parametrize("term", scoring.TERMS, ids=lambda term: term.__name__)
def test_each_term_can_change_the_winner(monkeypatch, term):
    preferred, other = DUELS[term]
    assert winner(preferred=preferred, other=other) == "preferred"
    monkeypatch.setitem(scoring.TERMS, term, 0)
    assert winner(preferred=preferred, other=other) == "other"


@pytest.mark.parametrize(
    ("view", "constraint", "reason"),
    [
        (VIEW, Constraint("node.labels.gpu", "true"), None),
        (VIEW, Constraint("node.platform.arch", "aarch64"), None),
        (VIEW, Constraint("node.labels.site", "harbour", negated=True), None),
        (VIEW, Constraint("node.labels.site", "harbour"), "without node.labels.site == harbour"),
        (VIEW, Constraint("node.labels.gpu", "true", negated=True), "without node.labels.gpu != true"),
        (replace(VIEW, ports=(Port(1, 8080, host_ip="10.0.0.1"),)), None, "with port 8080/tcp in use"),
        (replace(VIEW, ports=(Port(1, 8080, "udp"),)), None, None),
        (replace(VIEW, container_names=frozenset(["web"])), None, "with a container named web"),
        (replace(VIEW, reserved=Resources(901)), None, "short of cpu"),
        (replace(VIEW, reserved=Resources(900, 900)), None, None),
        (replace(VIEW, used=Resources(1000)), None, None),
        (replace(VIEW, used=Resources(0, 950)), None, "short of memory"),
        (replace(VIEW, copies=2), None, "at the limit of 2 per node"),
    ],
)
def test_exclusions(view, constraint, reason):
    refusal = exclusion(
        view, replace(GROUP, constraints=(constraint,) * bool(constraint), max_per_node=2), NEED
    )
    assert (refusal and refusal.reason) == reason


@pytest.mark.parametrize(
    ("fields", "cpu_millis", "memory_mib"),
    [
        ({}, 31, 64),
        ({"radar": {"cpu": 0, "memory": 0}}, 8, 16),
        ({"radar": {"cpu": 4, "memory": 3}}, 2000, 1024),
        ({"reservations": Resources(10, 8 * MIB)}, 10, 8),
        ({"reservations": Resources(3000), "radar": {"cpu": 1}}, 3000, 64),
        ({"limits": Resources(500, 32 * MIB), "radar": {"cpu": 5}}, 500, 32),
    ],
)
def test_what_a_chart_asks_for(fields, cpu_millis, memory_mib):
    need = resources_of(Chart.of(Service("web", **fields)).asked)
    assert (need.cpu_millis, need.memory_bytes) == (cpu_millis, memory_mib * MIB)


@given(st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=6), st.randoms())
def test_any_node_finds_the_same_winners_and_none_gets_more_than_it_bid_for(totals, rng):
    bids = [
        Bid(f"n{number}", tuple(Score({"room": total}) for total in own), Refusal("full"))
        for number, own in enumerate(totals)
    ]
    slots = [SLOT._replace(replica=replica) for replica in range(30)]
    decided = list(agreement.decide(slots, bids))
    assert decided == list(agreement.decide(slots, rng.sample(bids, len(bids))))
    winners = [agreement.winner(slot, rng.sample(standing, len(standing))) for slot, standing in decided]
    assert sorted(winners) == [bid.node for bid in bids for _ in bid.scores]
