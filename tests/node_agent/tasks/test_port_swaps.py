"""Services that each need a port that the other holds change on a node in one step, or not at all."""

from functools import partial
from itertools import product

import pytest

from fogorch.client import NotRunningError
from fogorch.spec.accelerators import Accelerator
from node_agent.settings import Monitoring
from sim.stacks import MIB, run_image
from tests.support.files import compose_file
from tests.support.shop import HEALTHY, Shop, file_of, key, on

ONE = {"deploy": {"replicas": 1}}
MODES = {"default": {}, "1": ONE, "2": {"deploy": {"replicas": 2}}, "global": {"deploy": {"mode": "global"}}}
PAIRS = list(product(MODES, repeat=2))


@pytest.fixture
def pair(make_zone, written):
    return Shop(make_zone("ab"), written)


def published(shop):
    """By service, the ports of the containers that run."""
    found = {}
    for machine in shop.zone.machines.values():
        for each, container in machine.engine.containers.items():
            if container.running:
                found.setdefault(each.service, set()).update(port.published for port in container.ports)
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


def sized(port, mib, **deploy):
    resources = {"reservations": {"memory": f"{mib}M"}}
    return {"ports": [f"{port}:80"], "deploy": {"resources": resources, **deploy}}


def own(port, mib=100):
    """In a group of its own."""
    return sized(port, mib, replicas=1)


def deploy_worker_beside_second_db(pair, db_mib, worker_mib):
    db = sized(8080, db_mib, replicas=2)
    pair.deploy(db=db)
    (other,) = (task.node for task in pair.zone.client().tasks("shop") if task.replica == 0)
    pair.zone.stop_agent(other)
    pair.submit(db=db, worker=sized(8081, worker_mib))
    pair.zone.run_for(20)
    pair.zone.start(other)
    pair.zone.run_for(20)
    nodes = {(task.service, task.replica): task.node for task in pair.zone.client().tasks("shop")}
    assert nodes["worker", 0] == nodes["db", 1]


@pytest.mark.parametrize("port", [8081, 8082], ids=["swap", "one way"])
def test_ports_pass_between_replicas_of_different_numbers_that_both_change_group(pair, port):
    deploy_worker_beside_second_db(pair, 1500, 1500)
    pair.deploy(db=sized(port, 1500, mode="global"), worker=sized(8080, 1500, mode="global"))
    assert published(pair) == {"db": {port}, "worker": {8080}}


def test_a_successor_does_not_wait_for_one_that_wants_its_old_port_and_can_never_fit(pair):
    deploy_worker_beside_second_db(pair, 2200, 100)
    pair.submit(db=sized(8082, 2200, mode="global"), worker=sized(8080, 9000, mode="global"))
    pair.zone.run_for(60)
    assert published(pair) == {"db": {8082}, "worker": {8081}}


def test_a_successor_does_not_wait_for_an_update_that_wants_its_old_port_and_its_room(box):
    box.deploy(db=own(8080, 1000), worker=sized(8081, 1500))
    box.submit(db=own(8081, 2000), worker=sized(8081, 1500))
    box.zone.run_for(30)
    box.submit(db=own(8081, 2000), worker=own(8082, 2600))
    box.zone.run_for(60)
    assert published(box) == {"db": {8080}, "worker": {8082}}


regrouping = pytest.mark.parametrize("placed", [{"replicas": 1}, {}], ids=["stays", "changes group"])


@regrouping
def test_a_swap_waits_if_the_node_has_room_for_either_change_but_not_for_both(box, placed):
    box.deploy(db=own(8080, 1000), worker=sized(8081, 1000, **placed))
    box.submit(db=own(8081, 2400), worker=own(8080, 2400))
    box.zone.run_for(60)
    assert published(box) == {"db": {8080}, "worker": {8081}}
    assert (box.starts("db"), box.starts("worker")) == (1, 1)


@regrouping
def test_a_swap_counts_the_room_that_one_gives_up_for_the_other(box, placed):
    box.deploy(db=own(8080, 500), worker=sized(8081, 2800, **placed))
    box.deploy(db=own(8081, 2800), worker=own(8080, 500))
    assert published(box) == {"db": {8081}, "worker": {8080}}


