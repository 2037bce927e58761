"""How an engine has been told to reach registries."""

import contextlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

from fogorch.errors import EngineError
from node_agent.docker.options import Json

HUB = "docker.io"
_MASKED = "xxxxx"


@dataclass(frozen=True, slots=True)
class RegistrySettings:
    """`insecure` has hosts and networks. `mirrors` maps the start of a name to where it is fetched from."""

    insecure: tuple[str, ...] = ()
    mirrors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    proxies: Mapping[str, str] = field(default_factory=dict)
    """The proxy for each scheme. The key `no` has the hosts that are reached directly."""
    certificate_folders: tuple[str, ...] = ()

    @classmethod
    def of_docker(cls, info: Json) -> "RegistrySettings":
        config = info.get("RegistryConfig") or {}
        mirrors = [urlsplit(url) for url in config.get("Mirrors") or ()]
        return cls(
            (
                *(name for name, index in (config.get("IndexConfigs") or {}).items() if not index["Secure"]),
                *(mirror.netloc for mirror in mirrors if mirror.scheme == "http"),
                *(config.get("InsecureRegistryCIDRs") or ()),
            ),
            {HUB: (*(mirror.netloc + mirror.path.rstrip("/") for mirror in mirrors), HUB)},
            {scheme: info.get(f"{scheme.title()}Proxy", "") for scheme in ("http", "https", "no")},
            ("/etc/docker/certs.d", "~/.config/docker/certs.d"),
        )

    @classmethod
    def of_podman(cls, info: Json) -> "RegistrySettings":
        """Podman does not tell its proxy, so the agent's own is assumed."""
        entries = [entry for name, entry in (info["registries"] or {}).items() if name != "search"]
        places = [place for entry in entries for place in (*(entry["Mirrors"] or ()), entry)]
        return cls(
            tuple(place["Location"].partition("/")[0] for place in places if place["Insecure"]),
            {entry["Prefix"]: _places_of(entry) for entry in entries},
            {scheme: _own_proxy(scheme) for scheme in ("http", "https", "no")},
            ("/etc/containers/certs.d", "/etc/docker/certs.d", "~/.config/containers/certs.d"),
        )

    def sources(self, repository: str) -> list[str]:
        """Where to ask for a repository such as `docker.io/library/redis`, in order."""
        starts = (start for start in self.mirrors if f"{repository}/".startswith(f"{start}/"))
        start = max(starts, key=len, default="")
        if not (places := self.mirrors.get(start, (start,))):
            raise EngineError("the engine's settings block its registry")
        return list(dict.fromkeys(place + repository.removeprefix(start) for place in places))

    def is_insecure(self, host: str) -> bool:
        """It may have to look the host up."""
        if host in self.insecure:
            return True
        with contextlib.suppress(OSError):
            addresses = (
                str(found[4][0]) for found in socket.getaddrinfo(urlsplit(f"//{host}").hostname, None)
            )
            return any(_is_within(address, entry) for address in addresses for entry in self.insecure)
        return False

    def proxy_for(self, url: str) -> str:
        """Follows the rules of Go, in which engines are written."""
        parts = urlsplit(url)
        name = parts.hostname or ""
        for exception in ("localhost", "127.0.0.0/8", "::1/128", *self.proxies.get("no", "").split(",")):
            exception = exception.strip().lower()
            is_named = exception in ("*", name, parts.netloc) or name.endswith(f".{exception.lstrip('*.')}")
            if is_named or _is_within(name, exception):
                return ""
        proxy = self.proxies.get(parts.scheme, "")
        # The engine hides a proxy's password. The agent may have been given it.
        return _own_proxy(parts.scheme) or proxy if _MASKED in proxy else proxy

    def certificates(self, host: str) -> list[Path]:
        folders = (Path(folder, host).expanduser() for folder in self.certificate_folders)
        return [file for folder in folders for file in sorted(folder.glob("*"))]


def _places_of(entry: Json) -> tuple[str, ...]:
    """One of Podman's registries. If it has a location of its own, Podman never asks the name's host."""
    mirrors = (mirror["Location"] for mirror in entry["Mirrors"] or ())
    return () if entry.get("Blocked") else (*mirrors, entry["Location"] or entry["Prefix"])


def _own_proxy(scheme: str) -> str:
    return os.environ.get(f"{scheme.upper()}_PROXY") or os.environ.get(f"{scheme}_proxy", "")


def _is_within(address: str, network: str) -> bool:
    with contextlib.suppress(ValueError):
        return "/" in network and ip_address(address) in ip_network(network, strict=False)
    return False
