"""What an agent does to a host with a real engine, at boot and when it is uninstalled."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from node_agent.daemon import owner_of
from node_agent.docker.containers import image_volume_name
from node_agent.folder import DataFolder
from node_agent.runtime.interface import ContainerKey
from tests.support import hosts
from tests.support.fleet import FOGORCH, eventually, fleet

pytestmark = [pytest.mark.engines, pytest.mark.skipif(bool(hosts.missing()), reason=hosts.missing() or "")]

IDLE = {"image": hosts.IMAGE, "command": ["sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait"]}
APART = IDLE | {"deploy": {"replicas": 1}, "secrets": ["key"]}
SHOP = {
    "services": {
        "db": APART | {"volumes": ["data:/data", "./state:/state"]},
        "valve": APART | {"x-fogorch": {"on_loss": "fence"}},
    },
    "volumes": {"data": {}},
    "secrets": {"key": {"environment": "PATH"}},
}
HIDE_UNITS = '[ ! -d /etc/systemd ] || mount -t tmpfs units /etc/systemd; exec "$@"'


def output(host, *argv):
    return host.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout


def uninstall(host, *flags):
    (settings := host.home / "settings.toml").write_text("[agent]\ndata_dir = 'agent'")
    command = (*FOGORCH, "agent", "uninstall", "--settings", settings, *flags)
    return output(host, "unshare", "--mount", "sh", "-ec", HIDE_UNITS, "sh", *command)


def network_of(host):
    return output(host, "iptables", "-t", "nat", "-S") + output(host, "ip", "route", "show", "table", "local")


def in_memory(container):
    sources = (Path(mount["Source"]) for mount in container.attrs["Mounts"])
    return [source for source in sources if source.is_relative_to("/dev/shm")]


def test_uninstall_leaves_only_data_and_what_runs_and_a_purge_leaves_nothing():
    with fleet(1) as cluster:
        (host,) = cluster.hosts
        cluster.deploy("shop", json.dumps(SHOP), "--wait")
        host.docker.volumes.create("anothers")
        db, valve = sorted(host.docker.containers.list(), key=lambda container: container.name)
        assert (len(in_memory(db)), len(in_memory(valve)), "FOGORCH" in network_of(host)) == (1, 2, True)
        cluster.kill_agent(host)
        host.run(["ip", "route", "flush", "table", "local", "root", "240.0.0.0/4"], check=True)

        assert "Fenced work cannot run without an agent" in uninstall(host)
        assert "FOGORCH" not in network_of(host)
        assert host.docker.containers.list() == [db]
        assert [path for path in in_memory(db) + in_memory(valve) if path.exists()] == in_memory(db)
        assert len(host.docker.volumes.list()) == 2

        cluster.start_agent(host)
        eventually(lambda: len(cluster.running("shop")) == 2, "the fenced service to run again")
        assert db in host.docker.containers.list()
        cluster.kill_agent(host)
        assert "local 2" in network_of(host)

        uninstall(host, "--purge")
        assert not [word for word in ("FOGORCH", "local 2") if word in network_of(host)]
        assert not host.docker.containers.list(all=True)
        assert not host.docker.networks.list(filters={"type": "custom"})
        assert [volume.name for volume in host.docker.volumes.list()] == ["anothers"]
        gone = (*in_memory(db), *in_memory(valve), host.home / "agent", host.home / "settings.toml")
        assert not [path for path in gone if path.exists()]


def test_a_purge_deletes_the_volume_of_an_image_though_it_has_no_label():
    with fleet(1) as cluster:
        (host,) = cluster.hosts
        host.docker.containers.create(hosts.IMAGE, "true").commit("withvol", changes="VOLUME /var/db")
        owner = owner_of(DataFolder(host.home / "agent").read().credentials)
        host.docker.volumes.create(image_volume_name(owner, ContainerKey("shop", "db", 0), "/var/db"))
        cluster.deploy("shop", json.dumps({"services": {"db": IDLE | {"image": "withvol"}}}), "--wait")
        cluster.kill_agent(host)
        uninstall(host, "--purge")
        assert not host.docker.volumes.list()


@pytest.mark.parametrize("listen", ["{ip}:7400", "0.0.0.0:7400"])
def test_a_service_that_boots_without_its_address_starts_its_work_and_listens_later(listen):
    with fleet(1) as cluster:
        (host,) = cluster.hosts
        cluster.deploy("shop", json.dumps({"services": {"app": IDLE}}), "--wait")
        cluster.kill_agent(host)
        host.docker.containers.list()[0].remove(force=True)
        host.run(["ip", "address", "flush", "dev", "eth0"], check=True)
        argv = [*FOGORCH, "agent", "--data-dir", host.home / "agent", "--listen", listen.format(ip=host.ip)]
        agent = cluster.agents[host.name] = host.popen(argv, env=os.environ | {"NOTIFY_SOCKET": "@nobody"})
        eventually(lambda: agent.poll() is not None or cluster.running("shop"), "its work")
        assert agent.poll() is None
        (started,) = host.docker.containers.list()

        host.run(["ip", "address", "add", f"{host.ip}/24", "dev", "eth0"], check=True)
        cluster.await_everyone()
        assert [node["address"] for node in cluster.ask("nodes")] == [f"{host.ip}:7400"]
        assert host.docker.containers.list() == [started]
