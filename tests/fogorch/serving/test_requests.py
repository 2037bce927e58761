"""Inference over HTTP."""

import io
import json
import socket
import subprocess
import sys
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from fogorch.cli.serving import read_labels
from fogorch.errors import InputError
from fogorch.serving import pictures, protocol, web
from fogorch.serving.loader import ModelLoader
from fogorch.serving.models.base import DATATYPES
from tests.support.serving import colour_classifier, model_of, png, scaler, tensors

INFER = "/v2/models/m/infer"
TRITON = """
import sys, numpy as np, tritonclient.http as http
client = http.InferenceServerClient(sys.argv[1])
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m")
assert client.get_model_metadata("m")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
for is_binary in (True, False):
    x = http.InferInput("x", [2, 2], "FP32")
    x.set_data_from_numpy(np.arange(4, dtype=np.float32).reshape(2, 2), binary_data=is_binary)
    wanted = None if is_binary else [http.InferRequestedOutput("y", binary_data=False)]
    print(client.infer("m", [x], outputs=wanted).as_numpy("y").tolist())
"""
CLASS = """
from fogorch.client import InputError

class Shout:
    inputs = {"text": ("BYTES", [-1])}

    def predict(self, inputs):
        if not inputs["text"].size:
            raise InputError("say something")
        return {"loud": [text.decode().upper() for text in inputs["text"]], "n": 1 // len(inputs["text"][0])}
"""


def test_nvidias_client_gets_right_answers_in_binary_and_in_json(serve):
    argv = [sys.executable, "-c", TRITON, serve(scaler()).address]
    assert subprocess.check_output(argv, text=True).splitlines() == ["[[0.0, 2.0], [4.0, 6.0]]"] * 2


def test_a_request_may_name_the_version_and_gets_its_id_back(serve):
    server = serve(scaler())
    version = server.await_ready()["version"]
    answer = server.call(f"/v2/models/m/versions/{version}/infer", tensors(1, 2) | {"id": "7"})
    assert (answer["id"], answer["model_version"], answer["outputs"][0]["data"]) == ("7", version, [2, 4])
    assert version in server.call("/v2/models/m/versions/0/infer", tensors(1, 2), status=404)
    assert "only m" in server.call("/v2/models/other/infer", tensors(1, 2), status=404)


def test_bad_tensors_get_their_cause_and_the_server_goes_on(serve):
    server = serve(scaler(), max_bytes=5000)
    for body, status, why in (
        (tensors(1, 2, 3), 400, "must be FP32[-1, 2], and is FP32[1, 3]"),
        (tensors(1, 2, shape=[10**12, 2]), 400, "does not fit the shape"),
        (tensors(1, 2, datatype="INT64"), 400, "and is INT64[1, 2]"),
        (tensors(1, 2, datatype="FP8"), 400, "there are BOOL"),
        (tensors(1, "2"), 400, "holds a str"),
        (tensors(1, 1e300), 400, "overflow"),
        (tensors(1, 2, name="z"), 400, "no input 'z'"),
        (tensors(1, 2) | {"outputs": [{"name": "z"}]}, 400, "no output 'z'"),
        ({"inputs": []}, 400, "is missing"),
        (b"[" * 4000, 400, "Invalid JSON"),
        (bytes(5001), 413, "--max-body"),
        (iter([bytes(3000)] * 2), 413, "--max-body"),
    ):
        assert why in server.call(INFER, body, status=status)
    assert "within the body" in server.call(INFER, b"{}", status=400, headers={protocol.JSON_LENGTH: "9"})
    assert "no picture with 1 or 3 channels" in server.call("/predict", png("red"), status=400)
    assert server.call(INFER, tensors(1, 2))["outputs"][0]["data"] == [2, 4]


def test_a_picture_gets_its_labels_and_a_broken_one_its_cause(serve):
    server = serve(colour_classifier())
    result = server.call("/predict", png("blue"))
    assert (result["label"], result["confidence"] > 0.9, len(result["top"])) == ("blue", True, 3)
    Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    for body, why in ((b"text", "no picture"), (png("red")[:60], "is broken"), (huge.getvalue(), "pixels")):
        assert why in server.call("/predict", body, status=400)
    assert server.count("inferences", "computed") == 1


