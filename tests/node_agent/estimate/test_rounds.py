"""Stories about federated learning, on virtual time."""

import contextlib
from dataclasses import replace

import pytest

from controller.database import Database
from fogorch.client import InputError, NotFoundError, UnreachableError
from fogorch.codec import wire
from fogorch.errors import DeniedError
from fogorch.learning import calls, models
from fogorch.learning.estimator.network import untrained
from fogorch.learning.messages import RELEASE_KEY, Model, Release, Update, ZoneRound
from fogorch.spec.resources import Resources
from node_agent.estimate.model_selector import ZONE_MODELS
from node_agent.store.records import RECORDS
from sim.learning import make_liar
from tests.support.learners import PACE, LearningFleet

ZONE = ("a1", "a2", "a4", "a8", "a3")


@pytest.fixture
def make_fleet():
    with contextlib.ExitStack() as cleanup:
        yield lambda *names, **options: cleanup.enter_context(
            contextlib.closing(LearningFleet(*names, **options))
        )


@pytest.fixture
def fleet(make_fleet):
    fleet = make_fleet(*ZONE, round_every_s=100)
    fleet.add_controller("cloud", PACE)
    return fleet


def slow_down(fleet, delay_s, *names):
    for name in names or fleet.machines:
        fleet.machines[name].worker.delay_s = delay_s


def damaged(model):
    return replace(model, data=model.data[:-4] + b"\1\2\3\4")


