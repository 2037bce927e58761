import numpy as np
import pytest

from fogorch.errors import InputError
from fogorch.serving.models.graphs import Graph
from fogorch.serving.models.onnx import OnnxModel
from fogorch.serving.split import HERE, Link, Segment, delays
from tests.support.fleet import eventually
from tests.support.serving import colour_classifier, in_thread, model_of, png, scaler, tensors


def test_at_each_cut_the_two_halves_give_the_whole_models_output():
    graph, image = Graph(colour_classifier()), np.random.default_rng(0).normal(size=(1, 3, 32, 32))
    inputs = {"image": image.astype(np.float32)}
    whole = OnnxModel(colour_classifier()).infer(inputs, {}).outputs["scores"]
    assert graph.cuts == ["image", "wide", "joined", "pooled", "flat"]
    for cut in graph.cuts[1:]:
        middle = OnnxModel(graph.part("image", cut)).infer(inputs, {}).outputs
        found = OnnxModel(graph.part(cut)).infer(middle, {}).outputs["scores"]
        np.testing.assert_allclose(found, whole, rtol=1e-5)


@pytest.mark.parametrize(("bytes_per_s", "best"), [(1e9, "input"), (1e5, "narrow"), (1e2, HERE)])
def test_the_best_cut_follows_the_links_speed(bytes_per_s, best):
    def segments(slowness):
        found = (("input", 10**6, 0.01), ("wide", 10**7, 0.01), ("narrow", 10**3, 0.1))
        return [Segment(cut=cut, size_bytes=size, compute_s=slowness * took_s) for cut, size, took_s in found]

    found = delays(segments(10), segments(1), Link(0.02, bytes_per_s))
    assert min(found, key=found.get) == best


def test_the_cloud_runs_the_tail_and_the_edge_all_of_it_once_the_cloud_is_gone(prepare, serve):
    with in_thread(prepare(colour_classifier(), tails=True)) as cloud:
        edge = serve(colour_classifier(), split=cloud.url, cut="pooled")
        split = eventually(
            lambda: (r := edge.call("/predict", png("red")))["cut"] == "pooled" and r, "a plan"
        )
        assert cloud.count("inferences", "computed") == 1
    alone = edge.call("/predict", png("red"))
    assert (alone["cut"], alone["outputs"]["scores"][0]) == (
        HERE,
        pytest.approx(split["outputs"]["scores"][0]),
    )


def test_a_cloud_with_other_weights_is_not_used(serve, caplog):
    edge = serve(scaler(2), split=serve(scaler(3), tails=True).url, cut="x")

    def answer():
        return edge.call("/v2/models/m/infer", tensors(1, 1))["outputs"][0]["data"]

    eventually(lambda: answer() and "another version" in caplog.text, "a plan")
    assert answer() == [2, 2]


def test_what_cannot_be_cut_is_refused_at_the_start(serve):
    two = model_of("g (float[1] a, float[1] b) => (float[1] c) { c = Add(a, b) }").SerializeToString()
    for model, cut, why in ((colour_classifier(), "inner", "cannot be cut at"), (two, "", "one input")):
        with pytest.raises(InputError, match=why):
            serve(model, split="http://127.0.0.1:1", cut=cut)
