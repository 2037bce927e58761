"""The top-level `volumes`, and the mounts in a service's `volumes`."""

import hashlib
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import Warnings, quote
from fogorch.core.names import suggestion
from fogorch.core.stack import Mount, MountKind, Volume

_VOLUME_NAME = re.compile(r"[a-zA-Z0-9._-]{1,128}")
_OTHER_KINDS = ("cluster", "image", "npipe")
_KINDS = (*(kind.value for kind in MountKind), *_OTHER_KINDS)
_OPTIONS: dict[str, tuple[str, Any]] = {
    "ro": ("read_only", True),
    "rw": ("read_only", False),
    "nocopy": ("volume", {"nocopy": True}),
    **{label: ("bind", {"selinux": label}) for label in ("z", "Z")},
    **{mode: ("consistency", mode) for mode in ("cached", "consistent", "delegated")},
    **{
        mode: ("bind", {"propagation": mode})
        for mode in ("private", "rprivate", "shared", "rshared", "slave", "rslave")
    },
}


def read_volume(key: str, node: Node) -> Volume:
    external = node["external"]
    if isinstance(external.value, dict):
        volume = Volume(key, (node["name"] or external["name"]).text(""), external=True)
    else:
        volume = Volume(key, node["name"].text(""), external.flag())
    for name in (key, volume.name or key):
        if not _VOLUME_NAME.fullmatch(name):
            raise node.error(
                f"{quote(name)} cannot name a volume: use up to 128 letters, digits, '_', '.' and '-'"
            )
    return volume


def resolve_volume(node: Node, volume: Volume, stack: str) -> Node:
    rest = {key: value for key, value in node.mapping().items() if key not in ("name", "external")}
    external = {"external": True} if volume.external else {}
    return node.holding({"name": volume.engine_name(stack, replica=0)} | external | rest)


def expand_mounts(node: Node, folder: Path, home: str, warnings: Warnings) -> list[Node]:
    mounts: dict[str, Node] = {}
    for item in node.items():
        mount = item if isinstance(item.value, dict) else _expand_short(item)
        mount = mount.rewritten({"target": _target, "read_only": Node.flag})
        if not mount["read_only"].value:
            mount = mount.holding({key: each for key, each in mount.mapping().items() if key != "read_only"})
        if mount["type"].choice(_KINDS) == MountKind.BIND:
            mount = mount.rewritten({"source": lambda source: _host_path(source, folder, home, warnings)})
        target = mount["target"].text()
        if target in mounts:
            text = f"this mount is left out, because line {item.place.line} mounts {quote(target)} too"
            warnings.add(mounts[target].place, text)
        mounts[target] = mount
    return list(mounts.values())


def read_mounts(
    service: str, node: Node, declared: Mapping[str, Volume], warnings: Warnings
) -> tuple[tuple[Mount, ...], frozenset[Volume]]:
    """A service's mounts in the order of their targets, and the volumes behind them."""
    mounts, volumes = [], set()
    for mount in sorted(node.items(), key=lambda mount: mount["target"].text()):
        kind, source, target = mount["type"].text(), mount["source"].text(""), mount["target"].text()
        match kind:
            case MountKind.BIND:
                source = _clean(mount["source"].text())
            case MountKind.TMPFS if source:
                raise mount["source"].error("a tmpfs mount has no source")
            case MountKind.VOLUME if not source:
                source = f"{service}-{hashlib.sha256(target.encode()).hexdigest()[:12]}"
                volumes.add(declared.get(source, Volume(source)))
            case MountKind.VOLUME if source in declared:
                volumes.add(declared[source])
            case MountKind.VOLUME:
                hint = suggestion(source, declared) or "; a path starts with '/' or './'"
                raise mount["source"].error(f"the top-level 'volumes' does not declare {quote(source)}{hint}")
            case _ if kind in _OTHER_KINDS:
                warnings.add(mount.place, f"a mount of type {kind} is not supported yet and is left out")
                continue
        mounts.append(Mount(MountKind(kind), source, target, mount["read_only"].flag()))
    return tuple(mounts), frozenset(volumes)


def _expand_short(node: Node) -> Node:
    parts = node.text().split(":")
    if len(parts) > 3 or not all(parts):
        raise node.must_be("[SOURCE:]TARGET[:OPTIONS], with no part empty")
    if len(parts) == 1:
        return node.holding({"type": "volume", "target": parts[0], "volume": {}})
    source, target, *options = parts
    kind = "bind" if source.startswith(("/", ".", "~")) else "volume"
    mount: dict[str, Any] = {"type": kind, "source": source, "target": target, kind: {}}
    for option in options[0].split(",") if options else ():
        if option not in _OPTIONS:
            raise node.error(f"{quote(option)} is not a mount option{suggestion(option, _OPTIONS)}")
        key, value = _OPTIONS[option]
        mount[key] = mount.get(key, {}) | value if isinstance(value, dict) else value
    return node.holding(mount)


def _target(node: Node) -> str:
    if not node.text().startswith("/") or _clean(node.text()) == "/":
        raise node.must_be("an absolute path in the container, other than '/'")
    return _clean(node.text())


def _host_path(node: Node, folder: Path, home: str, warnings: Warnings) -> str:
    written = node.text()
    if not written:
        raise node.must_be("a path")
    if written.startswith("/"):
        return written
    if written.startswith("~") and not home:
        raise node.error(f"{quote(written)} needs the variable HOME, which is not set")
    path = _clean(f"{home}/{written[1:]}" if written.startswith("~") else f"{folder}/{written}")
    warnings.add(node.place, f"{quote(written)} is not copied: {path} is looked up on the node that wins")
    return path


def _clean(path: str) -> str:
    # POSIX gives two leading slashes a meaning of their own, so `normpath` would keep them.
    return posixpath.normpath("/" + path.lstrip("/"))
