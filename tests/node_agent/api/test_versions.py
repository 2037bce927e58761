"""Nodes and requests of different releases."""

import asyncio
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from fogorch.client import InputError
from fogorch.codec import wire
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot
from fogorch.spec import versions
from fogorch.spec.stack import Stack
from node_agent.runtime.launches import launches_of
from sim.stacks import group_of_one
from tests.support.shop import Shop


def test_a_node_states_the_release_of_the_package(zone):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert {node.release for node in zone.client().nodes()} == {project["version"]}


def test_a_file_gives_the_containers_that_release_0_1_0_made_of_it(written):
    """Otherwise an upgrade followed by a deploy would restart the containers."""
    stack = written("""
        services:
          db: {image: "postgres:17", restart: unless-stopped, volumes: ["data:/data", "/srv/log:/log", /x]}
          app:
            image: "app:1"
            ports: ["80:80"]
            depends_on: {db: {condition: service_healthy, restart: true, required: false}}
            x-fogorch: {on_loss: replace}
            deploy: {replicas: 2}
        volumes: {data: {}}
    """).stack.with_services(lambda service: replace(service, image_volumes=("/var/db",)))
    launches = (
        each for group in stack.groups for each in launches_of("a", Slot("shop", group.name, 0), group)
    )
    assert [launch.revision for launch in launches] == ["0218883271ce93ae", "fcdb03a25a2cbf3c"]


def test_a_change_waits_for_old_nodes_to_be_upgraded(zone, written):
    shop, store = Shop(zone, written), zone.machines["e"].agent.records
    node_record = zone.machines["e"].agent.membership.members["e"].record
    old = store.sign(replace(node_record, number=node_record.number + 1, release="", protocol=0))
    zone.machines["e"].kill_agent()
    zone.machines["a"].agent.records.add(old)
    zone.run_for(30)
    with pytest.raises(InputError, match="upgrade e first"):
        shop.submit(app={"restart": "unless-stopped"})
    zone.start("e")
    zone.run_for(5)
    shop.deploy(app={"restart": "unless-stopped"})


def test_the_client_refuses_for_a_node_that_is_too_old_to_know(zone, written):
    member = zone.machines["e"].agent.membership.members["e"]
    member.record = replace(member.record, protocol=0)
    zone.machines["e"].agent._intake._protocols.check = lambda _: asyncio.sleep(0)
    with pytest.raises(InputError, match="upgrade e first"):
        zone.client("e").deploy(Shop(zone, written).file(app={"restart": "unless-stopped"}))


def test_a_node_takes_stated_revisions_only_for_what_it_cannot_read_in_full():
    request = Request(Stack("shop", (group := group_of_one("app"),)), 1).stamped()
    assert request.revisions == (group.revision,)
    for protocol, expected in ((versions.PROTOCOL, group.revision), (versions.PROTOCOL + 1, "stated")):
        sent = wire.encode(
            replace(request, protocol=protocol, revisions=("stated",), stack=Stack("shop", (replace(group),)))
        )
        assert wire.decode(Request, sent).stack.groups[0].revision == expected


def test_a_request_of_a_later_release_is_neither_run_in_part_nor_built_on(make_zone):
    zone = make_zone(checked=False)
    zone.client().wait(zone.deploy("web"))
    store = zone.machines["a"].agent.records
    stack = Stack("web", (group_of_one("app", image="app:2", replicas=2),))
    later = replace(store.instances["web"].request, stack=stack, counter=2, protocol=versions.PROTOCOL + 1)
    store.receive([zone.trust.sign(later, zone.user)], "")
    zone.run_for(30)
    assert [launch.service.image for launch in zone.launches("app")] == ["app:1"]
    with pytest.raises(InputError, match="a later release"):
        zone.client().scale("web", {"app": 3})
    zone.client().wait(zone.client().remove("web"))
    assert zone.running("web") == []
