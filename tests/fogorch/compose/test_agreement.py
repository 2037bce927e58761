"""Compares `--resolved` with Docker's own `docker-compose config`."""

import json
import subprocess
from pathlib import Path

import pytest

from fogorch.compose import ComposeError, resolve_compose
from tests.support.compose import program

SPECIMENS = Path(__file__).with_name("specimens")
ENVIRON = {"HOME": "/nonexistent/ada", "USER": "ada"}

pytestmark = pytest.mark.skipif(not program(), reason="this needs Docker's Compose: run `make compose`")


def theirs(path):
    """None if it is refused."""
    folder, words = (path, []) if path.is_dir() else (path.parent, ["--file", path])
    argv = [program(), *words, "config", "--format", "json"]
    done = subprocess.run(argv, cwd=folder, env=ENVIRON, capture_output=True, check=False)
    return None if done.returncode else json.loads(done.stdout)


def ours(path):
    try:
        return json.loads(json.dumps(resolve_compose(path, environ=ENVIRON)[0]))
    except ComposeError:
        return None


@pytest.mark.parametrize("name", ["keys", "layers", "parts"])
def test_every_key_and_way_of_merging_resolves_as_in_docker(name):
    assert resolve_compose(SPECIMENS / name, environ=ENVIRON)[0] == theirs(SPECIMENS / name)


def test_real_files_resolve_as_in_docker(test_data):
    files = sorted((test_data / "compose").glob("*/*.y*ml"))
    assert len(files) >= 18
    for file in files:
        assert ours(file) == theirs(file), file


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("environment: ", "'environment' is empty; give it a value, or leave it out"),
        ("user: 1000", "'user' must be text in quotes"),
        ("tty: maybe", "must be true or false"),
        ("security_opt: [a, a]", "'a' is in this list twice"),
        ("extra_hosts: [cam]", "must be NAME=ADDRESS"),
        ("command: echo (a)", "a bracket outside quotes"),
        ("healthcheck: {test: [curl]}", "one of CMD, CMD-SHELL, NONE"),
        ("ulimits: {nofile: {soft: 1}}", "needs a 'hard'"),
        ("networks: [back]", "the top-level 'networks' does not declare 'back'"),
        ("secrets: [key]", "the top-level 'secrets' does not declare 'key'"),
        ("network_mode: host, networks: [default]", "joins no 'networks'"),
        ("tmpfs: /a:size=1m, volumes: [/a]", "something else is mounted on '/a'"),
        ("links: [db]", "there is no service 'db'"),
        ("scale: 2, container_name: web", "replicas cannot share"),
        ("scale: 2, deploy: {replicas: 3}", "scale differs from deploy.replicas"),
        ("mem_limit: 1g, deploy: {resources: {limits: {cpus: 1}}}", "state it only there"),
        ("deploy: {resources: {limits: {memory: 1000}}}", "'memory' must be text in quotes"),
        ("gpus: [{count: 1, device_ids: [a]}]", "has both 'count' and 'device_ids'"),
    ],
)
def test_what_docker_refuses_is_refused_with_its_line(write, folder, keys, cause):
    write({"compose.yaml": f"services:\n  web: {{image: web, {keys}}}"})
    assert theirs(folder) is None
    with pytest.raises(ComposeError) as caught:
        resolve_compose(folder, environ=ENVIRON)
    assert caught.value.line == 2
    assert cause in caught.value.cause
