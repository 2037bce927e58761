"""The Compose files of the differential test, as values that are easy to edit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from pathlib import Path
from typing import Any

SERVICES = ("api", "db", "proxy", "queue", "web", "worker")
PORTS = (8080, 8081, 8082)
CONTAINER_NAMES = ("first", "second", "third")
# These name a registry on the host's own loopback, so that looking for them fails at once.
PLAIN_IMAGE, VOLUME_IMAGE = "localhost/plain", "localhost/with-volume"
TARGETS = IMAGE_TARGET, _ = ("/data", "/cache")
ANONYMOUS, ABSOLUTE, RELATIVE, READ_ONLY = "anonymous", "/srv", "./data", "./conf"
VOLUMES = ("one", "two")

PAGE = "dev/shm/index.html"
"""A server writes it last, and it is gone at each start."""
_IDENTITY = "$$SERVICE-v$$VERSION-build$$BUILD"
_SERVER = (
    "trap 'exit 0' TERM; trap 'exit 1' USR1; httpd -p $$PORT -h /dev/shm; "
    f"echo -n {_IDENTITY} > /{PAGE}; sleep 100000 & wait"
)
_ONE_SHOT = f"for folder in {' '.join(TARGETS)}; do touch $$folder/{_IDENTITY}.0; done; true"


class _Brief:
    def __repr__(self) -> str:
        defaults = vars(type(self)())
        stated = (f"{key}={value!r}" for key, value in vars(self).items() if value != defaults[key])
        return f"{type(self).__name__}({', '.join(stated)})"


@dataclass(frozen=True, repr=False)
class Dependency(_Brief):
    condition: str = "started"
    restart: bool = False
    required: bool = True


@dataclass(repr=False)
class Service(_Brief):
    image: str = PLAIN_IMAGE
    version: int = 1
    is_one_shot: bool = False
    restart: str = ""
    replicas: int = 0
    """0 if the file states none."""
    port: int = 0
    container_name: str = ""
    healthcheck: str = ""
    """The program `true` or `false`."""
    network_of: str = ""
    """Written as `container:` if that service has a container name, and else as `service:`."""
    mounts: dict[str, str] = field(default_factory=dict)
    """Sources by target."""
    depends_on: dict[str, Dependency] = field(default_factory=dict)

    @property
    def storage(self) -> dict[str, str]:
        """The mounts that it can write to, with the image's own."""
        declared = {IMAGE_TARGET: ANONYMOUS} if self.image == VOLUME_IMAGE else {}
        return {target: source for target, source in (declared | self.mounts).items() if source != READ_ONLY}

    @property
    def follows(self) -> set[str]:
        """The services that take it along when they restart."""
        return {name for name, each in self.depends_on.items() if each.restart}


