"""What a provider asks for: a Compose file after it has been read and split into groups."""

from __future__ import annotations

import hashlib
import json
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from fogorch.codec import wire
from fogorch.errors import InputError
from fogorch.spec.accelerators import Demand
from fogorch.spec.addresses import Address
from fogorch.spec.bundles import check_relative
from fogorch.spec.names import check_name, suggestion
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.usage import Reaction, check_webhook
from fogorch.spec.windows import Window

MAX_REPLICAS = 10_000
MAX_LEVEL = 5

NODE_FACTS = (
    "node.name",
    "node.hostname",
    "node.zone",
    "node.tier",
    "node.platform.arch",
    "node.platform.os",
)
"""What a constraint can test, besides `node.labels.KEY`."""

Options = Mapping[str, str]
"""What only the container engine acts on: Compose's keys, each with its value as JSON. See `stack.proto`."""

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "armv6l": "arm"}

_SYSTEM_PATHS = (
    *("/dev/", "/proc/", "/sys/", "/run/", "/var/run/", "/lib/modules/", "/tmp/.X11-unix/"),
    *("/etc/localtime/", "/etc/timezone/", "/etc/hostname/", "/etc/machine-id/"),
)
_REMOVABLE_DISKS = "/run/media/"


class Restart(StrEnum):
    ALWAYS = auto()
    ON_FAILURE = auto()
    NO = auto()


class OnLoss(StrEnum):
    REPLACE = auto()
    WAIT = auto()
    FENCE = auto()


class ClaimKind(StrEnum):
    """What a binding ties to a node. A claim is stored as `KIND:NAME`."""

    VOLUME = auto()
    FILES = auto()
    PATH = auto()
    SERVICE = auto()

    def on(self, name: str) -> str:
        return f"{self}:{name}"

    def name_in(self, claim: str) -> str:
        """Empty for a claim of another kind."""
        kind, _, name = claim.partition(":")
        return name if kind == self else ""


class MountKind(StrEnum):
    VOLUME = auto()
    BIND = auto()
    TMPFS = auto()
    BUNDLE = auto()
    """A file or a folder that travels with the request."""
    SECRET = auto()
    """A secret or a config: one file that is never on a disk in the clear."""


@dataclass(frozen=True, slots=True)
class Argv:
    """A command or an entrypoint. An empty one clears the image's, which is not the same as having none."""

    words: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Port:
    """`published` is 0 when the engine may pick it, and `host_ip` is empty for every address."""

    target: int
    published: int = 0
    protocol: str = "tcp"
    host_ip: str = ""

    def __post_init__(self) -> None:
        if not (0 < self.target < 65536 and 0 <= self.published < 65536):
            raise InputError(f"ports go from 1 to 65535, so {self.published}:{self.target} cannot be used")

    def clashes_with(self, other: Port) -> bool:
        addresses = {self.host_ip, other.host_ip}
        return (
            self.published == other.published != 0
            and self.protocol == other.protocol
            and (len(addresses) == 1 or bool(addresses & {"", "0.0.0.0", "::"}))
        )


@dataclass(frozen=True, slots=True)
class Mount:
    """`source` is the key of one of the group's volumes, an absolute path on the node, a bundle's relative
    path, a secret's name, or empty for tmpfs. `blob` names a secret's bytes or an encoded `Bundle`, if
    there is one.
    """

    kind: MountKind
    source: str
    target: str
    read_only: bool = False
    blob: str = ""
    options: Options = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.kind is MountKind.BUNDLE:
            check_relative(self.source)

    def option(self, key: str, default: Any = None) -> Any:
        return _option(self.options, key, default)

    @property
    def is_writable(self) -> bool:
        return self.kind not in (MountKind.TMPFS, MountKind.SECRET) and not self.read_only

    @property
    def is_system_path(self) -> bool:
        """Sockets and the system's own paths are on every node, so they tie a service to none."""
        path = f"{self.source}/"
        is_system = path.startswith(_SYSTEM_PATHS) and not path.startswith(_REMOVABLE_DISKS)
        return self.kind is MountKind.BIND and (is_system or self.source.endswith((".sock", ".socket")))

    @property
    def is_data(self) -> bool:
        return self.is_writable and not self.is_system_path

    @property
    def is_written_bundle(self) -> bool:
        return self.kind is MountKind.BUNDLE and not self.read_only


