from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from fogorch.errors import InputError, UnreachableError
from fogorch.serving.cache import encoder, index
from fogorch.serving.cache.index import Index
from fogorch.serving.cache.model import CachedModel, Policy
from fogorch.serving.models import remote
from fogorch.serving.models.base import Answer, Signature, Spec
from tests.support.fleet import eventually
from tests.support.serving import colour_classifier, in_thread, png

SHAPE = (1, 3, 8, 8)
GATE = """
import time
from pathlib import Path

class Gate:
    inputs = {{"image": ("UINT8", [-1, -1, 3])}}

    def predict(self, inputs):
        while Path("{folder}/shut").exists():
            Path("{folder}/waiting").touch()
            time.sleep(0.01)
        return {{"y": inputs["image"].mean((0, 1))}}
"""


class Cloud:
    signature = Signature((Spec("x", "FP32", SHAPE),), (), mean=(0,), std=(1,))

    def __init__(self, scores=lambda picture: [5.0, 0, 0]):
        self.scores, self.version, self.calls, self.is_away = scores, "1", 0, False

    def infer(self, inputs, parameters):
        if self.is_away:
            raise UnreachableError("away")
        self.calls += 1
        return Answer({"y": np.array(self.scores(inputs["x"]), np.float32)}, self.version)


def scene(seed=0, noise=0.0, frame=0):
    grain = np.random.default_rng([seed, frame + 1]).normal(0, noise, SHAPE)
    return {"x": (np.random.default_rng(seed).random(SHAPE) + grain).astype(np.float32)}


def cached(cloud, **policy):
    return CachedModel(cloud, Policy(seed=0, **policy))


def outcome(cache, inputs, **parameters):
    return cache.infer(inputs, parameters).notes["cache"]


def test_the_distance_grows_with_the_difference():
    cache = cached(Cloud())
    codes = [cache.encode(scene(noise=noise)) for noise in (0, 0, 0.001, 0.01, 0.1, 1)]
    distances = [int(np.bitwise_count(codes[0] ^ code).sum()) for code in codes[1:]]
    assert (distances[0], min(np.diff(distances)) > 50) == (0, True)


def test_the_same_picture_hits_and_another_scene_misses():
    cache = cached(Cloud(), agreement=1)
    assert [outcome(cache, scene(seed)) for seed in (0, 0, 1, 1, 0)] == ["miss", "hit", "miss", "hit", "hit"]
    assert outcome(cache, scene(noise=0.001)) == "miss"


def test_a_request_sets_the_distance_and_neighbours_are_merged_by_confidence():
    answers = iter([[0.1, 0, 0], [0, 9, 0], [0, 0, 9]])
    cache = cached(Cloud(lambda _: next(answers)))
    one, two = scene(noise=0.01, frame=1), scene(noise=0.01, frame=2)
    assert [outcome(cache, each, distance=10) for each in (one, two, scene(7))] == ["miss"] * 3
    merged = cache.infer(scene(), {"distance": 350}).outputs["y"]
    assert (merged[0] > 0, merged.argmax(), merged[2]) == (True, 1, 0)
    assert cache.infer(one, {"distance": 350}).outputs["y"].argmax() == 0
    for wrong in (-1, 1.5, "9", True, encoder.BITS + 1):
        with pytest.raises(InputError, match="number of bits"):
            cache.infer(one, {"distance": wrong})


@pytest.mark.parametrize(
    ("flips", "wanted", "fewest", "most"), [(0, 0.95, 0.95, 1), (0.3, 0.95, 0, 0.05), (0.1, 0.7, 0.6, 1)]
)
def test_checks_end_the_hits_if_the_model_is_confident_but_keeps_changing_its_answer(
    flips, wanted, fewest, most
):
    labels, frames, are_hits = np.random.default_rng(0).random(2500) < flips, count(), []
    cache = cached(Cloud(lambda _: np.eye(3)[int(labels[frame])] * 6), agreement=wanted)
    while (frame := next(frames)) < len(labels):
        are_hits.append(outcome(cache, scene(noise=0.005, frame=frame)) == "hit")
    assert fewest <= np.mean(are_hits[-1000:]) <= most


