"""Stories about nodes that are loaded, or that an operator has marked."""

from dataclasses import replace

import pytest

from fogorch.client import InputError, NotFoundError
from fogorch.records.taints import Effect, Taint, TaintOrder
from fogorch.spec.resources import Resources
from node_agent.settings import TaintRules
from sim.stacks import group_of_one
from sim.world import SMALL_BOX


def load(zone, node, wait_s=60, **shares):
    amounts = {
        "cpu_millis": shares.get("cpu", 0) * SMALL_BOX.cpu_millis,
        "memory_bytes": shares.get("memory", 0) * SMALL_BOX.memory_bytes,
        "disk_bytes": shares.get("disk", 0) * SMALL_BOX.disk_bytes,
    }
    zone.machines[node].meter.load = Resources(**{field: int(amount) for field, amount in amounts.items()})
    zone.run_for(wait_s)


def hosts(zone, stack):
    return {node for _, node in zone.running(stack)}


def tolerating(*taints, **shape):
    return replace(group_of_one("app", **shape), tolerates=taints)


@pytest.mark.parametrize("axis", ["cpu", "memory", "disk"])
def test_a_loaded_node_is_tainted_loses_to_any_other_and_recovers(make_zone, axis):
    zone = make_zone("ab")
    load(zone, "a", **{axis: 0.65})
    assert (zone.taints("a"), zone.taints("b")) == ([f"{axis}:avoid"], [])
    zone.deploy("web", replicas=30)
    zone.settle()
    assert hosts(zone, "web") == {"b"}
    assert zone.client().why("web")[0].bids[1].scores[0].taints == (axis,)

    load(zone, "a", **{axis: 0.2})
    zone.deploy("next")
    zone.settle()
    assert (zone.taints("a"), zone.host_of("next")) == ([], "a")


def test_a_load_that_hovers_at_the_threshold_taints_once(make_zone):
    zone = make_zone("a")
    for share in [0.62, 0.57] * 10:
        load(zone, "a", 10, memory=share)
    assert (len(zone.events("tainted")), zone.events("untainted")) == (1, [])


def test_a_short_burst_of_cpu_does_not_taint(make_zone):
    zone = make_zone("a")
    load(zone, "a", 10, cpu=1)
    load(zone, "a", 10)
    assert zone.events("tainted") == []


def test_a_tainted_node_wins_when_no_other_fits_and_one_taint_beats_two(make_zone):
    zone = make_zone("abc")
    load(zone, "a", cpu=0.61, disk=0.61)
    load(zone, "b", cpu=0.85)
    zone.deploy("web", replicas=2, port=80)
    zone.run_for(5)
    assert hosts(zone, "web") == {"b", "c"}


def test_a_large_zone_is_searched_before_a_tainted_node_wins(make_zone):
    zone = make_zone([f"n{number}" for number in range(40)], checked=False)
    zone.deploy("filler", everywhere=True, port=80)
    for node in zone.other_than("n7"):
        zone.machines[node].meter.load = replace(Resources(), disk_bytes=int(0.7 * SMALL_BOX.disk_bytes))
    for machine in zone.machines.values():
        machine.agent.publisher._taints = tuple  # As if gossip had yet to tell of them.
    zone.run_for(6)
    for number in range(8):
        zone.deploy(f"web{number}")
    zone.run_for(5)
    assert {zone.host_of(f"web{number}") for number in range(8)} == {"n7"}


@pytest.mark.parametrize(
    ("rules", "share", "reason"),
    [(TaintRules(), 0.95, "with nearly full cpu"), (TaintRules(strict=True), 0.65, "with the taint cpu")],
)
def test_work_waits_for_a_node_that_is_nearly_full_or_strict(make_zone, rules, share, reason):
    zone = make_zone("a", taints=rules)
    load(zone, "a", cpu=share)
    zone.deploy("web")
    zone.run_for(60)
    assert zone.waiting("web") == [f"1 node {reason}"]
    load(zone, "a", 20)
    assert zone.running_slots("web") == [0]


