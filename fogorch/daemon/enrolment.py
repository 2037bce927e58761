"""The data folder of a controller or a topology source. One file holds its credentials and its state."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fogorch.codec import files
from fogorch.errors import FogorchError
from fogorch.records.members import NodeRecord
from fogorch.rpc.joining import JoinOptions, joining, renew
from fogorch.security.identity import Credentials
from fogorch.security.signing import Trust
from fogorch.security.tokens import Token

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Notes = TypeVar("Notes", bound="DataclassInstance")

_LONGEST_PAUSE_S, _SHORTEST_PAUSE_S = 600, 5

log = logging.getLogger(__name__)


class EnrolledFolder(ABC, Generic[Notes]):
    """The fields of `Notes` are the file's keys, beside the credentials and the join endpoints."""

    def __init__(self, path: Path, file_name: str, version: int) -> None:
        self.path = path.absolute()
        self._file = self.path / file_name
        self._version = version
        self._turn = threading.RLock()
        self._doubt = threading.Event()

    @property
    def is_enrolled(self) -> bool:
        return self._file.exists()

    @cached_property
    def credentials(self) -> Credentials:
        with files.reading(self._file, self._version) as content:
            return Credentials.from_pem(content["credentials"])

    @property
    def join_endpoints(self) -> tuple[str, ...]:
        with files.reading(self._file, self._version) as content:
            return tuple(map(str, content[files.JOIN_ENDPOINTS_KEY]))

    def join(self, options: JoinOptions, token: Token) -> None:
        with joining(self.path, options, token) as (credentials, reply):
            trust = Trust.of(credentials)
            nodes = [trust.verify(NodeRecord, s).record for s in reply.first_contacts if s.is_a(NodeRecord)]
            self._write(credentials, token.join_endpoints, self._first_notes(nodes))

    def keep_renewed(self, then: Callable[[], None] = lambda: None) -> None:
        """Asks a signer from a thread of its own, which runs `then` after each answer.

        It asks even if no renewal is due, since that is how it hears that the authority has a new key.
        """
        threading.Thread(target=self._renew_forever, args=(then,), daemon=True).start()

    def ask_soon(self) -> None:
        self._doubt.set()

    def read(self) -> Notes:
        with files.reading(self._file, self._version) as content:
            return self._notes_in(content)

    def write(self, notes: Notes) -> None:
        with self._turn:
            self._write(self.credentials, self.join_endpoints, notes)

    def _renew_forever(self, then: Callable[[], None]) -> None:
        while True:
            self._doubt.clear()
            try:
                credentials, join_endpoints = renew(self.join_endpoints, self.credentials)
                with self._turn:
                    if credentials != self.credentials:
                        self._write(credentials, join_endpoints, self.read())
                then()
            except FogorchError as error:
                if self.credentials.identity.is_due(time.time()):
                    log.warning("the certificate is due, and was not renewed: %s", error)
            pause_s = min(self.credentials.identity.life_s / 20, _LONGEST_PAUSE_S)
            time.sleep(min(pause_s, _SHORTEST_PAUSE_S))
            self._doubt.wait(pause_s - _SHORTEST_PAUSE_S)

    def _write(self, credentials: Credentials, join_endpoints: tuple[str, ...], notes: Notes) -> None:
        own = {files.JOIN_ENDPOINTS_KEY: join_endpoints, "credentials": credentials.to_pem()}
        files.write_private(self._file, self._version, asdict(notes) | own)
        self.credentials = credentials

    @abstractmethod
    def _first_notes(self, nodes: list[NodeRecord]) -> Notes: ...

    @abstractmethod
    def _notes_in(self, content: Mapping[str, Any]) -> Notes: ...
