"""Runs one file with Docker Compose and then with fogorch, and compares what the engine says of each."""

import asyncio
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest

from fogorch.compose import read_compose
from fogorch.errors import EngineError
from fogorch.records.tasks import Slot
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime.hold_file import HOLD_FOLDER
from node_agent.runtime.interface import ContainerKey
from node_agent.runtime.launches import launches_of
from node_agent.runtime.volatile import Secrets
from node_agent.runtime.watchdogs import can_lower_oom_scores
from tests.support import compose

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(not compose.program(), reason="this needs Docker's Compose (make compose)"),
]

WAVES = (("process", "host", "bridged", "alone"), ("data", "follower"), ("borrower",))
OWN_LABELS = ("com.docker.compose.", "fogorch.")
MEANT = {
    "/*/HostConfig/RestartPolicy/Name": "no",
    "/data/HostConfig/NanoCpus": None,
    "/data/HostConfig/CpuPeriod": 100_000,
    "/data/HostConfig/CpuQuota": 50_000,
    "/data/Networks/*/Links": ["elsewhere:other", "process:first"],
    "/[!p]*/HostConfig/LogConfig/Config/max-size": "10m",
    "/[!p]*/HostConfig/LogConfig/Config/max-file": "2",
    "/[!p]*/HostConfig/OomScoreAdj": 0 if can_lower_oom_scores(Path("/proc/self")) else 1000,
    # Compose drops these, at least on older engines.
    "/borrower/HostConfig/VolumesFrom": ["data:ro"],
    "/borrower/Mounts/*/RW": None,
    "/process/*/MacAddress": "02:42:ac:11:00:77",
    "/data/Config/MacAddress": "02:42:ac:11:00:78",
    "/data/Networks/back/MacAddress": "02:42:ac:11:00:78",
}
"""Where fogorch differs on purpose, and what it has there. `docs/reference/runtimes.md` gives the reasons."""
PLACES = {
    r'[^"]*/project/conf/file|/dev/shm/fogorch-[^"]*': "SECRET",
    r'/[^"]*/(project|tree)/conf': "BUNDLE",
    r"\b172\.\d+\.": "PICKED.",
    r"02:42:ac:..:00:0": "PICKED:",
}


def flatten(value, path=""):
    """Each field by its path, without those that are empty. The order of a list counts only in a command."""
    if isinstance(value, dict):
        fields = (
            flatten(inner, f"{path}/{key}") for key, inner in value.items() if not key.startswith(OWN_LABELS)
        )
        return {path: inner for field in fields for path, inner in field.items()}
    if isinstance(value, list) and not path.endswith(("Cmd", "Entrypoint", "Test")):
        value = sorted((flatten(item) if isinstance(item, dict) else item for item in value), key=repr)
    return {path: value} if value else {}


def take_out_hold_folder(details, volumes):
    """Each of our containers has one. It is a volume only in a read-only one, under an old runc."""
    host, options = details["HostConfig"], "mode=1777,size=64k"
    if HOLD_FOLDER in host.get("Tmpfs", ()):
        assert host["Tmpfs"].pop(HOLD_FOLDER) == options
        return
    (mount,) = (each for each in details["Mounts"] if each["Destination"] == HOLD_FOLDER)
    assert (host["ReadonlyRootfs"], volumes.pop(mount["Name"])["Options"]["o"]) == (True, options)
    details["Mounts"].remove(mount)
    host["Mounts"] = [each for each in host["Mounts"] if each["Target"] != HOLD_FOLDER]


