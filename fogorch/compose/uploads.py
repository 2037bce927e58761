"""Packs what is uploaded with a request: the files behind relative mounts, and secrets and configs."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from fogorch.compose.bundled_files import BundledFiles
from fogorch.compose.node import Node
from fogorch.compose.schema import FROM_ENVIRONMENT
from fogorch.compose.source import ComposeError, Warnings, absolute, named_file
from fogorch.compose.values import Relative
from fogorch.spec.bundles import MAX_FILES, MAX_SECRET_BYTES, MAX_STACK_BYTES, Bundle, File
from fogorch.spec.resources import format_size

_MAX_SECRETS_BYTES = 32 * 2**20
_WAY_OUT = "put it on the node, and mount it by its absolute path"


class Uploads:
    """`blobs` has the secrets, and `bundles` the relative mounts, each under its digest."""

    def __init__(self, folder: Path, services: Mapping[str, Node], warnings: Warnings) -> None:
        self.blobs: dict[str, bytes] = {}
        self.bundles: dict[str, BundledFiles] = {}
        self.folder = folder
        self._warnings = warnings
        self._owners = _owners(services)
        self._packed: dict[str, str] = {}
        self._total_bytes = 0

    def name_of(self, source: str) -> str:
        """`../../conf` is called `.outside-2/conf`."""
        parts = Path(os.path.relpath(source, self.folder)).parts
        ups = parts.count("..")
        return "/".join([f".outside-{ups}", *parts[ups:]] if ups else parts) or "."

    def bundle(self, source: Node) -> str:
        """Packs a file or a folder, and returns the name of its blob. That is empty if it does not exist."""
        path = source.text()
        if path not in self._packed:
            with source.place.reading(path, f"; {_WAY_OUT}"):
                self._packed[path] = self._pack(Path(path), source) if os.path.lexists(path) else ""
        return self._packed[path]

    def secret(self, declared: Node) -> str:
        if declared["external"]:
            raise declared["external"].error(
                f"{declared.name} is external, but nodes keep no store to take it from; "
                "write 'file: PATH' or 'environment: NAME' instead, and it travels encrypted"
            )
        for key in (key for key in ("driver", "template_driver") if declared[key]):
            raise declared[key].error(
                f"{key} is for Swarm's store, and the content would travel as it is; remove it"
            )
        if file := declared["file"]:
            path = named_file(file.text(), file.place, "; it must be a file on this machine")
            with file.place.reading(path):
                return self._add(_read(path, path.stat().st_size, file), file)
        content = declared["content"] or declared[FROM_ENVIRONMENT]
        if not content:
            variable = declared["environment"]
            raise variable.error(f"{declared.name} needs the variable {variable.text()}, which is not set")
        return self._add(content.text().encode(), declared)

    def _pack(self, top: Path, source: Node) -> str:
        entries, size_bytes = [], 0
        for name, path, status in self._walk(top, source):
            size_bytes += 0 if stat.S_ISDIR(status.st_mode) else status.st_size
            if size_bytes > MAX_STACK_BYTES:
                raise _too_large(source, MAX_STACK_BYTES)
            entries.append((name, path, status))
        self._count(size_bytes, source)
        files, (uid, gid) = [], self._owners.get(source.text(), (0, 0))
        for name, path, status in entries:
            size_bytes, digest, is_folder = 0, b"", stat.S_ISDIR(status.st_mode)
            if not is_folder:
                with source.place.reading(path, f"; {_WAY_OUT}"), path.open("rb") as file:
                    digest, size_bytes = hashlib.file_digest(file, "sha256").digest(), file.tell()
            files.append(File(name, is_folder, b"", status.st_mode & 0o777, uid, gid, size_bytes, digest))
        bundle = BundledFiles(Bundle(tuple(files)), [path for _, path, _ in entries])
        self.bundles[bundle.digest.hex()] = bundle
        return bundle.digest.hex()

    def _walk(self, top: Path, source: Node) -> Iterator[tuple[str, Path, os.stat_result]]:
        """In sorted order, with a folder before what is in it. The paths have no links."""
        project = self.folder.resolve()
        # A source such as `../conf` asks for that place by name, so it counts as inside too.
        inside = (project, absolute(project / os.path.relpath(top, self.folder)))
        waiting: list[tuple[str, Path, tuple[Path, ...]]] = [(".", top, ())]
        seen = 1
        while waiting:
            name, path, above = waiting.pop()
            real = Path(os.path.realpath(path)) if not above or path.is_symlink() else path
            if flaw := _flaw(name, real, inside, above):
                if not above:
                    raise source.error(f"{path} {flaw}; {_WAY_OUT}")
                self._warnings.add(source.place, f"{top / name} {flaw}, so it is left out")
                continue
            yield name, real, real.stat()
            if real.is_dir():
                with source.place.reading(real, f"; {_WAY_OUT}"), os.scandir(real) as listing:
                    names = sorted(entry.name for entry in islice(listing, MAX_FILES))
                if (seen := seen + len(names)) > MAX_FILES:
                    raise source.error(
                        f"{top} has more than {MAX_FILES:,} files, too many to send; {_WAY_OUT}"
                    )
                prefix, above = f"{name}/" if above else "", (*above, real)
                waiting += [(prefix + each, real / each, above) for each in reversed(names)]

    def _add(self, content: bytes, source: Node) -> str:
        if len(content) > MAX_SECRET_BYTES:
            raise _too_large(source, MAX_SECRET_BYTES)
        name = hashlib.sha256(content).hexdigest()
        if name not in self.blobs:
            if len(content) + sum(map(len, self.blobs.values())) > _MAX_SECRETS_BYTES:
                raise _too_much(source, "secrets and configs", _MAX_SECRETS_BYTES)
            self.blobs[name] = content
        return name

    def _count(self, size_bytes: int, source: Node) -> None:
        self._total_bytes += size_bytes
        if self._total_bytes > MAX_STACK_BYTES:
            raise _too_much(source, "files", MAX_STACK_BYTES)


def _flaw(name: str, real: Path, inside: tuple[Path, ...], above: tuple[Path, ...]) -> str:
    if not any(real.is_relative_to(root) for root in inside):
        return "is a link that leaves the project's folder"
    if real in above:
        return "is a link to a folder that holds it"
    if not real.exists():
        return "is a link to nothing"
    if not (real.is_dir() or real.is_file()):
        return "is a socket, a pipe or a device"
    return "has a name that is not UTF-8" if name != name.encode(errors="replace").decode() else ""


def _read(path: Path, size_bytes: int, source: Node) -> bytes:
    if size_bytes > MAX_SECRET_BYTES:
        raise _too_large(source, MAX_SECRET_BYTES)
    with path.open("rb") as file:
        return file.read(MAX_SECRET_BYTES + 1)


def _too_large(source: Node, most_bytes: int) -> ComposeError:
    return source.error(f"{_called(source)} is over {format_size(most_bytes)}, too large to send; {_WAY_OUT}")


def _too_much(source: Node, what: str, most_bytes: int) -> ComposeError:
    return source.error(
        f"with {_called(source)}, the stack's {what} exceed {format_size(most_bytes)}; {_WAY_OUT}"
    )


def _called(source: Node) -> str:
    return source.value if isinstance(source.value, str) else source.name


def _owners(services: Mapping[str, Node]) -> dict[str, tuple[int, int]]:
    """A source belongs to the lowest numeric `user` that mounts it, and writers come first.

    Its owner on this machine would differ from one colleague to the next, and restart the service each time.
    """
    claims = []
    for service in services.values():
        uid, _, gid = service["user"].text("").partition(":")
        if _is_id(uid) and int(uid):
            owner = int(uid), int(gid) if _is_id(gid) else 0
            mounts = [
                mount for mount in service["volumes"].items() if isinstance(mount["source"].value, Relative)
            ]
            claims += [(bool(mount["read_only"]), mount["source"].text(), owner) for mount in mounts]
    return {source: owner for _, source, owner in sorted(claims, reverse=True)}


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