def test_a_swap_that_does_not_fit_holds_up_no_other(box):
    box.deploy(web=own(80), proxy=own(81), db=own(8080, 900), worker=own(8081, 900))
    box.submit(web=own(81), proxy=own(80), db=own(8081, 2300), worker=own(8080, 2300))
    box.zone.run_for(60)
    assert published(box) == {"web": {81}, "proxy": {80}, "db": {8080}, "worker": {8081}}


def test_groups_merge_on_a_node_that_they_have_outgrown_together(make_zone, written):
    zone = make_zone("a", monitoring=Monitoring(sample_s=1, step_s=1, detector="off"))
    zone.machines["a"].meter.behaviour = lambda _: {"cpu": 2.2, "memory": 30 * MIB}
    box = Shop(zone, written)
    pass_on(box, db=("1", 8080), worker=("1", 8081))
    zone.run_for(60)
    (node,) = zone.client().nodes()
    assert node.reserved.cpu_millis > node.capacity.cpu_millis
    pass_on(box, db=("default", 8080), worker=("default", 8081))


def gpus(count):
    return tuple(Accelerator(f"GPU-{number}", "gpu", "T4", 2**34, "nvidia") for number in range(count))


@pytest.fixture
def gpu_box(make_zone, written):
    return Shop(make_zone("a", accelerators=gpus(1)), written)


def with_gpu(port, count=1):
    resources = {"reservations": {"devices": [{"capabilities": ["gpu"], "count": count}]}}
    return {"ports": [f"{port}:80"], "deploy": {"resources": resources, "replicas": 1}}


def test_a_service_that_a_swap_does_not_change_keeps_its_gpu_to_itself(make_zone, written):
    box = Shop(make_zone("a", accelerators=gpus(3)), written)
    trainer = {"deploy": {"resources": with_gpu(9)["deploy"]["resources"]}}
    box.deploy(db=with_gpu(8080))
    box.deploy(db=with_gpu(8080), web={"ports": ["8081:80"]}, trainer=trainer)
    box.deploy(db=with_gpu(8081, count=2), web={"ports": ["8080:80"]}, trainer=trainer)
    launches = box.engine("db").launches
    given = [sorted(launches[key(name)].device_ids) for name in ("db", "trainer")]
    assert (given, box.starts("trainer")) == ([["GPU-0", "GPU-2"], ["GPU-1"]], 1)


@regrouping
def test_a_swap_waits_if_both_want_the_only_gpu(gpu_box, placed):
    gpu_box.deploy(db=own(8080), worker=sized(8081, 100, **placed))
    gpu_box.submit(db=with_gpu(8081), worker=with_gpu(8080))
    gpu_box.zone.run_for(60)
    assert published(gpu_box) == {"db": {8080}, "worker": {8081}}


def test_a_gpu_passes_on_with_a_port(gpu_box):
    gpu_box.deploy(db=with_gpu(8080), worker=own(8081))
    gpu_box.deploy(db=own(8081), worker=with_gpu(8080))
    assert published(gpu_box) == {"db": {8081}, "worker": {8080}}


def test_updates_that_a_node_had_refused_stay_paused_when_it_has_room_again(pair, tmp_path):
    zone, client = pair.zone, pair.zone.client()
    for machine in zone.machines.values():
        machine.engine.behaviour = partial(run_image, machine.engine)

    def version(image, mib):
        deploy = {"replicas": 2, "update_config": {"failure_action": "pause", "parallelism": 0}}
        keys = HEALTHY | {"image": image}
        return {"db": sized(8080, mib, **deploy) | keys, "worker": sized(8081, mib, **deploy) | keys}

    pair.deploy(**version("app:1", 100))
    client.wait(
        client.deploy(compose_file(tmp_path, file_of(hog=sized(9, 3000, **on("a")["deploy"])), "hog"))
    )
    with pytest.raises(NotRunningError, match="paused"):
        pair.deploy(**version("sickens:1", 1400))
    zone.run_for(60)
    starts = sum(zone.machines["a"].engine.starts.values())
    client.remove("hog")
    zone.run_for(20)
    zone.stop_agent("a")
    zone.start("a")
    zone.run_for(60)
    assert sum(zone.machines["a"].engine.starts.values()) == starts
