"""Speaks the Engine API on the engine's socket. All of it blocks.

Docker's SDK would take 7 MB of the agent's memory, and several times the CPU for each call.
"""

import contextlib
import json
import re
import socket
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from fogorch.errors import EngineError
from node_agent.docker.features import Features

CALL_TIMEOUT_S = 120
_REREADS = 10
_PODMANS_MISSING = ("no such container", "container has already been removed", "tag not known")
_LOGIN_REFUSED = re.compile(
    r"authori[sz]|authentica|credential|denied|forbidden|password|\b40[13]\b", re.IGNORECASE
)
_IMAGE_UNKNOWN = re.compile(r"(?<!permission )denied|(manifest|name) unknown|not found", re.IGNORECASE)
_PODMANS_RACE = "/cgroup: no such process"
_PODMANS_STATES = {"configured": "created", "initialized": "created", "stopping": "running"}


class RefusedError(EngineError):
    """The engine or a registry has answered, and says no.

    The message is theirs. An engine passes on a registry's refusal only as text, so that has to be searched.
    """

    @property
    def is_login_refused(self) -> bool:
        return bool(_LOGIN_REFUSED.search(str(self)))

    @property
    def is_image_unknown(self) -> bool:
        """Registries also deny access to a repository that does not exist."""
        return bool(_IMAGE_UNKNOWN.search(str(self)))


class MissingError(RefusedError):
    pass


class _RaceError(RefusedError):
    """Podman before 4.4 fails if a container ends while it is being inspected or listed."""


class Endpoint(NamedTuple):
    """Where an engine listens, and what it can do. Paths of its API begin with `prefix`."""

    socket_path: str
    prefix: str = ""
    features: Features = Features()


class Client(HTTPConnection):
    """One connection. A mapping in a query is sent as JSON, and None is left out."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__("docker")
        self.endpoint = endpoint
        self.features = endpoint.features

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.endpoint.socket_path)

    def get(self, path: str, **query: Any) -> Any:
        return self._read(path, query, _RaceError)

    def post(self, path: str, body: object = None, **query: Any) -> Any:
        return _content(self.ask("POST", path, query, body))

    def delete(self, path: str, **query: Any) -> None:
        _content(self.ask("DELETE", path, query))

    def inspect(self, container: str) -> dict[str, Any]:
        details = dict(self.get(f"containers/{container}/json"))
        state = details["State"]
        if status := _PODMANS_STATES.get(state["Status"]):
            state |= {"Status": status, "Running": status == "running"}
        return details

    def inspect_image(self, image: str) -> dict[str, Any]:
        return dict(self.get(f"images/{image}/json"))

    def containers(self, **filters: list[str]) -> list[dict[str, Any]]:
        """Lists stopped containers too. Podman answers "missing" if one is removed while it lists them."""
        return list(self._read("containers/json", {"all": 1, "filters": filters}, _RaceError, MissingError))

    def ask(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
        silence_s: float | None = CALL_TIMEOUT_S,
    ) -> HTTPResponse:
        self.timeout = silence_s
        if self.sock:
            self.sock.settimeout(silence_s)
        terms = {k: json.dumps(v) if isinstance(v, Mapping) else v for k, v in query.items() if v is not None}
        self.request(
            method,
            f"{self.endpoint.prefix}/{quote(path, safe='/:@')}?{urlencode(terms)}",
            body if body is None or isinstance(body, bytes) else json.dumps(body).encode(),
            {"Content-Type": "application/json", **(headers or {})},
        )
        response = self.getresponse()
        if response.status >= HTTPStatus.BAD_REQUEST:
            complaint = error_message_in(response.read().decode(errors="replace")) or response.reason
            if response.status == HTTPStatus.NOT_FOUND or complaint.endswith(_PODMANS_MISSING):
                raise MissingError(complaint)
            raise (_RaceError if complaint.endswith(_PODMANS_RACE) else RefusedError)(complaint)
        return response

    def hang_up(self) -> None:
        """Any thread may call this. A thread that is reading an answer then sees it end."""
        with contextlib.suppress(OSError, AttributeError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _read(self, path: str, query: Mapping[str, Any], *transient: type[RefusedError]) -> Any:
        for _ in range(_REREADS):
            with contextlib.suppress(*transient):
                return _content(self.ask("GET", path, query))
        return _content(self.ask("GET", path, query))


def error_message_in(answer: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        answer = json.loads(answer)["message"]
    return " ".join(answer.split())


def _content(response: HTTPResponse) -> Any:
    content = response.read().strip()
    return None if content in (b"", b"OK") else json.loads(content)  # The latter is Podman's.
