"""Stacks, blobs and backups as release 0.1.0 left them."""

import hashlib
import secrets
from dataclasses import replace

import pytest

from fogorch.codec import wire
from fogorch.errors import UnreachableError
from fogorch.records import backups
from fogorch.records.backups import Backup, SavedBlob
from fogorch.records.blobs import Audience, Blob
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.security.encryption import Cipher, seal
from fogorch.spec.bundles import Bundle, File
from fogorch.spec.stack import MountKind
from node_agent.blobs.key_store import BlobInfo
from node_agent.blobs.migration import OLD_BLOBS, OLD_KEYS
from sim.contents import BundleLocation

SHOP = """
services:
  web:
    image: app:1
    environment: {PASSWORD: %s}
    secrets: [token]
    volumes: ["./page:/page:ro"]
    deploy: {placement: {constraints: [node.name != a]}}
secrets: {token: {file: ./token}}
"""
FILES = {"token": "correct horse", "page": "<p>old</p>"}


class OldStack:
    """Signs and stores what the client and the agents of that release did."""

    def __init__(self, zone, compose):
        self.zone, (group,) = zone, compose.stack.groups
        self.audience, self.saved = Audience("shop", "default", group.constraints), {}
        mode = compose.files[0].with_name("page").stat().st_mode & 0o777
        page = wire.encode(Bundle((File(".", content=FILES["page"].encode(), mode=mode),)))
        names = {MountKind.SECRET: self._pack(FILES["token"].encode()), MountKind.BUNDLE: self._pack(page)}
        self.stack = compose.stack.with_services(
            lambda s: replace(s, mounts=tuple(replace(m, blob=names[m.kind]) for m in s.mounts))
        )

    def _pack(self, content):
        key = secrets.token_bytes(32)
        blob = Blob(self.audience, Cipher(key).encrypt(content))
        self.saved[name := hashlib.sha256(wire.encode(blob)).hexdigest()] = SavedBlob(blob, key)
        return name

    def store_on(self, node):
        machine = self.zone.machines[node]
        machine.kill_agent()
        for name, saved in self.saved.items():
            sealed = seal(saved.key, machine.enrolment.credentials.key.public_key(), f"parcel {name}")
            machine.store.table(OLD_KEYS)[name] = BlobInfo(self.audience, sealed, len(saved.blob.data))
            machine.store.table(OLD_BLOBS)[name] = saved.blob

    def submit(self):
        records = self.zone.client()._records
        home = records.sign(HomeRecord("shop", "default"))
        request = Request(self.stack, 2, home_record=home, blob_zones=("default",), note="deploy")
        past = PastVersion(
            self.stack.with_services(lambda s: replace(s, image="app:0")), 1, False, "admin", "deploy", 0
        )
        records.submit([records.sign(request), records.sign(past)])


@pytest.fixture
def old(make_zone, written):
    old = OldStack(make_zone("abc", checked=False), written(SHOP % "hunter2", files=FILES))
    old.store_on("b")
    return old


def assert_whole(zone, password="hunter2"):
    (launch,) = zone.launches("web")
    assert (list(launch.blobs.values()), launch.service.environment) == (
        [b"correct horse"],
        {"PASSWORD": password},
    )
    assert zone.machines[zone.host_of("shop")].engine.files[BundleLocation("shop", 0, "page")] == {
        ".": b"<p>old</p>"
    }


def test_old_blobs_move_to_the_chunk_store_once_there_is_room_and_spread_from_there(old):
    zone, disk = old.zone, old.zone.machines["b"].store
    disk.is_full = True
    zone.start("b")
    zone.run_for(30)
    assert len(disk.table(OLD_BLOBS)) == 2
    disk.is_full = False
    zone.run_for(15)
    assert (disk.table(OLD_BLOBS), disk.table(OLD_KEYS)) == ({}, {})
    old.submit()
    zone.run_for(10)
    zone.machines["b"].power_off()
    zone.run_for(30)
    assert zone.host_of("shop") == "c"
    assert_whole(zone)


def test_a_wrong_key_for_an_old_blob_is_noticed_and_fetched_again(old):
    zone = old.zone
    old.saved, right = {name: replace(saved, key=bytes(32)) for name, saved in old.saved.items()}, old.saved
    old.store_on("c")
    old.saved = right
    zone.start("b", "c")
    zone.client().cordon("b")
    old.submit()
    zone.run_for(60)
    assert zone.host_of("shop") == "c"
    assert_whole(zone)


def test_an_old_backup_restores(old, tmp_path):
    zone, path = old.zone, tmp_path / "backup"
    zone.machines["b"].store._tables[OLD_KEYS].clear()
    zone.start("b")
    old.submit()
    zone.client().back_up(path, "a passphrase")
    backup = replace(Backup.read(path, "a passphrase"), saved_blobs=tuple(old.saved.values()), saved_keys=())
    salt = bytes(16)
    path.write_bytes(
        b"fogorch backup 1\n" + salt + backups._cipher("a passphrase", salt).encrypt(wire.encode(backup))
    )
    report = zone.client().restore(path, "a passphrase")
    assert (report.parcels, report.gaps) == (2, ())
    zone.run_for(60)
    assert_whole(zone)


def test_deploying_the_same_file_seals_it_and_its_history_and_restarts_nothing(old, written):
    zone = old.zone
    zone.start("b")
    old.submit()
    zone.run_for(10)
    eve = zone.client(user=zone.add_user("eve", "admin"))
    assert eve.preview(written(SHOP % "hunter2")).changes == ()
    eve.wait(eve.deploy(written(SHOP % "hunter2")))
    assert not zone.client().deploy(written(SHOP % "hunter2")).changed
    host = zone.host_of("shop")
    zone.machines[host].kill_agent()
    zone.start(host)
    zone.run_for(60)
    assert zone.starts() == 1
    for machine in zone.machines.values():
        tables = machine.store._tables.values()
        assert [key for table in tables for key, row in table.items() if b"hunter2" in wire.encode(row)] == []
    assert [[change.key for change in each.changes] for each in eve.history("shop")] == [[""], ["image"], []]
    eve.wait(eve.deploy(written(SHOP % "next")))
    assert_whole(zone, "next")
    eve.wait(eve.roll_back("shop", 1))
    assert_whole(zone)


def test_a_history_that_could_not_be_sealed_is_sealed_by_the_next_deploy(old, written, monkeypatch):
    zone = old.zone
    zone.start("b")
    old.submit()
    zone.run_for(10)
    client = zone.client()
    call = client._connection.call

    def cut_at_the_history(name, argument):
        if name is calls.SUBMIT and argument.records[0].is_a(PastVersion):
            raise UnreachableError("the link has gone")
        return call(name, argument)

    monkeypatch.setattr(client._connection, "call", cut_at_the_history)
    with pytest.raises(UnreachableError):
        client.deploy(written(SHOP % "hunter2"))
    client = zone.client()
    client.wait(client.deploy(written(SHOP % "hunter2")))
    zone.run_for(30)
    tables = zone.machines["a"].store._tables.values()
    assert [key for table in tables for key, row in table.items() if b"hunter2" in wire.encode(row)] == []
