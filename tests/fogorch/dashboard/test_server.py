"""Whom the server answers, and what it says to bad requests."""

import contextlib
import json
import socket
import subprocess
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from fogorch.client import FogorchError
from fogorch.dashboard.api import ROUTES
from fogorch.dashboard.server import Dashboard
from fogorch.security.config import Config
from tests.fogorch.dashboard.browser import meanwhile, serving
from tests.support.fleet import FOGORCH
from tests.support.stories import story_zone
from tests.support.users import User

TEXT = json.dumps({"name": "intruder", "text": "services: {web: {image: app}}"})


@pytest.fixture(scope="module")
def dashboard():
    with story_zone("a") as zone:
        zone.client().wait(zone.deploy("shop"))
        with serving(zone.client) as dashboard:
            yield dashboard


@pytest.fixture
def deaf_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def ask(url, request, body=None, **changes):
    """With what the page would send, but for `changes`. Returns the status, the headers and the body."""
    parts = urlsplit(url)
    own = {"Authorization": parts.fragment.replace("token=", "Bearer "), "Content_Type": "application/json"}
    headers = {name.replace("_", "-"): value for name, value in (own | changes).items() if value}
    with contextlib.closing(HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request(*request.split(), body, headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def test_no_route_answers_without_the_token(dashboard):
    for token in ("", "Bearer wrong", "Bearer \xe9"):
        assert {ask(dashboard.url, route, Authorization=token)[0] for route in ROUTES} == {401}


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"Host": "rebound.example"}, 403, "only as 127.0.0.1"),
        ({"Host": "localhost.rebound.example"}, 403, "only as 127.0.0.1"),
        ({"Origin": "http://127.0.0.1:1"}, 403, "only its own page"),
        ({"Origin": "null"}, 403, "only its own page"),
        ({"Sec_Fetch_Site": "same-site"}, 403, "only its own page"),
        ({"Content_Type": "text/plain"}, 415, "application/json"),
        ({"Content_Length": "-1"}, 411, "Content-Length"),
        ({"Content_Length": str(2**20 + 1)}, 413, "larger than 1 MiB"),
    ],
)
def test_a_post_that_the_page_would_not_send_deploys_nothing(dashboard, changes, status, cause):
    found, _, body = ask(dashboard.url, "POST /api/deploy", TEXT, **changes)
    assert (found, cause in body) == (status, True), body
    assert "intruder" not in ask(dashboard.url, "GET /api/tasks")[2]


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("GET /../server.py", None, 404, "there is no GET"),
        ("GET /api/deploy", None, 404, "there is no GET"),
        ("GET /api/advice?stack=shpo", None, 404, "did you mean 'shop'"),
        ("GET /api/bids?stack=shop&group=app&replica=7", None, 404, "app/7 is not placed"),
        ("GET /api/series?node=a&over_s=nan", None, 400, "over_s must be a number"),
        ("GET /api/series?node=a&over_s=1e9", None, 400, "a week at most"),
        ("GET /api/series?node=a&stack=shop&service=gone", None, 404, "no longer runs"),
        ("POST /api/check", "{", 400, "a JSON object"),
        ("POST /api/check", "[" * 5000, 400, "a JSON object"),
        ("POST /api/check", '{"text": 1}', 400, "text must be text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_the_cause(dashboard, request_line, body, status, cause):
    found, _, answer = ask(dashboard.url, request_line, body)
    assert (found, cause in json.loads(answer)["error"]) == (status, True), answer


def test_a_stack_is_replaced_only_with_the_token_of_its_present_version(dashboard):
    def post(route, name, service="web", replaces=""):
        body = {"name": name, "text": f"services: {{{service}: {{image: app}}}}", "replaces": replaces}
        status, _, answer = ask(dashboard.url, f"POST /api/{route}", json.dumps(body))
        return status, json.loads(answer)

    assert post("deploy", "blog")[1]["version"] == 1
    shops, blogs = (post("preview", name)[1]["existing"]["token"] for name in ("shop", "blog"))
    assert [post("deploy", "blog", "other", token)[0] for token in ("", shops)] == [409, 409]
    assert post("deploy", "blog", "other", blogs)[1]["version"] == 2
    assert post("deploy", "blog", "third", blogs)[0] == 409
    meanwhile(dashboard, lambda client: client.remove("blog"))
    assert post("deploy", "blog")[1]["version"] == 4


def test_the_page_holds_no_secret_and_may_load_nothing_from_outside(dashboard):
    status, headers, body = ask(dashboard.url, "GET /", Authorization="", Host="localhost:8000")
    assert (status, dashboard.token in body, headers["Referrer-Policy"]) == (200, False, "no-referrer")
    sources = {word for rule in headers["Content-Security-Policy"].split(";") for word in rule.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'"}


def test_a_port_in_use_is_named(dashboard):
    with pytest.raises(FogorchError, match=r"cannot listen on 127\.0\.0\.1:\d+: .* choose another --port"):
        Dashboard(dashboard.clients, dashboard.server_address[1])


def test_the_command_serves_while_the_cluster_is_away_and_ends_cleanly(tmp_path, make_zone, deaf_address):
    Config((deaf_address,), make_zone("a").user).write(tmp_path / "admin.toml")
    argv, env = [*FOGORCH, "ui", "--json"], User(tmp_path, tmp_path / "admin.toml").env
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            status, _, body = ask(json.loads(process.stdout.readline())["url"], "GET /api/nodes")
        finally:
            process.terminate()
        assert (process.communicate(timeout=60), process.returncode) == ((b"", b""), 0)
    assert (status, "cannot reach the cluster" in body) == (502, True)
