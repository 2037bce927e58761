"""A model at another server of the Open Inference Protocol."""

import json
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3

from fogorch.core.errors import BusyError, InputError, NotFoundError, ProtocolError, UnreachableError
from fogorch.serving import protocol
from fogorch.serving.models.base import Answer, Parameters, Tensors
from fogorch.serving.urls import shown

_ERRORS = {400: InputError, 404: NotFoundError, 413: InputError, 422: InputError, 429: BusyError}
_TIMEOUT = urllib3.Timeout(connect=3, read=30)
_CONNECTIONS = 40


class Cloud:
    """`url` ends in /v2/models/NAME. For a `fogorch serve`, its address is enough."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        # Inference changes nothing, so a call on a connection that has just been closed can be made again.
        retries = urllib3.Retry(total=1, connect=0, allowed_methods=None, redirect=False)
        self._http = urllib3.PoolManager(maxsize=_CONNECTIONS, timeout=_TIMEOUT, retries=retries)
        self._metadata = protocol.Metadata(name="", inputs=[], outputs=[])
        self._is_binary = False

    def describe(self) -> protocol.Metadata:
        """Comes before the first inference."""
        root, _, name = self.url.partition("/v2/models/")
        if not self._metadata.name:
            server = self.call_json("GET", f"{root}/v2")
            self._is_binary = "binary_tensor_data" in server.get("extensions", ())
            if not (name := name or quote(str(server.get("model", "")))):
                raise InputError(f"name the model, as in {urlsplit(root).scheme}://HOST/v2/models/NAME")
        self.url = f"{root}/v2/models/{name}"
        self._metadata = protocol.parse(protocol.Metadata, self.call("GET", self.url).data, ProtocolError)
        return self._metadata

    def infer(self, inputs: Tensors, parameters: Parameters, route: str = "infer") -> Answer:
        body, headers = protocol.write_request(inputs, parameters, is_binary=self._is_binary)
        reply = self.call("POST", f"{self.url}/{route}", body, headers)
        try:
            return protocol.read_response(reply.data, reply.headers.get(protocol.JSON_LENGTH))
        except InputError as error:
            raise ProtocolError(f"{shown(self.url)} gave a bad answer: {error}") from None

    def call_json(self, method: str, url: str, body: bytes = b"") -> dict[str, Any]:
        try:
            return dict(self.call(method, url, body).json())
        except (ValueError, TypeError):
            raise ProtocolError(f"{shown(url)} does not answer with a JSON object") from None

    def call(
        self, method: str, url: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        try:
            reply = self._http.request(method, url, body=body or None, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise UnreachableError(f"{shown(url)} does not answer ({cause})") from None
        if reply.status == 200:
            return reply
        try:
            cause = str(json.loads(reply.data)["error"])[:300]
        except (ValueError, KeyError, TypeError):
            cause = f"status {reply.status}"
        raise _ERRORS.get(reply.status, UnreachableError)(f"{shown(url)} says: {cause}")


class RemoteModel:
    """Its version and signature are as they were when it was made. Answers name their own version."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, metadata = cloud, cloud.describe()
        self.signature, self.version = metadata.signature, "".join(metadata.versions[-1:])

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        answer = self._cloud.infer(inputs, {})
        return Answer(answer.outputs, answer.version or self.version)
