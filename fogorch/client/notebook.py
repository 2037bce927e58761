"""What a client remembers about a cluster from one run to the next.

The nodes that it has seen let it work while any of them answers. The last version that it submitted lets it
build on its own changes, even through a node that has not heard of them. Losing the notebook costs only that.
"""

import base64
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fogorch.core import files, wire
from fogorch.core.errors import FogorchError
from fogorch.core.signing import Signed

FORMAT = 1
_MAX_STACKS = 256


@dataclass(frozen=True, slots=True)
class Note:
    """`counter` was acknowledged. `mandate` and the version `sent` may be in force without that."""

    counter: int = 0
    mandate: Signed | None = None
    sent: int = 0


class Notebook:
    """Without a path, it lasts as long as the object."""

    def __init__(self, path: Path | None = None) -> None:
        self.nodes: Sequence[str] = ()
        self._notes: dict[str, Note] = {}
        self._path = path
        self._load()

    def about(self, stack: str) -> Note:
        return self._notes.get(stack, Note())

    def note_stack(self, stack: str, note: Note) -> None:
        if note != self.about(stack):
            self._load()
            self._notes.pop(stack, None)
            self._notes[stack] = note
            self._save()

    def note_nodes(self, nodes: Sequence[str]) -> None:
        if tuple(nodes) != tuple(self.nodes):
            self._load()
            self.nodes = nodes
            self._save()

    def _load(self) -> None:
        """Also before each change, since other commands share the file."""
        if self._path:
            with contextlib.suppress(FogorchError), files.reading(self._path, FORMAT) as content:
                self.nodes = tuple(map(str, content["nodes"]))
                for stack, note in content["stacks"].items():
                    mandate = base64.b64decode(note["mandate"])
                    self._notes[stack] = Note(
                        int(note["counter"]),
                        wire.decode(Signed, mandate) if mandate else None,
                        int(note.get("sent", 0)),
                    )

    def _save(self) -> None:
        if self._path:
            stacks = {
                stack: {
                    "counter": note.counter,
                    "sent": note.sent,
                    "mandate": base64.b64encode(wire.encode(note.mandate)).decode() if note.mandate else "",
                }
                for stack, note in list(self._notes.items())[-_MAX_STACKS:]
            }
            with contextlib.suppress(FogorchError, OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                files.write_private(self._path, FORMAT, {"nodes": self.nodes, "stacks": stacks})
