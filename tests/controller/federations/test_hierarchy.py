"""Zones' gateways carry models in and updates out."""

import pytest

from fogorch.learning.federated.transfers import PIECE_BYTES
from tests.support.federations import Stepper, zero

NUMBERS = PIECE_BYTES // 2
MODEL_BYTES = 4 * NUMBERS
ZONES = {"x1": "a", "x2": "a", "x3": "a", "x4": "a", "y1": "b", "y2": "b"}


@pytest.fixture
def fleet(make_world):
    return make_world("a1 a2 b1 b2")


def crossings(fleet, call):
    return round(fleet.network.sent_bytes[call] / MODEL_BYTES)


def test_a_model_crosses_into_a_zone_once_and_its_updates_leave_as_one(fleet):
    participants = {name: Stepper(1 if zone == "a" else 4) for name, zone in ZONES.items()}
    (first,) = fleet.train(
        participants, zero(NUMBERS), zones=ZONES, shapes="hierarchy", rule="mean", quorum=6
    )
    assert (first.updates, {t.member: t.node[0] for t in first.traces}) == (6, ZONES)
    assert (crossings(fleet, "Take"), crossings(fleet, "Hand")) == (2 + 2, 2)  # The result is validated too.
    assert fleet.result() == 2


def test_a_saboteur_is_found_within_its_zone(fleet):
    participants = {name: Stepper(-9 if name == "x2" else 1) for name in ZONES}
    (first,) = fleet.train(participants, zones=ZONES, shapes="hierarchy", quorum=6)
    assert all(trace.node for trace in first.traces)
    assert ([t.member for t in first.traces if t.left_out], fleet.result()) == (["x2"], 1)


@pytest.mark.parametrize("rule", ["guarded", "median", "trimmed_mean", "multi_krum"])
def test_a_few_outside_the_zones_do_not_outvote_them(fleet, rule):
    participants = {name: Stepper() for name in ZONES} | {name: Stepper(-9) for name in ("l1", "l2", "l3")}
    fleet.train(participants, zones=ZONES, shapes="hierarchy", quorum=9, rule=rule, faulty=0.4)
    assert fleet.result() == pytest.approx(1)


def test_a_large_zone_does_not_make_an_outlier_of_a_small_one(fleet):
    participants = {name: Stepper(1 if zone == "a" else -1) for name, zone in ZONES.items()}
    (first,) = fleet.train(participants, zones=ZONES, shapes="hierarchy", quorum=6)
    assert (first.updates, fleet.result()) == (6, pytest.approx(1 / 3))


def test_a_zone_whose_nodes_die_in_a_round_reports_directly(fleet):
    fleet.owner.federations.create("f", is_open=True, rounds=2, shapes="hierarchy", quorum=6)
    fleet.add_participants(zones=ZONES, **{name: Stepper(takes_s=5 * (name == "y1")) for name in ZONES})
    fleet.owner.federations.start("f", zero())
    fleet.run_for(2)
    for node in ("b1", "b2"):
        fleet.stop_agent(node)
    rounds = fleet.finish(within_s=1000)
    assert [[t.node for t in r.traces if t.member[0] == "y"] for r in rounds] == [["", ""]] * 2
    assert fleet.result() == 2


def test_pulls_in_one_zone_share_one_transfer(fleet, tmp_path):
    fleet.owner.registry.push("m", zero(NUMBERS))
    fleet.owner.registry.share("m", readers="*")
    for user in ("p", "q", "r"):
        fleet.of(user).registry.pull("m", tmp_path / user, zone="b")
    assert (crossings(fleet, "Download"), crossings(fleet, "Borrow")) == (1, 3)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_a_zones_second_batch_in_a_round_counts_beside_its_first(fleet):
    participants = {"x1": Stepper(1), "x2": Stepper(3, takes_s=22)}
    (first,) = fleet.train(
        participants, zones=ZONES, shapes="hierarchy", rule="mean", deadline_s=24, quorum=2
    )
    assert all(trace.node for trace in first.traces)
    assert (first.updates, fleet.result()) == (2, 2)


def test_a_zone_gains_no_votes_by_a_second_batch(fleet):
    zones = {f"x{number}": "a" for number in range(6)} | {"y1": "b", "y2": "b"}
    participants = {name: Stepper(1 if zone == "a" else -1) for name, zone in zones.items()}
    participants["x5"] = Stepper(1, takes_s=22)
    (first,) = fleet.train(participants, zones=zones, shapes="hierarchy", deadline_s=24, quorum=8)
    assert (first.updates, fleet.result()) == (8, pytest.approx(1 / 2))
