"""The registry's files on this machine. All servers that are given one folder share one copy of each."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fogorch.client import ModelVersion, Registry
from fogorch.codec import files
from fogorch.errors import FogorchError, StoreError
from fogorch.learning.federated.transfers import Payload

FORMAT = 1


class Stored(NamedTuple):
    number: int
    payload: Payload


class ModelStore:
    """It remembers the last version that loaded, so a server can start while the controller is away."""

    def __init__(self, folder: Path, zone: str) -> None:
        self._folder = folder
        self._zone = zone

    def fetch(self, registry: Registry, name: str, version: ModelVersion) -> Stored:
        with self._locked():
            if not (found := self._read(version.number, version.sha512)):
                path = self._folder / f"{version.sha512}.model"
                registry.pull(f"{name}:{version.number}", path, zone=self._zone)
                found = self._read(version.number, version.sha512)
        if not found:
            raise StoreError(f"version {version.number} of {name} changed while it was fetched")
        return found

    def recall(self, cluster: str, reference: str) -> Stored | None:
        with suppress(FogorchError), files.reading(self._note(cluster, reference), FORMAT) as note:
            return self._read(int(note["version"]), str(note["sha512"]))
        return None

    def remember(self, cluster: str, reference: str, stored: Stored) -> None:
        """The version that it replaces is deleted, unless another reference has it."""
        with self._locked():
            before = self._named()
            note = {"version": stored.number, "sha512": stored.payload.sha512}
            files.write_private(self._note(cluster, reference), FORMAT, note)
            self._delete(before)

    def discard(self, stored: Stored) -> None:
        with self._locked():
            self._delete({stored.payload.sha512})

    def _note(self, cluster: str, reference: str) -> Path:
        return self._folder / f"{reference}@{cluster}.toml"

    def _delete(self, unwanted: set[str]) -> None:
        unwanted -= self._named()
        for path in self._folder.glob("*.model"):
            if path.stem in unwanted:
                path.unlink()

    def _named(self) -> set[str]:
        found = set()
        for path in self._folder.glob("*.toml"):
            with suppress(FogorchError), files.reading(path, FORMAT) as note:
                found.add(str(note["sha512"]))
        return found

    def _read(self, number: int, sha512: str) -> Stored | None:
        with suppress(OSError):
            if (payload := Payload.of((self._folder / f"{sha512}.model").read_bytes())).sha512 == sha512:
                return Stored(number, payload)
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise StoreError(f"cannot keep models in {self._folder}: {error.strerror}") from None
