"""A provider's stack on three hosts with Docker engines: names, updates, secrets, a registry and fencing."""

import base64
import json
import os
import pty
import signal
import subprocess
from datetime import datetime
from itertools import pairwise

import pytest

from node_agent.docker import containers as labels
from tests.support import hosts, registry
from tests.support.fleet import IDLE, PATIENCE_S, containers_of, eventually, fleet

pytestmark = pytest.mark.engines

SECRET = "correct-horse-battery"
SHOP = f"""
services:
  client:
    image: {hosts.IMAGE}
    init: true
    command: [sh, -c, "while :; do wget -qO- http://web:8080 || echo FAILED; usleep 50000; done"]
    deploy: {{placement: {{constraints: [node.name == h1]}}}}
  web:
    image: {hosts.IMAGE}
    init: true
    command: [sh, -c, "echo v$$VERSION > /tmp/index.html; $$BREAK exec httpd -f -p 8080 -h /tmp"]
    environment: {{VERSION: "@version", BREAK: "@breakage"}}
    healthcheck: {{test: [CMD, wget, -qO-, "http://127.0.0.1:8080"], interval: 500ms, retries: 20}}
    deploy:
      replicas: 2
      placement: {{constraints: [node.name != h1], max_replicas_per_node: 1}}
      update_config: {{monitor: 1s}}
"""


def shop(version, breakage=""):
    return SHOP.replace("@version", str(version)).replace("@breakage", breakage)


@pytest.fixture(scope="module")
def cluster():
    if reason := registry.missing():
        pytest.skip(reason)
    with fleet(3, "--taint-at", "100") as cluster:
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


@pytest.fixture(scope="module")
def client(cluster):
    cluster.deploy("shop", shop(1), "--wait")
    (found,) = containers_of(cluster.hosts[0], "shop")
    yield cluster.hosts[0].docker.containers.get(found["Id"])
    cluster.run("rm", "shop", "--wait")

    def rules():
        return b"".join(
            h.run(["iptables", "-t", "nat", "-S"], capture_output=True).stdout for h in cluster.hosts
        )

    eventually(lambda: b"FOGORCH" not in rules(), "the rules to go")


def answers(client):
    return client.logs().decode().splitlines()


def test_no_request_by_name_fails_through_an_update_and_a_bad_one_that_goes_back(cluster, client):
    eventually(lambda: answers(client)[-1:] == ["v1"], "the first answer")
    before, started_at = len(answers(client)), client.attrs["State"]["StartedAt"]
    cluster.deploy("shop", shop(2), "--wait")
    bad = cluster.deploy("shop", shop(3, "false &&"), "--wait", check=False)
    assert bad.returncode == 1
    assert "version 3 of shop/web rolled back" in bad.stderr
    seen = len(answers(client))
    eventually(lambda: len(answers(client)) > seen + 10, "more answers")
    assert set(answers(client)[before:]) == {"v1", "v2"}
    assert set(answers(client)[seen:]) == {"v2"}
    assert [len(containers_of(host, "shop")) for host in cluster.hosts] == [1, 1, 1]
    client.reload()
    assert client.attrs["State"]["StartedAt"] == started_at


def test_a_large_transfer_between_nodes_arrives_whole_and_encrypted(cluster, client):
    make = "yes plain-words | head -c 30000000 > /tmp/big; md5sum < /tmp/big"
    (digest,) = {
        cluster.run("exec", "shop", "web", "--replica", n, "--", "sh", "-c", make).stdout for n in "01"
    }
    with cluster.site.sniffing() as packets:
        assert (
            client.exec_run(["sh", "-c", "wget -qO- http://web:8080/big | md5sum"]).output.decode() == digest
        )
    assert sum(map(len, packets)) > 1e6
    assert not any(b"plain-words" in packet for packet in packets)


