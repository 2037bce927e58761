"""Which keys Compose has, and which of them take effect here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import Warnings, quote
from fogorch.core.names import suggestion
from fogorch.core.resources import AXES
from fogorch.core.usage import ANY, METRICS

EXTENSION = "x-fogorch"


@dataclass(frozen=True, slots=True)
class Keys:
    """The keys of one mapping, or of each mapping in a list. Those in `read` and `within` take effect.

    With `named`, they are one level down, under names that the author chose.
    """

    read: str = ""
    ignored: str = ""
    within: Mapping[str, Keys] = field(default_factory=dict)
    named: bool = False


_DEPLOY = Keys(
    read="mode replicas",
    ignored="endpoint_mode labels rollback_config update_config",
    within={
        "placement": Keys("constraints max_replicas_per_node", within={"preferences": Keys("spread")}),
        "restart_policy": Keys("condition max_attempts", ignored="delay window"),
        "resources": Keys(
            within={
                "limits": Keys("cpus memory", ignored="pids"),
                "reservations": Keys("cpus memory", ignored="devices generic_resources"),
            }
        ),
    },
)

_MOUNT = Keys(
    read="type source target read_only",
    ignored="consistency image",
    within={
        "bind": Keys(ignored="create_host_path propagation recursive selinux"),
        "volume": Keys(ignored="labels nocopy subpath"),
        "tmpfs": Keys(ignored="mode size"),
    },
)

SERVICE = Keys(
    read="command container_name entrypoint environment image profiles restart",
    ignored="""
        annotations attach blkio_config build cap_add cap_drop cgroup cgroup_parent configs cpu_count
        cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares cpus cpuset credential_spec
        develop device_cgroup_rules devices dns dns_opt dns_search domainname env_file expose extends
        external_links extra_hosts gpus group_add healthcheck hostname init ipc isolation label_file labels
        links logging mac_address mem_limit mem_reservation mem_swappiness memswap_limit models network_mode
        networks oom_kill_disable oom_score_adj pid pids_limit platform post_start pre_start pre_stop
        privileged provider pull_policy pull_refresh_after read_only runtime scale secrets security_opt
        shm_size stdin_open stop_grace_period stop_signal storage_opt sysctls tmpfs tty ulimits
        use_api_socket user userns_mode uts volumes_from working_dir
    """,
    within={
        "depends_on": Keys("condition required", ignored="restart", named=True),
        "deploy": _DEPLOY,
        "ports": Keys("host_ip mode protocol published target", ignored="app_protocol name"),
        "volumes": _MOUNT,
        EXTENSION: Keys(
            "max_latency_ms near on_loss on_zone_loss tolerate webhook",
            within={"radar": Keys(" ".join(AXES)), "on_anomaly": Keys(" ".join((*METRICS, ANY)))},
        ),
    },
)

TOP_LEVEL = Keys(
    read="name services",
    ignored="configs include models networks secrets version",
    within={
        "volumes": Keys(
            "name", ignored="driver driver_opts labels", within={"external": Keys("name")}, named=True
        )
    },
)


def check_keys(node: Node, keys: Keys, warnings: Warnings, path: str = "") -> None:
    """Refuses keys that Compose lacks and warns of those without effect. Types are left to the readers."""
    entries = [(path, node)]
    if isinstance(node.value, list):
        entries = [(path, item) for item in node.value]
    elif isinstance(node.value, dict) and keys.named:
        entries = [(f"{path}{name}.", entry) for name, entry in node.value.items()]

    read, ignored = keys.read.split(), keys.ignored.split()
    for prefix, entry in entries:
        for key, child in entry.value.items() if isinstance(entry.value, dict) else ():
            if key in keys.within:
                check_keys(child, keys.within[key], warnings, f"{prefix}{key}.")
            elif key in ignored:
                reason = "obsolete" if key == "version" else "not supported yet"
                warnings.add(child.place, f"{prefix}{key} is {reason} and is ignored")
            elif key.startswith("x-"):
                if get_close_matches(key.lower(), [EXTENSION], cutoff=0.8):
                    warnings.add(child.place, f"{prefix}{key} is ignored; a service's {EXTENSION} is read")
            elif key not in read:
                likely = suggestion(key, [*read, *keys.within, *ignored])
                where = prefix.removesuffix(".") or "the top level"
                raise child.error(f"{quote(key)} is not a key of {where}{likely}")
