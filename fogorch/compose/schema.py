"""Every key of the Compose specification, with its shape."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fogorch.compose.mounts import CONFIGS, DEVICES, MOUNTS, SECRETS
from fogorch.compose.node import Node
from fogorch.compose.ports import PORTS
from fogorch.compose.process import ARGV
from fogorch.compose.shapes import ANYTHING, EXTENSION, ListOf, MapOf, Record, Scope, Shape
from fogorch.compose.values import (
    ANY_AS_TEXT,
    COUNT,
    CPUS,
    DURATION,
    ENVIRONMENT,
    FLAG,
    HOSTS,
    LOG_OPTIONS,
    NUMBER_AS_TEXT,
    ONE_OR_MORE,
    OPTIONS,
    PAIRS,
    PATH,
    SET,
    SIZE,
    STRICT_SET,
    TEXT,
    TEXTS,
    UNRESOLVED,
    WHOLE,
    kept,
    local_path,
    matching,
    names,
    one_of,
    one_or_more,
    short_for,
    value,
    whole,
)

FROM_ENVIRONMENT = "x-value"
"""Where a secret or a config keeps the value of its variable, as the file that declares it sees that."""

_ELSEWHERE = re.compile(r"[a-z-]+://|git@|github\.com/|service:")
_PULL_POLICIES = r"^(always|never|build|if_not_present|missing|refresh|daily|weekly|every_([0-9]+[wdhms])+)$"


@dataclass(frozen=True)
class _Logging(Record):
    def merge(self, base: Node, over: Node) -> Node:
        """Options are for one driver."""
        drivers = {node["driver"].text() for node in (base, over) if node["driver"]}
        return over if len(drivers) > 1 else super().merge(base, over)


@dataclass(frozen=True)
class _Ulimit(Record):
    def _expand(self, node: Node, scope: Scope, path: str) -> Any:
        is_pair = isinstance(node.value, dict)
        return super()._expand(node, scope, path) if is_pair else WHOLE.expand(node, scope, path).value

    def _finish(self, node: Node) -> Node:
        return super()._finish(node) if isinstance(node.value, dict) else node


def _at_most_one(*keys: str) -> Callable[[Node], Node]:
    def check(node: Node) -> Node:
        if len(stated := [key for key in keys if node[key]]) > 1:
            raise node[stated[1]].error(f"{node.name} has both {stated[0]!r} and {stated[1]!r}; keep one")
        return node

    return check


def _context(node: Node, scope: Scope) -> str:
    return node.text() if _ELSEWHERE.match(node.text()) else local_path(node, scope)


def _check_build(build: Node) -> Node:
    _at_most_one("dockerfile", "dockerfile_inline")(build)
    return build if build["dockerfile_inline"] else build.with_defaults(dockerfile="Dockerfile")


def _without_unset(node: Node) -> Node:
    return node.without(*(key for key, each in node.mapping().items() if not each))


def _check_test(test: Node) -> Node:
    if test.items():
        test.items()[0].choice(("CMD", "CMD-SHELL", "NONE"))
    return test


def _check_request(request: Node) -> Node:
    _at_most_one("count", "device_ids")(request)
    if request["count"].value == 0:
        return request.without("count")
    return request if request["device_ids"] else request.with_defaults(count=-1)


def _count_or_all(node: Node, scope: Scope) -> Any:
    return -1 if str(node.value).lower() == "all" else WHOLE.expand(node, scope, "")


def _all_gpus(node: Node, _: Scope) -> Any:
    return [{}] if isinstance(node.value, str) and node.choice(["all"]) else node


def _with_external_name(node: Node, _: Scope) -> Node:
    """Version 2 gave the name under `external`."""
    external = node["external"]
    if not isinstance(external.value, dict):
        return node
    if external["name"] and node["name"] and external["name"].value != node["name"].value:
        raise external.error("'name' and 'external.name' differ; keep 'name', with external: true")
    named = {"name": external["name"]} if external["name"] else {}
    return node.with_keys(external=external.with_value(True), **named)


def _expand_volume(node: Node, scope: Scope) -> Node:
    options = node["driver_opts"]
    if node["driver"].value == "local" and options["o"].value == "bind" and options["device"]:
        node = node.with_keys(driver_opts=options.with_keys(device=PATH.expand(options["device"], scope, "")))
    return _with_external_name(node, scope)


def _check_volume(volume: Node) -> Node:
    for key in ("driver", "driver_opts", "labels"):
        _at_most_one("external", key)(volume)
    return volume


def _expand_file(node: Node, scope: Scope) -> Node:
    if not isinstance(node["content"].value, str | None):
        raise node["content"].error("'content' must be text in quotes")
    found = scope.variables.lookup(node["environment"].text(""), node.place)
    return _with_external_name(node, scope).with_keys(**{FROM_ENVIRONMENT: found})


def _check_file(node: Node) -> Node:
    if not any(node[key] for key in ("file", "environment", "content", "external")):
        raise node.error(f"{node.name} needs a 'file' or an 'environment' to take its content from")
    return _at_most_one("file", "environment", "content")(node)


_ULIMITS = MapOf(_Ulimit({"soft hard": kept(WHOLE)}, required="soft hard", replaces=True))
_HOOK = {"command": ARGV, "user working_dir": TEXT, "privileged": FLAG, "environment": UNRESOLVED}
_RATES = ListOf(Record({"path": TEXT, "rate": kept(SIZE)}))
_MEMORY = Shape(rewrite=lambda node, scope: node.text() and SIZE.expand(node, scope, ""))

_BUILD = Record(
    {
        "context": Shape(rewrite=_context),
        "dockerfile dockerfile_inline network target isolation": TEXT,
        "args": replace(ENVIRONMENT, check=_without_unset),
        "labels": PAIRS,
        "additional_contexts": MapOf(Shape(rewrite=_context), rewrite=PAIRS.rewrite),
        "ssh": replace(UNRESOLVED, check=lambda node: node.with_value(list(node.mapping()))),
        "entitlements cache_from cache_to": TEXTS,
        "tags platforms": SET,
        "no_cache_filter": ONE_OR_MORE,
        "no_cache pull privileged": FLAG,
        "provenance sbom": ANY_AS_TEXT,
        "shm_size": SIZE,
        "extra_hosts": HOSTS,
        "secrets": CONFIGS,
        "ulimits": _ULIMITS,
    },
    rewrite=short_for("context"),
    check=_check_build,
)

_WATCH = Record(
    {
        "path": PATH,
        "action": one_of("rebuild", "sync", "restart", "sync+restart", "sync+exec"),
        "target": TEXT,
        "ignore include": ONE_OR_MORE,
        "exec": Record(_HOOK, required="command"),
        "initial_sync": FLAG,
    },
    required="path action",
    defaults={"exec": {"command": None}},
)

_REQUEST = Record(
    {
        "capabilities device_ids": STRICT_SET,
        "count": Shape(rewrite=_count_or_all, kept=True),
        "driver": TEXT,
        "options": PAIRS,
    },
    check=_check_request,
)

_PACE = Record(
    {
        "parallelism": kept(COUNT),
        "delay monitor": DURATION,
        "failure_action": TEXT,
        "max_failure_ratio": value(lambda node: node.number(1_000)),
        "order": one_of("start-first", "stop-first"),
    }
)

_DISCRETE = Record({"kind": TEXT, "value": WHOLE}, defaults={"kind": "", "value": 0})
_RESERVATIONS = Record(
    {
        "cpus": CPUS,
        "memory": _MEMORY,
        "devices": ListOf(replace(_REQUEST, required="capabilities")),
        "generic_resources": ListOf(Record({"discrete_resource_spec": _DISCRETE})),
    }
)

_DEPLOY = Record(
    {
        "mode endpoint_mode": TEXT,
        "replicas": kept(COUNT),
        "labels": PAIRS,
        "update_config rollback_config": _PACE,
        "resources": Record(
            {
                "limits": Record({"cpus": CPUS, "memory": _MEMORY, "pids": WHOLE}),
                "reservations": _RESERVATIONS,
            }
        ),
        "restart_policy": Record(
            {"condition": TEXT, "delay window": kept(DURATION), "max_attempts": kept(COUNT)}
        ),
        "placement": Record(
            {
                "constraints": TEXTS,
                "preferences": ListOf(Record({"spread": TEXT})),
                "max_replicas_per_node": COUNT,
            }
        ),
    },
    defaults={"resources": {}, "placement": {}},
    nullable=True,
)

_HEALTHCHECK = Record(
    {
        "test": ListOf(
            TEXT,
            rewrite=lambda node, _: ["CMD-SHELL", node] if isinstance(node.value, str) else node,
            check=_check_test,
            replaces=True,
        ),
        "interval timeout start_period start_interval": kept(DURATION),
        "retries": kept(COUNT),
        "disable": FLAG,
    }
)

_DEPENDENCY = Record(
    {
        "condition": one_of("service_started", "service_healthy", "service_completed_successfully"),
        "restart": FLAG,
        "required": kept(FLAG),
    },
    required="condition",
    defaults={"required": True},
)

_ATTACHMENT = Record(
    {
        "aliases link_local_ips": SET,
        "interface_name ipv4_address ipv6_address mac_address": TEXT,
        "driver_opts": OPTIONS,
        "priority gw_priority": WHOLE,
    },
    nullable=True,
)

_ENV_FILE = Record(
    {"path": kept(PATH), "format": one_of("raw"), "required": kept(FLAG)}, "path", rewrite=short_for("path")
)

_PROVIDER_OPTION = ListOf(ANY_AS_TEXT, rewrite=lambda node, _: node.listed())

SERVICE = Record(
    {
        "cgroup_parent cpuset domainname hostname ipc isolation mac_address pid": TEXT,
        "platform pull_refresh_after restart runtime stop_signal user userns_mode uts working_dir": TEXT,
        "oom_kill_disable privileged read_only stdin_open tty use_api_socket": FLAG,
        "attach init": kept(FLAG),
        "cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares pids_limit": WHOLE,
        "mem_limit mem_reservation mem_swappiness memswap_limit shm_size": SIZE,
        "annotations labels sysctls": PAIRS,
        "cap_add cap_drop dns_opt links profiles": SET,
        "device_cgroup_rules external_links security_opt volumes_from": STRICT_SET,
        "dns dns_search tmpfs": ONE_OR_MORE,
        "command entrypoint": ARGV,
        "blkio_config": Record(
            {
                "device_read_bps device_read_iops device_write_bps device_write_iops": _RATES,
                "weight": COUNT,
                "weight_device": ListOf(Record({"path": TEXT, "weight": COUNT})),
            }
        ),
        "build": _BUILD,
        "cgroup": one_of("host", "private"),
        "configs": CONFIGS,
        "container_name": matching(
            r"[a-zA-Z0-9][a-zA-Z0-9_.-]", "2 or more letters, digits, '_', '.' and '-'"
        ),
        "cpu_count": COUNT,
        "cpu_percent": whole(0, 100),
        "cpus": CPUS,
        "credential_spec": Record({"config file registry": TEXT}),
        "depends_on": MapOf(_DEPENDENCY, rewrite=names({"condition": "service_started", "required": True})),
        "deploy": _DEPLOY,
        "develop": Record({"watch": ListOf(_WATCH)}, nullable=True),
        "devices": DEVICES,
        "env_file": ListOf(_ENV_FILE, identity=lambda entry: entry["path"].text(), rewrite=one_or_more),
        "environment": ENVIRONMENT,
        "expose": ListOf(NUMBER_AS_TEXT, identity=Node.text),
        "extends": Record({"service": TEXT, "file": PATH}, rewrite=short_for("service")),
        "extra_hosts": HOSTS,
        "gpus": ListOf(_REQUEST, rewrite=_all_gpus),
        "group_add": ListOf(NUMBER_AS_TEXT, refuses_repeats=True),
        "healthcheck": _HEALTHCHECK,
        "image network_mode": kept(TEXT),
        "label_file": ListOf(PATH, rewrite=one_or_more),
        "logging": _Logging({"driver": TEXT, "options": LOG_OPTIONS}),
        "models": MapOf(Record({"endpoint_var model_var": TEXT}, nullable=True), rewrite=names(None)),
        "networks": MapOf(_ATTACHMENT, rewrite=names(None)),
        "oom_score_adj": whole(-1000, 1000),
        "ports": PORTS,
        "post_start pre_stop": ListOf(Record(_HOOK, required="command")),
        "pre_start": ListOf(Record(_HOOK | {"image": TEXT, "per_replica": FLAG})),
        "provider": Record({"type": TEXT, "options": MapOf(_PROVIDER_OPTION)}, required="type"),
        "pull_policy": replace(
            matching(_PULL_POLICIES, "always, never, missing, build, daily, weekly or such as every_12h"),
            check=lambda node: node.with_value(node.text().replace("if_not_present", "missing")),
        ),
        "scale": kept(COUNT),
        "secrets": SECRETS,
        "stop_grace_period": kept(DURATION),
        "storage_opt": MapOf(ANY_AS_TEXT),
        "ulimits": _ULIMITS,
        "volumes": MOUNTS,
        EXTENSION: ANYTHING,
    }
)

_SUBNET = Record({"subnet ip_range gateway": TEXT, "aux_addresses": MapOf(TEXT)})
_NAMED = {"name": TEXT, "external": FLAG, "labels": PAIRS}
_DRIVEN = _NAMED | {"driver": TEXT, "driver_opts": OPTIONS}
_FILE = {"file": PATH, "environment template_driver": TEXT, FROM_ENVIRONMENT: ANYTHING}

_NETWORK = Record(
    _DRIVEN
    | {
        "ipam": Record(
            {"driver": TEXT, "config": ListOf(_SUBNET, replaces=True), "options": MapOf(TEXT)}, kept=False
        ),
        "internal attachable": FLAG,
        "enable_ipv4 enable_ipv6": kept(FLAG),
    },
    rewrite=_with_external_name,
    nullable=True,
)

_INCLUDE = Record(
    {"path env_file": ListOf(PATH, rewrite=one_or_more), "project_directory": PATH}, rewrite=short_for("path")
)

PROJECT = Record(
    {
        "name version": TEXT,
        EXTENSION: ANYTHING,
        "include": ListOf(_INCLUDE),
        "services": MapOf(SERVICE, "service"),
        "networks": MapOf(_NETWORK),
        "volumes": MapOf(
            Record(_DRIVEN, rewrite=_expand_volume, check=_check_volume, nullable=True), "volume"
        ),
        "secrets": MapOf(Record(_DRIVEN | _FILE, rewrite=_expand_file, check=_check_file), "secret"),
        "configs": MapOf(
            Record(_NAMED | _FILE | {"content": kept(TEXT)}, rewrite=_expand_file, check=_check_file),
            "config",
        ),
        "models": MapOf(Record({"name model": TEXT, "context_size": WHOLE, "runtime_flags": TEXTS}, "model")),
    }
)
