"""The authority's key is replaced under real agents, a real controller and real TLS."""

import time
from dataclasses import replace

import psutil
import pytest

from fogorch.client import Client
from fogorch.security.config import Config
from fogorch.security.identity import Identity, Role, new_key
from node_agent.folder import DataFolder
from tests.support.cluster import add_user, local_cluster, start_controller
from tests.support.fleet import eventually
from tests.support.serving import scaler
from tests.support.users import User

pytestmark = pytest.mark.live

SHARE = ("--cpus", "2", "--memory", "1G")
EVERYWHERE = "services: {app: {command: [sh, -c, 'echo up; exec sleep 611'], deploy: {mode: global}}}"


def services(cluster):
    shims = (p for p in psutil.process_iter(["cmdline"]) if str(cluster.folder) in str(p.info["cmdline"]))
    return {child.pid for shim in shims for child in shim.children() if child.name() == "sleep"}


def links(path):
    return len(Config.read(path).credentials.links)


def test_the_key_is_replaced_while_a_node_is_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with local_cluster(tmp_path, "a", "b", "c") as (cluster, admin):
        admin.env["FOGORCH_PASSPHRASE"] = "a long passphrase"
        start_controller(cluster, admin, "cloud")
        admin.run("deploy", admin.write("web.yaml", EVERYWHERE), "--name", "web", "--wait")
        viewer, old_token = add_user(admin, "vera", "viewer"), admin.run("token").stdout.strip()
        stolen, before = DataFolder(cluster.folder / "a").read().authority, services(cluster)
        config = cluster.folder / "a/admin.toml"
        (agent := cluster._agents.pop("c")).kill()
        agent.wait()
        eventually(lambda: admin.states()["c"] == "lost", "c to be lost")

        with Client.connect(config) as open_all_along:
            open_all_along.nodes()
            assert "not renewed: c" in admin.run("authority", "rotate").stdout
            (tmp_path / "scaler.onnx").write_bytes(scaler())
            eventually(
                lambda: not admin.run("models", "push", "m", "scaler.onnx", status=None).returncode, "a push"
            )
            eventually(lambda: admin.ask("authority", "rotate", "--dry-run")["not_renewed"] == ["c"], "cloud")
            ended = admin.run("authority", "rotate", "--finish").stdout.splitlines()
            assert ended[3:] == ["not renewed: c", "the old key is dropped"]
            cluster.start("c", *SHARE)
            eventually(lambda: DataFolder(cluster.folder / "c").read().credentials.root, "c to renew")
            eventually(lambda: {*admin.states().values()} == {"alive"}, "c to be back")
            assert [line.text for line in open_all_along.logs("web")] == ["up"] * 3
        assert admin.ask("authority", "rotate", "--finish")["not_renewed"] == []
        assert (len(before), services(cluster)) == (3, before)
        assert (links(tmp_path / "vera.toml"), len(viewer.states()), links(tmp_path / "vera.toml")) == (
            0,
            3,
            1,
        )
        admin.run("models", "pull", "m", "pulled")

        minted = stolen.issue(Identity(Role.ADMIN, "admin"), new_key(), time.time())
        replace(Config.read(config), credentials=minted).write(tmp_path / "thief.toml")
        thief = User(tmp_path, tmp_path / "thief.toml")
        for words in (("nodes",), ("rm", "web"), ("authority", "rotate")):
            assert "from a key that has been replaced" in thief.error(*words, status=1)

        # A node with a certificate from the old key cannot pose as one of the cluster.
        (impostor := DataFolder(cluster.folder / "impostor")).path.mkdir()
        posing = stolen.issue(Identity(Role.NODE, "impostor"), new_key(), time.time())
        impostor.write(
            replace(DataFolder(cluster.folder / "b").read(), credentials=posing, first_contacts=())
        )
        cluster.start("impostor", *SHARE)
        via = ("nodes", "--via", cluster.addresses["impostor"])
        eventually(lambda: "handshake" in admin.run(*via, status=None).stderr, "the impostor to be refused")

        cluster.start("d", "--join", old_token, *SHARE)
        cluster.start("e", "--join", admin.run("token").stdout.strip(), *SHARE)
        admin.run("backup", "fleet.backup")
        monkeypatch.setenv("FOGORCH_PASSPHRASE", admin.env["FOGORCH_PASSPHRASE"])
        cluster.start("f", "--restore", str(tmp_path / "fleet.backup"), *SHARE)
        eventually(lambda: admin.states() == dict.fromkeys("abcdef", "alive"), "the newcomers")
