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
    rotations: int = 0


class DataFolder(EnrolledFolder[_Notes]):
    """It calls a signer to join, to renew, and to say where it is. Otherwise nodes call it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "controller.toml", FORMAT)
        self.database = self.path / "models.sqlite"

    def announce(self, address: str) -> None:
        """Also after a renewal under a new key of the authority, so that the fleet can see that."""
        with self._turn:
            known, credentials = self.read(), self.credentials
            if (address, len(credentials.links)) != (known.address, known.rotations):
                # The number is spent first, since a record whose answer was lost may have arrived.
                self.write(known := _Notes("", known.number + 1, len(credentials.links)))
                record = ControllerRecord(credentials.identity.name, address, known.number)
                signed, root = Trust.of(credentials).sign(record, credentials), credentials.root
                call_signer(self.join_endpoints, root or credentials.authority, calls.ANNOUNCE, signed)
                self.write(replace(known, address=address))

    def _first_notes(self, nodes: list[NodeRecord]) -> _Notes:
        return _Notes()

    def _notes_in(self, content: Mapping[str, Any]) -> _Notes:
        return _Notes(content["address"], int(content["number"]), int(content.get("rotations", 0)))