@dataclass(frozen=True, slots=True)
class Volume:
    """`name` is the engine's name for it, if the file gives one. An external volume is never created."""

    key: str
    name: str = ""
    external: bool = False
    options: Options = field(default_factory=dict, hash=False)

    @property
    def claim(self) -> str:
        return ClaimKind.VOLUME.on(self.name or self.key)

    def engine_name(self, stack: str, replica: int) -> str:
        """Each replica has its own, unless the file names it. The first is named as Compose would."""
        if self.name or self.external:
            return self.name or self.key
        return f"{stack}.{replica}_{self.key}" if replica else f"{stack}_{self.key}"


def anonymous_key(service: str, target: str) -> str:
    """For a volume that the file mounts by its target alone."""
    return f"{service}-{hashlib.sha256(target.encode()).hexdigest()[:12]}"


@dataclass(frozen=True, slots=True)
class Network:
    """Each node makes its own.

    `name` is the engine's, if the file gives one. An external one is never made.
    """

    key: str
    name: str = ""
    external: bool = False
    options: Options = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Attachment:
    network: str = "default"
    aliases: tuple[str, ...] = ()
    options: Options = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Dependency:
    """Start after `service` has started; or is `healthy`; or has `completed`, and so exited with 0.

    With `restarts`, a change that starts `service` anew does so to its dependant too. One that `is_optional`
    is waited for only until it fails.
    """

    service: str
    completed: bool = False
    healthy: bool = False
    restarts: bool = False
    is_optional: bool = False


@dataclass(frozen=True, slots=True)
class Pin:
    """What an image's name stood for when it was deployed. Platforms are such as `linux/arm64`."""

    digest: str
    platforms: tuple[str, ...] = ()


def pinned(image: str, pin: Pin | None) -> str:
    return f"{image}@{pin.digest}" if pin and "@" not in image else image


class OnFailure(StrEnum):
    ROLLBACK = auto()
    PAUSE = auto()
    CONTINUE = auto()


@dataclass(frozen=True, slots=True)
class Pace:
    """Compose's `update_config` or `rollback_config`. A `parallelism` of 0 is all at once."""

    parallelism: int = 1
    delay_s: float = 0.0
    monitor_s: float = 5.0
    on_failure: OnFailure = OnFailure.ROLLBACK
    max_failure_ratio: float = 0.0
    starts_first: bool = False


@dataclass(frozen=True, slots=True)
class Constraint:
    key: str
    value: str
    negated: bool = False

    @property
    def canonical(self) -> str:
        """As in Swarm, case does not matter."""
        value = self.value.lower()
        return ARCHITECTURES.get(value, value) if self.key == "node.platform.arch" else value

    def __str__(self) -> str:
        return f"{self.key} {'!=' if self.negated else '=='} {self.value}"


@dataclass(frozen=True, slots=True)
class Near:
    """An address, a node, or a service of the same stack. `max_latency_ms` is for a round trip, or 0."""

    address: str = ""
    node: str = ""
    service: str = ""
    max_latency_ms: float = 0.0

    def __post_init__(self) -> None:
        if self.address:
            Address.parse(self.address)

    def __str__(self) -> str:
        return self.address.rpartition(":")[0] or self.node or self.service


@dataclass(frozen=True, slots=True)
class Sealed:
    """A service's environment and webhook, encrypted under the key of that `name`.

    A tag changes with its variable's value, and says nothing else about it. If the service `was_plain`, its
    containers have had these values since before they were sealed, and need not start anew for that.
    """

    name: str
    data: bytes = field(repr=False)
    tags: Mapping[str, str] = field(default_factory=dict)
    webhook_tag: str = ""
    was_plain: bool = False


@dataclass(frozen=True, slots=True)
class Wrapped:
    """One key, sealed for several readers, by the fingerprints of their own keys."""

    point: bytes
    seals: Mapping[str, bytes]


