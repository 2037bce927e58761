"""A service's mounts as records: its volumes, the paths of nodes, bundles, secrets and configs."""

import re
from collections.abc import Iterator
from pathlib import Path

from fogorch.compose.mounts import NODE_PATH
from fogorch.compose.node import Node, Tag
from fogorch.compose.options import MOUNT_OPTIONS, SECRET_OPTIONS, VOLUME_OPTIONS, read_options
from fogorch.compose.source import Warnings, quote
from fogorch.compose.uploads import Uploads
from fogorch.compose.values import Relative, clean
from fogorch.spec.bundles import check_relative
from fogorch.spec.stack import Mount, MountKind, Volume, anonymous_key

_NAME = re.compile(r"(?!\.+$)[a-zA-Z0-9._-]{1,128}")
_FILE_FOLDERS = {"secrets": "/run/secrets", "configs": ""}
_OTHER_KINDS = {
    "cluster": "it needs Swarm's storage plug-ins",
    "image": "only engines from version 28 have it",
    "npipe": "it is for Windows",
}


def read_mounts(
    name: str, model: Node, uploads: Uploads, warnings: Warnings
) -> tuple[tuple[Mount, ...], frozenset[Volume]]:
    """A service's mounts in the order of their targets, and the volumes behind them."""
    service = model["services"][name]
    found = [(node, _mount(name, node, uploads, warnings)) for node in service["volumes"].items()]
    mounts: dict[str, Mount] = {}
    for node, mount in (*found, *_files(service, model, uploads)):
        if mounts.setdefault(mount.target, mount) != mount:
            raise node.error(
                f"two different things are mounted on {quote(mount.target)}; give one another target"
            )
    keys = {mount.source for mount in mounts.values() if mount.kind is MountKind.VOLUME}
    volumes = frozenset(_volume(key, model["volumes"][key], warnings) for key in sorted(keys))
    return tuple(mounts[target] for target in sorted(mounts)), volumes


def stated_name(declared: Node) -> str:
    """The engine's name for a volume or a network, if the file gives one."""
    return "" if declared["name"].tag is Tag.IMPLIED else declared["name"].text("")


def _volume(key: str, node: Node, warnings: Warnings) -> Volume:
    for name in (key, stated_name(node) or key):
        _check_name("volume", name, node)
    if isinstance((device := node["driver_opts"]["device"]).value, Relative):
        warnings.add(device.place, NODE_PATH.format(device.value))
    return Volume(key, stated_name(node), node["external"].flag(), read_options(node, VOLUME_OPTIONS))


def _mount(service: str, node: Node, uploads: Uploads, warnings: Warnings) -> Mount:
    kind, source, blob = node["type"].text(), node["source"].text(""), ""
    if kind in _OTHER_KINDS:
        raise node.error(f"nodes cannot make a mount of type {kind}: {_OTHER_KINDS[kind]}")
    target, options = _target(node["target"]), read_options(node[kind], MOUNT_OPTIONS)
    if subpath := node["volume"]["subpath"]:
        with subpath.place.blamed():
            check_relative(clean(subpath.text()))
    match kind:
        case "bind" if isinstance(source, Relative):
            kind, source, blob = MountKind.BUNDLE, uploads.name_of(source), uploads.bundle(node["source"])
            if not blob and node["bind"]["create_host_path"]:
                raise node["source"].error(
                    f"{node['source'].text()} does not exist, and create_host_path is false"
                )
            if not blob and node["read_only"]:
                warnings.add(
                    node.place, f"./{source} does not exist here, so {quote(service)} gets an empty folder"
                )
        case "bind":
            if not source.startswith("/"):
                raise node["source"].must_be("a path on a Linux node, or one such as ./conf to send along")
            source = clean(source)
            if uploads.folder.name and Path(source).is_relative_to(uploads.folder):
                warnings.add(node.place, NODE_PATH.format(source))
        case "tmpfs" if source:
            raise node["source"].error("a tmpfs mount has no source")
        case "volume" if not source:
            source = anonymous_key(service, target)
    return Mount(MountKind(kind), source, target, node["read_only"].flag(), blob, options)


def _files(service: Node, model: Node, uploads: Uploads) -> Iterator[tuple[Node, Mount]]:
    for section, folder in _FILE_FOLDERS.items():
        for node in service[section].items():
            name = _check_name(section.removesuffix("s"), node["source"].text(), node)
            target = node["target"].text("") or name
            target = _target(
                node.with_value(clean(target if target.startswith("/") else f"{folder}/{target}"))
            )
            for key in ("uid", "gid"):
                if node[key]:
                    node[key].integer(2**32 - 2)
            blob, options = uploads.secret(model[section][name]), read_options(node, SECRET_OPTIONS)
            yield node, Mount(MountKind.SECRET, name, target, True, blob, options)


def _check_name(kind: str, name: str, node: Node) -> str:
    if not _NAME.fullmatch(name):
        raise node.error(
            f"{quote(name)} cannot name a {kind}: use up to 128 letters, digits, '_', '.' and '-'"
        )
    return name


def _target(node: Node) -> str:
    if not node.text().startswith("/") or node.text() == "/":
        raise node.must_be("an absolute path in the container, other than '/'")
    return node.text()
