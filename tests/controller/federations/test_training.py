"""Rounds, on virtual time."""

import hashlib
import itertools
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from fogorch.client import DeniedError, InputError, Method, Status
from fogorch.client.federated import participant, runner
from fogorch.client.federated.runner import packed
from fogorch.learning.federated import calls
from fogorch.learning.federated.messages import WorkItem, WorkKind, WorkRequest
from fogorch.learning.federated.transfers import PIECE_BYTES
from tests.support.federations import Stepper, zero


def three():
    return {"x": Stepper(1, 10), "y": Stepper(1.2, 10), "z": Stepper(1.4, 20)}


def test_fedavg_weighs_by_samples_and_promotes_each_better_result(world):
    participants = three()
    rounds = world.train(participants, rounds=3, quorum=3, settings={"epochs": 2})
    assert world.result() == pytest.approx(3 * 1.25)
    assert [(r.number, r.updates, r.verdict.partition(":")[0]) for r in rounds] == [
        (number, 3, "promoted") for number in (1, 2, 3)
    ]
    assert (rounds[-1].loss, rounds[-1].metrics) == (pytest.approx(96.25), {"first": pytest.approx(3.75)})
    assert [(r.number, r.settings, r.mu) for r, _ in participants["x"].seen] == [
        (n, {"epochs": 2}, 0) for n in (1, 2, 3)
    ]
    assert world.owner.registry.show("f").current == rounds[-1].version
    assert [r.number for r in world.owner.federations.watch("f")] == [1, 2, 3]


def test_a_worse_result_stays_interim_and_subscribers_hear_only_of_promotions(world):
    heard = []
    world.owner.federations.create("f", is_open=True, rounds=4)
    world.run_as("owner", lambda client, _: heard.extend(v.round for v in client.registry.subscribe("f")))
    world.add_participants(x=Stepper(goal=2, takes_s=1))
    world.owner.federations.start("f", zero())
    rounds = world.finish()
    assert [r.verdict.partition(":")[0] for r in rounds] == ["promoted", "promoted", "interim", "interim"]
    assert (heard, world.owner.registry.weights("f")["w"][0], world.result()) == ([1, 2], 2, 4)


def test_fedprox_tells_participants_its_mu(world):
    world.train({"x": (x := Stepper())}, method="fedprox", mu=0.5)
    assert (x.seen[0][0].method, x.seen[0][0].mu) == (Method.FEDPROX, 0.5)


def test_in_a_ring_each_goes_on_from_the_last_and_the_order_changes(world):
    participants = {name: Stepper() for name in "vwxyz"}
    world.train(participants, method="fedsgd", rounds=3, quorum=5)
    orders = [
        sorted(participants, key=lambda name: participants[name].seen[number][1]) for number in range(3)
    ]
    assert sorted(start for each in participants.values() for _, start in each.seen) == list(range(15))
    assert (world.result(), len({tuple(order) for order in orders}) > 1) == (15, True)


def test_the_shape_can_change_from_round_to_round(world):
    rounds = world.train({"x": Stepper(), "y": Stepper()}, shapes=("star", "ring"), rounds=4, rule="mean")
    assert [r.shape for r in rounds] == ["star", "ring", "star", "ring"]
    assert world.result() == 2 * (1 + 1.5)


def test_only_some_are_asked_in_each_round_and_all_get_a_turn(world):
    participants = {name: Stepper() for name in "wxyz"}
    rounds = world.train(participants, rounds=12, per_round=2)
    assert ({r.updates for r in rounds}, all(each.seen for each in participants.values())) == ({2}, True)


def test_a_round_that_is_tried_again_asks_others_than_those_who_failed(world):
    participants = {name: Stepper(samples=0) for name in "vwxy"} | {"z": Stepper()}
    assert [r.traces[0].member for r in world.train(participants, rounds=3, per_round=1)] == ["z"] * 3


def test_one_answer_of_many_does_not_promote_a_result(world):
    participants = {"x": Stepper()} | {name: Stepper(takes_s=25) for name in "yz"}
    assert world.train(participants, rounds=2, deadline_s=5)[0].verdict == "interim: too few judged it"


def test_watching_says_what_an_idle_federation_waits_for(world):
    heard = []
    world.owner.federations.create("f", is_open=True, quorum=2)
    for _ in range(2):
        world.run_as("owner", lambda client, _: list(client.federations.watch("f", on_notice=heard.append)))
        world.run_for(1)
        if len(heard) == 1:
            world.owner.federations.start("f", zero())
    assert ("federation start f" in heard[0], "needs 2 of them" in heard[1]) == (True, True)