@dataclass(frozen=True, slots=True)
class KeyBox:
    """Holds the `keys` of one group's blobs, with those `names`, for the nodes that may run it.

    A few of those can unwrap its `key`. While there are too few, other nodes keep `halves` of it, which are
    listed in pairs. All of these are in `zones`.
    """

    constraints: tuple[Constraint, ...]
    names: tuple[str, ...]
    keys: bytes = field(repr=False)
    key: Wrapped
    halves: tuple[Wrapped, ...] = ()
    zones: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Service:
    """In `reservations`, `limits` and `max_restarts`, 0 means that the file states nothing.

    With a `network_mode` it has no `networks`. `login` names a blob for its image's registry. A change
    of `generation` alone restarts it. `image_volumes` are the paths that its image declares as volumes and
    that no mount covers. It does not get the image's variables that are `unset`.
    """

    name: str
    image: str = ""
    command: Argv | None = None
    entrypoint: Argv | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    ports: tuple[Port, ...] = ()
    mounts: tuple[Mount, ...] = ()
    restart: Restart = Restart.ALWAYS
    max_restarts: int = 0
    container_name: str = ""
    depends_on: tuple[Dependency, ...] = ()
    reservations: Resources = field(default_factory=Resources)
    limits: Resources = field(default_factory=Resources)
    radar: Mapping[str, float] = field(default_factory=dict)
    on_anomaly: tuple[Reaction, ...] = ()
    webhook: str = ""
    options: Options = field(default_factory=dict)
    networks: tuple[Attachment, ...] = (Attachment(),)
    network_mode: str = ""
    accelerators: tuple[Demand, ...] = ()
    is_job: bool = False
    pin: Pin | None = None
    login: str = ""
    generation: int = 0
    image_volumes: tuple[str, ...] = ()
    stays_stopped: bool = False
    """After `docker stop`, even through a reboot."""
    unset: tuple[str, ...] = ()
    is_disposable: bool = False
    """It says `on_loss: replace` itself."""
    sealed: Sealed | None = None
    """With it, `environment` is empty, and `webhook` has only a scheme and a host."""

    def __post_init__(self) -> None:
        check_name("service", self.name)
        if self.webhook:
            check_webhook(self.webhook)
        for axis, level in self.radar.items():
            if axis not in AXES:
                raise InputError(f"the radar chart has no axis {axis!r}{suggestion(axis, AXES)}")
            if not 0 <= level <= MAX_LEVEL:
                raise InputError(f"radar levels go from 0 to {MAX_LEVEL}, but {axis} is {level:g}")

    def option(self, key: str, default: Any = None) -> Any:
        return _option(self.options, key, default)

    @property
    def pinned_image(self) -> str:
        return pinned(self.image, self.pin)

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(filter(None, (*(mount.blob for mount in self.mounts), self.login)))

    @property
    def was_plain(self) -> bool:
        return self.sealed is not None and self.sealed.was_plain

    @property
    def key_names(self) -> tuple[str, ...]:
        """All that a node needs keys for."""
        return (*self.blobs, self.sealed.name) if self.sealed else self.blobs

    @property
    def has_data(self) -> bool:
        return bool(self.image_volumes) or any(mount.is_data for mount in self.mounts)

    @property
    def keeps_data(self) -> bool:
        """Whether it has data that its file does not give up."""
        return self.has_data and not self.is_disposable

    @property
    def targets(self) -> set[str]:
        """The paths in its container that the file mounts something on."""
        in_memory = (entry.partition(":")[0] for entry in self.option("tmpfs", ()))
        return {*map(posixpath.normpath, in_memory), *(mount.target for mount in self.mounts)}


