"""A cluster's long life on real processes: users, renewals, revocations and a restore."""

import subprocess
import time

import pytest

from fogorch.client import Client, FogorchError
from fogorch.rpc.joining import JoinOptions
from fogorch.security.config import Config
from node_agent.folder import DataFolder
from tests.support.cluster import local_cluster
from tests.support.fleet import FOGORCH, eventually
from tests.support.users import User

CHATTY = """services: {web: {command: [sh, -c, "while :; do echo hello; sleep 0.2; done"]}}"""
MARKUP = "[red]<b>x</b>[/red]"


def expiry(cluster, node):
    return DataFolder(cluster.folder / node).read().credentials.identity.expires_at


def test_a_provider_works_within_its_terms_until_it_is_revoked(shared_cluster):
    _, admin = shared_cluster
    admin.run("user", "add", "acme", "--role", "provider", "--containers", "1")
    admin.run("user", "set", "acme", "--grant", "privileged", "--grant", "devices", "--deny", "devices")
    acme = User(admin.home, admin.home / "acme.toml")
    file = acme.write("chatty.yaml", CHATTY)
    assert "names such as acme and acme-chatty" in acme.error("deploy", file, "--name", "chatty", status=1)
    acme.run("deploy", file, "--name", "acme-chatty", "--wait")
    assert "quota is 1 container" in acme.error("scale", "acme-chatty", "web=2", status=1)
    assert admin.run("users").stdout.splitlines()[1].split() == [
        "acme",
        "provider",
        "1",
        "1",
        "of",
        "1",
        "0",
        "0",
        "B",
        "privileged",
    ]

    command = [*FOGORCH, "exec", "acme-chatty", "web", "--", "sh", "-c", "echo in; sleep 60"]
    with subprocess.Popen(command, env=acme.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as session:
        assert session.stdout.readline() == b"in\n"
        with Client.connect(admin.home / "acme.toml") as connected:
            assert len(connected.tasks()) == 1
            admin.run("user", "revoke", "acme")
            with pytest.raises(FogorchError, match="has been revoked"):
                connected.tasks()
        assert session.wait(30) == 1
    admin.run("rm", "acme-chatty", "--wait")
    assert [entry["kind"] for entry in admin.ask("audit", "--user", "acme")] == ["requested", "exec"]


def test_markup_in_a_label_stays_text_on_a_terminal(user):
    assert MARKUP in user.run("node", "label", "c", f"note={MARKUP}").stdout
    assert MARKUP in eventually(lambda: (out := user.run("nodes").stdout) * ("note=" in out), "the label")
    assert MARKUP in user.run("audit").stdout
    assert "printable" in user.error("node", "label", "c", "note=\x1b[2J", status=2)
    user.run("node", "label", "c", "--remove", "note")


def test_certificates_renew_and_those_that_lapse_are_got_back(tmp_path):
    with local_cluster(tmp_path, "a", "b", "c", flags=("--certificate-life", "12s")) as (cluster, user):
        cluster.start_controller("cloud", "--join", user.ask("token", "--controller")["token"])
        user.run("user", "add", "eve", "--role", "viewer")
        cluster.kill("c")
        lapse = max(expiry(cluster, "c"), Config.read(user.home / "eve.toml").credentials.identity.expires_at)
        time.sleep(lapse + 5 - time.time())
        cluster.start("c")
        eve = User(user.home, user.home / "eve.toml")
        eventually(lambda: eve.states() == dict.fromkeys("abc", "alive"), "c to come back")
        eventually(lambda: eve.ask("models")["releases"], "the controller")
        assert min(expiry(cluster, node) for node in "abc") > lapse


def test_a_fleet_outlives_its_signers_by_a_promotion_and_then_by_a_backup(own_cluster):
    cluster, user = own_cluster
    user.env["FOGORCH_PASSPHRASE"] = "correct horse"
    user.run("deploy", user.write("chatty.yaml", CHATTY), "--name", "chatty", "--wait")
    user.run("node", "promote", "b")
    eventually(lambda: user.run("nodes").stdout.count(",signer") == 2, "b to be a signer")
    cluster.kill("a")
    assert "holds 1 stack in 1 zone" in user.run("backup", "fleet.backup").stdout
    cluster.kill("b")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOGORCH_PASSPHRASE", "correct horse")
        cluster.start("d", "--restore", str(user.home / "fleet.backup"))
    heir = User(user.home, cluster.folder / "d/admin.toml")
    heir.env["FOGORCH_PASSPHRASE"] = "correct horse"
    eventually((cluster.folder / "d/admin.toml").exists, "the new administrator's key")
    eventually(lambda: heir.states() == {"a": "lost", "b": "lost", "c": "alive", "d": "alive"}, "d to find c")
    heir.run("restore", "fleet.backup")
    assert "wipe that" in heir.run("node", "rm", "a", "b").stderr
    eventually(lambda: [task["state"] for task in heir.ask("ps")] == ["running"], "the stack to run")

    heir.run("node", "rm", "c", "--force")
    with pytest.raises(FogorchError, match="c exited with 1: error: c has been removed"):
        eventually(cluster.check, "c to stop")
    assert heir.states() == {"d": "alive"}
    assert "c has been removed" in heir.run("doctor", "--data-dir", cluster.folder / "c", status=1).stdout
    heir.run("user", "revoke", "admin")
    assert "has been revoked" in user.error("ps", "--via", cluster.addresses["d"], status=1)


@pytest.mark.parametrize("damaged", ["node.toml", "node.spare.toml"])
def test_a_damaged_identity_is_restored_from_its_second_copy(tmp_path, caplog, damaged):
    folder = DataFolder(tmp_path)
    folder.found_cluster(JoinOptions("a", may_rename=False), "127.0.0.1:7400", 3600)
    before = (tmp_path / damaged).read_bytes()
    (tmp_path / damaged).write_bytes(before[:300] + b"\xff" * 99)
    assert folder.read(repair=True).authority
    assert (damaged in caplog.text, (tmp_path / damaged).read_bytes()) == (True, before)