def test_hits_go_on_while_the_cloud_is_away_and_misses_say_why_they_fail():
    cache = cached(cloud := Cloud())
    for frame in range(20):
        cache.infer(scene(noise=0.003, frame=frame), {})
    cloud.is_away = True
    assert {outcome(cache, scene(noise=0.003, frame=frame)) for frame in range(20, 320)} == {"hit"}
    with pytest.raises(UnreachableError):
        cache.infer(scene(1), {})


def test_an_answer_of_another_version_empties_the_cache():
    cache = cached(cloud := Cloud())
    cache.infer(scene(), {})
    cloud.version = "2"
    assert [outcome(cache, scene(seed)) for seed in (1, 0, 0)] == ["miss", "miss", "hit"]
    assert cache.infer(scene(), {}).version == "2"


def test_a_model_that_is_not_a_classifier_hits_only_exactly_or_within_a_given_distance():
    cache = cached(Cloud(lambda _: [[1, 2], [3, 4]]))
    assert [outcome(cache, scene(noise=noise)) for noise in (0, 0, 0.001)] == ["miss", "hit", "miss"]
    assert outcome(cache, scene(noise=0.002), distance=300) == "hit"
    assert cache.infer({"x": np.full(SHAPE, np.nan, np.float32)}, {}).notes == {}


def random_codes(number):
    return np.random.default_rng(0).integers(2**64, size=(number, encoder.BITS // 64), dtype=np.uint64)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 7))))
def test_the_index_keeps_those_used_last(steps):
    codes, found, kept = random_codes(8), Index(4), []
    for is_added, number in steps:
        if is_added:
            found.add(codes[number], number, 1)
        elif number in kept:
            assert found.nearest(codes[number], 3) == [(0, number)]
        else:
            continue
        kept = [*(each for each in kept if each != number), number][-4:]
    assert sorted(n.value for n in found.nearest(~codes[0], 8)) == sorted(kept)


def test_the_index_is_bounded_in_bytes_and_finds_a_neighbour_among_many():
    codes, found = random_codes(5000), Index(10_000)
    for number, code in enumerate(codes):
        found.add(code, number, 1)
    assert found.nearest(codes[77] ^ np.uint64(0xFFF), 2)[0] == (12 * len(codes[0]), 77)
    for number in range(3):
        found.add(~codes[number], number, index.MAX_BYTES // 2)
    assert len(found) == 2


def test_an_edge_caches_a_remote_model_and_notices_when_it_changes(prepare, serve):
    def ask(colour):
        result = edge.call("/predict", png(colour))
        return result["label"], result["cache"]

    with in_thread(prepare(colour_classifier())) as cloud:
        edge = serve(cloud.url, cache=Policy())
        first = edge.await_ready()["version"]
        assert [ask("red"), ask("red"), ask("blue")] == [("red", "miss"), ("red", "hit"), ("blue", "miss")]
    assert ask("red") == ("red", "hit")
    assert "does not answer" in edge.call("/predict", png("green"), status=503)
    with in_thread(
        prepare(colour_classifier().replace(b"red", b"rot")), int(cloud.address.partition(":")[2])
    ):
        eventually(lambda: edge.await_ready()["version"] != first, "the new version")
        assert ask("red") == ("rot", "miss")


def test_a_cloud_that_hangs_holds_up_no_hit_and_then_fails_misses_at_once(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_CALLS_AT_ONCE", 1)
    (tmp_path / "gate.py").write_text(GATE.format(folder=tmp_path))
    cloud = serve(f"{tmp_path}/gate.py:Gate")
    edge = serve(cloud.url, cache=Policy())
    edge.await_ready()
    edge.call("/predict", png("red"))
    (shut := tmp_path / "shut").touch()
    with ThreadPoolExecutor() as pool:
        try:
            hanging = pool.submit(edge.call, "/predict", png("blue"))
            eventually((tmp_path / "waiting").exists, "the miss to reach the cloud")
            assert edge.call("/predict", png("red"))["cache"] == "hit"
            assert "wait for" in edge.call("/predict", png("green"), status=429)
            direct, blank = remote.InferenceClient(cloud.url), {"image": np.zeros((1, 1, 3), np.uint8)}
            direct.describe()
            direct._http = urllib3.PoolManager(timeout=0.1, retries=False)
            for why in ("ReadTimeoutError", "timed out"):
                with pytest.raises(UnreachableError, match=why):
                    direct.infer(blank, {})
        finally:
            shut.unlink()
        assert hanging.result()["cache"] == "miss"
