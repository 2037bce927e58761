"""A controller's data folder: who it is, and the address that nodes have been told."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fogorch.daemon.enrolment import EnrolledFolder
from fogorch.records.members import ControllerRecord, NodeRecord
from fogorch.rpc import calls
from fogorch.rpc.joining import call_signer
from fogorch.security.signing import Trust

FORMAT = 1


@dataclass(frozen=True, slots=True)
class _Notes:
    address: str = ""
    number: int = 0


class DataFolder(EnrolledFolder[_Notes]):
    """It calls a signer to join, to renew, and when its address has changed. Otherwise nodes call it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "controller.toml", FORMAT)
        self.database = self.path / "models.sqlite"

    def announce(self, address: str) -> None:
        known = self.read()
        if address != known.address:
            # The number is spent first, since a record whose answer was lost may have arrived.
            known, credentials = replace(known, address="", number=known.number + 1), self.credentials
            self.write(known)
            record = ControllerRecord(credentials.identity.name, address, known.number)
            call_signer(
                self.join_endpoints,
                credentials.authority,
                calls.ANNOUNCE,
                Trust(credentials.authority).sign(record, credentials),
            )
            self.write(replace(known, address=address))

    def _first_notes(self, nodes: list[NodeRecord]) -> _Notes:
        return _Notes()

    def _notes_in(self, content: Mapping[str, Any]) -> _Notes:
        return _Notes(content["address"], int(content["number"]))
