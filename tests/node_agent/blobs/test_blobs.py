"""Bundles, secrets, registry credentials and pinned images, on virtual time."""

import base64
import json
from contextlib import closing
from dataclasses import asdict

import pytest

from fogorch.client import FogorchError
from fogorch.codec import wire
from fogorch.spec.stack import Pin
from node_agent.blobs.key_store import BLOB_KEYS
from node_agent.blobs.store import BLOBS
from sim.contents import BundleLocation
from tests.support.zones import Zones

SECRET = "correct horse battery"
FILES = {"key.txt": SECRET, "conf/app.ini": "port=1"}
SHOP = """
services:
  web:
    image: app:1
    secrets: [key]
    volumes: ["./conf:/etc/app:ro"]
    deploy:
      placement: {constraints: [node.labels.vault == yes]}
secrets:
  key: {file: ./key.txt}
"""
DATA = """
services:
  web:
    image: app:1
    volumes: ["./conf:/etc/app", "store:/store"]
volumes: {store: {}}
"""


@pytest.fixture
def zone(make_zone):
    """Only `a` is without the label."""
    return make_zone(labels={name: {"vault": "yes"} for name in "bcde"})


def holders(zone):
    return [name for name, machine in zone.machines.items() if machine.store.table(BLOBS)]


def secret_of(zone):
    (launch,) = zone.launches("web")
    return next(launch.blobs[mount.blob].decode() for mount in launch.service.mounts if mount.source == "key")


def test_files_and_secrets_reach_the_winner_and_rest_only_encrypted(zone, written):
    client = zone.client("a")
    receipt = client.deploy(written(SHOP, files=FILES))
    assert len(holders(zone)) >= 3
    client.wait(receipt)
    assert secret_of(zone) == SECRET
    assert zone.machines[zone.host_of("shop")].engine.files[BundleLocation("shop", 0, "conf")] == {
        "app.ini": b"port=1"
    }
    disks = [
        wire.encode(r) for m in zone.machines.values() for t in m.store._tables.values() for r in t.values()
    ]
    disks += [chunk for m in zone.machines.values() for chunk in m.chunk_disk.files.values()]
    reports = [*client.tasks(), client.events(), *client.history("shop"), *client.why("shop")]
    for text in (SECRET, "port=1"):
        assert not any(text.encode() in record for record in disks)
        assert text not in json.dumps([asdict(report) for report in reports])


def test_only_a_changed_secret_restarts_its_service_and_a_rollback_has_the_old_one(zone, written):
    client = zone.client()
    client.wait(client.deploy(written(SHOP, files=FILES)))
    assert not client.deploy(written(SHOP, files=FILES)).changed
    client.wait(client.deploy(written(SHOP, files={"key.txt": "another"})))
    assert (secret_of(zone), zone.starts()) == ("another", 2)
    client.wait(client.roll_back("shop"))
    assert secret_of(zone) == SECRET


def test_blobs_survive_the_loss_of_their_first_holders_and_an_offline_reboot(zone, written):
    zone.client().wait(zone.client().deploy(written(SHOP, files=FILES)))
    first = sorted(holders(zone), key=lambda node: node != zone.host_of("shop"))[:3]
    for node in first:
        zone.machines[node].power_off()
        zone.run_for(15)
    last = zone.host_of("shop")
    assert last not in first
    zone.machines[last].power_off()
    zone.cut_off(last)
    zone.start(last)
    zone.run_for(2)
    assert secret_of(zone) == SECRET


def test_a_damaged_blob_is_fetched_again(zone, written):
    zone.client().wait(zone.client().deploy(written(SHOP, files=FILES)))
    machine = zone.machines[zone.host_of("shop")]
    machine.chunk_disk.files = {key: chunk[::-1] for key, chunk in machine.chunk_disk.files.items()}
    machine.engine.exit(next(iter(machine.engine.containers)), 1)
    zone.run_for(10)
    assert secret_of(zone) == SECRET


def test_rm_deletes_the_blobs_and_a_rollback_says_so(zone, written):
    client = zone.client()
    client.wait(client.deploy(written(SHOP, files=FILES)))
    client.wait(client.remove("shop"))
    zone.run_for(6)
    assert holders(zone) == []
    assert not any(m.chunk_disk.files or m.store.table(BLOB_KEYS) for m in zone.machines.values())
    with pytest.raises(FogorchError, match="went with `rm`"):
        client.roll_back("shop")