def test_a_python_class_is_served_and_its_failures_are_told_apart(serve, tmp_path):
    (tmp_path / "code.py").write_text(CLASS)
    server, route = serve(f"{tmp_path}/code.py:Shout"), "/v2/models/shout/infer"

    def saying(*words):
        return tensors(*words, name="text", datatype="BYTES", shape=[len(words)])

    assert server.call(route, saying("héllo"))["outputs"][0]["data"] == ["HÉLLO"]
    assert server.call(route, saying(), status=400) == "say something"
    assert "ZeroDivisionError" in server.call(route, saying(""), status=500)


def test_the_page_of_routes_needs_no_other_server(serve):
    server = serve(scaler())
    assert {"/v2/models/{name}/infer", "/set_input", "/predict"} <= server.get("/openapi.json")[
        "paths"
    ].keys()
    assert "://" not in server.get("/docs")


@given(
    st.sampled_from([t for t in DATATYPES.values() if t.kind != "O"]).flatmap(
        lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0))
    ),
    st.booleans(),
)
def test_every_tensor_comes_through_the_protocol_unchanged(array, is_binary):
    array = array if is_binary else np.asarray(np.nan_to_num(array))
    body, headers = protocol.write_request({"x": array}, {}, is_binary=is_binary)
    found = protocol.read_request(body, headers.get(protocol.JSON_LENGTH))[1]["x"]
    np.testing.assert_array_equal(found, array, strict=True)


@given(st.sampled_from(list(DATATYPES)), st.binary(max_size=12), st.integers(-1, 13), st.integers(0, 3))
def test_binary_data_of_any_size_is_read_or_refused(datatype, data, size, count):
    tensor = {"name": "x", "datatype": datatype, "shape": [count], "parameters": {"binary_data_size": size}}
    text = json.dumps({"inputs": [tensor]}).encode()
    try:
        found = protocol.read_request(text + data, str(len(text)))[1]["x"]
    except InputError:
        return
    assert (found.shape, size <= len(data)) == ((count,), True)


def test_the_class_in_the_manual_is_served(serve, tmp_path):
    page = (Path(__file__).parents[3] / "docs/guides/serving.md").read_text()
    (tmp_path / "own.py").write_text(page.partition("```python")[2].partition("```")[0])
    assert serve(f"{tmp_path}/own.py:Brightness").call("/predict", png("red"))["outputs"] == {"mean": 85}


def test_damaged_metadata_in_a_photograph_is_bad_input():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0})
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", exif=exif)
    whole, refused = file.getvalue(), 0
    for at, byte in product(range(20, 100), (0, 1, 2, 5, 7, 0x1A, 0x25, 0x69, 255)):
        try:
            with warnings.catch_warnings(action="ignore"):
                pictures.decode(whole[:at] + bytes([byte]) + whole[at + 1 :])
        except InputError:
            refused += 1
    assert refused


def test_a_model_whose_sizes_are_all_open_takes_pictures(serve):
    text = "g (float[N, C, H, W] x) => (float[N, C] y) { pooled = GlobalAveragePool(x) y = Flatten(pooled) }"
    assert serve(model_of(text).SerializeToString()).call("/predict", png("blue"))["label"] == "2"


def test_a_body_that_stalls_is_given_up(serve, monkeypatch):
    monkeypatch.setattr(web, "_SILENCE_S", 0.1)
    host, _, port = serve(scaler()).address.partition(":")
    with socket.create_connection((host, int(port)), 60) as link:
        link.sendall(b"POST /predict HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhalf")
        assert link.recv(12) == b"HTTP/1.1 408"


def test_labels_are_lines_or_a_list_and_must_match_the_classes(tmp_path):
    (model := tmp_path / "m.onnx").write_bytes(colour_classifier())
    for text in ("\ufeffa\r\nb\r\n\r\nc\r\n", '[\n  "a",\n  "b",\n  "c"\n]'):
        (tmp_path / "labels").write_text(text)
        assert read_labels(tmp_path / "labels") == ("a", "b", "c")
    with pytest.raises(InputError, match="4 labels, but the model has 3 classes"):
        ModelLoader(str(model), details={"labels": ("background", "a", "b", "c")}).build()


def test_metadata_may_have_nulls():
    text = '{"name": "m", "versions": null, "parameters": null, "inputs": [], "outputs": []}'
    assert protocol.parse(protocol.Metadata, text).signature.labels == ()
