"""Which keys are handed to the container engine, and which have no effect, and why."""

import json
from collections.abc import Iterator, Sequence

from fogorch.compose.node import Node, Tag
from fogorch.compose.source import Warnings
from fogorch.spec.stack import Options

SERVICE_OPTIONS = """
    blkio_config cap_add cap_drop cgroup cgroup_parent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime
    cpu_shares cpuset device_cgroup_rules devices dns dns_opt dns_search domainname expose external_links
    extra_hosts group_add healthcheck hostname init ipc labels links logging mac_address mem_swappiness
    memswap_limit oom_kill_disable oom_score_adj pid pids_limit platform privileged pull_policy read_only
    runtime security_opt shm_size stdin_open stop_grace_period stop_signal storage_opt sysctls tmpfs tty
    ulimits user userns_mode uts volumes_from working_dir
"""
ATTACHMENT_OPTIONS = "driver_opts ipv4_address ipv6_address link_local_ips mac_address priority"
NETWORK_OPTIONS = "attachable driver driver_opts enable_ipv6 internal ipam labels"
VOLUME_OPTIONS = "driver driver_opts labels"
MOUNT_OPTIONS = "create_host_path mode nocopy propagation recursive selinux size subpath"
SECRET_OPTIONS = "gid mode uid"

_NOT_PASSED = "nodes do not pass it to their engine"
IGNORED_IN_SERVICES = {
    "annotations": f"{_NOT_PASSED}; 'labels' are",
    "attach": "no terminal follows a stack's output",
    "build": "nodes do not build, and pull the 'image' as it was last pushed",
    "cpu_count cpu_percent credential_spec isolation": "it is for Windows containers",
    "deploy.endpoint_mode": "a service's name always leads to its nearest healthy replica",
    "deploy.labels": "there is no Swarm service to carry them; a container's go under 'labels'",
    "deploy.resources.reservations.devices.options gpus.options": "a driver is given no options",
    "deploy.restart_policy.delay deploy.restart_policy.window": "nodes time restarts by themselves",
    "develop": "nothing watches your files after a deploy",
    "healthcheck.start_interval": "checks run at 'interval' from the start",
    "models": "nodes have no Docker Model Runner",
    "networks.*.interface_name": "only engines from version 28 have it",
    "ports.name ports.app_protocol": "it only describes the port",
    "post_start pre_stop": "nodes run no hooks; put the command in the entrypoint",
    "provider": "nodes run no Compose plug-ins",
    "pull_refresh_after": "an image is pinned when you deploy",
    "use_api_socket": "it would hand out your registry passwords; mount /var/run/docker.sock instead",
    "volumes.consistency": "it is for Docker Desktop",
    "volumes.volume.labels": "a volume's labels go under the top-level 'volumes'",
}
REFUSED_IN_SERVICES = {
    "networks.*.gw_priority": "older engines lack it, and traffic could leave by another network",
    "pre_start": "nodes run no hooks; make it a job that the service depends on",
}
"""Without these a service would seem to run, and do something else than the file says."""
_IGNORED = {
    **{f"services.*.{path}": why for paths, why in IGNORED_IN_SERVICES.items() for path in paths.split()},
    "networks.*.enable_ipv4": "services on different nodes reach each other over IPv4",
    **{
        f"{section}.*.{key}": "it is for Swarm's store, and the content travels as it is"
        for section in ("secrets", "configs")
        for key in ("driver_opts", "labels")
    },
}


def read_options(node: Node, keys: str) -> Options:
    stated = node.mapping()
    return {key: json.dumps(stated[key].plain(), sort_keys=True) for key in keys.split() if key in stated}


def warn_of_ignored(model: Node, warnings: Warnings) -> None:
    for pattern, why in _IGNORED.items():
        for path, node in _find(model, pattern.split("."), ()):
            if not (path[-1] == "enable_ipv4" and node.value):
                warnings.add(node.place, f"{'.'.join(path)} is ignored: {why}")


def check_refused(service: Node) -> None:
    for pattern, why in REFUSED_IN_SERVICES.items():
        for path, node in _find(service, pattern.split("."), ()):
            if node.value:
                raise node.error(f"{'.'.join(path)} cannot be honoured: {why}")


def _find(node: Node, keys: Sequence[str], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    if not keys:
        if node.tag is not Tag.IMPLIED:
            yield path, node
    elif isinstance(node.value, list):
        for item in node.value:
            yield from _find(item, keys, path)
    else:
        for key in node.mapping().keys() if keys[0] == "*" else node.mapping().keys() & keys[:1]:
            yield from _find(node[key], keys[1:], (*path, key))
