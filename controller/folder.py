"""A controller's data folder: who it is, and the address that nodes have been told."""

from dataclasses import dataclass, replace
from pathlib import Path

from fogorch.core import calls, files
from fogorch.core.identity import Credentials
from fogorch.core.joining import Wishes, joining, knock
from fogorch.core.members import ControllerCard
from fogorch.core.signing import Trust
from fogorch.core.tokens import Token

FORMAT = 1


@dataclass(frozen=True, slots=True)
class _Enrolment:
    credentials: Credentials
    doors: tuple[str, ...]
    address: str = ""
    number: int = 0


class DataFolder:
    """It calls a signer to join, and when its address has changed. At all other times nodes call it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.database = self.path / "models.sqlite"
        self._identity = self.path / "controller.toml"

    @property
    def is_enrolled(self) -> bool:
        return self._identity.exists()

    @property
    def credentials(self) -> Credentials:
        return self._read().credentials

    def join(self, wishes: Wishes, token: Token) -> None:
        with joining(self.path, wishes, token) as (credentials, _):
            self._write(_Enrolment(credentials, token.doors))

    def announce(self, address: str) -> None:
        known = self._read()
        if address != known.address:
            # The number is spent first, since a card whose answer was lost may have arrived.
            known, credentials = replace(known, address="", number=known.number + 1), known.credentials
            self._write(known)
            card = ControllerCard(credentials.identity.name, address, known.number)
            knock(
                known.doors,
                credentials.authority,
                calls.ANNOUNCE,
                Trust(credentials.authority).sign(card, credentials),
            )
            self._write(replace(known, address=address))

    def _read(self) -> _Enrolment:
        with files.reading(self._identity, FORMAT) as content:
            credentials = Credentials.from_pem(content["credentials"])
            return _Enrolment(
                credentials, tuple(content["doors"]), content["address"], int(content["number"])
            )

    def _write(self, known: _Enrolment) -> None:
        content = {"doors": known.doors, "address": known.address, "number": known.number}
        files.write_private(self._identity, FORMAT, content | {"credentials": known.credentials.to_pem()})