def test_a_participant_gives_the_first_weights_if_the_owner_has_none(world):
    x = Stepper()
    x.weights = lambda: {"w": np.full(4, 7, np.float32)}
    world.owner.federations.create("f", is_open=True, rounds=1)
    world.add_participants(x=x)
    world.owner.federations.start("f")
    world.finish()
    assert world.result() == 8


def test_a_round_waits_for_its_quorum_and_says_so(world):
    world.owner.federations.create("f", is_open=True, rounds=1, quorum=2)
    world.add_participants(x=Stepper())
    world.owner.federations.start("f", zero())
    world.run_for(200)
    waiting = world.owner.federations.show("f")
    assert (waiting.round, waiting.notices[-1].text) == (0, "round 1 waits for a quorum of 2")
    world.add_participants(y=Stepper())
    assert world.finish()[0].updates == 2


def test_a_waiting_round_goes_on_with_no_retry_once_its_quorum_is_lowered(world):
    world.owner.federations.create("f", is_open=True, rounds=1, quorum=2)
    world.add_participants(x=Stepper())
    world.owner.federations.start("f", zero())
    world.run_for(20)
    world.owner.federations.update("f", quorum=1)
    assert world.finish()[0].updates == 1
    assert [each.text for each in world.owner.federations.show("f").notices if "it needs" in each.text] == []


def test_a_round_goes_on_at_its_deadline_without_a_slow_participant(world):
    (first,) = world.train({"x": Stepper(), "slow": Stepper(5, takes_s=25)}, deadline_s=10)
    assert (first.updates, first.duration_s, world.result()) == (1, pytest.approx(10, abs=0.1), 1)


def test_a_dead_participant_holds_up_one_round_for_half_a_minute_and_no_other(world):
    world.owner.federations.create("f", is_open=True, rounds=3)
    user_threads = world.add_participants(x=Stepper(), dead=Stepper())
    world.owner.federations.start("f", zero())
    user_threads["dead"].kill()
    durations = [r.duration_s for r in world.finish()]
    assert (25 < durations[0] < 35, max(durations[1:]) < 1) == (True, True)


class Sender(Stepper):
    def __init__(self, weights, samples=10):
        super().__init__(samples=samples)
        self._sent = weights

    def fit(self, weights, current):
        return self._sent, self.samples


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ({"w": np.ones(5)}, "wrong shapes"),
        ({"v": np.ones(4)}, "wrong shapes"),
        ({"w": np.ones(PIECE_BYTES)}, "wrong shapes"),
        ({"w": np.array([1, 1, np.nan, 1])}, "numbers that are not finite"),
        ({"w": np.full(4, 1e300)}, "numbers that are not finite"),
    ],
)
def test_a_bad_update_is_refused_with_its_reason_and_the_round_goes_on(world, sent, reason):
    rounds = world.train({"x": Stepper(), "bad": Sender(sent)}, rounds=2)
    assert [[(t.member, t.left_out) for t in r.traces] for r in rounds] == [[("bad", reason), ("x", "")]] * 2
    assert (world.result(), world.members()["bad"].reward) == (2, 0)


@pytest.mark.parametrize("size", [4, PIECE_BYTES])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda payload: payload._replace(sha512="0" * 128), "a wrong checksum"),
        (lambda payload: payload.of(b"\x80\x04pickled"), "no arrays that NumPy can read"),
    ],
)
def test_what_is_not_as_named_or_holds_no_arrays_is_refused(world, monkeypatch, size, spoil, reason):
    def pack(weights, like):
        return (spoil if weights["w"][0] == 9 else lambda payload: payload)(packed(weights, like))

    monkeypatch.setattr(participant, "packed", pack)
    (first,) = world.train({"x": Stepper(), "bad": Stepper(9)}, zero(size))
    assert (first.traces[0].left_out, world.result()) == (reason, 1)


