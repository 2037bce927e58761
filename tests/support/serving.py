"""Small ONNX models, pictures, servers on loopback and a real broker."""

import io
import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import av
import numpy as np
import onnx
import pytest
import urllib3
from onnx import numpy_helper
from PIL import Image

from fogorch.cli.demo.cluster import free_port
from fogorch.serving import urls, web
from fogorch.serving.broker import Broker
from fogorch.spec.addresses import Address
from tests.support.fleet import FOGORCH, eventually

MOSQUITTO = shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin")
COLOURS = ("red", "green", "blue")


def model_of(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array, np.float32), name))
    return model


def scaler(factor=2, width=2):
    text = f"g (float[N, {width}] x) => (float[N, {width}] y) {{ y = Mul(x, factor) }}"
    return model_of(text, factor=factor).SerializeToString()


def colour_classifier():
    """It has a block with a skip, inside which there is no cut."""
    text = """g (float[1, 3, 32, 32] image) => (float[1, 3] scores) {
        wide = Conv(image, kernel)
        inner = Relu(wide)
        joined = Add(wide, inner)
        pooled = GlobalAveragePool(joined)
        flat = Flatten(pooled)
        scores = MatMul(flat, head) }"""
    model = model_of(text, kernel=np.eye(8, 3)[..., None, None], head=np.eye(8, 3))
    onnx.helper.set_model_props(model, {"labels": json.dumps(COLOURS)})
    return model.SerializeToString()


def png(colour):
    Image.new("RGB", (48, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_video(path, colours, rate=20):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=48)
        for colour in colours:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), colour))))
        container.mux(stream.encode())
    return path


def tensors(*values, name="x", datatype="FP32", shape=None):
    shape = [1, len(values)] if shape is None else shape
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": list(values)}]}


class Endpoint:
    def __init__(self, host_and_port):
        self.address, self.url = host_and_port, f"http://{host_and_port}"
        self._http = urllib3.PoolManager(maxsize=4, retries=False, timeout=60)

    def call(self, path, body=None, *, status=200, token="", headers=(), **fields):
        """Returns the JSON of the answer, or its error if the `status` is another than 200."""
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        if body is None:
            reply = self._http.request("GET", self.url + path, fields=fields, headers=headers)
        else:
            data = json.dumps(body) if isinstance(body, dict) else body
            reply = self._http.request("POST", self.url + path, body=data, headers=headers)
        assert reply.status == status, reply.data
        return reply.json() if status < 300 else reply.json()["error"]

    def get(self, path):
        """None until it answers with success."""
        try:
            reply = self._http.request("GET", self.url + path)
        except urllib3.exceptions.HTTPError:
            return None
        if reply.status != 200:
            return None
        return reply.json() if "json" in reply.headers["content-type"] else reply.data.decode()

    def await_ready(self):
        return eventually(lambda: self.get("/v2/health/ready"), "the model")

    def count(self, name, outcome):
        line = f'fogorch_serve_{name}_total{{outcome="{outcome}"}} '
        return float(self.get("/metrics").partition(line)[2].partition("\n")[0] or 0)


@contextmanager
def in_thread(running, port=0):
    with running as app, web.listen(Address("127.0.0.1", port)) as listener:
        server = web.server_of(app)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield Endpoint(f"127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_process(user, *words):
    address = f"127.0.0.1:{free_port()}"
    with subprocess.Popen([*FOGORCH, *words, "--listen", address], env=user.env, cwd=user.home) as process:
        try:
            yield Endpoint(address)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@contextmanager
def under_load(request, clients=2):
    """Gathers what `request` returns, and raises what any has raised."""
    answers, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.wait(0.005):
            answers.append(request())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            is_over.set()
            for each in running:
                each.result()


class Mosquitto:
    """`heard` has the topic and payload of each message."""

    def __init__(self):
        if not MOSQUITTO:
            pytest.skip("mosquitto is not installed")
        self._argv = [MOSQUITTO, "-p", str(port := free_port())]
        self.url, self.heard = f"mqtt://127.0.0.1:{port}", []
        self._process = subprocess.Popen(self._argv, stderr=subprocess.DEVNULL)
        self._client = Broker(urls.parse(self.url), ["#"], lambda *message: self.heard.append(message))

    def publish_until(self, condition, topic, payload):
        """Nothing is kept for a subscriber that has yet to come."""

        def attempt():
            return condition() or (
                self._client.is_connected and self._client.publish(topic, payload) and None
            )

        return eventually(attempt, f"the effect of {topic}", 0.3)

    def results(self, topic):
        return [json.loads(payload) for where, payload in self.heard if where == topic]

    def restart(self):
        self._stop()
        self._process = subprocess.Popen(self._argv, stderr=subprocess.DEVNULL)

    def close(self):
        self._client.close()
        self._stop()

    def _stop(self):
        self._process.kill()
        self._process.wait()
