"""Files that travel with a request."""

from dataclasses import dataclass

from fogorch.errors import InputError

MAX_BLOB_BYTES = 6 * 2**20
MAX_STACK_BYTES = 32 * 2**20
MAX_FILES = 5000


@dataclass(frozen=True, slots=True)
class File:
    """`path` is from the mount's source, and is `.` for that itself."""

    path: str
    is_folder: bool = False
    content: bytes = b""
    mode: int = 0o644
    uid: int = 0
    gid: int = 0

    def __post_init__(self) -> None:
        check_relative(self.path)


@dataclass(frozen=True, slots=True)
class Bundle:
    """A folder comes before what is in it. There are no links."""

    files: tuple[File, ...]


def check_relative(path: str) -> None:
    if path != "." and ("\0" in path or {"", ".", ".."} & {*path.split("/")}):
        raise InputError(f"{path[:80]!r} is not a plain path inside the stack's folder")
