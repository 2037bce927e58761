"""What any release has stored opens whole."""

import json
import lzma
import tarfile
from collections import defaultdict
from contextlib import closing

import pytest

from fogorch.client.local_state import LocalState
from fogorch.codec import wire
from fogorch.codec.tags import TAGS
from fogorch.learning.estimator.files import read_model
from fogorch.rpc.joining import pending_key
from fogorch.security.config import Config
from fogorch.security.encryption import Cipher, unseal
from fogorch.security.identity import Credentials, key_to_pem
from fogorch.security.signing import Trust
from fogorch.serving.store import ModelStore
from fogorch.serving.twin.mappings import read_mappings
from node_agent.blobs.migration import OLD_BLOBS, OLD_KEYS
from node_agent.monitor.archive_repair import open_archive
from node_agent.store.records import RECORDS
from node_agent.task_table.table import LOCAL_TASKS
from tests.support import samples, surface
from tests.support.fleet import eventually

RELEASES = ("0.1.0",)


@pytest.fixture(params=RELEASES)
def home(request, tmp_path):
    with tarfile.open(samples.FOLDER / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def includes(new, old):
    """A later release may say more."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def test_files_open(home):
    cluster = Trust(Config.read(home / "acme.toml").credentials.authority).cluster
    assert LocalState(home / "fogorch" / cluster).last_submission("shop").counter == 2
    assert (
        ModelStore(home / "store", "").recall(cluster, "scaler").payload.data
        == (home / "scaler.onnx").read_bytes()
    )
    assert samples.place_page(home, b"new") == []
    assert (home / "files/site/0/tree/index.html").read_bytes() == b"new"
    with pending_key(home / "joining.toml") as key:
        assert key_to_pem(key) == (home / "joining.pem").read_text()
    assert read_model(home / "estimator.npz").is_trained
    assert read_mappings(home / "mappings.yaml")[0].topic == "a/+"
    archive, damage = open_archive(home / "agent/samples.sqlite", 2**26)
    with closing(archive):
        assert (damage, archive.tick > 0) == ("", True)
    assert samples.admin_in(home).ask("sim", "run", "scenario.yaml", "--duration", "5s")["format"]


def test_every_row_that_a_fleet_has_stored_opens_under_its_own_key():
    """The rows are those of four nodes in two zones, with data, secrets, leases, an update and users."""
    nodes = json.loads(lzma.decompress((samples.FOLDER / "0.1.0-tables.json.xz").read_bytes()))
    tables, kinds, contents = surface.tables(), {tag: kind for kind, tag in TAGS.items()}, set()
    for node in nodes.values():
        credentials = Credentials.from_pem(node["credentials"])
        rows = defaultdict(dict)
        for name, stored in node["tables"].items():
            for key, data in stored.items():
                row = rows[tables[name]][key] = wire.decode(tables[name].kind, bytes.fromhex(data))
                assert wire.encode(row).hex() == data, (name, key)
        for key, signed in rows[RECORDS].items():
            assert Trust(credentials.authority).verify(kinds[signed.kind], signed).key == key
        for local in rows[LOCAL_TASKS].values():
            assert local.group.revision == local.task.revision
        for name, blob in rows[OLD_BLOBS].items():
            key = unseal(rows[OLD_KEYS][name].key, credentials.key, f"parcel {name}")
            contents.add(Cipher(key).decrypt(blob.data))
    assert b"correct horse" in contents


@pytest.mark.live
def test_the_cluster_goes_on_where_it_was(home):
    def revisions():
        states = sorted(home.glob("agent/processes/*/state"))
        return [json.loads(path.read_text().partition("\n")[0])["revision"] for path in states]

    admin, before = samples.admin_in(home), revisions()
    with samples.daemons(admin) as start:
        for daemon in ("agent", "controller", "sdn"):
            start(daemon)
        samples.await_answer(admin, "models", "list", "--json")
        eventually(lambda: [task["state"] for task in admin.ask("ps")] == ["running"] * 2, "the stack")
        assert (len(before), revisions()) == (2, before), "an upgrade would make every container anew"
        for words, answer in json.loads((home / "answers.json").read_text()).items():
            assert includes(admin.ask(*words.split()), answer), words
        (node,) = admin.ask("nodes")
        assert (node["labels"], node["taints"][0]["name"]) == ({"site": "harbour"}, "lab")
        assert not [event for event in admin.ask("events") if "damaged" in event["kind"]]
        admin.run("models", "pull", "scaler:first", "pulled")
        assert (home / "pulled").read_bytes() == (home / "scaler.onnx").read_bytes()
        admin.run("restore", "fleet.backup")
        newcomer = ("--data-dir", home / "two", "--name", "two", "--listen", "127.77.0.2:7400")
        start("agent", *newcomer, "--join", (home / "token").read_text())
        eventually(lambda: admin.states() == {"one": "alive", "two": "alive"}, "a node with the old token")
