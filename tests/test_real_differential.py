"""The same steps under Docker Compose and under a real agent end alike, and a planted fault is seen."""

from collections import Counter

import pytest

from benchmarks import differential
from benchmarks.differential_files import File, Service
from benchmarks.differential_hosts import Slot
from benchmarks.differential_steps import Down, Prune, Up
from tests.support.fleet import PATIENCE_S, eventually

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(bool(differential.missing()), reason=differential.missing() or ""),
]


@pytest.fixture(scope="module")
def begin():
    with differential.engines(Counter()) as begin:
        yield begin


@pytest.fixture
def comparison(begin):
    comparison = begin()
    yield comparison
    if comparison.steps[-1] != Down(volumes=True):
        comparison.reference.apply(Down(volumes=True))
        comparison.subject.apply(Down(volumes=True), PATIENCE_S)


@pytest.mark.parametrize("seed", [1, 3, 55, 104, 148])
def test_a_sequence_ends_alike_after_each_step(comparison, seed):
    report = differential.replay(comparison, seed, PATIENCE_S)
    assert not report, report
    assert comparison.compared["containers"]
    assert comparison.compared["marks"]


def lose_data(comparison):
    (comparison.subject.containers()[Slot("web", 0)].root / "data/step1-web.0").unlink()


def deploy(**changes):
    def plant(comparison):
        comparison.subject.apply(Up(shop(**changes)), PATIENCE_S)
        containers = comparison.subject.containers
        eventually(lambda: all(each.identity for each in containers().values()), "the server")

    return plant


def shop(name="web", **changes):
    return File({name: Service(**{"port": 8080, "mounts": {"/data": "one"}} | changes)})


@pytest.mark.parametrize(
    ("plant", "seen"),
    [
        (lose_data, r"web/0 /data: \['step1-web.0'\] under Compose, \[\] under fogorch"),
        (deploy(version=2), "web/0 version: web-v1-build1 under Compose, web-v2-build1 under fogorch"),
        (deploy(port=8081), "web/0 port 8080: web-v1-build1 under Compose, None under fogorch"),
        (deploy(name="api"), "web/0 state: running under Compose, None under fogorch"),
    ],
    ids=["data", "version", "port", "service"],
)
def test_a_planted_fault_is_caught(comparison, plant, seen):
    comparison.apply(Up(shop()))
    plant(comparison)
    with pytest.raises(differential.DifferenceError, match=seen):
        comparison.apply(Prune(()), patience_s=0)