@dataclass(frozen=True)
class Group:
    """Services that share a node. With `everywhere`, each eligible node runs one copy."""

    name: str
    services: tuple[Service, ...]
    replicas: int = 1
    everywhere: bool = False
    on_loss: OnLoss = OnLoss.REPLACE
    constraints: tuple[Constraint, ...] = ()
    max_per_node: int = 0
    volumes: tuple[Volume, ...] = ()
    tolerates: tuple[str, ...] = ()
    near: Near | None = None
    spreads: bool = False
    """Over zones."""
    outlives_zone: bool = False
    networks: tuple[Network, ...] = ()
    """Those of its services' that the file says anything about."""
    update: Pace = Pace()
    rollback: Pace = Pace()
    beside: tuple[str, ...] = ()
    """Groups that its node must run."""
    apart: tuple[str, ...] = ()
    """Groups that its node must not run. They say the same of this one."""

    def __post_init__(self) -> None:
        check_name("group", self.name)
        if not self.services:
            raise InputError(f"group {self.name!r} has no services")
        if not 0 <= self.replicas <= MAX_REPLICAS:
            raise InputError(f"replicas go from 0 to {MAX_REPLICAS}, so {self.replicas} cannot be used")
        keys = {volume.key for volume in self.volumes}
        for service in self.services:
            for mount in service.mounts:
                if mount.kind is MountKind.VOLUME and mount.source not in keys:
                    raise InputError(f"{service.name} mounts {mount.source!r}, which its group lacks")

    @cached_property
    def revision(self) -> str:
        """Changes with everything but the number of replicas."""
        return wire.digest(replace(self, replicas=0))

    @property
    def has_data(self) -> bool:
        return any(service.has_data for service in self.services)

    def known_as(self, revision: str) -> Group:
        """A copy, since equal groups are one object once decoded."""
        copy = replace(self)
        vars(copy)["revision"] = revision
        return copy

    def service(self, name: str) -> Service:
        return next(service for service in self.services if service.name == name)

    def changed_since(self, earlier: Group) -> set[str]:
        """The services that an update is judged by: all, if only the group's own keys differ."""
        return self.differences(earlier) or {service.name for service in self.services}

    def differences(self, earlier: Group) -> set[str]:
        """The services whose own keys differ, or whose networks or volumes do."""
        return {
            s.name for s in self.services if s not in earlier.services or self._uses(s) != earlier._uses(s)
        }

    def _uses(self, service: Service) -> tuple[object, ...]:
        mounted = {mount.source for mount in service.mounts if mount.kind is MountKind.VOLUME}
        return self.container_revision(service), *(each for each in self.volumes if each.key in mounted)

    @property
    def container_revisions(self) -> set[str]:
        return {*map(self.container_revision, self.services)}

    def container_revision(self, service: Service, scope: str = "") -> str:
        """Changes whenever the service needs a new container, and not with what only the agent acts on.

        Containers carry it as a label, so it must stay the same from release to release.
        """
        joined = {attachment.network for attachment in service.networks}
        networks = (wire.digest(network) for network in self.networks if network.key in joined)
        surroundings = [service.container_name, scope, *networks, *(["fenced"] if self.is_fenced else [])]
        return wire.digest(
            replace(
                service,
                container_name=" ".join(surroundings),
                restart=Restart.ALWAYS,
                max_restarts=0,
                depends_on=(),
                reservations=Resources(),
                radar={},
                on_anomaly=(),
                webhook="",
                environment=service.sealed.tags if service.sealed else service.environment,
                sealed=None,
                is_job=False,
                login="",
                image_volumes=(),
                stays_stopped=False,
                is_disposable=False,
            )
        )

    @property
    def is_tied_by_image_volumes(self) -> bool:
        """Whether it is only by default that it may run anywhere, so that such a volume must hold it back."""
        is_stated = self.outlives_zone or any(service.is_disposable for service in self.services)
        return self.on_loss is OnLoss.REPLACE and not is_stated

    @property
    def roams(self) -> bool:
        """Whether the file lets it leave its data behind."""
        return self.on_loss is not OnLoss.WAIT and not self.is_tied_by_image_volumes

    @property
    def is_fenced(self) -> bool:
        return self.on_loss is OnLoss.FENCE

    @property
    def chooses_zone(self) -> bool:
        """Whether zones are compared for each new slot. Otherwise the stack's home is tried first."""
        return (bool(self.near) or self.spreads) and not self.is_fenced

    @cached_property
    def demands(self) -> tuple[Demand, ...]:
        return tuple(demand for service in self.services for demand in service.accelerators)

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for service in self.services for name in service.blobs))

    @property
    def key_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for service in self.services for name in service.key_names))

    @cached_property
    def declared(self) -> Resources:
        return sum((service.reservations for service in self.services), Resources())

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return tuple(port for service in self.services for port in service.ports if port.published)

    @cached_property
    def container_names(self) -> tuple[str, ...]:
        return tuple(service.container_name for service in self.services if service.container_name)

    @property
    def host_paths(self) -> tuple[str, ...]:
        """The absolute paths that it mounts, and that not every node has."""
        mounts = (mount for service in self.services for mount in service.mounts)
        return tuple(sorted({m.source for m in mounts if m.kind is MountKind.BIND and not m.is_system_path}))

    @property
    def written_bundles(self) -> tuple[str, ...]:
        mounts = (mount for service in self.services for mount in service.mounts)
        return tuple(sorted({mount.source for mount in mounts if mount.is_written_bundle}))

    def clashes_with(self, other: Group) -> bool:
        """Whether it cannot run on a node where `other` has its ports and its containers' names."""
        has_clash = any(port.clashes_with(taken) for port in self.ports for taken in other.ports)
        return has_clash or not {*self.container_names}.isdisjoint(other.container_names)

    @cached_property
    def claims(self) -> tuple[str, ...]:
        """What is bound to a node for each replica. Empty if the group may run anywhere.

        A service that writes data is bound beside its volumes, so that renaming either keeps it in place.
        """
        if self.on_loss is not OnLoss.WAIT or self.everywhere:
            return ()
        writers = [s for s in self.services if s.image_volumes or any(m.is_writable for m in s.mounts)]
        data = (mount for service in writers for mount in service.mounts if mount.is_data)
        return (
            *(volume.claim for volume in self.volumes),
            *(ClaimKind.FILES.on(source) for source in self.written_bundles),
            *sorted({ClaimKind.PATH.on(mount.source) for mount in data if mount.kind is MountKind.BIND}),
            *(ClaimKind.SERVICE.on(service.name) for service in writers or self.services),
        )


