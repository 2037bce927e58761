"""Stories about where work lands, and what users are told when it does not."""

from collections import Counter
from dataclasses import replace

import pytest

from fogorch.client import NotFoundError
from fogorch.codec import wire
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Port, Volume
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import AT_RANDOM, BEST
from sim.stacks import MIB, compose_of, group_of_one

GPU = (Constraint("node.labels.gpu", "true"),)


def test_replicas_spread_evenly_and_each_runs_once(zone):
    zone.deploy("web", replicas=30)
    zone.settle()
    assert zone.running_slots("web") == list(range(30))
    assert set(Counter(node for _, node in zone.running("web")).values()) == {6}
    assert zone.starts() == 30


def test_more_replicas_than_one_bid_covers_are_all_placed(make_zone):
    zone = make_zone("ab")
    zone.deploy("web", replicas=200, memory_mib=1, cpu_millis=1)
    zone.run_for(5)
    assert zone.running_slots("web") == list(range(200))


def test_work_that_fits_nowhere_waits_says_why_and_starts_when_room_appears(make_zone):
    zone = make_zone("abc", memory_mib=1000, labels={"a": {"gpu": "true"}, "b": {"gpu": "true"}})
    zone.deploy("hog", replace(group_of_one("app", replicas=2, memory_mib=800), constraints=GPU))
    zone.settle()
    zone.deploy("late", replace(group_of_one("app", memory_mib=300), constraints=GPU))
    zone.run_for(120)
    assert zone.waiting("late") == ["2 nodes short of memory, 1 without node.labels.gpu == true"]
    (placement,) = zone.client().why("late")
    assert [str(bid.refusal) for bid in placement.bids] == [
        *["short of memory (needs 300 MiB, has 200 MiB)"] * 2,
        "without node.labels.gpu == true (not set)",
    ]

    zone.client().scale("hog", {"app": 1})
    zone.run_for(2)
    assert zone.running_slots("late") == [0]


def test_waiting_work_starts_on_a_node_that_joins(make_zone):
    zone = make_zone("ab")
    zone.deploy("late", replace(group_of_one("app"), constraints=GPU))
    zone.run_for(120)
    zone.add("c", labels={"gpu": "true"})
    zone.start("c")
    zone.run_for(3)
    assert zone.host_of("late") == "c"


def test_a_port_is_given_once_on_each_node_and_never_over_a_foreign_container(make_zone):
    zone = make_zone("abc")
    zone.machines["b"].engine.foreign_ports.append(Port(80, 8080))
    zone.machines["b"].engine.resume()
    zone.deploy("web", replicas=3, port=8080)
    zone.run_for(3)
    assert sorted(node for _, node in zone.running("web")) == ["a", "c"]
    assert zone.waiting("web") == ["3 nodes with port 8080/tcp in use"]


def test_a_missing_external_volume_is_a_reason_to_refuse(zone):
    zone.machines["d"].engine.volumes.add("app")
    zone.machines["d"].engine.resume()
    zone.deploy("db", replace(group_of_one("app", has_data=True), volumes=(Volume("app", external=True),)))
    zone.run_for(3)
    assert zone.host_of("db") == "d"


def test_live_load_steers_work_away(zone):
    for name in "abde":
        zone.machines[name].meter.load = Resources(cpu_millis=3000)
    zone.run_for(30)
    zone.deploy("web")
    zone.settle()
    assert zone.host_of("web") == "c"


def test_a_global_service_runs_on_each_eligible_node_and_on_those_that_join(make_zone):
    zone = make_zone("abc", labels={"a": {"gpu": "true"}, "c": {"gpu": "true"}})
    zone.deploy("probe", replace(group_of_one("app", everywhere=True), constraints=GPU))
    zone.add("d", labels={"gpu": "true"})
    zone.start("d")
    zone.run_for(3)
    assert zone.running("probe") == [(0, "a"), (0, "c"), (0, "d")]
    assert [task.node for task in zone.client().tasks("probe")] == ["a", "c", "d"]


def test_every_node_shows_the_same_bids_and_they_name_the_winner(zone):
    zone.deploy("web", replicas=3)
    zone.settle()
    (placements,) = {wire.encode(zone.client(via).why("web")[2]) for via in zone.machines}
    for placement in zone.client().why("web"):
        slot = Slot("web", "app", *placement.replicas)
        assert len(placement.bids) == 5
        assert (slot.replica, agreement.winner(slot, placement.bids)) in zone.running("web")
    assert b"balance" in placements


def test_a_dry_run_foretells_the_placement_and_changes_nothing(make_zone):
    zone = make_zone("abc", memory_mib=1000)
    compose = compose_of("web", group_of_one("app", replicas=5, memory_mib=600))
    *foretold, rest = zone.client().preview(compose).placements
    assert (rest.replicas, rest.summary) == ((3, 4), "would wait: 3 nodes short of memory")
    with pytest.raises(NotFoundError):
        zone.client().tasks("web")
    zone.client().deploy(compose)
    zone.settle()
    assert zone.running("web") == [(*placement.replicas, placement.node) for placement in foretold]


def test_a_large_zone_asks_few_nodes_and_widens_before_it_gives_up(make_zone):
    zone = make_zone([f"n{number}" for number in range(40)], memory_mib=1000)
    zone.network.calls.clear()
    zone.deploy("first")
    zone.settle()
    assert zone.network.calls[calls.ASK.name] <= BEST + AT_RANDOM

    # Gossip cannot show which node has the port free.
    for name in zone.other_than("n17"):
        zone.machines[name].engine.foreign_ports.append(Port(80, 8080))
        zone.machines[name].engine.resume()
    zone.machines["n17"].meter.load = Resources(3000, 500 * MIB)
    zone.run_for(60)
    zone.deploy("second", port=8080)
    zone.run_for(1)
    assert zone.host_of("second") == "n17"


def forged_bid(node, **parts):
    answer = wire._message_class(calls.ASK.reply)()
    answer.bid.node = node
    if parts:
        answer.bid.scores.add(terms=parts)
    return answer.SerializeToString()


@pytest.mark.parametrize(
    "nonsense",
    [
        lambda node: forged_bid(node, room=float("nan")),
        lambda node: forged_bid(node, room=float("inf")),
        lambda node: forged_bid("somebody-else", room=99.0),
        forged_bid,
        lambda node: b"",
        lambda node: b"\xff\xff\xff",
    ],
    ids=["nan", "infinity", "another's name", "no score", "empty", "garbage"],
)
def test_a_bad_bid_is_dropped_and_the_auction_goes_on(zone, nonsense):
    liars = []

    def tamper(node, call, data):
        if call is calls.ASK and not liars:
            liars.append(node)
        return nonsense(node) if call is calls.ASK and node in liars else data

    zone.network.tamper = tamper
    zone.deploy("web", replicas=8)
    zone.run_for(1)
    assert zone.running_slots("web") == list(range(8))
    assert liars[0] not in {node for _, node in zone.running("web")}
