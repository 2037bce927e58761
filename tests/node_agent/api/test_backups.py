"""A backup brings a cluster back, and undoes nothing that came after it."""

from contextlib import closing

import pytest

from fogorch.client import InputError, RevokedError
from fogorch.records.backups import Backup
from node_agent.gossip import broadcast
from sim.stacks import compose_of, group_of_one
from tests.support.zones import Zones

PASSPHRASE = "correct horse"
SHOP = """
services:
  web: {image: "app:1", secrets: [key], volumes: ["store:/store"]}
secrets: {key: {file: ./key.txt}}
volumes: {store: {}}
"""


def wipe(zone, *names):
    for name in names:
        machine = zone.machines[name]
        machine.power_off()
        machine.store._tables.clear()
        machine.chunk_disk.files.clear()
        machine.engine.containers.clear()
    zone.start(*names)
    zone.run_for(40)


def test_every_zones_stacks_come_back_with_their_secrets_data_history_and_users(
    tmp_path, written, monkeypatch
):
    monkeypatch.setattr(broadcast, "PAGE_BYTES", 2000)
    with closing(Zones("n1 n2 s1 s2", checked=False)) as fleet:
        client, path = fleet.client("s1"), tmp_path / "fleet.backup"
        client.wait(client.deploy(written(SHOP, files={"key.txt": "s3cret"})))
        fleet.run("web", via="n1")
        client.wait(client.scale("web", {"app": 2}))
        gone, host = fleet.add_user("mallory", "admin"), fleet.host_of("shop")
        client.revoke_user("mallory")
        saved = client.back_up(path, PASSPHRASE)
        assert (saved.zones, saved.stacks, saved.parcels, saved.gaps) == (("n", "s"), ("shop", "web"), 1, ())
        assert b"app:1" not in path.read_bytes()
        assert Backup.read(path, PASSPHRASE).authority.key.public_key() == fleet.authority.key.public_key()

        wipe(fleet, *fleet.machines)
        assert fleet.client().tasks() == ()
        assert fleet.client().restore(path, PASSPHRASE) == saved
        fleet.run_for(60)
        assert (fleet.host_of("shop"), fleet.zones_of("web"), len(client.history("web"))) == (host, "nn", 2)
        assert list(fleet.launches("web")[0].blobs.values()) == [b"s3cret"]
        with pytest.raises(RevokedError):
            fleet.client("n2", user=gone).tasks()


def test_an_old_backup_revives_and_reverts_nothing(zone, tmp_path):
    client = zone.client()
    zone.deploy("web")
    zone.deploy("old")
    client.back_up(tmp_path / "b", PASSPHRASE)
    client.scale("web", {"app": 2})
    client.remove("old")
    client.restore(tmp_path / "b", PASSPHRASE)
    zone.settle()
    assert (zone.running_slots("web"), zone.running("old")) == ([0, 1], [])


@pytest.mark.parametrize(("stack", "image"), [("web", "app:9"), ("web", "app:1"), ("new", "app:9")])
def test_what_is_deployed_after_a_restore_stands_when_a_node_returns_with_a_higher_version(
    make_zone, tmp_path, stack, image
):
    zone = make_zone("abc", checked=False)
    zone.deploy("web")
    zone.client().back_up(tmp_path / "b", PASSPHRASE)
    for number in range(2, 6):
        zone.client().wait(zone.deploy(stack, image=f"app:{number}"))
    zone.machines["c"].power_off()
    for name in "ab":
        zone.machines[name].power_off()
    wipe(zone, "a", "b")
    client = zone.client("a", forgetful=True)
    client.restore(tmp_path / "b", PASSPHRASE)
    receipt = client.deploy(compose_of(stack, group_of_one("app", image=image)))
    zone.start("c")
    zone.run_for(90)
    client.wait(receipt)
    assert [launch.service.image for launch in zone.launches("app") if launch.key.stack == stack] == [image]


def test_a_backup_says_what_it_lacks_and_spares_the_last_whole_one(tmp_path):
    with closing(Zones("n1 s1")) as fleet:
        fleet.client("n1").back_up(tmp_path / "b", PASSPHRASE)
        fleet.isolate("s")
        report = fleet.client("n1").back_up(tmp_path / "b", PASSPHRASE)
        assert (report.gaps, report.path) == (("zone s does not answer",), f"{tmp_path}/b.partial")


def test_a_file_that_cannot_be_used_is_refused_with_the_cause(zone, make_zone, tmp_path):
    path = tmp_path / "b"
    with pytest.raises(InputError, match="needs 8 characters"):
        zone.client().back_up(path, "short")
    zone.client().back_up(path, PASSPHRASE)
    with pytest.raises(InputError, match="of another cluster"):
        make_zone("z", seed=1).client().restore(path, PASSPHRASE)
    whole = path.read_bytes()
    for content, cause in (
        (whole[:-1], "the passphrase is wrong, or the file is damaged"),
        (whole.replace(b"backup 2", b"backup 3", 1), "another format"),
        (b"services: {}", "not a file that `fogorch backup` wrote"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            zone.client().restore(path, PASSPHRASE)
    with pytest.raises(InputError, match="is no backup"):
        zone.client().back_up(path, PASSPHRASE)


def test_data_stays_bound_to_its_nodes_name_though_that_node_was_removed(make_zone, tmp_path):
    zone = make_zone("abc", checked=False)
    zone.client().cordon("a")
    zone.client().wait(zone.deploy("db", has_data=True))
    host, (other,) = zone.host_of("db"), zone.other_than("a", zone.host_of("db"))
    zone.client().back_up(tmp_path / "b", PASSPHRASE)
    node_record = zone.machines[host].agent.records.entries[f"card/{host}"].signed
    zone.machines[host].power_off()
    wipe(zone, "a", other)
    zone.machines["a"].agent.records.receive([node_record], "")  # As `agent --restore` has it.
    zone.run_for(30)
    assert zone.client().remove_node(host) == ()
    zone.join(host, zone.client().token())
    zone.client().restore(tmp_path / "b", PASSPHRASE)
    zone.run_for(60)
    (task,) = zone.client().tasks("db")
    assert (zone.running("db"), task.node, "volume db_app" in task.detail) == ([], host, True)
