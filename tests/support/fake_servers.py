"""Stand-ins for engines and registries that cannot be run here. Their replies follow the published APIs."""

import contextlib
import hashlib
import json
import socketserver
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Reply(NamedTuple):
    content: object = b""
    status: int = 200
    headers: dict | None = None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(asked := Asked(self.command, self.path, dict(self.headers), body))
        reply = self.server.answer(asked)
        content, status, headers = reply if isinstance(reply, Reply) else Reply(reply)
        with contextlib.suppress(OSError):
            self.send_response(status)
            for header in (headers or {}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_POST = do_CONNECT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serving(server, answer):
    server.answer, server.asked, server.daemon_threads = answer, [], True
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def web_server(answer, tls=None):
    """On loopback, at its `address`. Its `asked` has all requests."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.address = f"127.0.0.1:{server.server_port}"
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with _serving(server, answer):
        yield server


@contextlib.contextmanager
def docker_engine(version=None, info=None, **replies):
    """An empty Docker 29 at its `url`, but for the fields and the replies, by path, that are given."""
    replies = {
        "version": {"ApiVersion": "1.54", "MinAPIVersion": "1.44", "Os": "linux", "Arch": "amd64"}
        | (version or {}),
        "info": {"Architecture": "x86_64", "CgroupVersion": "2"} | (info or {}),
        "containers/json": [],
        "images/json": [],
        "volumes": {"Volumes": []},
    } | replies

    def answer(asked):
        path = asked.path.partition("?")[0]
        reply = replies.get(path.split("/", 2)[-1], Reply({"message": "page not found"}, 404))
        return reply(asked) if callable(reply) else reply

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = socketserver.ThreadingUnixStreamServer(f"{folder}/engine", _Handler)
        server.url = f"unix://{folder}/engine"
        with _serving(server, answer):
            yield server


def image_documents(repository, volumes):
    """By their paths in a registry. The tag `1` is an index, with `volumes` for each `arch/variant` in it."""
    documents = {}

    def put(kind, document):
        content = json.dumps(document).encode()
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        documents[f"/v2/{repository}/{kind}/{digest}"] = content
        return {"digest": digest}

    entries = [{"digest": "sha256:absent", "platform": {"os": "unknown", "architecture": "unknown"}}]
    for name, path in volumes.items():
        platform = {"os": "linux", **dict(zip(("architecture", "variant"), name.split("/"), strict=False))}
        config = put("blobs", platform | {"config": {"Volumes": {path: {}}}})
        entries.append(put("manifests", {"config": config}) | {"platform": platform})
    digest = put("manifests", {"manifests": entries})["digest"]
    documents[f"/v2/{repository}/manifests/1"] = documents[f"/v2/{repository}/manifests/{digest}"]
    return documents, digest