def test_blobs_are_kept_in_and_fetched_from_other_zones(written):
    text = SHOP.replace(
        "node.labels.vault == yes]}", "node.zone != a], preferences: [spread: node.zone]}\n      replicas: 2"
    )
    with closing(Zones("a1 a2 b1 g1")) as fleet:
        client = fleet.client("a1")
        client.wait(client.deploy(written(text, files=FILES)))
        assert sorted(node[0] for node in fleet.nodes_of("web")) == ["b", "g"]
        assert not any(fleet.machines[node].store.table(BLOB_KEYS) for node in fleet.members("a"))


def test_what_a_container_wrote_survives_a_deploy_and_rm_but_not_rm_with_volumes(zone, written):
    client, place = zone.client(), BundleLocation("shop", 0, "conf")
    client.wait(client.deploy(written(DATA, files={"conf/a": "1", "conf/b": "1"})))
    engine = zone.machines[zone.host_of("shop")].engine
    engine.files[place]["a"] = b"written"
    client.wait(client.remove("shop"))
    client.wait(client.deploy(written(DATA, files={"conf/a": "2", "conf/b": "2"})))
    assert engine.files[place] == {"a": b"written", "b": b"2"}
    assert "conf/a" in zone.events("files-kept")[0].message
    client.wait(client.remove("shop", volumes=True))
    assert (engine.volumes, engine.files) == (set(), {})


def test_a_folder_that_held_data_is_not_made_anew(zone, written):
    zone.client().wait(zone.client().deploy(written(DATA, files={"conf/a": "1"})))
    engine = zone.machines[zone.host_of("shop")].engine
    engine.files.clear()
    engine.exit(next(iter(engine.containers)), 1)
    zone.run_for(5)
    assert "./conf is missing" in zone.client().tasks("shop")[0].detail


def test_a_node_that_was_away_deletes_the_old_data_and_the_new_stack_keeps_its_own(make_zone, written):
    zone = make_zone("abc", checked=False)  # The two may run at once, each on its own data.
    client = zone.client()
    client.wait(client.deploy(written(DATA, files={"conf/a": "1"})))
    old = zone.host_of("shop")
    zone.machines[old].power_off()
    zone.run_for(8)
    client.remove("shop", volumes=True)
    client.deploy(written(DATA))
    zone.run_for(5)
    new = zone.host_of("shop")
    zone.start(old)
    zone.settle()
    assert [name for name, machine in zone.machines.items() if machine.engine.volumes] == [new]


def publish(zone, digest, platforms=("linux/amd64",)):
    for machine in zone.machines.values():
        machine.engine.registry = {"registry.example/app:1": Pin(f"sha256:{digest * 64}", platforms)}


PRIVATE = "services: {web: {image: 'registry.example/app:1'}}"


def test_an_image_stays_at_its_digest_until_the_next_deploy(zone, written):
    publish(zone, "a")
    client = zone.client()
    client.wait(client.deploy(written(PRIVATE)))
    publish(zone, "b")
    client.wait(client.scale("shop", {"web": 2}))
    assert {launch.service.pinned_image[-3:] for launch in zone.launches("web")} == {"aaa"}
    client.wait(client.deploy(written(PRIVATE)))
    assert {launch.service.pinned_image[-3:] for launch in zone.launches("web")} == {"bbb"}


def test_an_image_goes_only_to_a_node_of_its_architecture(zone, written):
    publish(zone, "a", ("linux/arm64/v8", "linux/arm/v7"))
    zone.client().deploy(written(PRIVATE))
    zone.run_for(2)
    assert "5 nodes whose platform registry.example/app:1 lacks" in zone.waiting("shop")[0]
    zone.stop_agent("c")
    zone.machines["c"].meter.arch = "arm64"
    zone.start("c")
    zone.run_for(20)
    assert zone.host_of("shop") == "c"


def test_registry_credentials_travel_only_when_asked(zone, written, tmp_path, monkeypatch):
    auths = {"registry.example": {"auth": base64.b64encode(f"me:{SECRET}".encode()).decode()}}
    (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    login = {"email": None, "password": SECRET, "serveraddress": "registry.example", "username": "me"}
    publish(zone, "a")
    for machine in zone.machines.values():
        machine.engine.credentials = {"registry.example/app:1": json.dumps(login).encode()}
    client = zone.client()
    assert "unauthorized" in client.preview(written(PRIVATE)).warnings[0]
    client.wait(client.deploy(written(PRIVATE), with_registry_auth=True))
    assert zone.launches("web")[0].service.pin
    assert not client.deploy(written(PRIVATE), with_registry_auth=True).changed
