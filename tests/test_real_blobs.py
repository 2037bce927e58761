"""Files, secrets and an environment go from one zone to another, on two hosts with Docker engines."""

import hashlib
import os
from pathlib import Path

import pytest

from tests.support import hosts
from tests.support.fleet import IDLE, Fleet, containers_of, eventually

pytestmark = pytest.mark.engines

PASSWORD, TOKEN = "hunter2-password", "correct-horse-battery"
SHOP = f"""
services:
  web:
    image: {hosts.IMAGE}
    command: {IDLE}
    environment: {{PASSWORD: {PASSWORD}}}
    secrets: [token]
    volumes: ["./site:/site:ro"]
    deploy: {{placement: {{constraints: [node.zone == shop]}}}}
secrets: {{token: {{file: ./token}}}}
"""


@pytest.fixture
def fleet():
    if reason := hosts.missing():
        pytest.skip(reason)
    with hosts.lan(2) as site:
        fleet = Fleet(site, ("--taint-at", "100", "--full-at", "100"))
        fleet.start_agent(site.hosts[0], "--init", "--zone", "cloud")
        token = eventually(lambda: fleet.run("token", check=False).stdout.strip(), "the first agent")
        fleet.start_agent(site.hosts[1], "--join", token, "--zone", "shop")
        fleet.await_everyone()
        yield fleet
        assert "Traceback" not in fleet.logs(), fleet.logs()


def files_of(host, folder=""):
    """Unlike `rglob`, a walk puts up with a folder that the agent deletes meanwhile."""
    return [Path(top, name) for top, _, names in os.walk(host.home / "agent" / folder) for name in names]


def test_a_transfer_outlives_its_agent_and_a_damaged_chunk_and_the_home_can_read_nothing(fleet):
    cloud, shop = fleet.hosts
    (fleet.site.home / "site").mkdir()
    (fleet.site.home / "site/data").write_bytes(data := os.urandom(8 * 2**20))
    (fleet.site.home / "token").write_text(TOKEN)
    assert "at most 20 kB/s" in fleet.run("zone", "set", "shop", "--rate", "20kB/s").stdout
    fleet.deploy("shop", SHOP, "--zone", "cloud", "--no-pin", "--via", f"{cloud.ip}:7400")
    eventually(lambda: any("KiB of 8" in task["detail"] for task in fleet.ask("ps")), "progress")
    eventually(lambda: sum(path.stat().st_size > 10_000 for path in files_of(shop, "blobs")) > 2, "chunks")

    fleet.kill_agent(shop)
    spoilt = max(files_of(shop, "blobs"), key=lambda path: path.stat().st_size)
    spoilt.write_bytes(spoilt.read_bytes()[::-1])
    fleet.start_agent(shop)
    eventually(
        lambda: not fleet.run("zone", "set", "shop", "--rate", "none", check=False).returncode, "the shop"
    )
    (container,) = eventually(lambda: containers_of(shop, "shop"), "the container")
    script = "sha256sum < /site/data; echo $PASSWORD; cat /run/secrets/token"
    output = shop.docker.containers.get(container["Id"]).exec_run(["sh", "-c", script]).output.decode()
    assert output.split() == [hashlib.sha256(data).hexdigest(), "-", PASSWORD, TOKEN]
    assert "start-failed" not in [event["kind"] for event in fleet.ask("events")]

    disk = b"".join(path.read_bytes() for path in files_of(cloud))
    assert len(disk) > len(data)
    assert [value in disk for value in (b"PASSWORD", PASSWORD.encode(), TOKEN.encode(), data[:32])] == [
        True,
        False,
        False,
        False,
    ]
    fleet.run("rm", "shop", "--wait")
    eventually(lambda: not files_of(cloud, "blobs") + files_of(shop, "blobs"), "the chunks to go")
