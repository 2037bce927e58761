"""A topology source's data folder: who it is, whom it tells, and which numbers it has used."""

from dataclasses import dataclass
from pathlib import Path

from fogorch.core import files
from fogorch.core.addresses import Address
from fogorch.core.identity import Credentials
from fogorch.core.joining import Wishes, joining
from fogorch.core.members import Card
from fogorch.core.signing import Trust
from fogorch.core.tokens import Token

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Enrolment:
    """No record has had a number above `spent`."""

    credentials: Credentials
    contacts: tuple[str, ...]
    spent: int = 0


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._file = self.path / "sdn.toml"

    @property
    def is_enrolled(self) -> bool:
        return self._file.exists()

    def join(self, wishes: Wishes, token: Token) -> None:
        with joining(self.path, wishes, token) as (credentials, cards):
            trust = Trust(credentials.authority)
            nodes = (trust.verify(Card, card).record for card in cards if card.kind == Card.__name__)
            self.write(Enrolment(credentials, tuple(node.address for node in nodes)))

    def read(self) -> Enrolment:
        with files.reading(self._file, FORMAT) as content:
            if not content["contacts"]:
                raise ValueError("contacts must hold the address of a node")
            contacts = tuple(str(Address.parse(contact)) for contact in content["contacts"])
            return Enrolment(Credentials.from_pem(content["credentials"]), contacts, int(content["spent"]))

    def write(self, known: Enrolment) -> None:
        content = {"contacts": known.contacts, "spent": known.spent}
        files.write_private(self._file, FORMAT, content | {"credentials": known.credentials.to_pem()})
