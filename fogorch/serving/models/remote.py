"""A model at another server of the Open Inference Protocol."""

import json
import threading
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3
from urllib3.exceptions import ConnectTimeoutError, ReadTimeoutError

from fogorch.errors import BusyError, InputError, NotFoundError, ProtocolError, UnreachableError
from fogorch.serving import protocol
from fogorch.serving.models.base import Answer, Parameters, Tensors
from fogorch.serving.urls import shown

_ERRORS = {400: InputError, 404: NotFoundError, 413: InputError, 422: InputError, 429: BusyError}
_TIMEOUT = urllib3.Timeout(connect=3, read=30)
_CALLS_AT_ONCE = 32
"""Fewer than the server has threads, so that a cloud that hangs leaves some for the cache's hits."""


class InferenceClient:
    """`url` ends in /v2/models/NAME. For a `fogorch serve`, its address is enough."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._http = urllib3.PoolManager(maxsize=_CALLS_AT_ONCE, timeout=_TIMEOUT, retries=False)
        self._room = threading.Semaphore(_CALLS_AT_ONCE)
        self._is_silent = False
        self._metadata = protocol.Metadata(name="", inputs=[], outputs=[])
        self._is_binary = False

    def describe(self) -> protocol.Metadata:
        """Call this before the first inference, and again after a call has timed out."""
        root, _, name = self.url.partition("/v2/models/")
        if not self._metadata.name:
            server = self._get_json(f"{root}/v2")
            self._is_binary = "binary_tensor_data" in server.get("extensions", ())
            if not (name := name or quote(str(server.get("model", "")))):
                raise InputError(f"name the model, as in {urlsplit(root).scheme}://HOST/v2/models/NAME")
        self.url = f"{root}/v2/models/{name}"
        self._metadata = protocol.parse(protocol.Metadata, self.call("GET", self.url).data, ProtocolError)
        self._is_silent = False
        return self._metadata

    def infer(self, inputs: Tensors, parameters: Parameters, route: str = "infer") -> Answer:
        body, headers = protocol.write_request(inputs, parameters, is_binary=self._is_binary)
        if self._is_silent:
            raise UnreachableError(f"{shown(self.url)} does not answer (timed out)")
        if not self._room.acquire(blocking=False):
            raise BusyError(f"{_CALLS_AT_ONCE} requests wait for {shown(self.url)} already")
        try:
            reply = self.call("POST", f"{self.url}/{route}", body, headers)
        finally:
            self._room.release()
        try:
            return protocol.read_response(reply.data, reply.headers.get(protocol.JSON_LENGTH))
        except InputError as error:
            raise ProtocolError(f"{shown(self.url)} gave a bad answer: {error}") from None

    def _get_json(self, url: str) -> dict[str, Any]:
        try:
            return dict(self.call("GET", url).json())
        except (ValueError, TypeError):
            raise ProtocolError(f"{shown(url)} does not answer with a JSON object") from None

    def call(
        self, method: str, url: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        send = partial(self._http.request, method, url, body=body or None, headers=headers, redirect=False)
        try:
            try:
                reply = send()
            except urllib3.exceptions.ProtocolError:
                # A kept connection has just closed. No call changes anything, so it can be sent again.
                reply = send()
        except urllib3.exceptions.HTTPError as error:
            self._is_silent |= type(error) in (ConnectTimeoutError, ReadTimeoutError)
            raise UnreachableError(f"{shown(url)} does not answer ({type(error).__name__})") from None
        if reply.status == 200:
            return reply
        try:
            cause = str(json.loads(reply.data)["error"])[:300]
        except (ValueError, KeyError, TypeError):
            cause = f"status {reply.status}"
        raise _ERRORS.get(reply.status, UnreachableError)(f"{shown(url)} says: {cause}")


class RemoteModel:
    """Its version and signature are as they were when it was made. Answers name their own version."""

    def __init__(self, cloud: InferenceClient) -> None:
        self._cloud, metadata = cloud, cloud.describe()
        self.signature, self.version = metadata.signature, "".join((metadata.versions or [])[-1:])

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        answer = self._cloud.infer(inputs, {})
        return Answer(answer.outputs, answer.version or self.version)