@pytest.mark.parametrize(
    ("method", "returned", "why"),
    [
        ("fit", ([1, 2], 1), "weights are a dict"),
        ("fit", ({"w": [[1], [1, 2]]}, 1), "must be arrays of numbers"),
        ("fit", (zero(), 1, "text"), "may add a dict"),
        ("fit", (zero(), 1, {"a": "x" * 10**5}), "`fit` has returned cannot be sent"),
        ("evaluate", {"loss": 1}, "must return a loss"),
        ("evaluate", (1, {"a": object()}), "`evaluate` has returned cannot be sent"),
    ],
)
def test_a_participant_whose_code_fails_gets_its_own_error_and_holds_nobody_up(world, method, returned, why):
    setattr(bad := Stepper(), method, lambda *_: returned)
    world.owner.federations.create("f", is_open=True, rounds=2)
    user_threads = world.add_participants(x=Stepper(), bad=bad)
    world.owner.federations.start("f", zero())
    failed = world.finish()[method == "evaluate"]
    assert (failed.duration_s < 1, failed.traces[0].left_out) == (True, "it failed with InputError")
    assert why in str(user_threads["bad"].result)


def test_lineage_has_each_update_and_a_participant_sees_only_its_own(world):
    (first,) = world.train(three())
    sent = hashlib.sha512(packed({"w": np.full(4, 1.2, np.float32)}).data).hexdigest()
    (own,) = world.of("y").federations.lineage("f")[0].traces
    assert (own.member, own.sha512, own.base, own.metadata) == (
        "y",
        sent,
        packed(zero()).sha512,
        {"step": 1.2},
    )
    assert ([t.member for t in first.traces], own in first.traces) == (["x", "y", "z"], True)
    assert [member.name for member in world.of("y").federations.show("f").members] == ["y"]
    with pytest.raises(DeniedError, match="only those who take part"):
        world.of("stranger").federations.lineage("f")


def test_rewards_follow_contributions_and_a_saboteur_ranks_last(world):
    world.train(three() | {"liar": Stepper(-3, 10**6)}, rounds=2, reward=50)
    members = world.members()
    assert sum(member.reward for member in members.values()) == pytest.approx(100)
    assert members["z"].reward > members["x"].reward > members["liar"].reward == 0
    assert (members["liar"].score < 0 < members["x"].score, members["liar"].left_out) == (True, 2)


def test_validation_data_withstands_a_majority_of_saboteurs(world):
    participants = {"x": Stepper(10), **{name: Stepper(-50) for name in ("l1", "l2", "l3")}}
    rounds = world.train(participants, aggregator=Stepper(), rule="validation", rounds=2, quorum=4)
    assert [t.left_out for t in rounds[1].traces] == ["harmful on the validation data"] * 3 + [""]
    assert world.owner.registry.weights("f")["w"][0] == 20


def test_validation_data_leaves_the_model_as_it_is_if_all_updates_harm_it(world):
    (first,) = world.train({"l1": Stepper(-50), "l2": Stepper(-60)}, aggregator=Stepper(), rule="validation")
    assert (first.updates, world.result()) == (0, 0)


def test_the_owner_can_aggregate_in_its_own_way(world):
    class Largest:
        def aggregate(self, base, updates):
            return {"w": np.max([u.weights["w"] for u in updates.values()], axis=0)}, {"x": -1}

    (first,) = world.train(three(), aggregator=Largest(), rule="own")
    assert (world.result(), first.updates) == (pytest.approx(1.4), 2)


def test_an_aggregator_that_lacks_what_the_federation_needs_is_told_so(world):
    world.owner.federations.create("f", rule="own")
    with pytest.raises(InputError, match="needs a method `aggregate`"):
        world.owner.federations.aggregate("f", Stepper())


