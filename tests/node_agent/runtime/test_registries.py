"""Reading an image in its registry, by each way in which an engine can be set up to reach that."""

import asyncio
import base64
import contextlib
import json
import ssl
import threading
from dataclasses import replace
from datetime import datetime
from ipaddress import ip_address
from urllib.parse import parse_qs

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fogorch.errors import EngineError
from fogorch.security.logins import login_for
from node_agent.docker import registry
from node_agent.docker.registry_settings import RegistrySettings
from node_agent.docker.runtime import DockerRuntime
from tests.support.fake_servers import Reply, docker_engine, image_documents, web_server

DOCUMENTS, DIGEST = image_documents("library/db", {"arm/v6": "/v6", "arm/v7": "/v7", "amd64": "/data"})
LOGIN = json.dumps({"Username": "me", "Password": "sesame"}).encode()
BASIC = f"Basic {base64.b64encode(b'me:sesame').decode()}"
LOOPBACK_IS_INSECURE = {"RegistryConfig": {"InsecureRegistryCIDRs": ["127.0.0.0/8"]}}


@pytest.fixture(autouse=True)
def no_login_of_the_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as servers:
        yield lambda answer, tls=None: servers.enter_context(web_server(answer, tls))


@pytest.fixture
def volumes_of(tmp_path):
    def ask(image, login=b"", info=LOOPBACK_IS_INSECURE, version=None, patience_s=60, times=1):
        with docker_engine(version, info) as engine:
            runtime = DockerRuntime("us", tmp_path, engine.url)
            runtime.resolve_patience_s = patience_s
            return [asyncio.run(runtime.declared_volumes(image, login)) for _ in range(times)][-1]

    return ask


