"""Calls Docker's blocking SDK from the event loop, and turns its failures into one-line errors."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import docker
import docker.errors
import requests
import urllib3.exceptions

from fogorch.core.errors import EngineError

T = TypeVar("T")

CALL_TIMEOUT_S = 120
# The SDK lets through the errors of the libraries below it (requests' are OSErrors), and of broken JSON.
_FAILURES = (
    docker.errors.DockerException,
    docker.errors.StreamParseError,
    urllib3.exceptions.HTTPError,
    OSError,
    ValueError,
)


class Door(NamedTuple):
    """How to reach the engine without the SDK. Paths of the API begin with `prefix`."""

    socket_path: str
    prefix: str


class Api:
    def __init__(self, base_url: str | None) -> None:
        self._base_url = base_url
        self._api_version: str | None = None

    def call(self, goal: str, work: Callable[[docker.APIClient], T]) -> asyncio.Future[T]:
        """Runs `work` in a thread, with a client of its own. Cancelling the future does not stop it.

        A pool would not do: Python waits for a pool's threads at exit, and a pull may hang for minutes.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(self._attempt(goal, work))
                except Exception as error:  # noqa: BLE001 - whoever awaits the future gets it
                    outcome.set_exception(error)

        threading.Thread(target=run, name=f"docker: {goal}", daemon=True).start()
        return asyncio.wrap_future(outcome)

    def _attempt(self, goal: str, work: Callable[[docker.APIClient], T]) -> T:
        try:
            with self._connect() as api:
                return work(api)
        except (EngineError, *_FAILURES) as error:
            self._api_version = None  # the engine may come back upgraded
            raise EngineError(" ".join(f"cannot {goal}: {_explain(error)}".split())) from error

    def _connect(self) -> docker.APIClient:
        if self._base_url:
            api = docker.APIClient(self._base_url, version=self._api_version, timeout=CALL_TIMEOUT_S)
        else:
            api = docker.from_env(version=self._api_version, timeout=CALL_TIMEOUT_S).api
        api.trust_env = False  # or every request searches the environment for a proxy
        self._api_version = api.api_version
        return api


def door_of(api: docker.APIClient) -> Door:
    if path := getattr(api.get_adapter(api.base_url), "socket_path", None):
        return Door(path, f"/v{api.api_version}")
    raise EngineError("that needs the engine's own socket; set DOCKER_HOST to a unix:// address")


def send(
    api: docker.APIClient, method: str, path: str, timeout: float = CALL_TIMEOUT_S, **options: Any
) -> requests.Response:
    """For what the SDK cannot say."""
    url = f"{api.base_url}/v{api.api_version}/{path}"
    response = api.request(method, url, timeout=timeout, **options)
    if not response.ok:
        raise docker.errors.APIError(response.reason, response, complaint_in(response.text))
    return response


def complaint_in(answer: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        answer = json.loads(answer)["message"]
    return " ".join(answer.split())


def tell(loop: asyncio.AbstractEventLoop, callback: Callable[[T], None], news: T) -> None:
    """Calls back on the loop from a thread, which may have outlived the loop."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, news)


def root_cause(error: BaseException) -> BaseException:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return error


def _explain(error: BaseException) -> str:
    if isinstance(error, EngineError):
        return str(error)
    if isinstance(error, docker.errors.APIError):
        return str(error.explanation or error)
    cause = root_cause(error)
    if isinstance(cause, OSError) and cause.filename:
        return f"{cause.filename}: {cause.strerror}"
    if isinstance(cause, OSError):
        return f"the Docker engine does not answer ({cause.strerror or cause})"
    return str(error)
