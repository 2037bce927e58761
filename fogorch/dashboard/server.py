"""HTTP on loopback. The page's own files hold no data, so only `/api/` needs the token."""

import dataclasses
import json
import math
import secrets
import sys
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from pathlib import PurePath
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

from fogorch.client import DeniedError, FogorchError, InputError, NotFoundError
from fogorch.client.stack_change import DataLossError
from fogorch.dashboard import guard
from fogorch.dashboard.api import ROUTES, Fields
from fogorch.dashboard.client_pool import ClientPool
from fogorch.dashboard.compose_form import StackExistsError
from fogorch.dashboard.guard import RefusedError

_HOST = "127.0.0.1"
_DRAINED_BYTES = 8 * guard.MAX_BODY_BYTES
_JSON = "application/json"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATUSES = {
    StackExistsError: HTTPStatus.CONFLICT,
    InputError: HTTPStatus.BAD_REQUEST,
    DeniedError: HTTPStatus.FORBIDDEN,
    NotFoundError: HTTPStatus.NOT_FOUND,
}


class Dashboard(ThreadingTCPServer):
    """Listens once it is made, and answers in `serve_forever`. Port 0 is any that is free."""

    allow_reuse_address = sys.platform != "win32"  # There it would let another program share the port.
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, clients: ClientPool, port: int = 0) -> None:
        self.clients = clients
        self.token = secrets.token_urlsafe(32)
        self.files = _read_files()
        try:
            super().__init__((_HOST, port), _Handler)
        except OSError as error:
            raise FogorchError(
                f"cannot listen on {_HOST}:{port}: {error.strerror}; choose another --port, or leave it out"
            ) from None

    @property
    def origin(self) -> str:
        return f"http://{_HOST}:{self.server_address[1]}"

    @property
    def url(self) -> str:
        """A browser sends nobody what follows the `#`."""
        return f"{self.origin}/#token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A tab was closed.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        try:
            self._send(HTTPStatus.OK, *self._answer())
        except RefusedError as error:
            self._send_failure(error.status, error)
            # To close on an unread body would reset the connection, answer and all.
            if self.command == "POST":
                self.rfile.read(_DRAINED_BYTES)
        except FogorchError as error:
            statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            self._send_failure(next(statuses, HTTPStatus.BAD_GATEWAY), error)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any) -> None:
        """The page polls, so a log of requests would fill the terminal."""

    def _answer(self) -> tuple[str, bytes]:
        guard.check_host(self.headers)
        path, _, query = self.path.partition("?")
        if self.command == "GET" and path in self.server.files:
            return self.server.files[path]
        guard.check_caller(self.headers, self.server.token)
        if not (route := ROUTES.get(f"{self.command} {path}")):
            raise NotFoundError(f"there is no {self.command} {path[:80]}")
        fields = Fields(self._read_body() if self.command == "POST" else dict(parse_qsl(query)))
        return _JSON, json.dumps(_plain(route(self.server.clients, fields))).encode()

    def _read_body(self) -> dict[str, object]:
        try:
            body = json.loads(self.rfile.read(guard.body_length(self.headers)), parse_int=float)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise InputError("the body must be a JSON object")
        return body

    def _send_failure(self, status: HTTPStatus, error: Exception) -> None:
        kind = {"loses_data": True} if isinstance(error, DataLossError) else {}
        self._send(status, _JSON, json.dumps({"error": str(error), **kind}).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (guard.HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _read_files() -> dict[str, tuple[str, bytes]]:
    """They are read once, at the start, so that no request's path ever meets the file system."""
    files = {
        f"/{file.name}": (kind, file.read_bytes())
        for file in (resources.files("fogorch.dashboard") / "static").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    }
    return files | {"/": files["/index.html"]}


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, and one of them would cost the page a whole report."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
