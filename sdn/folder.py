"""A topology source's data folder: who it is, whom it tells, and which numbers it has used."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fogorch.daemon.enrolment import EnrolledFolder
from fogorch.records.members import NodeRecord
from fogorch.spec.addresses import Address

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Notes:
    """No record has had a number above `spent`."""

    contacts: tuple[str, ...]
    spent: int = 0


class DataFolder(EnrolledFolder[Notes]):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "sdn.toml", FORMAT)

    def _first_notes(self, nodes: list[NodeRecord]) -> Notes:
        return Notes(tuple(node.address for node in nodes))

    def _notes_in(self, content: Mapping[str, Any]) -> Notes:
        if not content["contacts"]:
            raise ValueError("contacts must hold the address of a node")
        return Notes(tuple(str(Address.parse(node)) for node in content["contacts"]), int(content["spent"]))
