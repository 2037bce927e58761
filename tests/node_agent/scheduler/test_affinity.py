"""Accelerators, and services that keep together or apart."""

from dataclasses import replace

import pytest

from fogorch.spec.accelerators import Accelerator

GIB = 2**30
SMALL = Accelerator("GPU-s", "gpu", "Tesla T4", 16 * GIB, "nvidia", "535.104.05")
LARGE = Accelerator("GPU-l", "gpu", "NVIDIA A100", 80 * GIB, "nvidia", "550.54.15", index=1)


@pytest.fixture
def zone(make_zone):
    zone = make_zone("abc")
    for name, devices in (("a", (SMALL, LARGE)), ("b", (replace(SMALL, id="GPU-b"),))):
        zone.stop_agent(name)
        zone.machines[name].settings = replace(zone.machines[name].settings, accelerators=devices)
        zone.start(name)
    zone.settle()
    return zone


def on_gpus(deploy="replicas: 1", image="app:1"):
    wish = "resources: {reservations: {devices: [{capabilities: [gpu], count: 1}]}}"
    return f"services: {{model: {{image: '{image}', deploy: {{{deploy}, {wish}}}}}}}"


def devices(zone):
    return [device.id for launch in zone.launches("model") for each in launch.devices for device in each]


def test_each_replica_has_a_device_to_itself_and_keeps_it_through_an_update(zone, written):
    assert [len(node.accelerators) for node in zone.client().nodes()] == [2, 1, 0]
    zone.client().deploy(written(on_gpus("replicas: 4")))
    zone.run_for(3)
    before = devices(zone)
    assert sorted(before) == ["GPU-b", "GPU-l", "GPU-s"]
    assert zone.waiting("shop") == ["2 nodes whose accelerators are in use, 1 without an accelerator"]
    zone.client().wait(zone.client().deploy(written(on_gpus("replicas: 3", "app:2"))))
    assert devices(zone) == before


@pytest.mark.parametrize("comparison", ["memory >= 20G", "name == *a100*", "driver_version >= 550"])
def test_a_comparison_picks_the_device(zone, written, comparison):
    text = on_gpus(f"placement: {{constraints: ['node.accelerator.{comparison}']}}")
    zone.client().wait(zone.client().deploy(written(text)))
    assert devices(zone) == ["GPU-l"]


def test_a_global_service_runs_on_the_nodes_that_have_one(zone, written):
    zone.client().wait(zone.client().deploy(written(on_gpus("mode: global"))))
    assert zone.nodes_of("model") == ["a", "b"]


COMPANY = """
services:
  camera: {image: "camera:1", deploy: {replicas: 1}}
  viewer: {image: "viewer:1", x-fogorch: {beside: [camera]}}
  archive: {image: "archive:1", deploy: {replicas: 2}, x-fogorch: {apart_from: [camera]}}
"""


def test_a_service_follows_the_one_that_it_is_beside_and_avoids_the_other(make_zone, written):
    zone = make_zone("abcde")
    client = zone.client()
    client.wait(client.deploy(written(COMPANY)))
    before = zone.nodes_of("camera")
    client.wait(client.move("shop", "camera"))
    zone.run_for(5)
    assert zone.nodes_of("viewer") == zone.nodes_of("camera") != before
    assert not set(zone.nodes_of("archive")) & set(zone.nodes_of("camera"))


def test_a_service_that_maps_a_device_lands_only_where_that_exists(zone, written):
    for name in zone.other_than("b"):
        zone.machines[name].engine.absent_devices = ["/dev/ttyUSB0"]
    text = "services: {meter: {image: 'app:1', devices: [/dev/ttyUSB0], deploy: {replicas: 3}}}"
    zone.client().wait(zone.client().deploy(written(text)))
    assert zone.nodes_of("meter") == ["b"] * 3


def test_a_gpu_whose_driver_loads_after_the_agent_gets_the_work_that_waits(zone, written, monkeypatch):
    async def at_once(work):
        return work()

    async def look():
        zone.machines["c"].agent.look_for_accelerators(lambda: (replace(SMALL, id="GPU-c"),))

    monkeypatch.setattr("asyncio.to_thread", at_once)
    zone.client().deploy(written(on_gpus("replicas: 4")))
    zone.complete(look())
    zone.run_for(30)
    assert sorted(devices(zone)) == ["GPU-b", "GPU-c", "GPU-l", "GPU-s"]


def test_a_node_that_lost_its_state_knows_which_device_a_container_has(zone, written):
    for name in ("first", "second"):
        zone.client().wait(
            zone.client().deploy(written(on_gpus("placement: {constraints: [node.name == a]}"), name))
        )
    zone.client().wait(zone.client().remove("first"))
    assert devices(zone) == ["GPU-l"]
    zone.machines["a"].kill_agent()
    zone.machines["a"].store.damage({})
    zone.start("a")
    zone.run_for(30)
    zone.client().wait(zone.client().deploy(written(on_gpus("placement: {constraints: [node.name == a]}"))))
    assert sorted(devices(zone)) == ["GPU-l", "GPU-s"]