@pytest.fixture
def tls(tmp_path):
    """A server's context. Its certificate is `tmp_path/ca.crt`."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2999, 1, 1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    (tmp_path / "ca.crt").write_bytes(certificate.public_bytes(Encoding.PEM))
    (tmp_path / "key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.crt", tmp_path / "key")
    return context


def openly(asked):
    return DOCUMENTS.get(asked.path, Reply({"errors": [{"code": "NAME_UNKNOWN", "message": "no"}]}, 404))


def with_tokens(realm, store=""):
    """As Docker Hub, which has a service for tokens, and keeps blobs elsewhere."""

    def answer(asked):
        if asked.headers.get("Authorization") != "Bearer granted":
            return Reply(b"", 401, {"WWW-Authenticate": f'Bearer realm="{realm}",service="hub"'})
        if store and "/blobs/" in asked.path:
            return Reply(b"", 307, {"Location": f"http://{store}{asked.path}"})
        return openly(asked)

    return answer


@pytest.mark.parametrize(("login", "sent"), [(b"", None), (LOGIN, BASIC)])
def test_a_token_is_fetched_and_the_blob_store_sees_no_login(serve, volumes_of, login, sent):
    tokens, store = serve(lambda _: {"token": "granted"}), serve(openly)
    hub = serve(with_tokens(f"http://{tokens.address}/token", store.address))
    assert volumes_of(f"{hub.address}/library/db:1", login) == ("/data",)
    (asked,) = tokens.asked
    assert asked.headers.get("Authorization") == sent
    assert parse_qs(asked.path.partition("?")[2]) == {
        "service": ["hub"],
        "scope": ["repository:library/db:pull"],
    }
    assert [asked.headers.get("Authorization") for asked in store.asked] == [None]


def test_an_identity_token_is_exchanged(serve, volumes_of):
    tokens = serve(lambda _: {"access_token": "granted"})
    azure = serve(with_tokens(f"http://{tokens.address}/oauth2/token"))
    assert volumes_of(f"{azure.address}/library/db:1", b'{"IdentityToken": "lasting"}') == ("/data",)
    assert parse_qs(tokens.asked[0].body.decode())["refresh_token"] == ["lasting"]


@pytest.mark.parametrize(("machine", "path"), [("aarch64", "/v7"), ("armv6l", "/v6")])
def test_the_engines_own_platform_is_read(serve, volumes_of, machine, path):
    info = LOOPBACK_IS_INSECURE | {"Architecture": machine}
    assert volumes_of(f"{serve(openly).address}/library/db:1", info=info, version={"Arch": "arm"}) == (path,)


def test_an_image_is_read_once_by_its_digest(serve, volumes_of):
    server = serve(openly)
    assert volumes_of(f"{server.address}/library/db:1@{DIGEST}", times=3) == ("/data",)
    assert len(server.asked) == 3  # the index, the manifest and the configuration


def test_a_mirror_is_asked_first_and_gets_no_login(serve, volumes_of, monkeypatch):
    empty, mirror = serve(lambda _: Reply(b"", 404)), serve(openly)
    monkeypatch.setattr(registry, "_HUB_HOST", empty.address)
    info = {"RegistryConfig": {"Mirrors": [f"http://{empty.address}/", f"http://{mirror.address}/"]}}
    assert volumes_of("db:1", LOGIN, info) == ("/data",)
    assert not any("Authorization" in asked.headers for asked in (*empty.asked, *mirror.asked))


def test_a_registry_is_trusted_only_as_the_engine_trusts_it(serve, tls, tmp_path):
    def read(server, settings):
        return registry.read_pin(f"{server.address}/library/db:1", LOGIN, settings, 60).digest

    secure, plain, tokens = serve(openly, tls), serve(openly), serve(lambda _: {"token": "granted"})
    careless = serve(with_tokens(f"http://{tokens.address}"), tls)
    settings = RegistrySettings(certificate_folders=(str(tmp_path / "certs.d"),))
    for server, complaint in [(secure, "CERTIFICATE_VERIFY_FAILED"), (plain, "does not answer")]:
        with pytest.raises(EngineError, match=complaint):
            read(server, settings)
        assert read(server, replace(settings, insecure=(server.address,))) == DIGEST
    for server in (secure, careless):
        (folder := tmp_path / "certs.d" / server.address).mkdir(parents=True)
        (folder / "ca.crt").symlink_to(tmp_path / "ca.crt")
    assert read(secure, settings) == DIGEST
    with pytest.raises(EngineError, match="login over plain HTTP"):
        read(careless, settings)
    assert tokens.asked == []


def test_the_engines_proxy_is_used(serve, volumes_of):
    def forward(asked):
        is_plain = asked.method == "GET"
        return DOCUMENTS[asked.path.removeprefix("http://shop.invalid")] if is_plain else Reply(b"", 502)

    proxy = serve(forward)
    info = {"RegistryConfig": {"IndexConfigs": {"shop.invalid": {"Secure": False}}}}
    info |= dict.fromkeys(["HttpProxy", "HttpsProxy"], f"http://{proxy.address}")
    assert volumes_of("shop.invalid/library/db:1", info=info) == ("/data",)
    assert proxy.asked[0][:2] == ("CONNECT", "shop.invalid:443")


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        ("a.corp", True),
        ("corp", False),
        ("shop", True),
        ("eu.shop:5000", True),
        ("10.1.2.3", True),
        ("eshop", False),
    ],
)
def test_the_exceptions_to_a_proxy_hold_and_its_hidden_password_comes_from_the_agent(
    host, is_direct, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:sesame@proxy")
    info = {"HttpsProxy": "http://xxxxx:xxxxx@proxy", "NoProxy": ".corp, shop,10.0.0.0/8"}
    proxy = RegistrySettings.of_docker(info).proxy_for(f"https://{host}/v2/")
    assert proxy == ("" if is_direct else "http://me:sesame@proxy")


def test_podmans_mirrors_and_locations_stand_in_for_the_start_of_a_name():
    entry = {"Prefix": "docker.io/library", "Location": "hub.lan/all", "Insecure": False}
    entry["Mirrors"] = [{"Location": "near.lan:5000/cache", "Insecure": True}]
    settings = RegistrySettings.of_podman({"registries": {"docker.io/library": entry, "search": ["quay.io"]}})
    assert settings.sources("docker.io/library/db") == ["near.lan:5000/cache/db", "hub.lan/all/db"]
    assert settings.sources("docker.io/library2/db") == ["docker.io/library2/db"]
    assert settings.insecure == ("near.lan:5000",)
    blocked = RegistrySettings.of_podman({"registries": {"docker.io/library": entry | {"Blocked": True}}})
    with pytest.raises(EngineError, match="block its registry"):
        blocked.sources("docker.io/library/db")


@pytest.mark.parametrize(
    "answer",
    [
        lambda asked: Reply(b"", 302, {"Location": asked.path}),
        lambda asked: Reply(b"", 302, {"Location": "gopher://127.0.0.1/"}),
        lambda asked: openly(asked) + b" " * registry.MAX_BYTES * asked.path.endswith("/1"),
        lambda asked: openly(asked).replace(b"/data", b"/other"),
        lambda asked: b"<html>Welcome to the shop's Wi-Fi</html>",
        lambda asked: {"manifests": [3]},
        lambda asked: Reply(b"", 401, {"WWW-Authenticate": "Bearer "}),
        lambda asked: Reply(b"", 429),
    ],
    ids=["loop", "scheme", "huge", "altered", "portal", "nonsense", "no realm", "rate limit"],
)
def test_a_bad_answer_from_a_registry_leaves_the_volumes_unknown(serve, volumes_of, answer):
    assert volumes_of(f"{serve(answer).address}/library/db:1") is None


def test_a_silent_registry_is_given_up(serve, volumes_of):
    over = threading.Event()
    assert volumes_of(f"{serve(lambda _: over.wait()).address}/library/db:1", patience_s=0.2) is None
    over.set()


def test_podmans_login_is_found_too(tmp_path, monkeypatch):
    (tmp_path / "containers").mkdir()
    (tmp_path / "containers/auth.json").write_text(json.dumps({"auths": {"shop.lan": {"auth": BASIC[6:]}}}))
    monkeypatch.delenv("DOCKER_CONFIG")
    for variable in ("HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert json.loads(login_for("shop.lan/db"))["password"] == "sesame"