def test_in_split_learning_a_device_gets_only_its_own_layers(world):
    class Device:
        def fit(self, weights, current):
            given.append(sorted(weights))
            reply = current.consult({"activations": weights["device.w"] + 1})
            return {"device.w": reply["echo"]}, 1

    class Server:
        def serve(self, weights, batch, current):
            weights["w"] = weights["w"] + batch["activations"][0]
            return {"echo": batch["activations"]}

    given, first = [], zero() | {"device.w": np.zeros(PIECE_BYTES // 2, np.float32)}
    world.train(
        {"x": Device(), "y": Device()}, first, aggregator=Server(), method="split", rounds=2, quorum=2
    )
    result = world.owner.registry.weights("f:latest")
    assert (given, result["device.w"][0], result["w"][0]) == ([["device.w"]] * 4, 4, 1 + 2 + 3 + 4)


def test_a_split_round_begins_anew_if_the_aggregator_restarts_in_it(world):
    class Device(Stepper):
        def fit(self, weights, current):
            for _ in range(2):
                current.consult(zero())
                self.user_thread.sleep(4)
            return weights, 1

    class Server:
        def serve(self, weights, batch, current):
            weights["w"] += 1

    def aggregate(client, _):
        client.federations.aggregate("f", Server())

    world.owner.federations.create("f", is_open=True, rounds=1, method="split")
    world.add_participants(x=Device())
    server = world.run_as("owner", aggregate)
    world.owner.federations.start("f", zero() | {"device.w": np.zeros(1, np.float32)})
    world.run_for(2)
    server.kill()
    world.run_as("owner", aggregate)
    world.finish()
    assert world.result() == 2


@pytest.mark.parametrize("successor", ["cloud", "other"])
def test_it_resumes_when_its_controller_restarts_or_another_takes_over(world, successor):
    participants = {"x": Stepper(takes_s=2), "y": Stepper(takes_s=4)}
    world.owner.federations.create("f", is_open=True, rounds=5, quorum=2)
    world.add_participants(**participants)
    world.owner.federations.start("f", zero())
    world.run_for(11)
    assert world.owner.federations.show("f").round == 2
    world.restart_controller(successor)
    world.owner = world.of("owner")
    assert ([r.updates for r in world.finish()], world.result()) == ([2] * 5, 5)
    assert [len(each.seen) for each in participants.values()] == [5, 5]


def test_a_cancelled_federation_ends_its_participants_and_can_go_on(world):
    federations = world.owner.federations
    federations.create("f", is_open=True, rounds=6)
    user_threads = world.add_participants(x=Stepper(takes_s=2))
    federations.start("f", zero())
    world.run_for(5)
    federations.cancel("f")
    world.run_for(5)
    assert (user_threads["x"].result.status, world.result()) == (Status.CANCELLED, 2)
    federations.start("f")
    world.add_participants(x=Stepper())
    assert (len(world.finish()), world.result()) == (6, 6)


def test_an_expelled_or_revoked_participant_is_out_at_once(world):
    world.owner.federations.create("f", is_open=True, rounds=1)
    user_threads = world.add_participants(x=Stepper(takes_s=20), out=Stepper(2), gone=Stepper(takes_s=15))
    world.owner.federations.start("f", zero())
    world.run_for(1)
    world.owner.federations.expel("f", "out")
    world.client().revoke_user("gone")
    assert [t.member for t in world.finish()[0].traces] == ["x"]
    assert ("expelled" in str(user_threads["out"].result), "revoked" in str(user_threads["gone"].result)) == (
        True,
        True,
    )


def test_old_results_are_cleared_away_but_not_the_one_in_use(world):
    world.train({"x": Stepper(goal=1)}, rounds=15)
    info = world.owner.registry.show("f")
    assert [v.round for v in info.versions if v.federation] == [1, *range(6, 16)]
    assert info.version().round == 1


@pytest.mark.parametrize(("limit", "first"), [(50, "its machine was busy"), (100, "")])
def test_a_busy_machine_sits_a_round_out_unless_any_load_will_do(world, monkeypatch, limit, first):
    def program(client, user_thread):
        monkeypatch.setattr(psutil, "cpu_percent", lambda wait_s: user_thread.sleep(wait_s) or next(loads))
        client.federations.participate("f", Stepper(), train_below=limit)

    loads = itertools.chain([100] * 7, itertools.repeat(10))
    world.owner.federations.create("f", is_open=True, rounds=2, deadline_s=10)
    world.add_participants(x=Stepper())
    world.run_as("busy", program)
    world.run_for(1)
    world.owner.federations.start("f", zero())
    assert [r.traces[0].left_out for r in world.finish()] == [first, ""]


def test_a_participant_says_that_it_is_alive_while_it_trains(monkeypatch):
    class Patient:
        def fit(self, weights, current):
            assert beat.wait(60)
            return weights, 1

    monkeypatch.setattr(runner, "SILENCE_S", 0.01)
    items = [WorkItem(WorkKind.TRAIN, 1, 1, packed(zero()).blob(inline=True)), WorkItem(WorkKind.END)]
    beat, controllers = threading.Event(), mock.Mock(**{"call.side_effect": items})
    controllers.call_known.side_effect = lambda *_: beat.set()
    controllers.connection.now.return_value = 0
    participant.ParticipantRunner(controllers, "f", "", Patient(), 0, print).run()
    assert controllers.call_known.call_args.args[:2] == (calls.WORK, WorkRequest("f"))


def test_the_participant_in_the_manual_learns(world):
    page, names = Path(__file__).parents[3] / "docs/guides/federations.md", {}
    exec(page.read_text().partition("```python")[2].partition("```")[0], names)
    rounds = world.train({"x": names["Site"]()}, names["Site"]().weights(), rounds=15)
    assert rounds[-1].loss < 0.01
