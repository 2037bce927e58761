"""Real agent processes over real TLS: who gets in, and what outlives what."""

import signal
import socket
import subprocess
import time
import tomllib

import grpc
import psutil
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from fogorch.cli.demo.cluster import LocalCluster, free_port
from fogorch.errors import DeniedError, FogorchError, UnreachableError
from fogorch.rpc import calls, channels
from fogorch.rpc.messages import Nothing
from fogorch.security.config import Config
from fogorch.security.identity import ANY_NODE, ANY_SIGNER, Authority, Credentials, Identity, Role, new_key
from fogorch.security.tokens import Token
from tests.support.fleet import eventually

SLEEPERS = "services: {web: {command: sleep 600, deploy: {replicas: 6}}}"


def agent_flags(folder):
    return ("agent", "--data-dir", folder, "--listen", f"127.0.0.1:{free_port()}", "--runtime", "process")


def credentials_in(path):
    return Credentials.from_pem(tomllib.loads(path.read_text())["credentials"])


def sleeper_pids(cluster):
    ours = (p for p in psutil.process_iter(["name", "cwd"]) if p.info["name"] == "sleep")
    return {p.pid for p in ours if (p.info["cwd"] or "").startswith(str(cluster.folder))}


@pytest.mark.parametrize("role", Role)
def test_a_stranger_is_refused_even_if_it_trusts_the_cluster(shared_cluster, role):
    cluster, _ = shared_cluster
    real, address = credentials_in(cluster.folder / "a/admin.toml"), cluster.addresses["a"]
    foreign = Authority.create(new_key()).issue(Identity(role, "b"), new_key(), time.time())
    call = calls.READ_TASKS if role is Role.NODE else calls.LIST_NODES
    anonymous = grpc.ssl_channel_credentials(real.authority.public_bytes(Encoding.PEM))
    for channel in (
        grpc.secure_channel(
            address,
            channels.mutual_tls(Credentials(real.authority, foreign.certificate, foreign.key)),
            channels.channel_options(ANY_NODE),
        ),
        grpc.secure_channel(address, anonymous, channels.channel_options(ANY_NODE)),
        grpc.insecure_channel(address),
    ):
        with channel, pytest.raises(UnreachableError):
            channels.call_on(channel, address, call, Nothing(), timeout_s=10)

    host, _, port = address.partition(":")
    with (
        grpc.secure_channel(
            f"{host}:{int(port) + 1}", anonymous, channels.channel_options(ANY_SIGNER)
        ) as join_endpoint,
        pytest.raises(FogorchError, match="does not know this call"),
    ):
        channels.call_on(join_endpoint, address, call, Nothing(), timeout_s=10)


def test_settings_of_another_cluster_give_a_one_line_error(shared_cluster, stranger):
    foreign = Authority.create(new_key()).issue(Identity(Role.ADMIN, "admin"), new_key(), time.time())
    Config((shared_cluster[0].addresses["a"],), foreign).write(stranger.home / "c.toml")
    stranger.env["FOGORCH_CONFIG"] = "c.toml"
    assert "it is of another cluster" in stranger.error("ps", status=1)


def test_a_nodes_own_key_cannot_deploy_and_a_user_cannot_pose_as_a_node(shared_cluster, stranger):
    cluster, _ = shared_cluster
    address = cluster.addresses["a"]
    Config((address,), credentials_in(cluster.folder / "b/node.toml")).write(stranger.home / "c.toml")
    stranger.env["FOGORCH_CONFIG"] = "c.toml"
    assert "the node b may not call" in stranger.error("deploy", stranger.write("c.yaml", SLEEPERS), status=1)

    tls = channels.mutual_tls(credentials_in(cluster.folder / "a/admin.toml"))
    with (
        grpc.secure_channel(address, tls, channels.channel_options(ANY_NODE)) as channel,
        pytest.raises(DeniedError),
    ):
        channels.call_on(channel, address, calls.READ_TASKS, Nothing(), timeout_s=10)


