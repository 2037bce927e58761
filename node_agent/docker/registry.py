"""Reads an image's manifest and configuration from its registry, and never a layer. All of it blocks.

An engine's API tells nothing of an image's configuration short of a pull, and Podman's not even its digest.
"""

import base64
import contextlib
import hashlib
import json
import re
import ssl
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.client import HTTPException, HTTPMessage
from typing import NamedTuple, TypeVar
from urllib import request
from urllib.parse import quote, urlencode, urljoin, urlsplit

from fogorch.errors import EngineError
from fogorch.spec.platforms import Platform
from fogorch.spec.stack import Pin
from node_agent.docker.client import RefusedError
from node_agent.docker.options import Json
from node_agent.docker.registry_settings import HUB, RegistrySettings
from node_agent.runtime.image_names import full_name

T = TypeVar("T")

MAX_BYTES = 4 * 2**20
_MAX_REDIRECTS = 5
_HUB_HOST = "registry-1.docker.io"
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class _NoAccessError(RefusedError):
    """The token does not cover the repository, which may be private or may not exist."""

    is_login_refused = is_image_unknown = True


class _Answer(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes
    is_own: bool
    """It comes from the host that was asked, and not from one that this redirected to."""


def pin_of(digest: str, platforms: list[Json]) -> Pin:
    """Attestations are listed as the platform unknown/unknown."""
    known = (_platform(entry) for entry in platforms if entry.get("os", "") not in ("", "unknown"))
    return Pin(digest, tuple(sorted(set(map(str, known)))))


def read_pin(image: str, login: bytes, settings: RegistrySettings, patience_s: float) -> Pin:
    def read(repository: _Repository, reference: str) -> Pin:
        digest, manifest = repository.read("manifests", reference)
        if "manifests" in manifest:
            return pin_of(digest, [entry.get("platform", {}) for entry in manifest["manifests"]])
        return pin_of(digest, [repository.read("blobs", manifest["config"]["digest"])[1]])

    return _from_any_source(image, login, settings, patience_s, read)


def read_config(
    image: str, login: bytes, settings: RegistrySettings, patience_s: float, platform: Platform | None
) -> Json:
    """If the image has several platforms, this reads the best one for `platform`, or else any."""

    def merit(entry: Json) -> tuple[bool, bool, str]:
        built = _platform(entry.get("platform", {}))
        return bool(platform and platform.runs(built)), built.os == "linux", built.variant

    def read(repository: _Repository, reference: str) -> Json:
        _, manifest = repository.read("manifests", reference)
        if "manifests" in manifest:
            _, manifest = repository.read("manifests", max(manifest["manifests"], key=merit)["digest"])
        config = repository.read("blobs", manifest["config"]["digest"])[1].get("config") or {}
        return {"Volumes": dict(config.get("Volumes") or {})}

    return _from_any_source(image, login, settings, patience_s, read)


def _platform(entry: Json) -> Platform:
    return Platform.parse("/".join(entry.get(key) or "" for key in ("os", "architecture", "variant")))


def _from_any_source(
    image: str,
    login: bytes,
    settings: RegistrySettings,
    patience_s: float,
    read: Callable[["_Repository", str], T],
) -> T:
    """Mirrors come first, get no login, and leave time for those that follow."""
    name, reference = full_name(image)
    until, (*earlier, last) = time.monotonic() + patience_s, settings.sources(name)

    def ask(source: str, share: int) -> T:
        now = time.monotonic()
        with _explained():
            repository = _Repository(
                source, login if source == name else b"", settings, now + (until - now) / share
            )
            return read(repository, reference)

    for number, source in enumerate(earlier):
        with contextlib.suppress(EngineError):
            return ask(source, 1 + len(earlier) - number)
    return ask(last, 1)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException) as error:
        raise EngineError(f"its registry does not answer ({getattr(error, 'reason', error)})") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise EngineError("its registry's answer cannot be read") from error