def test_the_node_with_most_to_spare_leads_each_zone_and_every_node_gets_a_better_model(make_fleet):
    fleet = make_fleet("a1", "a2", "a8", "b2", "b4", "b8")
    fleet.machines["b8"].meter.load = Resources(memory_bytes=6 * 2**30)
    fleet.add_controller("cloud", PACE)
    ended = fleet.await_round(1)
    assert [(part.zone, part.leader, part.nodes) for part in ended.zones] == [("a", "a8", 3), ("b", "b4", 3)]
    assert (ended.outcome[:9], ended.dropped) == ("version 1", {})
    for info in fleet.learners().values():
        assert (info.global_version, info.losses[info.uses]) == (1, min(info.losses.values()))
        assert max(info.losses["global"], info.losses["zone"]) < info.losses["starting"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("after_s", [0, 3])
def test_a_round_ends_well_when_its_leader_dies_and_nobody_trains_twice(make_fleet, seed, after_s):
    fleet = make_fleet(*ZONE, seed=seed)
    fleet.add_controller("cloud", PACE)
    slow_down(fleet, 2)
    slow_down(fleet, 5, "a8")
    leader = fleet.await_leader()
    fleet.run_for(after_s)
    fleet.machines[leader].power_off()
    ended = fleet.await_round(1)
    assert (leader, ended.zones[0].leader, ended.zones[0].nodes, ended.outcome[:9]) == (
        "a8",
        "a4",
        4,
        "version 1",
    )
    assert [fleet.machines[name].worker.jobs for name in fleet.other_than(leader)] == [1] * 4


@pytest.mark.parametrize("victim", ZONE)
def test_a_round_survives_the_loss_of_any_node_even_its_gateway(make_fleet, victim):
    fleet = make_fleet(*ZONE)
    fleet.add_controller("cloud", replace(PACE, deadline_s=60))
    slow_down(fleet, 2)
    fleet.await_leader()
    fleet.machines[victim].power_off()
    assert fleet.await_round(1).outcome[:9] == "version 1"


def test_a_leader_that_cannot_reach_the_controller_makes_way(fleet):
    fleet.partition(["a8"], ["cloud"])
    assert fleet.await_round(1).zones[0].leader == "a4"


@pytest.mark.parametrize("gone", [(), ("a2",)], ids=["both slow", "one gone"])
def test_slow_nodes_are_left_behind_at_the_deadline_and_placement_does_not_wait(fleet, gone):
    slow_down(fleet, 1000, "a1", "a2")
    fleet.await_leader()
    for name in gone:
        fleet.machines[name].power_off()
    fleet.deploy("web", replicas=3)
    fleet.run_for(4 if gone else 2)
    assert (fleet.running_slots("web"), fleet.releases().rounds[0].phase) == ([0, 1, 2], "training")
    ended = fleet.await_round(1)
    assert (ended.zones[0].nodes, ended.dropped, ended.outcome[:9]) == (
        3,
        {"no update in time": 2},
        "version 1",
    )


def test_training_waits_for_low_load_and_yields_when_it_rises(make_fleet):
    fleet = make_fleet("a4", round_every_s=200)
    machine = fleet.machines["a4"]
    machine.meter.load, machine.worker.delay_s = Resources(3000), 40
    fleet.run_for(150)
    fleet.await_leader()
    fleet.run_for(45)
    assert machine.worker.jobs == 0
    for cpu_millis, duration_s in ((0, 15), (4000, 50)):
        machine.meter.load = Resources(cpu_millis)
        fleet.run_for(duration_s)
    assert (machine.worker.jobs, len(fleet.events("training-yielded"))) == (0, 1)
    machine.meter.load = Resources()
    fleet.run_for(70)
    assert (machine.worker.jobs, fleet.learners()["a4"].uses) == (1, "zone")


def test_with_the_controller_down_the_zone_learns_alone_and_rejoins_later(fleet):
    fleet.await_round(1)
    fleet.controllers[0].kill()
    fleet.run_for(130)
    report = fleet.client().estimator()
    assert (report.releases, "nothing listens" in report.trouble) == (None, True)
    assert {(i.last_round.alone, i.last_round.nodes) for i in report.learners} == {(True, 5)}
    with pytest.raises(UnreachableError):
        fleet.client().pin_estimator()
    fleet.loop.run(fleet.controllers[0].start())
    assert fleet.await_round(2).zones[0].nodes == 5


def test_a_second_controller_carries_the_round_on(make_fleet):
    fleet, database = make_fleet(*ZONE), Database.sqlite(None)
    first, _ = (fleet.add_controller(name, PACE, database) for name in ("cloud-1", "cloud-2"))
    slow_down(fleet, 3)
    fleet.await_leader()
    first.kill()
    assert (fleet.await_round(1).outcome[:9], fleet.releases().controller) == ("version 1", "cloud-2")


def test_a_controller_that_has_lost_its_database_gets_the_model_back_from_the_nodes(fleet):
    fleet.await_round(1)
    checksum = fleet.releases().versions[1].checksum
    fleet.controllers[0].kill()
    fleet.add_controller("anew", PACE)
    assert (fleet.await_round(1).base, fleet.releases().versions[1].checksum) == (1, checksum)


@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        ("garbage", "far from the others"),
        ("huge", "far from the others"),
        ("nan", "numbers that are not finite"),
    ],
)
def test_a_lie_is_dropped_and_counted(fleet, lie, reason):
    make_liar(fleet.machines["a2"], lie)
    ended = fleet.await_round(1)
    assert (ended.dropped, ended.outcome[:9]) == ({reason: 1}, "version 1")


def test_updates_of_a_wrong_shape_or_a_stale_round_are_dropped_and_counted(fleet):
    slow_down(fleet, 5)
    leader = fleet.await_leader()
    fleet.run_for(1)
    base, model = fleet.releases().versions[0].checksum, models.pack(untrained())
    for node, update in (
        ("a1", Update(7, base, 10, model)),
        ("a2", Update(1, base, 10, models.pack({"bias0": untrained()["bias0"]}))),
        ("a3", Update(1, base, 10, damaged(model))),
    ):
        fleet.loop.run(fleet.machines[node].agent.peers.call(leader, calls.SEND_UPDATE, update))
    assert fleet.await_round(1).dropped == {"a stale round": 1, "wrong shapes": 1, "a wrong checksum": 1}


def test_a_worse_model_replaces_nothing(fleet):
    for machine in fleet.machines.values():
        make_liar(machine, "flipped")
    assert fleet.await_round(1).outcome.startswith("rejected")
    assert {(info.global_version, "zone" in info.losses) for info in fleet.learners().values()} == {
        (0, False)
    }