def look_and_clear(api):
    """Containers go by their services' names, and networks by their keys, wherever they are mentioned."""
    containers = {}
    for entry in api.containers(all=True):
        service = entry["Labels"].get("com.docker.compose.service") or entry["Labels"]["fogorch.service"]
        containers[service] = api.inspect_container(entry["Id"])
    networks = {network["Name"]: network for network in api.networks(filters={"type": "custom"})}
    volumes = {volume["Name"]: volume for volume in api.volumes()["Volumes"]}
    names = {name: next(iter(re.findall("back|shared", name)), "default") for name in networks}
    for service, details in containers.items():
        assert details["State"]["Running"] == (service != "unstarted"), details["State"]
        names |= dict.fromkeys([details["Id"], details["Id"][:12], details["Name"][1:]], service)
    in_parallel(lambda details: api.remove_container(details["Id"], force=True), containers.values())
    api.prune_networks()
    for name in volumes:
        api.remove_volume(name)
    for details in containers.values():
        if "fogorch.service" in details["Config"]["Labels"]:
            take_out_hold_folder(details, volumes)
    found = {
        **{service: essence(details) for service, details in containers.items()},
        "networks": {name: without(network, "Id", "Created") for name, network in networks.items()},
        "volumes": {name: without(volume, "CreatedAt") for name, volume in volumes.items()},
    }
    text = re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], json.dumps(found))
    for pattern, name in PLACES.items():
        text = re.sub(pattern, name, text)
    return flatten(json.loads(text))


def essence(details):
    config = details["Config"] | {"ExposedPorts": list(details["Config"].get("ExposedPorts", ()))}
    endpoints = details["NetworkSettings"]["Networks"]
    return {
        "Config": config,
        "HostConfig": details["HostConfig"],
        "Mounts": {mount["Destination"]: mount for mount in details["Mounts"]},
        "Networks": {
            name: without(endpoint, "NetworkID", "EndpointID") for name, endpoint in endpoints.items()
        },
    }


def in_parallel(action, items):
    with ThreadPoolExecutor() as pool:
        list(pool.map(action, items))


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def test_each_key_reaches_the_engine_as_it_does_from_docker_compose(host, tmp_path):
    project, environ = tmp_path / "project", {"NODE": str(tmp_path / "node")}
    (project / "conf").mkdir(parents=True)
    (tmp_path / "node").mkdir()
    (project / "conf/file").write_text("text")
    shutil.copy(Path(__file__).with_name("compose_keys.yaml"), project / "compose.yaml")
    theirs = host.run(
        [compose.program(), "create", "--pull=never"],
        cwd=project,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **environ},
        capture_output=True,
        text=True,
    )
    assert theirs.returncode == 0, theirs.stderr
    for wave in WAVES:
        in_parallel(host.docker.api.start, [name if name == "alone" else f"keys-{name}-1" for name in wave])
    expected = look_and_clear(host.docker.api)

    file = read_compose(project, environ=environ)
    (group,) = file.stack.groups
    launches = {one.key.service: one for one in launches_of("n1", Slot("keys", group.name, 0), group)}
    runtime = DockerRuntime("us", tmp_path / "files", host.docker_host)

    async def start(service):
        bundles = {name: list(bundle.pieces()) for name, bundle in file.bundles.items()}
        launch = replace(launches[service], networks=group.networks, blobs=file.blobs, bundles=bundles)
        assert runtime.objection(launch.service) is None
        await runtime.place_files(launch)
        await runtime.start(launch)

    async def deploy():
        for volume in group.volumes:
            await runtime.create_volume(volume.engine_name("keys", 0), "keys", volume.options)
        for wave in WAVES:
            await asyncio.gather(*map(start, wave))
        with pytest.raises(EngineError):
            await start("unstarted")

    try:
        asyncio.run(deploy())
        found = look_and_clear(host.docker.api)
    finally:
        Secrets(tmp_path / "files", ContainerKey("keys", "data", 0)).remove()
    meant = {path for path in {*expected, *found} if any(fnmatch(path, pattern) for pattern in MEANT)}
    assert without(found, *meant) == without(expected, *meant)
    for pattern, value in MEANT.items():
        ours = [found.get(path) for path in meant if fnmatch(path, pattern)]
        assert ours == [value] * max(1, len(ours)), pattern
