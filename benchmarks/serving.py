"""Measured on a real process: what `fogorch serve` adds to bare ONNX Runtime, and a look-up in a full cache.

Bare calls and requests take turns. A request is timed by its client, over loopback, from sending the first
byte to having the last. Needs `make resnet`.
"""

import argparse
import json
import statistics
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnxruntime

from fogorch.serving import protocol
from fogorch.serving.cache import encoder
from fogorch.serving.cache.index import Index
from fogorch.serving.cache.neighbours import NEIGHBOURS, Entry, guess_from
from fogorch.serving.models.onnx import OnnxModel
from tests.support.serving import colour_classifier, in_process, model_of
from tests.support.users import User

RESNET = Path.home() / ".cache/fogorch/resnet-50.onnx"
LARGE_INPUT = "g (float[1, 3, 224, 224] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }"


def took_ms(act, *arguments) -> float:
    began_at = time.perf_counter()
    act(*arguments)
    return 1000 * (time.perf_counter() - began_at)


def overhead(data: bytes, calls: int) -> dict:
    model, rng = OnnxModel(data), np.random.default_rng(0)
    inputs = {spec.name: rng.random(spec.shape, np.float32) for spec in model.signature.inputs}
    body, headers = protocol.write_request(inputs, {}, is_binary=True)
    session: onnxruntime.InferenceSession = model._session

    def ask():
        link.request("POST", "/v2/models/m/infer", body, headers)
        reply = link.getresponse()
        assert (reply.status, bool(reply.read())) == (200, True)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.onnx").write_bytes(data)
        with in_process(User(Path(folder)), "serve", "m.onnx") as server:
            server.await_ready()
            link = HTTPConnection(server.address)
            pairs = [(took_ms(session.run, None, inputs), took_ms(ask)) for _ in range(calls + 10)][10:]
    bare, served = map(statistics.median, zip(*pairs, strict=True))
    added = statistics.median(with_http - without for without, with_http in pairs)
    return {"bare_ms": round(bare, 2), "served_ms": round(served, 2), "added_ms": round(added, 2)}


def looking_up(entries: int) -> dict:
    """The entries are the frames of 20 drifting, noisy scenes, so that many are near each other."""
    rng, index = np.random.default_rng(0), Index(entries)
    scenes, grain = rng.random((20, 3, 56, 56)), rng.normal(0, 0.002, (500, 3, 56, 56))

    def next_code():
        scene, drift, noise = rng.integers((len(scenes), len(grain), len(grain)))
        scenes[scene] += grain[drift] * rng.choice([-1, 1])
        return encoder.encode(scenes[scene] + grain[noise])

    codes = np.array([next_code() for _ in range(entries)])
    for code in codes:
        index.add(code, Entry({"y": np.zeros(1000, np.float32)}, 0), 4000)
    times, scans, found = [], [], []
    for _ in range(500):
        code = next_code()
        times.append(took_ms(lambda code: guess_from(index.nearest(code, NEIGHBOURS)), code))
        scans.append(took_ms(lambda code: np.bitwise_count(codes ^ code).sum(axis=1).argmin(), code))
        found.append(index.nearest(code, 1)[0].distance == np.bitwise_count(codes ^ code).sum(axis=1).min())
    return {
        "entries": len(index),
        "median_ms": round(statistics.median(times), 2),
        "p99_ms": round(float(np.quantile(times, 0.99)), 2),
        "ratio_to_a_full_scan": round(statistics.median(times) / statistics.median(scans), 3),
        "finds_the_nearest": float(np.mean(found)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", type=Path, default=RESNET)
    parser.add_argument("--entries", type=int, default=100_000)
    options = parser.parse_args()
    figures = {
        "small_input": overhead(colour_classifier(), 1000),
        "large_input": overhead(model_of(LARGE_INPUT).SerializeToString(), 1000),
        "resnet_50": overhead(options.resnet.read_bytes(), 200),
        "look_up": looking_up(options.entries),
    }
    print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
