"""The long form of a service's `volumes`, `devices`, `secrets` and `configs`."""

import re
from dataclasses import replace
from typing import Any

from fogorch.compose.node import Node
from fogorch.compose.shapes import ListOf, Record, Scope
from fogorch.compose.source import quote
from fogorch.compose.values import (
    FLAG,
    MODE,
    PAIRS,
    SIZE,
    TEXT,
    clean,
    kept,
    local_path,
    one_of,
    short_for,
    value,
    whole,
)
from fogorch.spec.names import suggestion

NODE_PATH = "{} is looked up on the node that wins; only a mount such as ./conf:/conf is sent along"

_WINDOWS_PATH = re.compile(r"[a-zA-Z]:(\\[^:]*(?=:)|/[^:]*(?=:/))")
_OPTIONS: dict[str, tuple[str, Any]] = {
    "ro": ("read_only", True),
    "rw": ("read_only", False),
    "nocopy": ("volume", {"nocopy": True}),
    **{label: ("bind", {"selinux": label}) for label in ("z", "Z")},
    **{
        mode: ("bind", {"propagation": mode})
        for mode in ("private", "rprivate", "shared", "rshared", "slave", "rslave")
    },
}
_FOR_MACS = ("cached", "consistent", "delegated")


def _expand_mounts(node: Node, scope: Scope) -> list[Node]:
    mounts = [_expand_mount(item, scope) for item in node.items()]
    last = {clean(mount["target"].text("")): mount for mount in mounts}
    for mount in mounts:
        if (later := last[target := clean(mount["target"].text(""))]) is not mount:
            scope.warn(
                mount, f"this mount is left out, because line {later.place.line} mounts {quote(target)} too"
            )
    return mounts


def _expand_mount(node: Node, scope: Scope) -> Node:
    mount = node if isinstance(node.value, dict) else _expand_short(node)
    source = mount["source"]
    if mount["type"].value == "bind" and source and not _WINDOWS_PATH.match(f"{source.text()}:/"):
        if source.text().startswith("~"):
            scope.warn(source, NODE_PATH.format(local_path(source, scope)))
        return mount.with_keys(source=source.with_value(local_path(source, scope)))
    return mount


def _expand_short(node: Node) -> Node:
    drive = _WINDOWS_PATH.match(node.text())
    parts = [drive[0], *node.text()[drive.end() + 1 :].split(":")] if drive else node.text().split(":")
    if len(parts) > 3 or not all(parts):
        raise node.must_be("[SOURCE:]TARGET[:OPTIONS], with no part empty")
    if len(parts) == 1:
        # Compose adds no `volume` to a target so short that it could be a drive.
        return node.with_value(
            {"type": "volume", "target": parts[0]} | ({"volume": {}} if parts[0][2:] else {})
        )
    source, target, *options = parts
    kind = "bind" if drive or source.startswith(("/", ".", "~", "\\\\")) else "volume"
    mount: dict[str, Any] = {"type": kind, "source": source, "target": target, kind: {}}
    for option in options[0].split(",") if options else ():
        if option in _OPTIONS:
            key, setting = _OPTIONS[option]
            mount[key] = mount.get(key, {}) | setting if isinstance(setting, dict) else setting
        elif option not in _FOR_MACS:
            hint = suggestion(option, _OPTIONS) or "; read only is 'ro'"
            raise node.error(f"{quote(option)} is not a mount option{hint}")
    return node.with_value(mount)


def _check_mount(mount: Node) -> Node:
    if mount["type"].value == "bind" and not mount["source"]:
        raise mount.error("a bind mount needs a 'source'")
    return mount


def _without_the_default(bind: Node) -> Node:
    return bind.without("create_host_path") if bind["create_host_path"].value else bind


def _expand_device(node: Node, _: Scope) -> Any:
    if isinstance(node.value, dict):
        return node
    source, *rest = node.text().split(":")
    if len(rest) > 2:
        raise node.must_be("SOURCE[:TARGET[:PERMISSIONS]]; the long form takes a path with ':'")
    target, permissions = (*rest, "", "")[:2]
    return {"source": source, "target": target or source, "permissions": permissions or "rwm"}


def _with_secret_target(secret: Node) -> Node:
    return secret.with_defaults(target=f"/run/secrets/{secret['source'].text()}")


def _target(node: Node) -> str:
    return node["target"].text("") or f"/{node['source'].text()}"


_MOUNT = Record(
    {
        "type": one_of("bind", "volume", "tmpfs", "cluster", "npipe", "image"),
        "source consistency": TEXT,
        "target": value(lambda node: clean(node.text())),
        "read_only": FLAG,
        "bind": Record(
            {
                "propagation": TEXT,
                "create_host_path": kept(FLAG),
                "recursive": one_of("enabled", "disabled", "writable", "readonly"),
                "selinux": one_of("z", "Z"),
            },
            check=_without_the_default,
        ),
        "volume": Record({"labels": PAIRS, "nocopy": FLAG, "subpath": TEXT}),
        "tmpfs": Record({"size": SIZE, "mode": whole(0, 2**32 - 1)}),
        "image": Record({"subpath": TEXT}),
    },
    required="type target",
    check=_check_mount,
)
_DEVICE = Record({"source target permissions": TEXT}, required="source target", rewrite=_expand_device)
_FILE = Record({"source target uid gid": TEXT, "mode": MODE}, "source", rewrite=short_for("source"))

MOUNTS = ListOf(_MOUNT, identity=lambda mount: mount["target"].text(), rewrite=_expand_mounts)
DEVICES = ListOf(_DEVICE, identity=lambda device: device["target"].text(""))
CONFIGS = ListOf(_FILE, identity=_target)
SECRETS = ListOf(replace(_FILE, check=_with_secret_target), identity=_target)