def test_a_token_grants_only_what_it_says_while_it_lasts(user, tmp_path):
    def refusal(token, *flags):
        return user.error(*agent_flags(tmp_path / "new"), "--join", token, *flags, status=1)

    token = user.ask("token", "--zone", "north", "--label", "gpu=false")["token"]
    assert "is for zone north, not south" in refusal(token, "--zone", "south")
    assert "grants only the labels gpu=false" in refusal(token, "--label", "gpu=true")
    assert "already has a node named b" in refusal(token, "--name", "b")
    user.run("token", "--withdraw", token)
    assert "has been withdrawn" in refusal(token)
    assert "has expired" in refusal(user.ask("token", "--valid", "0.001s")["token"])
    assert len(user.states()) == 3


def test_keys_are_private_and_a_folder_or_a_port_has_one_agent(shared_cluster, tmp_path):
    cluster, user = shared_cluster
    private = [*cluster.folder.glob("*/*.toml"), *cluster.folder.glob("*/*.sqlite*")]
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}
    assert "move it off this machine" in (cluster.folder / "a.log").read_text()
    assert "another agent is using" in user.error(*agent_flags(cluster.folder / "a"), status=1)
    done = user.run(*agent_flags(tmp_path), "--init", "--listen", cluster.addresses["b"], status=1)
    assert "the port is in use" in done.stderr


def test_a_cloned_disk_is_refused(shared_cluster, tmp_path):
    cluster, user = shared_cluster
    subprocess.run(["cp", "-a", cluster.folder / "b", tmp_path / "clone"], check=True)
    assert "another agent already runs as b" in user.run(*agent_flags(tmp_path / "clone"), status=1).stderr
    eventually(
        lambda: {n["name"]: n["address"] for n in user.ask("nodes")} == cluster.addresses, "the true address"
    )
    assert "identity-clash" in user.run("events").stdout


def test_services_outlive_a_clean_stop_and_a_new_address(own_cluster):
    cluster, user = own_cluster
    user.run("deploy", user.write("c.yaml", SLEEPERS), "--wait")
    before, agent = sleeper_pids(cluster), cluster._agents["b"]
    agent.terminate()
    assert agent.wait(60) == 0
    eventually(lambda: user.states()["b"] == "away", "the farewell")
    del cluster.addresses["b"]
    cluster.start("b", "--init")
    eventually(lambda: user.states() == dict.fromkeys("abc", "alive"), "b to return")
    assert (len(before), sleeper_pids(cluster)) == (6, before)


def test_a_node_that_was_frozen_does_not_declare_the_others_lost_when_it_wakes(own_cluster):
    cluster, user = own_cluster
    user.run("deploy", user.write("c.yaml", SLEEPERS), "--wait")
    before = sleeper_pids(cluster)
    cluster._agents["b"].send_signal(signal.SIGSTOP)
    eventually(lambda: len(sleeper_pids(cluster)) == 8, "b's work to be replaced")
    cluster._agents["b"].send_signal(signal.SIGCONT)
    eventually(lambda: sleeper_pids(cluster) == before, "the older copies alone to stay")
    assert {e["message"].split()[0] for e in user.ask("events") if e["kind"] == "node-lost"} == {"b"}


def test_a_second_try_at_founding_a_cluster_mends_the_administrators_address(stranger, tmp_path):
    cluster = LocalCluster(tmp_path / "nodes")
    with socket.create_server(("127.0.0.1", free_port())) as busy:
        listen = f"127.0.0.1:{busy.getsockname()[1]}"
        stranger.run(*agent_flags(cluster.folder / "a"), "--init", "--listen", listen, status=1)
    stranger.env["FOGORCH_CONFIG"] = str(cluster.folder / "a" / "admin.toml")
    try:
        cluster.start("a", "--init")
        assert eventually(lambda: stranger.run("nodes", status=None).stdout, "an answer").count("alive") == 1
    finally:
        cluster.remove()


def test_a_node_on_loopback_may_not_join_a_cluster_elsewhere(stranger, tmp_path):
    token = Token(("node.invalid:7401",), b"", b"secret").to_text()
    assert "could not reach 127.0.0.1" in stranger.error(*agent_flags(tmp_path), "--join", token, status=2)
