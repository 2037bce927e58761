"""Nodes whose engines differ, on virtual time."""

import asyncio
from dataclasses import replace

import pytest

from fogorch.errors import InputError, NotFoundError
from fogorch.spec.platforms import Platform
from fogorch.spec.stack import Pin, Port
from node_agent.docker.features import Features
from tests.node_agent.network.test_connections import answers, shop, wire_up

APP = "services: {web: {image: 'app:1'}}"
DIGEST = f"sha256:{'a' * 64}"


def publish(zone, *platforms):
    for machine in zone.machines.values():
        machine.engine.registry = {"app:1": Pin(DIGEST, platforms)}


def make_pi(zone, name, variant):
    """Its kernel has 64 bits."""
    zone.stop_agent(name)
    zone.machines[name].meter.arch = "arm64"
    zone.machines[name].engine.platform = Platform("linux", "arm", variant)
    zone.start(name)
    zone.settle()


@pytest.mark.parametrize(
    ("own", "built", "runs"),
    [
        ("linux/arm/v7", "linux/arm/v6", True),
        ("linux/arm/v6", "linux/arm/v7", False),
        ("linux/arm/v6", "linux/arm", True),
        ("linux/arm", "linux/arm/v7", True),
        ("aarch64", "linux/arm64/v8", True),
        ("linux/arm64", "linux/arm/v7", False),
        ("linux/amd64", "windows/amd64", False),
        ("linux", "linux/amd64", True),
    ],
)
def test_a_platform_runs_its_own_variant_and_earlier_ones(own, built, runs):
    assert Platform.parse(own).runs(Platform.parse(built)) == runs


def test_an_image_goes_by_the_engines_platform_also_while_that_is_down(make_zone, written):
    zone = make_zone("abc")
    make_pi(zone, "b", "v6")
    publish(zone, "linux/arm/v7", "linux/arm64")
    zone.client().deploy(written(APP))
    zone.run_for(5)
    assert "3 nodes whose platform app:1 lacks" in zone.waiting("shop")[0]
    make_pi(zone, "c", "v7")
    zone.run_for(20)
    assert zone.host_of("shop") == "c"

    zone.stop_agent("c")
    zone.machines["c"].engine.halt()
    zone.start("c")
    zone.run_for(5)
    assert {node.name: node.arch for node in zone.client().nodes()}["c"] == "arm"


def test_an_image_that_is_here_for_another_platform_is_pulled_again(make_zone, written):
    zone = make_zone("a")
    engine, client = zone.machines["a"].engine, zone.client()
    engine.platform = Platform("linux", "amd64")
    publish(zone, "linux/amd64", "linux/arm64")
    for stated, pulled in [("", "amd64"), (", platform: linux/arm64", "arm64"), ("", "amd64")]:
        client.wait(client.deploy(written(APP.replace("'}", f"'{stated}}}"))))
        assert engine.image_platforms == {f"app@{DIGEST}": f"linux/{pulled}"}


def test_a_subpath_goes_to_a_node_that_has_them_or_is_refused(make_zone, written):
    zone = make_zone("abc")
    mount = "{type: volume, source: data, target: /a, volume: {subpath: a}}"
    text = f"services: {{web: {{image: 'app:1', volumes: [{mount}]}}}}\nvolumes: {{data: }}"
    for machine in zone.machines.values():
        machine.engine.features = Features(api=(1, 41))
    with pytest.raises(InputError, match="needs Docker 26"):
        zone.client().deploy(written(text))
    zone.machines["b"].engine.features = Features(api=(1, 45))
    zone.client().wait(zone.client().deploy(written(text)))
    assert zone.host_of("shop") == "b"


@pytest.mark.parametrize(
    ("device", "wanted"),
    [
        ("nvidia.com/gpu=all", [("type == gpu and driver == nvidia", 0)]),
        ("nvidia.com/gpu=1", [("type == gpu and driver == nvidia and id == 1", 1)]),
        ("vendor.example/camera=front", []),
    ],
)
def test_a_gpu_among_the_devices_is_asked_for(written, device, wanted):
    stack = written(f"services: {{web: {{image: 'app:1', devices: [{device}]}}}}").stack
    assert [(str(demand), demand.count) for demand in stack.services["web"].accelerators] == wanted


@pytest.mark.parametrize("way", ["second address", "published port"])
def test_a_container_is_reached_though_its_first_address_is_not(make_zone, written, way):
    zone = wire_up(make_zone("ab"))
    zone.client().wait(zone.client().deploy(written(shop().replace("replicas: 2", "replicas: 1"))))
    machine = zone.machines["b"]
    engine, connect = machine.engine, machine.sockets.connect
    key = next(key for key in engine.containers if key.service == "web")
    real = engine.containers[key]
    (address,) = real.addresses

    async def dial(to, port):
        if to == "192.168.1.9":
            await asyncio.Event().wait()
        if (to, port) != ((address, 80) if way == "second address" else ("127.0.0.1", 8080)):
            raise NotFoundError("refused")
        engine.containers[key] = real
        return await connect(address, 80)

    machine.sockets.connect = dial
    addresses = {"192.168.1.9": "192.168.1.1", **real.addresses} if way == "second address" else {}
    engine.containers[key] = replace(real, addresses=addresses, ports=(Port(80, 8080),))
    engine.set_health(key, real.health)
    zone.run_for(1)
    assert answers(zone, 1) == {"b app:1"}


def test_work_stays_when_its_node_finds_that_its_engine_has_32_bits(make_zone, written):
    zone = make_zone("ab")
    for name, machine in zone.machines.items():
        zone.stop_agent(name)
        machine.meter.arch, machine.engine.platform = "arm64", None
        zone.start(name)
    zone.settle()
    publish(zone, "linux/arm64")
    zone.client().wait(zone.client().deploy(written(APP)))
    (home,) = zone.nodes_of("web")
    make_pi(zone, home, "v7")
    zone.run_for(120)
    assert (zone.nodes_of("web"), zone.starts()) == ([home], 1)
