"""A real image registry on the workstation of a test LAN."""

import contextlib
import gzip
import hashlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import hosts
from tests.support.fleet import eventually

USER, PASSWORD = "tester", "sesame"
_BCRYPT_OF_PASSWORD = "$2b$04$sH0yrO7ZxdZ7eB2h0RfD/uLNwci5wn2mpMR88Mt1wq0EGEZBEr59K"


def missing() -> str | None:
    """Why a registry cannot run here, if that is so."""
    absent = None if shutil.which("docker-registry") else "pulls need a registry (Debian: docker-registry)"
    return hosts.missing() or absent


@dataclass(frozen=True)
class Registry:
    address: str
    folder: Path
    process: subprocess.Popen[bytes]
    login: dict[str, str]
    """Docker's auth config for it, or nothing if it needs no password."""

    def publish(self, host: hosts.Host, repository: str, content: str = "") -> str:
        """Adds busybox with a layer of its own, which no host has yet, and returns the image's name.

        The layer has the file `/REPOSITORY` with `content` in it. It replaces what the name stood for.
        """
        image = f"{self.address}/{repository}:1"
        command = ["sh", "-c", 'printf %s "$1" > "$0"', f"/{repository}", content]
        container = host.docker.containers.create(hosts.IMAGE, command, network_mode="none")
        container.start()
        container.wait()
        container.commit(image, conf={"Cmd": ["sh"]})
        container.remove()
        messages = list(host.docker.api.push(image, stream=True, decode=True, auth_config=self.login or None))
        assert not any("error" in message for message in messages), messages
        host.docker.images.remove(image)
        return image

    def store(self, repository: str, *architectures: str, **config: object) -> str:
        """Adds busybox as Podman and Buildah push it, with an index only for several architectures.

        Each is such as `arm/v7`, and is in the variable `ARCH`. Returns the image's name.
        """
        folder = self.folder / f"docker/registry/v2/repositories/{repository}"

        def put(content: bytes | dict, kind: str, *links: str) -> dict:
            kind = f"application/vnd.oci.image.{kind}"
            if isinstance(content, dict):
                heading = {} if "config.v1" in kind else {"schemaVersion": 2, "mediaType": kind}
                content = json.dumps(heading | content).encode()
            digest = _digest(content)
            place = "_layers" if "layer" in kind or "config" in kind else "_manifests/revisions"
            files = {
                folder / link / "link": digest.encode() for link in (f"{place}/sha256/{digest[7:]}", *links)
            }
            for file, data in (files | {self._blob(digest): content}).items():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            return {"mediaType": kind, "digest": digest, "size": len(content)}

        tag, manifests = "_manifests/tags/1/current", []
        for name in architectures:
            platform = {
                "os": "linux",
                **dict(zip(("architecture", "variant"), name.split("/"), strict=False)),
            }
            settings = {"Cmd": ["sh"], "Env": [f"ARCH={name}"], **config}
            files = {"type": "layers", "diff_ids": [_digest(hosts._root_filesystem())]}
            manifest = {
                "config": put(platform | {"config": settings, "rootfs": files}, "config.v1+json"),
                "layers": [put(_layer(), "layer.v1.tar+gzip")],
            }
            manifests.append(put(manifest, "manifest.v1+json", tag) | {"platform": platform})
        if len(manifests) > 1:
            put({"manifests": manifests}, "index.v1+json", tag)
        return f"{self.address}/{repository}:1"

    def corrupt(self, repository: str) -> None:
        """Spoils the image's own layer, so that a pull begins well and then fails."""
        link = self.folder / f"docker/registry/v2/repositories/{repository}/_manifests/tags/1/current/link"
        layer = self._blob(json.loads(self._blob(link.read_text()).read_text())["layers"][-1]["digest"])
        layer.write_bytes(bytes(layer.stat().st_size))

    def _blob(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        return self.folder / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@cache
def _layer() -> bytes:
    return gzip.compress(hosts._root_filesystem(), 1)


@contextlib.contextmanager
def registry(site: hosts.Lan, port: int = 5000, *, private: bool = False) -> Iterator[Registry]:
    folder, address = Path(tempfile.mkdtemp(prefix="registry", dir=site.home)), f"{site.ip}:{port}"
    settings, log = folder / "settings.yml", folder / "log"
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    content, login = {"version": "0.1", "storage": storage, "http": {"addr": address}}, {}
    if private:
        (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
        content["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        login = {"username": USER, "password": PASSWORD, "serveraddress": address}
    settings.write_text(json.dumps(content))
    with log.open("wb") as output:
        process = site.popen(["docker-registry", "serve", settings], stdout=output, stderr=output)
    try:
        eventually(lambda: "listening on" in log.read_text() or process.poll() is not None, "the registry")
        assert process.poll() is None, log.read_text()
        yield Registry(address, folder, process, login)
    finally:
        process.kill()
        process.wait()