def test_tolerating_load_does_not_reach_to_a_nearly_full_node(make_zone):
    zone = make_zone("a", taints=TaintRules(strict=True))
    load(zone, "a", cpu=0.65)
    zone.deploy("early", tolerating("cpu"))
    load(zone, "a", cpu=0.95)
    zone.deploy("late", tolerating("cpu"))
    zone.run_for(5)
    assert (zone.running_slots("early"), zone.running_slots("late")) == ([0], [])


def test_thresholds_can_be_moved_and_switched_off(make_zone):
    shares = {"cpu": 0.3, "memory": 1, "disk": 0.6}
    zone = make_zone("a", taints=TaintRules(shares, shares | {"cpu": 0.9}))
    load(zone, "a", cpu=0.35, memory=1.2)
    assert zone.taints("a") == ["cpu:avoid"]


def test_load_keeps_neither_an_update_nor_bound_data_nor_a_global_service_away(make_zone):
    zone = make_zone("a")
    zone.deploy("web")
    zone.deploy("db", has_data=True)
    zone.settle()
    zone.client().wait(zone.client().remove("db"))
    load(zone, "a", cpu=0.99)
    receipts = [zone.deploy("web", image="app:2"), zone.deploy("db", has_data=True)]
    for receipt in [*receipts, zone.deploy("probe", everywhere=True)]:
        assert len(zone.client().wait(receipt, timeout_s=10)) == 1


def test_an_operators_taint_keeps_off_all_new_work_that_does_not_tolerate_it(make_zone):
    zone = make_zone("ab")
    zone.deploy("old", replicas=2)
    zone.settle()
    zone.client("a").taint("b", "gpu")
    zone.deploy("plain", replicas=4)
    zone.deploy("keen", tolerating("gpu", replicas=4))
    zone.client().wait(zone.deploy("probe", everywhere=True))
    zone.run_for(2)
    found = [hosts(zone, stack) for stack in ("old", "plain", "keen", "probe")]
    assert found == [{"a", "b"}, {"a"}, {"a", "b"}, {"a"}]

    zone.machines["b"].kill_agent()
    zone.start("b")
    zone.run_for(2)
    assert zone.taints("b") == ["gpu:refuse"]
    zone.client("b").untaint("b", "gpu")
    zone.run_for(2)
    assert (zone.taints("b"), hosts(zone, "probe")) == ([], {"a", "b"})


def test_a_taint_for_a_node_that_is_away_takes_effect_when_it_returns(zone):
    zone.machines["e"].power_off()
    zone.run_for(10)
    zone.client().taint("e", "old-disk:avoid")
    zone.start("e")
    zone.run_for(5)
    assert zone.taints("e") == ["old-disk:avoid"]


def test_mistakes_about_taints_are_named(make_zone):
    client = make_zone(["rack"], taints=TaintRules(own=(Taint("lab", Effect.REFUSE),))).client()
    for error, words, act in [
        (NotFoundError, "did you mean 'rack'", lambda: client.taint("rak", "gpu")),
        (InputError, "set and clear the taint 'cpu' themselves", lambda: client.taint("rack", "cpu")),
        (InputError, "'refuse' or 'avoid'", lambda: client.taint("rack", "gpu:NoSchedule")),
        (NotFoundError, "has no taint 'gpu'", lambda: client.untaint("rack", "gpu")),
        (InputError, "start it without that flag", lambda: client.untaint("rack", "lab")),
    ]:
        with pytest.raises(error, match=words):
            act()


def test_a_node_cannot_taint_another(zone):
    thief, victim = (zone.machines[node].agent for node in "ab")
    order = thief.records.sign(TaintOrder("b", Taint("stolen", Effect.REFUSE), counter=1))
    victim.records.receive([order.signed], "a")
    zone.run_for(1)
    assert zone.taints("b") == []