@dataclass(frozen=True)
class Stack:
    """Its `secret` is wrapped for the users who may change it. They derive keys and tags from that."""

    name: str
    groups: tuple[Group, ...] = ()
    window: Window | None = None
    key_boxes: tuple[KeyBox, ...] = field(default=(), compare=False, repr=False)
    secret: Wrapped | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_name("stack", self.name)
        services = [service.name for group in self.groups for service in group.services]
        if len(set(services)) < len(services) or len({g.name for g in self.groups}) < len(self.groups):
            raise InputError(f"stack {self.name!r} uses a service's or a group's name twice")

    def group(self, name: str) -> Group | None:
        return next((group for group in self.groups if group.name == name), None)

    def with_services(self, change: Callable[[Service], Service]) -> Stack:
        groups = (replace(group, services=tuple(map(change, group.services))) for group in self.groups)
        return replace(self, groups=tuple(groups))

    def group_of(self, service: str) -> Group | None:
        return next((g for g in self.groups if any(s.name == service for s in g.services)), None)

    @cached_property
    def services(self) -> Mapping[str, Service]:
        return {service.name: service for group in self.groups for service in group.services}


def _option(options: Options, key: str, default: Any) -> Any:
    return json.loads(options[key]) if key in options else default


def anonymous(service: Service) -> list[Mount]:
    volumes = (mount for mount in service.mounts if mount.kind is MountKind.VOLUME)
    return [mount for mount in volumes if mount.source == anonymous_key(service.name, mount.target)]


def explain_cloning(group: Group, asking: Collection[str]) -> str:
    """Explains it if a service with data gets more copies only because those in `asking` want more."""
    causes = [service.name for service in group.services if service.name in asking]
    if causes and (group.everywhere or group.replicas > 1):
        for service in (s for s in group.services if s.keeps_data and s.name not in asking):
            wish = "mode: global" if group.everywhere else f"replicas: {group.replicas}"
            return (
                f"{service.name} shares a volume, a path or a namespace with {causes[0]}, so it would get "
                f"further copies, each with empty data; if you want that, give it deploy.{wish} too"
            )
    return ""