def test_exec_has_a_terminal_and_logs_follow_through_another_node(cluster, client):
    via = ("--via", f"{cluster.hosts[2].ip}:7400")
    follower = cluster.popen(
        "logs", "shop", "client", "--follow", "--tail", "0", *via, stdout=subprocess.PIPE
    )
    ours, theirs = pty.openpty()
    shell = cluster.popen("exec", "-it", "shop", "client", *via, "sh", stdin=theirs, stdout=theirs)
    try:
        assert follower.stdout.readline().startswith(b"client/0 h1 | v")
        os.write(ours, b"tty; exit 7\n")
        assert shell.wait(PATIENCE_S) == 7
        assert b"/dev/pts/" in os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
        follower.send_signal(signal.SIGINT)
        follower.communicate(timeout=PATIENCE_S)


def test_a_private_image_runs_with_its_files_and_a_secret_that_no_disk_shows(cluster):
    home = cluster.site.home
    with registry.registry(cluster.site, private=True) as private:
        image = private.publish(cluster.hosts[0], "vault")
        login = base64.b64encode(f"{registry.USER}:{registry.PASSWORD}".encode()).decode()
        (home / "config.json").write_text(json.dumps({"auths": {private.address: {"auth": login}}}))
        (home / "conf").mkdir()
        (home / "conf/app.ini").write_text("sent\n")
        (home / "key.txt").write_text(SECRET)
        text = f"""
services:
  app:
    image: {image}
    command: {IDLE}
    secrets: [key]
    volumes: ["./conf:/conf", "store:/store"]
volumes: {{store: {{}}}}
secrets: {{key: {{file: ./key.txt}}}}
"""
        cluster.deploy("vault", text, "--wait", "--with-registry-auth")
    shown = cluster.run("exec", "vault", "app", "cat", "/conf/app.ini", "/run/secrets/key").stdout
    assert shown == f"sent\n{SECRET}"
    (host,) = (host for host in cluster.hosts if containers_of(host, "vault"))
    assert (
        "@sha256:"
        in host.docker.containers.get(containers_of(host, "vault")[0]["Id"]).attrs["Config"]["Image"]
    )
    told = cluster.logs() + "".join(
        cluster.run(each, "vault", "--json").stdout for each in ("events", "history")
    )
    disks = [
        path.read_bytes()
        for each in cluster.hosts
        for path in (each.home / "agent").rglob("*")
        if path.is_file()
    ]
    for word in (SECRET, registry.PASSWORD):
        assert word not in told
        assert not any(word.encode() in content for content in disks)
    cluster.run("rm", "vault", "--volumes", "--wait")
    assert host.docker.volumes.list() == []


SOLO = f"""
services:
  app:
    image: {hosts.IMAGE}
    command: [sleep, "9999"]
    stop_grace_period: 1s
    x-fogorch: {{on_loss: fence}}
"""


def test_a_fenced_service_never_runs_twice_when_its_agent_is_killed_or_frozen(cluster):
    lives = {}

    def holder():
        running = [host for host in cluster.hosts if containers_of(host, "solo")]
        for host in cluster.hosts:
            found = host.docker.containers.list(
                all=True, filters={"label": f"{labels.STACK}=solo"}, ignore_removed=True
            )
            lives.update({container.id: container.attrs for container in found})
        return running[0] if len(running) == 1 else None

    def other_than(host):
        return eventually(lambda: (found := holder()) is not host and found, "another node to take over")

    cluster.deploy("solo", SOLO, "--wait")
    first = other_than(None)
    cluster.kill_agent(first)
    second = other_than(first)
    holder()
    cluster.start_agent(first)
    cluster.await_everyone()
    cluster.agents[second.name].send_signal(signal.SIGSTOP)
    try:
        other_than(second)
        holder()
    finally:
        cluster.agents[second.name].send_signal(signal.SIGCONT)

    def moment(life, name):
        return datetime.fromisoformat(life["State"][name])

    def token(life):
        return next(int(each.split("=")[1]) for each in life["Config"]["Env"] if "FENCING_TOKEN" in each)

    started = sorted((life for life in lives.values() if moment(life, "StartedAt").year > 1), key=token)
    assert len(started) >= 3
    for earlier, later in pairwise(started):
        assert moment(earlier, "StartedAt") < moment(earlier, "FinishedAt") < moment(later, "StartedAt")