@dataclass(repr=False)
class File(_Brief):
    """With what else a user changes before a deploy: the images on the host, and the files beside it."""

    services: dict[str, Service] = field(default_factory=dict)
    tmpfs_volume: str = ""
    """The named volume that has `driver_opts`."""
    builds: dict[str, int] = field(default_factory=lambda: {PLAIN_IMAGE: 1, VOLUME_IMAGE: 1})
    checkout: int = 1
    """Each relative source holds one file, named after this. At 0 the sources do not exist."""

    @property
    def sources(self) -> set[str]:
        return {source for service in self.services.values() for source in service.mounts.values()}

    @property
    def has_unhealthy_service(self) -> bool:
        return any(service.healthcheck == "false" for service in self.services.values())

    @property
    def start_order(self) -> list[str]:
        return list(TopologicalSorter({n: s.depends_on for n, s in self.services.items()}).static_order())

    def identity(self, name: str) -> str:
        """What that service answers on its port."""
        return f"{name}-v{self.services[name].version}-build{self.builds[self.services[name].image]}"

    def group(self, name: str) -> list[str]:
        """The services that fogorch places with it, by the rules of `docs/guides/compose.md`."""
        sharing = {name: {name} for name in self.services}
        for one, other in self._ties():
            merged = sharing[one] | sharing[other]
            sharing |= dict.fromkeys(merged, merged)
        placed = {each for name, s in self.services.items() if s.replicas for each in sharing[name]}
        return sorted(sharing[name] if name in placed else self.services.keys() - placed)

    def can_replicate(self, name: str) -> bool:
        """Whether Compose can run two of each in its group, on one host."""
        return not any(
            each.port or each.container_name or each.network_of or RELATIVE in each.mounts.values()
            for each in map(self.services.__getitem__, self.group(name))
        )

    @property
    def is_valid(self) -> bool:
        """Whether Compose can bring it up."""
        services = self.services.values()
        unique = [each for service in services for each in (service.port, service.container_name) if each]
        try:
            is_complete = set(self.start_order) == set(self.services)
        except CycleError:
            return False
        return (
            is_complete
            and not all(service.is_one_shot for service in services)
            and len(unique) == len(set(unique))
            and all(map(self._is_valid, self.services))
        )

    def document(self, stack: str, root: Path) -> dict[str, Any]:
        """Absolute mounts are under `root`."""
        tmpfs = {"driver_opts": {"type": "tmpfs", "device": "tmpfs"}}
        volumes = {name: tmpfs if name == self.tmpfs_volume else {} for name in VOLUMES}
        return {
            "name": stack,
            "services": {name: self._entry(name, root) for name in self.services},
            "volumes": {name: options for name, options in volumes.items() if name in self.sources},
        }

    def _ties(self) -> Iterator[tuple[str, str]]:
        for (one, first), (other, second) in combinations(self.services.items(), 2):
            shared = {*first.storage.values()} & {*second.storage.values()} - {ANONYMOUS}
            if shared or first.network_of == other or second.network_of == one:
                yield one, other

    def _is_valid(self, name: str) -> bool:
        service, lender = self.services[name], self.services.get(self.services[name].network_of)
        counts = {self.services[each].replicas for each in self.group(name)} - {0}
        if len(counts) > 1 or (service.replicas > 1 and not self.can_replicate(name)):
            return False
        if lender and (service.port or lender.is_one_shot or lender.network_of):
            return False
        if lender and service.network_of not in service.follows:
            return False  # Compose would restart the two in any order.
        if service.is_one_shot and (service.port or service.healthcheck or lender or service.replicas > 1):
            return False
        if service.is_one_shot and service.restart not in ("no", "on-failure"):
            return False
        return all(_can_be_met(each, self.services[other]) for other, each in service.depends_on.items())

    def _entry(self, name: str, root: Path) -> dict[str, Any]:
        service, inner_port = self.services[name], 8000 + SERVICES.index(name)
        lender_name = service.network_of and self.services[service.network_of].container_name
        prefixes = {ANONYMOUS: "", ABSOLUTE: f"{root}{ABSOLUTE}:"}
        entry = {
            "image": service.image,
            "command": ["sh", "-c", _ONE_SHOT if service.is_one_shot else _SERVER],
            "environment": {"SERVICE": name, "VERSION": service.version, "PORT": inner_port},
            "restart": service.restart,
            "deploy": service.replicas and {"replicas": service.replicas},
            "ports": service.port and [f"{service.port}:{inner_port}"],
            "container_name": service.container_name,
            "healthcheck": service.healthcheck
            and {"test": ["CMD", service.healthcheck], "interval": "700ms", "retries": 1},
            "network_mode": service.network_of
            and (f"container:{lender_name}" if lender_name else f"service:{service.network_of}"),
            "volumes": [
                prefixes.get(source, f"{source}:") + target + (":ro" if source == READ_ONLY else "")
                for target, source in service.mounts.items()
            ],
            "depends_on": {
                other: vars(each) | {"condition": f"service_{each.condition}"}
                for other, each in service.depends_on.items()
            },
        }
        return {key: value for key, value in entry.items() if value}


def _can_be_met(dependency: Dependency, other: Service) -> bool:
    if dependency.condition == "healthy":
        return other.healthcheck == "true" or (other.healthcheck == "false" and not dependency.required)
    return other.is_one_shot == (dependency.condition == "completed_successfully")
