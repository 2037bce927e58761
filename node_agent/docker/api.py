"""Calls the engine from the event loop, and turns its failures into one-line errors."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from http.client import HTTPException
from typing import TypeVar

from fogorch.errors import EngineError
from node_agent.docker.client import Client, Endpoint
from node_agent.docker.features import Features, api_version, docker_features, is_podman, podman_features

T = TypeVar("T")

USUAL_HOST = "unix:///var/run/docker.sock"


class Api:
    def __init__(self, host: str | None = None) -> None:
        self.host = host or os.environ.get("DOCKER_HOST") or USUAL_HOST
        self.features = Features()
        """What the engine last said of itself. Until it has answered, a recent Docker is assumed."""
        self._endpoint: Endpoint | None = None

    def call(self, goal: str, work: Callable[[Client], T]) -> asyncio.Future[T]:
        """Runs `work` in a thread, with a client of its own. Cancelling the future does not stop it.

        A pool would not do: Python waits for a pool's threads at exit, and a pull may hang for minutes.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(self.attempt(goal, work))
                except Exception as error:  # noqa: BLE001 - whoever awaits the future gets it
                    outcome.set_exception(error)

        threading.Thread(target=run, name=f"docker: {goal}", daemon=True).start()
        return asyncio.wrap_future(outcome)

    def attempt(self, goal: str, work: Callable[[Client], T]) -> T:
        try:
            with contextlib.closing(Client(self._endpoint or self._negotiate())) as api:
                return work(api)
        except (EngineError, HTTPException, OSError, ValueError) as error:
            self._endpoint = None  # The engine may come back upgraded.
            raise EngineError(" ".join(f"cannot {goal}: {_explain(error)}".split())) from error

    def _negotiate(self) -> Endpoint:
        if not self.host.startswith("unix://"):
            raise EngineError("DOCKER_HOST must name the engine's own socket, as unix://PATH")
        path = self.host.removeprefix("unix://")
        with contextlib.closing(Client(Endpoint(path))) as api:
            version = api.get("version")
        endpoint = Endpoint(path, "/v{}.{}".format(*api_version(version)))
        with contextlib.closing(Client(endpoint)) as api:
            if is_podman(version):
                self.features = podman_features(version, api.get("libpod/info"), os.uname().machine)
            else:
                self.features = docker_features(version, api.get("info"))
        endpoint = self._endpoint = endpoint._replace(features=self.features)
        return endpoint


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[T], None], news: T) -> None:
    """Calls back on the loop from a thread, which may have outlived the loop."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, news)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, OSError | HTTPException):
        return f"the Docker engine does not answer ({getattr(error, 'strerror', '') or error})"
    return str(error)
