"""What a service can ask for that reaches beyond its container. A provider needs a grant for each.

Keys are listed as harmless, so one that a later release adds takes `privileged` until it is listed.
"""

from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum, auto

from fogorch.errors import InputError
from fogorch.spec.names import owner_of
from fogorch.spec.stack import Group, MountKind, Service


class Grant(StrEnum):
    PRIVILEGED = auto()
    HOST_PATHS = "host-paths"
    DEVICES = auto()
    HOST_NETWORK = "host-network"


_HARMLESS = frozenset(
    """
    cap_drop cpu_period cpu_quota cpu_shares cpuset dns dns_opt dns_search domainname expose extra_hosts
    group_add healthcheck hostname init labels links mem_swappiness memswap_limit pids_limit platform
    pull_policy read_only shm_size stdin_open stop_grace_period stop_signal tmpfs tty user working_dir
    """.split()  # noqa: SIM905
)
_OTHER_GRANTS = {
    "devices": Grant.DEVICES,
    "device_cgroup_rules": Grant.DEVICES,
    "external_links": Grant.HOST_NETWORK,
    "mac_address": Grant.HOST_NETWORK,
}
_OWN_NAMESPACES = ("", "none", "private", "shareable")
_LOCAL_LOGS = (None, "json-file", "local", "none")
_SAFER = ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true")


def lacking(owner: str, groups: Iterable[Group], granted: Collection[Grant], *, runtime: str = "") -> str:
    """Says what the first missing grant is needed for. Empty if none is missing."""
    needs = [need for group in groups for need in _needs(owner, group)]
    if runtime == "process":
        needs.append((Grant.PRIVILEGED, "a plain process"))
    for grant, what in needs:
        if grant not in granted:
            return f"{what} takes the grant {grant}, which {owner} lacks"
    return ""


def _needs(owner: str, group: Group) -> Iterator[tuple[Grant, str]]:
    for volume in group.volumes:
        if owner_of(volume.engine_name(owner, 0)) != owner or volume.options.keys() - {"labels"}:
            yield Grant.HOST_PATHS, f"the volume {volume.key}, with a driver or a name that is not {owner}'s,"
    for network in group.networks:
        name = network.name or (network.key if network.external else owner)
        is_foreign = name in ("host", "bridge") or owner_of(name) != owner
        if is_foreign or network.options.keys() - {"internal", "labels"}:
            what = f"the network {network.key}, with settings or a name that is not {owner}'s,"
            yield Grant.HOST_NETWORK, what
    for service in group.services:
        yield from ((grant, f"{key} in {service.name}") for grant, key in _service_needs(owner, service))


def _service_needs(owner: str, service: Service) -> Iterator[tuple[Grant, str]]:
    for key in service.options:
        if key not in _HARMLESS and not _is_confined(key, service):
            yield _OTHER_GRANTS.get(key, Grant.PRIVILEGED), key[:40]
    for mount in service.mounts:
        if mount.kind is MountKind.BIND or {"propagation", "selinux"} & mount.options.keys():
            yield Grant.HOST_PATHS, f"the mount of {mount.source[:80]}"
        elif mount.is_written_bundle:  # It could put a link where another mount starts, as the engine looks.
            yield Grant.HOST_PATHS, f"the mount of ./{mount.source[:80]} without :ro"
    if any(attachment.options.keys() - {"priority"} for attachment in service.networks):
        yield Grant.HOST_NETWORK, "an address or an option on a network"
    if service.accelerators:
        yield Grant.DEVICES, "an accelerator"
    if service.network_mode not in ("", "none") and not service.network_mode.startswith("service:"):
        yield Grant.HOST_NETWORK, "network_mode"
    if service.webhook:
        yield Grant.HOST_NETWORK, "the webhook"  # The agent calls it, from the node's own network.
    if service.container_name and owner_of(service.container_name) != owner:
        yield Grant.PRIVILEGED, f"a container_name that is not {owner}'s"


def _is_confined(key: str, service: Service) -> bool:
    """For the keys that only some values take beyond the stack."""
    try:
        match key, service.option(key):
            case "ipc" | "pid", str(mode):
                return mode in _OWN_NAMESPACES or mode.startswith("service:")
            case "volumes_from", list(names):
                return not any("container:" in str(name) for name in names)
            case "logging", dict(log):
                return log.get("driver") in _LOCAL_LOGS
            case "security_opt", list(options):
                return all(option in _SAFER for option in options)
            case "privileged" | "oom_kill_disable", False:
                return True
    except (ValueError, RecursionError):
        pass
    return False


def parse_grants(names: Collection[str]) -> list[Grant]:
    known = [grant.value for grant in Grant]
    for name in (name for name in names if name not in known):
        raise InputError(f"there is no grant {name[:40]!r}; there are {', '.join(known)}")
    return list(map(Grant, names))
