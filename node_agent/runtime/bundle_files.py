"""Keeps the files of stacks' bundles on this node.

Each replica of a stack has a folder `STACK/REPLICA`. Its `tree` stands for the Compose file's folder, so that
sources which lie in each other share their files. Containers write there, and nothing in it is trusted: it is
walked by descriptor, and no link is followed. `manifest.json` lies beside it, out of their reach.

The manifest has marks for each path that was written: what is there, if nobody else has changed it. A new
mark is stored before its file is renamed into the tree, and the old one dropped after, so a crash loses none.
"""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from fogorch.errors import EngineError, ProtocolError
from fogorch.spec.bundles import MAX_STACK_BYTES, Bundle, BundleReader, File
from fogorch.spec.stack import Mount, MountKind
from node_agent.runtime.interface import ContainerKey, Launch

FORMAT = 1
_PLACED = "parcels"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_OPEN_TO_ALL = 0o777


@dataclass(slots=True)
class _Manifest:
    """`placed` and `left` have, for each source, what was last placed in full and what that left alone."""

    placed: dict[str, str | None] = field(default_factory=dict)
    left: dict[str, list[str]] = field(default_factory=dict)
    marks: dict[str, list[str]] = field(default_factory=dict)


class BundleFiles:
    """Its methods block, and may be called from many threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._lock = threading.Lock()

    def exists(self, stack: str, replica: int, source: str) -> bool:
        return _Tree(self._folder / stack / str(replica)).status(source) is not None

    def path_of(self, key: ContainerKey, source: str) -> Path:
        """Returns the path to mount. A link is refused, since the engine would follow it."""
        tree = _Tree(self._folder / key.stack / str(key.replica))
        status, path = tree.status(source), tree.home / "tree" / source
        if not status or stat.S_ISLNK(status.st_mode):
            raise EngineError(f"./{source} is missing on this node, or a link is in its way; see {path}")
        return path

    def place(self, launch: Launch) -> list[str]:
        mounts = [mount for mount in launch.service.mounts if mount.kind is MountKind.BUNDLE]
        if not mounts:
            return []
        tree = _Tree(self._folder / launch.key.stack / str(launch.key.replica))
        with self._lock:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tree.home.mkdir(parents=True, exist_ok=True)
            manifest = tree.read_manifest()
            for mount in sorted(mounts, key=lambda mount: (mount.source, mount.read_only)):
                if manifest.placed.get(mount.source) != mount.blob or not tree.status(mount.source):
                    try:
                        tree.update(manifest, mount, _reader_of(launch, mount), launch.writable)
                    except ProtocolError as error:
                        raise EngineError(f"cannot use ./{mount.source}: {error}") from None
            return sorted({path for mount in mounts for path in manifest.left[mount.source]})

    def remove(self, stack: str) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder / stack)


class _Tree:
    def __init__(self, home: Path) -> None:
        self.home = home
        self._touched: set[str] = set()

    def status(self, path: str) -> os.stat_result | None:
        try:
            with self._open_parent(path) as (folder, name):
                return os.lstat(name, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_manifest(self) -> _Manifest:
        path = self.home / "manifest.json"
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise EngineError(f"{path} has format {content['format']}, and this release reads {FORMAT}")
            return _Manifest(content[_PLACED], content["left"], content["marks"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return _Manifest()  # Then every file that differs counts as a container's.

    def update(
        self, manifest: _Manifest, mount: Mount, reader: BundleReader, writable: Sequence[str]
    ) -> None:
        """What lies in a `writable` source is data, so it is not deleted, even to make room."""

        def is_data(path: str) -> bool:
            return any(_is_within(path, folder) for folder in writable)

        source, marks = mount.source, manifest.marks
        files = {_join(source, file.path): _as_allowed(file, mount.read_only) for file in reader.files}
        wanted = {path: _mark(file) for path, file in files.items()}
        before = {path: marks[path] for path in marks if _is_within(path, source)}
        marks |= {path: sorted({*before.get(path, ()), mark}) for path, mark in wanted.items()}
        manifest.placed[source] = None
        self._write_manifest(manifest)
        left = []
        for path in sorted(before.keys() - wanted, reverse=True):
            if is_data(path):
                continue
            # Another source's empty folder may be mounted just now.
            if self._delete(path, before[path], spare_folder=path in manifest.placed):
                del marks[path]
            elif not before[path][0].startswith("folder"):
                left.append(path)
        for path, file in files.items():
            if self._put(path, file, reader, before.get(path, []), is_data=is_data(path)):
                marks[path] = [wanted[path]]
            else:
                left.append(path)
                marks[path] = before.get(path, [wanted[path]])
        for path in self._touched:
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                self._open_parent(path) as (folder, _),
            ):
                os.fsync(folder)
        for other in manifest.placed if self._touched else ():
            if _is_within(other, source) or _is_within(source, other):
                manifest.placed[other] = None
        self._touched.clear()
        manifest.placed[source], manifest.left[source] = mount.blob, left
        self._write_manifest(manifest)

    def _put(self, path: str, file: File, reader: BundleReader, marks: list[str], *, is_data: bool) -> bool:
        """False if something of a container's is in the way."""
        try:
            with self._open_parent(path, make=True) as (folder, name):
                found = _found(folder, name)
                if found == _mark(file):
                    return True
                if found and file.is_folder and found.startswith("folder"):
                    if found in (*marks, _bare_folder_mark()):
                        _finish_folder(folder, name, file)
                    return True
                if found and not _is_among(found, [*marks, _mark(file)]):
                    return False
                if found and marks == [_mark(file)]:
                    return True  # A container has changed only its owner or mode.
                is_other_kind = found and (file.is_folder or found.startswith("folder"))
                if is_other_kind and (is_data or not self._delete(path, marks)):
                    return False
                if file.is_folder:
                    os.mkdir(name, 0o700, dir_fd=folder)
                    _finish_folder(folder, name, file)
                else:
                    os.replace(self._draft(file, reader.content_of(file)), name, dst_dir_fd=folder)
                self._touch(path)
                return True
        except (NotADirectoryError, FileExistsError, PermissionError):
            return False

    def _delete(self, path: str, marks: list[str], *, spare_folder: bool = False) -> bool:
        """Deletes the path unless a container has changed it, and returns whether it is gone."""
        try:
            with self._open_parent(path) as (folder, name):
                found = _found(folder, name)
                if not found:
                    return True
                if not _is_among(found, marks):
                    return False
                if not found.startswith("folder"):
                    os.unlink(name, dir_fd=folder)
                elif not spare_folder:
                    os.rmdir(name, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:  # It is not empty, or a container has taken it over.
            return False
        self._touch(path)
        return True

    def _touch(self, path: str) -> None:
        self._touched.add(path if path == "." else _join(str(PurePosixPath(path).parent), "*"))

    @contextlib.contextmanager
    def _open_parent(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        """The descriptor of the folder that the path is in, and its name there."""
        *parents, name = "tree", *PurePosixPath(path).parts
        folder = os.open(self.home, _FOLDER)
        try:
            for parent in parents:
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(parent, 0o700, dir_fd=folder)
                folder, outer = os.open(parent, _FOLDER, dir_fd=folder), folder
                os.close(outer)
            yield folder, name
        finally:
            os.close(folder)

    def _draft(self, file: File, content: Iterable[bytes]) -> Path:
        path = self.home / "draft"
        path.unlink(missing_ok=True)
        try:
            with path.open("xb") as draft:
                draft.writelines(content)
                draft.flush()
                _set_owner_and_mode(draft.fileno(), file)
                os.fsync(draft.fileno())
        except OSError:
            path.unlink(missing_ok=True)  # Or it would keep the disk full.
            raise
        return path

    def _write_manifest(self, manifest: _Manifest) -> None:
        content = json.dumps(
            {"format": FORMAT, _PLACED: manifest.placed, "left": manifest.left, "marks": manifest.marks}
        ).encode()
        file = File(".", mode=0o600, uid=os.geteuid(), gid=os.getegid())
        self._draft(file, [content]).replace(self.home / "manifest.json")
        with _opened(self.home, _FOLDER) as home:
            os.fsync(home)


def _reader_of(launch: Launch, mount: Mount) -> BundleReader:
    if not mount.blob:
        return BundleReader([Bundle((File(".", is_folder=True, mode=_OPEN_TO_ALL),)).header])
    if mount.blob not in launch.bundles:
        raise EngineError(f"./{mount.source} has not arrived on this node")
    return BundleReader(launch.bundles[mount.blob])


def _as_allowed(file: File, read_only: bool) -> File:
    """Only root can give a file away. Any other agent gives the owner's rights to all who can reach it."""
    mode = file.mode & 0o1777
    if os.geteuid() == 0:
        return replace(file, mode=mode)
    mode |= 0o700 if file.is_folder else 0o400
    if file.uid != os.geteuid():
        mode |= (mode >> 6 & (0o5 if read_only and not file.is_folder else 0o7)) * 0o11
    return replace(file, mode=mode, uid=os.geteuid(), gid=os.getegid())


def _mark(file: File) -> str:
    content = "folder" if file.is_folder else file.digest.hex()
    return f"{content} {file.mode:o} {file.uid} {file.gid}"


def _bare_folder_mark() -> str:
    """The mark of a folder that was made only to hold another, or just before a crash."""
    return _mark(File(".", is_folder=True, mode=0o700, uid=os.geteuid(), gid=os.getegid()))


def _found(folder: int, name: str) -> str | None:
    """The mark of what is there."""
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    file = File(
        ".", stat.S_ISDIR(status.st_mode), b"", stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
    )
    if file.is_folder:
        return _mark(file)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_STACK_BYTES:
        return "other"
    with os.fdopen(
        os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb"
    ) as content:
        return _mark(replace(file, digest=hashlib.file_digest(content, "sha256").digest()))


def _is_among(found: str, marks: list[str]) -> bool:
    """Compares only content, since many images change the owner of all that they are given."""
    return found.split()[0] in (mark.split()[0] for mark in marks)


def _finish_folder(parent: int, name: str, file: File) -> None:
    with _opened(name, _FOLDER, parent) as folder:
        _set_owner_and_mode(folder, file)


def _set_owner_and_mode(descriptor: int, file: File) -> None:
    os.fchown(descriptor, file.uid, file.gid)
    os.fchmod(descriptor, file.mode)


@contextlib.contextmanager
def _opened(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _join(folder: str, path: str) -> str:
    return str(PurePosixPath(folder, path))


def _is_within(path: str, folder: str) -> bool:
    return folder in (".", path) or path.startswith(f"{folder}/")
