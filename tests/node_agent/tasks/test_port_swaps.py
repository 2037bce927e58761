"""Services that each need a port that the other holds change on a node in one step, or not at all."""

from itertools import product

import pytest

from tests.support.shop import Shop

ONE = {"deploy": {"replicas": 1}}
MODES = {"default": {}, "1": ONE, "2": {"deploy": {"replicas": 2}}, "global": {"deploy": {"mode": "global"}}}
PAIRS = list(product(MODES, repeat=2))


@pytest.fixture
def pair(make_zone, written):
    return Shop(make_zone("ab"), written)


@pytest.fixture
def box(make_zone, written):
    return Shop(make_zone("a"), written)


def published(shop):
    """By service, the ports of the containers that run."""
    found = {}
    for machine in shop.zone.machines.values():
        for key, container in machine.engine.containers.items():
            if container.running:
                found.setdefault(key.service, set()).update(port.published for port in container.ports)
    return found


def pass_on(shop, **wanted):
    """Deploys each service in a mode and with a port, and checks that it gets that port."""
    shop.deploy(**{name: MODES[mode] | {"ports": [f"{port}:80"]} for name, (mode, port) in wanted.items()})
    shop.zone.run_for(30)
    assert published(shop) == {name: {port} for name, (_, port) in wanted.items()}


def test_groups_swap_ports_without_restarting_their_other_services(box):
    box.deploy(db=ONE | {"ports": ["8080:80"]}, worker={"ports": ["8081:80"]}, web={})
    box.deploy(db=ONE | {"ports": ["8081:80"]}, worker={"ports": ["8080:80"]}, web={})
    assert [box.starts(name) for name in ("db", "worker", "web")] == [2, 2, 1]


@pytest.mark.parametrize("data", [{}, {"volumes": ["/data"]}], ids=["no data", "data"])
@pytest.mark.parametrize("db", [(ONE, ONE), ({}, ONE), (ONE, {})], ids=["stays", "leaves", "joins"])
def test_a_service_swaps_ports_with_another_as_it_moves_to_a_group_of_its_own(box, db, data):
    box.deploy(web={}, db=db[0] | {"ports": ["8080:80"]}, worker=data | {"ports": ["8081:80"]})
    box.deploy(web={}, db=db[1] | {"ports": ["8081:80"]}, worker=data | ONE | {"ports": ["8080:80"]})
    assert [box.starts(name) for name in ("db", "worker", "web")] == [2, 2, 1]


@pytest.mark.parametrize("after", PAIRS, ids="-".join)
@pytest.mark.parametrize("before", PAIRS, ids="-".join)
def test_services_swap_ports_whatever_else_changes_in_their_placement(pair, before, after):
    pass_on(pair, db=(before[0], 8080), worker=(before[1], 8081))
    pass_on(pair, db=(after[0], 8081), worker=(after[1], 8080))


def test_ports_pass_round_a_ring_of_three(pair):
    pass_on(pair, db=("global", 8081), worker=("global", 8080), web=("2", 8082))
    pass_on(pair, db=("default", 8082), worker=("global", 8081), web=("2", 8080))


def test_two_tasks_with_different_replica_numbers_swap_ports_as_both_change_group(pair):
    pass_on(pair, db=("2", 8080))
    (other,) = (task.node for task in pair.zone.client().tasks("shop") if task.replica == 0)
    pair.zone.stop_agent(other)
    pair.submit(db=MODES["2"] | {"ports": ["8080:80"]}, worker={"ports": ["8081:80"]})
    pair.zone.run_for(20)
    pair.zone.start(other)
    pair.zone.run_for(20)
    tasks = {(task.service, task.replica): task.node for task in pair.zone.client().tasks("shop")}
    assert tasks["worker", 0] == tasks["db", 1]
    pass_on(pair, db=("global", 8081), worker=("global", 8080))


def sized(port, mib, **deploy):
    resources = {"reservations": {"memory": f"{mib}M"}}
    return {"ports": [f"{port}:80"], "deploy": {"resources": resources, **deploy}}


@pytest.mark.parametrize("worker", [{"replicas": 1}, {}], ids=["stays", "changes group"])
def test_a_swap_waits_if_the_node_has_room_for_either_change_but_not_for_both(box, worker):
    box.deploy(db=sized(8080, 1000, replicas=1), worker=sized(8081, 1000, **worker))
    box.submit(db=sized(8081, 2400, replicas=1), worker=sized(8080, 2400, replicas=1))
    box.zone.run_for(60)
    assert published(box) == {"db": {8080}, "worker": {8081}}
    assert (box.starts("db"), box.starts("worker")) == (1, 1)


def test_a_swap_counts_the_room_that_one_gives_up_for_the_other(box):
    box.deploy(db=sized(8080, 500, replicas=1), worker=sized(8081, 2800, replicas=1))
    box.deploy(db=sized(8081, 2800, replicas=1), worker=sized(8080, 500, replicas=1))
    assert published(box) == {"db": {8081}, "worker": {8080}}


def test_an_update_that_can_never_fit_holds_up_no_swap(box):
    box.deploy(
        db=sized(8080, 100, replicas=1), worker=sized(8081, 100, replicas=1), web=sized(80, 100, replicas=1)
    )
    box.submit(
        db=sized(8081, 100, replicas=1), worker=sized(8080, 100, replicas=1), web=sized(80, 9000, replicas=1)
    )
    box.zone.run_for(20)
    assert published(box) == {"db": {8081}, "worker": {8080}, "web": {80}}
