"""A backup's file: a header, a salt, and then all else encrypted under a passphrase."""

from __future__ import annotations

import os
import secrets
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from getpass import getpass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fogorch.codec import files, wire
from fogorch.codec.tags import tagged
from fogorch.errors import InputError, ProtocolError
from fogorch.records.blobs import Blob
from fogorch.security.encryption import Cipher
from fogorch.security.identity import Authority, Identity, Role, key_from_pem
from fogorch.security.signing import Signed, Trust, require_author

FORMAT = 1
PASSPHRASE = "FOGORCH_PASSPHRASE"

_MARK = b"fogorch backup "
_HEADER = _MARK + b"%d\n" % FORMAT
_SALT_BYTES = 16
_SHORTEST = 8


@tagged("BackupOrder")
@dataclass(frozen=True, slots=True)
class BackupOrder:
    """An administrator's signed order, for which nodes seal the blobs' keys to that administrator."""

    made_at: float

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "an order for a backup")


@dataclass(frozen=True, slots=True)
class SavedBlob:
    blob: Blob
    key: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Backup:
    made_at: float
    certificate: bytes
    key: str = field(repr=False)
    pages: tuple[BackupPage, ...] = ()
    saved_blobs: tuple[SavedBlob, ...] = ()

    @property
    def authority(self) -> Authority:
        return Authority(x509.load_der_x509_certificate(self.certificate), key_from_pem(self.key))

    def write(self, path: Path, passphrase: str) -> None:
        salt = secrets.token_bytes(_SALT_BYTES)
        files.replace_private(path, _HEADER + salt + _cipher(passphrase, salt).encrypt(wire.encode(self)))

    @classmethod
    def read(cls, path: Path, passphrase: str) -> Backup:
        try:
            with path.open("rb") as file:
                header = file.readline(2 * len(_HEADER))
                if not header.startswith(_MARK):
                    raise InputError(f"{path} is not a file that `fogorch backup` wrote")
                if header != _HEADER:
                    raise InputError(f"{path} has another format than {FORMAT}, which this release reads")
                return wire.decode(cls, _cipher(passphrase, file.read(_SALT_BYTES)).decrypt(file.read()))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ProtocolError:
            raise InputError(f"cannot open {path}: the passphrase is wrong, or the file is damaged") from None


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
