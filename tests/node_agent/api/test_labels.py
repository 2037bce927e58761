"""Labels that change while the fleet runs."""

from contextlib import closing

import pytest

from fogorch.client import InputError, NotFoundError
from fogorch.records.keys import KeyQuery, KeyReply
from fogorch.rpc import calls
from node_agent.blobs.key_store import BLOB_KEYS
from tests.support.zones import Zones

CAMERA = """
services:
  web:
    image: app:1
    secrets: [key]
    deploy: {placement: {constraints: [node.labels.camera == yes]}}
  probe:
    image: app:1
    deploy: {mode: global, placement: {constraints: [node.labels.camera == yes]}}
secrets: {key: {file: ./key.txt}}
"""


def test_work_and_its_secrets_follow_a_label_from_node_to_node(make_zone, written):
    zone = make_zone(labels={"b": {"camera": "yes", "site": "quay"}})
    client = zone.client()
    client.wait(client.deploy(written(CAMERA, files={"key.txt": "s3cret"})))
    assert client.label("b", {}, remove=["camera"]) == {"site": "quay"}
    zone.run_for(10)
    assert (zone.nodes_of("web"), zone.nodes_of("probe")) == (["b"], [])
    client.label("d", {"camera": "yes"})
    zone.run_for(60)
    assert (zone.nodes_of("web"), zone.nodes_of("probe")) == (["d"], ["d"])

    (row,) = zone.machines["d"].store.table(BLOB_KEYS)
    old_node_record = zone.machines["b"].agent.records.entries["card/b"].signed
    query = KeyQuery("shop", (row.removeprefix("shop/"),), old_node_record)
    assert zone.as_node("b", "d", calls.READ_KEYS, query) == KeyReply()


def test_a_label_reaches_a_node_that_is_off_and_draws_work_from_another_zone(written):
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        fleet.machines["s2"].power_off()
        fleet.run_for(20)
        fleet.client("n1").label("s2", {"camera": "yes"})
        fleet.start("s2")
        fleet.run_for(30)
        client = fleet.client("n1")
        client.wait(client.deploy(written(CAMERA, files={"key.txt": "s3cret"})))
        assert fleet.nodes_of("web") == ["s2"]


def test_the_label_gateway_moves_the_gateway(zone):
    new = next(name for name, m in zone.machines.items() if not m.agent.membership.is_gateway)
    zone.client().label(new, {"gateway": "true"})
    zone.run_for(10)
    assert zone.machines["a"].agent.records.entries["zone/default"].record.contacts[0].name == new


def test_bad_labels_are_refused_with_the_cause(zone):
    with pytest.raises(InputError, match="tier must be one of"):
        zone.client().label("b", {"tier": "moon"})
    with pytest.raises(NotFoundError, match="b has no label 'camera'"):
        zone.client().label("b", {}, remove=["camera"])
    with pytest.raises(NotFoundError, match="there is no node 'z'"):
        zone.client().label("z", {"a": "b"})
