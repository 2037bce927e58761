"""A backup's file: a header, a salt, the records and keys under a passphrase, and then blobs' chunks."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from getpass import getpass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from cryptography import x509
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fogorch.codec import files, wire
from fogorch.codec.tags import tagged
from fogorch.errors import InputError, NotFoundError, ProtocolError, StoreError
from fogorch.records.blobs import Audience, Blob
from fogorch.security.encryption import Cipher
from fogorch.security.identity import Authority, Identity, Role, key_from_pem
from fogorch.security.signing import Signed, Trust, require_author

FORMAT = 2
PASSPHRASE = "FOGORCH_PASSPHRASE"

_MARK = b"fogorch backup "
_HEADER = _MARK + b"%d\n" % FORMAT
_OLD_HEADER = _MARK + b"1\n"
_SALT_BYTES = 16
_SIZE_BYTES = 4
_SHORTEST = 8


@tagged("BackupOrder")
@dataclass(frozen=True, slots=True)
class BackupOrder:
    """An administrator's signed order, for which a signer seals the authority's key to that administrator."""

    made_at: float

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "an order for a backup")


@dataclass(frozen=True, slots=True)
class SavedBlob:
    """Format 1 had each blob whole."""

    blob: Blob
    key: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class SavedKey:
    audience: Audience
    name: str
    key: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Backup:
    made_at: float
    certificate: bytes
    key: str = field(repr=False)
    pages: tuple[BackupPage, ...] = ()
    saved_blobs: tuple[SavedBlob, ...] = ()
    saved_keys: tuple[SavedKey, ...] = ()

    @property
    def authority(self) -> Authority:
        return Authority(x509.load_der_x509_certificate(self.certificate), key_from_pem(self.key))

    @property
    def keys(self) -> list[SavedKey]:
        """Those of either format."""
        names = (hashlib.sha256(wire.encode(saved.blob)).hexdigest() for saved in self.saved_blobs)
        old = (
            SavedKey(s.blob.audience, name, s.key) for s, name in zip(self.saved_blobs, names, strict=True)
        )
        return [*old, *self.saved_keys]

    def write(self, path: Path, passphrase: str, chunks: Iterable[bytes] = ()) -> None:
        """Replaces the file in one step, readable by its owner alone."""
        salt = secrets.token_bytes(_SALT_BYTES)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, path.name)
                draft.touch(mode=0o600)
                with draft.open("wb") as file:
                    file.write(_HEADER + salt)
                    for frame in chain([_cipher(passphrase, salt).encrypt(wire.encode(self))], chunks):
                        file.writelines([len(frame).to_bytes(_SIZE_BYTES), frame])
                files.sync(draft)
                draft.replace(path)
            files.sync(path.parent)
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path, passphrase: str) -> Backup:
        try:
            with _opened(path) as (file, is_old):
                cipher = _cipher(passphrase, file.read(_SALT_BYTES))
                return wire.decode(cls, cipher.decrypt(file.read() if is_old else _frame(file)))
        except ProtocolError:
            raise InputError(f"cannot open {path}: the passphrase is wrong, or the file is damaged") from None

    @contextmanager
    def chunks(self, path: Path) -> Iterator[Callable[[bytes], bytes]]:
        """Yields a function that reads the chunk with a given digest from this backup's file."""
        old = {hashlib.sha256(chunk := wire.encode(saved.blob)).digest(): chunk for saved in self.saved_blobs}
        with _opened(path) as (file, is_old):
            offsets, offset = {}, file.seek(_SALT_BYTES, os.SEEK_CUR)
            while not is_old and (frame := _frame(file)):
                offsets[hashlib.sha256(frame).digest()], offset = offset, file.tell()

            def read(digest: bytes) -> bytes:
                if digest in offsets:
                    file.seek(offsets[digest])
                    return _frame(file)
                if digest not in old:
                    raise NotFoundError(f"{path} lacks some of its files and secrets, or is damaged")
                return old[digest]

            yield read


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """Yields the file after its header, and whether it has format 1."""
    try:
        with path.open("rb") as file:
            header = file.readline(2 * len(_HEADER))
            if not header.startswith(_MARK):
                raise InputError(f"{path} is not a file that `fogorch backup` wrote")
            if header not in (_HEADER, _OLD_HEADER):
                raise InputError(f"{path} has another format than 1 or {FORMAT}, which this release reads")
            yield file, header == _OLD_HEADER
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _frame(file: BinaryIO) -> bytes:
    """Empty at the end of the file, and where a frame would reach beyond that."""
    size_bytes = int.from_bytes(file.read(_SIZE_BYTES))
    return file.read(size_bytes) if file.tell() + size_bytes <= os.fstat(file.fileno()).st_size else b""


def ask_passphrase(*, twice: bool = False) -> str:
    """From the environment, or else from the terminal."""
    if PASSPHRASE in os.environ:
        return os.environ[PASSPHRASE]
    if not sys.stdin.isatty():
        raise InputError(f"there is no terminal to ask for the backup's passphrase; set {PASSPHRASE}")
    passphrase = getpass("The backup's passphrase: ")
    if twice and passphrase != getpass("Again: "):
        raise InputError("the two passphrases differ")
    return passphrase


def check_target(path: Path) -> bool:
    """Returns whether an earlier backup is there. Nothing else is ever overwritten."""
    if not path.exists():
        return False
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_MARK)) == _MARK:
            return True
    raise InputError(f"{path} exists, and is no backup; name another file")


def check_passphrase(passphrase: str) -> None:
    if len(passphrase) < _SHORTEST:
        raise InputError(
            f"a backup holds the authority's key, so its passphrase needs {_SHORTEST} characters"
        )


def _cipher(passphrase: str, salt: bytes) -> Cipher:
    typed = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    return Cipher(Scrypt(salt, 32, n=2**16, r=8, p=2).derive(typed))


@dataclass(frozen=True, slots=True)
class BackupPage:
    zone: str
    after: str = ""
    records: tuple[Signed, ...] = ()
