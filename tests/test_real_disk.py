"""A real agent whose data folder is on a file system that runs out of space."""

import json
import subprocess

import psutil
import pytest

from fogorch.cli.demo.cluster import LocalCluster
from fogorch.client import Client, FogorchError
from tests.support import hosts
from tests.support.fleet import eventually

pytestmark = pytest.mark.engines


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if reason := hosts.missing():
        pytest.skip(reason)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    cluster = LocalCluster(tmp_path / "nodes")
    disk = cluster.folder / "a"
    disk.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g,mode=700", "disk", disk], check=True)
    try:
        cluster.start("a", "--init", "--cpus", "2", "--memory", "1G", "--sample-every", "0.2s")
        log = cluster.folder / "a.log"
        eventually(lambda: cluster.check() or "listening" in log.read_text(), "the agent")
        yield cluster
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
        cluster.remove()


def test_on_a_full_disk_work_runs_on_nothing_is_acknowledged_and_all_clears(cluster, written, tmp_path):
    disk, beats = cluster.folder / "a", tmp_path / "beats"
    script = f"while seq 2000; do echo >> {beats}; sleep 0.05; done"
    text = json.dumps({"services": {"app": {"image": "none", "command": ["sh", "-c", script]}}})

    def resize(size):
        return not subprocess.run(["mount", "-o", f"remount,size={size}", disk]).returncode

    def taints():
        return [str(taint) for taint in client.nodes()[0].taints]

    with Client.connect(disk / "admin.toml") as client:
        client.wait(client.deploy(written(text, name="chatty")), timeout_s=60)
        eventually(lambda: resize(psutil.disk_usage(str(disk)).used), "the disk to have no room")
        with pytest.raises(FogorchError, match="disk is full"):
            client.deploy(written(text, name="later"))
        eventually(lambda: taints() == ["disk:full"], "the taint")
        before = eventually(beats.exists, "a beat") and beats.stat().st_size
        eventually(lambda: beats.stat().st_size > before + 5, "the service to print on")

        assert resize("1g")
        eventually(lambda: not taints(), "the taint to clear")
        client.wait(client.deploy(written(text, name="later")), timeout_s=60)
        assert [task.state for task in client.tasks()] == ["running"] * 2
        # The other may have been awarded, and have failed to start, before the first write failed.
        assert client.tasks("chatty")[0].restarts == 0