def test_a_stolen_node_can_force_no_model_on_the_others(fleet):
    fleet.await_round(1)
    thief, bad = fleet.machines["a1"].agent, models.pack(untrained())
    fleet.loop.run(thief.peers.call("a2", calls.END_ROUND, ZoneRound(2, True, "a1", 5, {}, "trust me", bad)))
    assert fleet.learners()["a2"].uses == "global"
    with pytest.raises(DeniedError, match="may not sign a model"):
        thief.records.verify(thief.keyring.sign(Release(99, 99, bad, pinned=True)))


def test_a_pin_holds_every_node_to_one_version_and_a_rollback_lets_learning_go_on(fleet):
    fleet.await_round(1)
    client = fleet.client()
    client.pin_estimator(0)
    fleet.run_for(3 * PACE.every_s)
    assert {(info.uses, info.global_version) for info in fleet.learners().values()} == {("global", 0)}
    assert len(fleet.releases().rounds) == 1
    client.unpin_estimator()
    assert (fleet.await_round(2).base, fleet.releases().current) == (0, 2)
    assert (client.roll_back_estimator().current, fleet.await_round(3).base) == (0, 0)
    with pytest.raises(NotFoundError, match="no version 77"):
        client.pin_estimator(77)


def test_a_damaged_version_falls_back_to_the_last_good_one(fleet):
    fleet.await_round(1)
    with fleet.controllers[0].database.transaction() as records:
        records.put(damaged(records.get(Model, "1")), "1")
    releases = fleet.releases()
    assert (releases.current, [version.is_damaged for version in releases.versions]) == (0, [False, True])
    with pytest.raises(InputError, match="version 1 is damaged"):
        fleet.client().pin_estimator(1)


def test_a_node_whose_stored_models_are_damaged_uses_the_last_good_ones(make_fleet):
    fleet = make_fleet("a1", "a2")
    fleet.add_controller("cloud", PACE, first=untrained())
    fleet.await_round(2)
    fleet.stop_agent("a1")
    machine = fleet.machines["a1"]
    latest, earlier, store = (machine.store.table(table) for table in (*ZONE_MODELS, RECORDS))
    latest[""] = damaged(latest[""])
    release = wire.decode(Release, store[RELEASE_KEY].payload)
    store[RELEASE_KEY] = replace(
        store[RELEASE_KEY], payload=wire.encode(replace(release, model=damaged(release.model)))
    )
    fleet.start("a1")
    assert (models.pack(machine.agent.selector.weights["zone"]), machine.agent.selector.uses) == (
        earlier[""],
        "starting",
    )
    fleet.run_for(3)
    assert fleet.learners()["a1"].global_version == 2


def test_a_controller_whose_clock_is_set_back_still_opens_rounds(fleet):
    fleet.await_round(1)
    fleet.controllers[0].clock.calendar_offset_s = 0
    assert fleet.await_round(2).zones[0].nodes == 5


def test_a_rollback_undoes_the_zone_model_too(fleet):
    fleet.await_round(1)
    fleet.client().roll_back_estimator()
    fleet.run_for(35)
    assert not any("zone" in info.losses for info in fleet.learners().values())


def test_a_leader_with_no_samples_carries_its_zone_on_from_the_zone_model(fleet):
    fleet.await_round(1)
    fleet.add("a99", zone="a")
    fleet.start("a99")
    fleet.await_round(2)
    selector = fleet.machines["a99"].agent.selector
    assert selector.uses == "global"
    assert selector.base is selector.weights["zone"]


def test_a_new_database_with_another_first_model_takes_over_before_any_round(fleet):
    fleet.run_for(10)
    fleet.controllers[0].kill()
    fleet.add_controller("anew", PACE, first=untrained())
    assert fleet.await_round(1).outcome.startswith("version 1")


def test_rounds_go_on_from_a_model_of_the_first_release(make_fleet):
    fleet, old = make_fleet("a1", "a2"), untrained() | {"weights0": untrained()["weights0"][:-2]}
    fleet.add_controller("cloud", PACE, first=untrained())
    fleet.releases()
    with fleet.controllers[0].database.transaction() as records:
        records.put(models.pack(old), "0")
    assert (fleet.await_round(1).outcome[:9], fleet.releases().versions[0].is_damaged) == ("version 1", False)
