"""Streams and topics in, results out, and the routes that set them."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from fogorch.errors import DeniedError, InputError
from fogorch.serving.app_config import AppConfig
from fogorch.serving.runner import ModelRunner
from fogorch.serving.urls import Allowed
from tests.support.fleet import eventually
from tests.support.serving import colour_classifier, model_of, png, scaler, tensors, write_video

SLOW = """
import time

class Slow:
    inputs = {"image": ("UINT8", [-1, -1, 3])}

    def predict(self, inputs):
        time.sleep(0.2)
        return {"size": inputs["image"].shape}
"""


@contextmanager
def web_server(answer):
    class Handler(BaseHTTPRequestHandler):
        do_GET = do_POST = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reply(handler, body=b"", status=200, **headers):
    handler.send_response(status)
    for name, value in headers.items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


def test_messages_come_and_go_by_mqtt_also_after_the_broker_restarts(broker, serve):
    server = serve(colour_classifier(), input=f"{broker.url}/in/+", outputs={"result": f"{broker.url}/out"})

    def has(label):
        return lambda: label in [result["label"] for result in broker.results("out")]

    broker.publish_until(has("red"), "in/a", png("red"))
    broker.publish_until(lambda: server.count("frames", "failed"), "in/a", b"no picture")
    broker.restart()
    broker.publish_until(has("blue"), "in/b", png("blue"))
    # A delivery is counted once it has been sent, so its message can arrive first.
    eventually(lambda: server.count("deliveries", "sent") >= 2, "both deliveries to be counted")


def test_a_message_may_hold_tensors_and_an_output_may_want_only_its_own(broker, serve, monkeypatch):
    model = model_of("g (float[1, 40] x) => (float[1, 40] y, float[1, 40] z) { y = Add(x, x) z = Neg(x) }")
    onnx.helper.set_model_props(model, {"labels": json.dumps(list(range(40)))})
    outputs, allowed = {"result": f"{broker.url}/all"}, [f"{broker.url}/out/#"]
    server = serve(
        model.SerializeToString(), input=f"{broker.url}/in", outputs=outputs, token="key", allowed=allowed
    )
    message = json.dumps(tensors(*range(40))).encode()
    whole = broker.publish_until(lambda: broker.results("all"), "in", message)[0]
    assert (whole["label"], list(whole["outputs"])) == ("39", ["z"])
    predict, unset = ModelRunner.predict, [f"{broker.url}/out/y"]

    def predict_while_the_output_is_set(*args):
        result = predict(*args)
        if unset:
            server.call("/set_output", token="key", name="y", url=unset.pop())
        return result

    monkeypatch.setattr(ModelRunner, "predict", predict_while_the_output_is_set)
    own = broker.publish_until(lambda: broker.results("out/y"), "in", message)[0]
    assert own["outputs"] == {"y": [list(range(0, 80, 2))]}


def test_frames_that_a_slow_model_cannot_take_are_dropped(serve, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    server = serve(f"{tmp_path}/slow.py:Slow", input=str(write_video(tmp_path / "v.mp4", ["red"] * 200, 100)))
    eventually(lambda: server.count("frames", "dropped") > 2 * server.count("frames", "done") > 2, "frames")
    assert server.call("/compute")["outputs"] == {"size": [48, 64, 3]}


def test_a_stream_that_is_lost_is_opened_again_and_results_are_posted(serve, tmp_path, cleanup):
    clips = [write_video(tmp_path / f"{c}.ts", [c] * 10).read_bytes() for c in ("red", "blue")]
    replies, posted = [(clips[0], 200), (b"", 503), (b"no video", 200)], []

    def answer(handler):
        if handler.command == "POST":
            posted.append(json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["label"])
            return reply(handler)
        return reply(handler, *(replies.pop(0) if replies else (clips[1], 200)))

    url = cleanup.enter_context(web_server(answer))
    serve(colour_classifier(), input=f"{url}/camera", outputs={"result": f"{url}/hook"})
    eventually(lambda: "blue" in posted, "the second stream")
    assert posted[0] == "red"


def test_the_papers_routes_need_the_token_and_an_allowed_place(serve, cleanup):
    asked = []

    def answer(handler):
        asked.append(handler.path)
        reply(handler, png("green"), 302 if "moved" in handler.path else 200, Location="/private.png")

    url = cleanup.enter_context(web_server(answer))
    server = serve(colour_classifier(), token="key", allowed=[f"{url}/public"], autostart=False)
    for route in ("/set_input", "/set_output", "/set_ai_model"):
        for token in ("", "wrong"):
            assert "Bearer" in server.call(route, status=401, token=token, url=url, model_name="m")
    assert "no input yet" in server.call("/compute", status=400)
    for key in ("url", "input"):
        server.call("/set_input", token="key", **{key: f"{url}/public/{key}.png?key=secret"})
        assert server.call("/get_input") == {"url": f"{url}/public/{key}.png"}
        assert server.call("/compute")["label"] == "green"
    for route in ("/set_input", "/set_output"):
        assert "--allow" in server.call(route, status=403, token="key", url=f"{url}/private.png")
    server.call("/set_input", token="key", url=f"{url}/public/moved.png")
    assert "status 302" in server.call("/compute", status=400)
    assert all(path.startswith("/public/") for path in asked)


def test_with_no_token_nothing_can_be_changed(serve):
    assert "no token" in serve(scaler()).call("/set_input", status=403, url="")


@pytest.mark.parametrize(
    "url",
    [
        "http://camera.example/publicity",
        "http://camera.example/public/../private",
        "http://camera.example/public/%2e%2e/private",
        "http://camera.example/public/%252e%252e/private",
        "http://camera.example:81/public",
        "https://camera.example/public",
        "http://camera.example.other.example/public",
        "http://camera.example@other.example/public",
        "http://other.example\\@camera.example/public",
        "http://other.example#@camera.example/public",
        "concat:/public/a|/b",
        "{folder}/../file",
        "{folder}/link",
    ],
)
def test_a_url_that_only_looks_allowed_is_refused(url, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    allowed = Allowed(["http://camera.example/public", str(tmp_path)])
    for fine in ("HTTP://user:word@Camera.example:80/public/a?b=c", f"{tmp_path}/a b.mp4"):
        allowed.check(fine)
    with pytest.raises((DeniedError, InputError)):
        allowed.check(url.format(folder=tmp_path))


def test_the_papers_configuration_is_read_as_it_spells_it():
    config = AppConfig.parse("""{
        "input": {"url": ""}, "output": {"url": {"digit": "mqtt://b/out"}}, "autostart": {"value": "False"},
        "ai_model": {"url": "http://repository.example", "model_name": "mnist", "model_version": 2}}""")
    assert (config.outputs, config.reference) == ({"digit": "mqtt://b/out"}, "mnist:2")
    assert config.autostart.value is False
    for text, why in (('{"input": {} # Empty}', "Invalid JSON"), ('{"inptu": {}}', "inptu")):
        with pytest.raises(InputError, match=f"MY_APP_CONFIG: {why}"):
            AppConfig.parse(text)
