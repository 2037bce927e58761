import asyncio
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from node_agent.handlers import webhooks


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def post(port, path=""):
    return asyncio.run(webhooks.http_post(f"http://127.0.0.1:{port}/{path}", b"{}"))


def test_json_is_posted_and_anything_but_success_is_a_failure_with_no_redirect_followed():
    seen = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.headers["Content-Type"], self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(int(self.path[1:]))
            self.send_header("Location", "/200")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        answers = [post(server.server_port, status) for status in (204, 307, 500)]
        server.shutdown()
    assert answers == ["", "it answered 307", "it answered 500"]
    assert seen == [("application/json", b"{}")] * 3


def test_a_receiver_that_hangs_or_is_gone_is_given_up_on(monkeypatch):
    monkeypatch.setattr(webhooks, "_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        assert post(port) == "it did not answer in 0.2 s"
    assert post(port).startswith("it cannot be reached")