class _Repository:
    def __init__(self, name: str, login: bytes, settings: RegistrySettings, until: float) -> None:
        host, _, self._path = name.partition("/")
        self._host = _HUB_HOST if host == HUB else host
        self._login = {key.lower(): value for key, value in json.loads(login or "{}").items()}
        self._settings = settings
        self._until = until
        self._is_insecure = host != HUB and settings.is_insecure(host)
        self._scheme = "https"
        self._authorization = ""

    def read(self, kind: str, reference: str) -> tuple[str, Json]:
        """Returns the digest and the content of a manifest or a blob."""
        path = quote(f"/v2/{self._path}/{kind}/{reference}", safe="/:")
        answer = self._get(path)
        if answer.status == HTTPStatus.UNAUTHORIZED and answer.is_own:
            self._authorization = self._authorize(answer.headers.get("WWW-Authenticate", ""))
            answer = self._get(path)
        body = _content(answer)
        algorithm = "sha512" if reference.startswith("sha512:") else "sha256"
        digest = f"{algorithm}:{hashlib.new(algorithm, body).hexdigest()}"
        if ":" in reference and digest != reference:
            raise EngineError(f"its registry sent something other than {reference[:80]}")
        return digest, dict(json.loads(body))

    def _get(self, path: str) -> _Answer:
        try:
            return self._fetch(f"{self._scheme}://{self._host}{path}", self._authorization)
        except OSError:
            if not self._is_insecure or self._scheme == "http":
                raise
        self._scheme = "http"
        return self._get(path)

    def _authorize(self, challenge: str) -> str:
        user, password = (self._login.get(key) or "" for key in ("username", "password"))
        basic = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}" if password else ""
        if not challenge.lower().startswith("bearer "):
            return basic
        terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm, form = terms["realm"], None
        query = {"service": terms.get("service", ""), "scope": f"repository:{self._path}:pull"}
        if refresh_token := self._login.get("identitytoken"):
            grant = {"grant_type": "refresh_token", "refresh_token": refresh_token, "client_id": "fogorch"}
            form, basic = urlencode(query | grant).encode(), ""
        else:
            realm += f"{'&' if '?' in realm else '?'}{urlencode(query)}"
        if not realm.startswith("https://") and not self._is_insecure:
            raise EngineError("its registry asks for a login over plain HTTP")
        granted = json.loads(_content(self._fetch(realm, basic, form)))
        return f"Bearer {granted.get('token') or granted['access_token']}"

    def _fetch(self, url: str, authorization: str, form: bytes | None = None) -> _Answer:
        """Only the host that was asked gets the login. A blob store that it redirects to does not."""
        origin = urlsplit(url)[:2]
        for _ in range(_MAX_REDIRECTS):
            is_own = urlsplit(url)[:2] == origin
            headers = {"Accept": ", ".join(_MANIFESTS), "User-Agent": "fogorch"}
            headers |= {"Authorization": authorization} if authorization and is_own else {}
            asking = request.Request(url, form if is_own else None, headers)
            with self._opener(url).open(asking, timeout=self._left_s()) as response:
                if response.status // 100 == 3:
                    url = urljoin(url, response.headers["Location"])
                    continue
                body = bytearray()
                while self._left_s() and (data := response.read1(2**16)):
                    body += data
                    if len(body) > MAX_BYTES:
                        raise EngineError("its registry's answer is too large")
                return _Answer(response.status, response.headers, bytes(body), is_own)
        raise EngineError("its registry redirects without end")

    def _opener(self, url: str) -> request.OpenerDirector:
        """Not urllib's default one, which would follow redirects by itself, even to FTP."""
        scheme, host = urlsplit(url)[:2]
        proxy, opener = self._settings.proxy_for(url), request.OpenerDirector()
        opener.add_handler(request.ProxyHandler({scheme: proxy} if proxy else {}))
        opener.add_handler(request.HTTPHandler())
        opener.add_handler(request.UnknownHandler())
        if scheme == "https":
            opener.add_handler(request.HTTPSHandler(context=self._tls(host)))
        return opener

    def _tls(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._is_insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        else:
            context.load_default_certs()
        for file in (*self._settings.certificates(self._host), *self._settings.certificates(host)):
            if file.suffix == ".crt":
                context.load_verify_locations(file)
            elif file.suffix == ".cert":
                context.load_cert_chain(file, file.with_suffix(".key"))
        return context

    def _left_s(self) -> float:
        if (left_s := self._until - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        return left_s


def _content(answer: _Answer) -> bytes:
    """Returns the body, or raises the registry's refusal in the words that engines use."""
    if answer.status == HTTPStatus.OK:
        return answer.body
    if "insufficient_scope" in answer.headers.get("WWW-Authenticate", ""):
        raise _NoAccessError("denied: requested access to the resource is denied")
    complaint = HTTPStatus(answer.status).phrase.lower()
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        error = json.loads(answer.body)["errors"][0]
        complaint = f"{error['code'].lower().replace('_', ' ')}: {error['message']}"
    raise RefusedError(complaint[:200])
