"""The data folder of a member that is not a node. One file holds its credentials, and its own notes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fogorch.core import files
from fogorch.core.identity import Credentials
from fogorch.core.joining import Wishes, joining
from fogorch.core.members import Card
from fogorch.core.signing import Trust
from fogorch.core.tokens import Token

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Notes = TypeVar("Notes", bound="DataclassInstance")


class EnrolledFolder(ABC, Generic[Notes]):
    """The fields of `Notes` are the file's keys."""

    def __init__(self, path: Path, file_name: str, version: int) -> None:
        self.path = path.absolute()
        self._file = self.path / file_name
        self._version = version

    @property
    def is_enrolled(self) -> bool:
        return self._file.exists()

    @property
    def credentials(self) -> Credentials:
        with files.reading(self._file, self._version) as content:
            return Credentials.from_pem(content["credentials"])

    def join(self, wishes: Wishes, token: Token) -> None:
        with joining(self.path, wishes, token) as (credentials, cards):
            trust = Trust(credentials.authority)
            nodes = [trust.verify(Card, card).record for card in cards if card.kind == Card.__name__]
            self._write(credentials, self._first_notes(token, nodes))

    def read(self) -> Notes:
        with files.reading(self._file, self._version) as content:
            return self._notes_in(content)

    def write(self, notes: Notes) -> None:
        self._write(self.credentials, notes)

    def _write(self, credentials: Credentials, notes: Notes) -> None:
        files.write_private(self._file, self._version, asdict(notes) | {"credentials": credentials.to_pem()})

    @abstractmethod
    def _first_notes(self, token: Token, nodes: list[Card]) -> Notes: ...

    @abstractmethod
    def _notes_in(self, content: Mapping[str, Any]) -> Notes: ...
