"""What a client remembers about a cluster from one run to the next.

The nodes that it has seen let it work while any of them answers. The last version that it submitted lets it
build on its own changes, even through a node that has not heard of them. Losing this state costs only that,
so writes are not synced. Each stack has a file, so commands that run at once do not undo each other.
"""

import base64
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fogorch.codec import files, wire
from fogorch.errors import FogorchError
from fogorch.security.signing import Signed

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Submission:
    """The last change that this user made to a stack.

    The version `counter` was acknowledged, with its `home` and `purge`. The version `sent` and the `mandate`
    are saved before they are sent, since they may take effect even if no answer comes.
    """

    counter: int = 0
    mandate: Signed | None = None
    sent: int = 0
    home: str = ""
    purge: int = 0


class LocalState:
    """Without a folder, nothing is written to disk."""

    def __init__(self, folder: Path | None = None) -> None:
        self.nodes: Sequence[str] = ()
        self._submissions: dict[str, Submission] = {}
        self._folder = folder
        if folder:
            with contextlib.suppress(FogorchError), files.reading(folder / "nodes.toml", FORMAT) as content:
                self.nodes = tuple(map(str, content["nodes"]))

    def path_of(self, stack: str) -> Path | None:
        return self._folder / f"stack.{stack}.toml" if self._folder else None

    def last_submission(self, stack: str) -> Submission:
        found = [self._submissions.get(stack, Submission())]
        if path := self.path_of(stack):
            with contextlib.suppress(FogorchError), files.reading(path, FORMAT) as content:
                mandate = base64.b64decode(content["mandate"])
                signed = wire.decode(Signed, mandate) if mandate else None
                counter, sent, purge = (int(content[key]) for key in ("counter", "sent", "purge"))
                found.append(Submission(counter, signed, sent, str(content["home"]), purge))
        return max(found, key=lambda last: (max(last.counter, last.sent), last.counter))

    def save_submission(self, stack: str, last: Submission) -> None:
        self._submissions[stack] = last
        mandate = base64.b64encode(wire.encode(last.mandate)).decode() if last.mandate else ""
        content = {"counter": last.counter, "sent": last.sent, "home": last.home, "purge": last.purge}
        self._save(self.path_of(stack), content | {"mandate": mandate})

    def save_nodes(self, nodes: Sequence[str]) -> None:
        if tuple(nodes) != tuple(self.nodes):
            self.nodes = nodes
            self._save(self._folder and self._folder / "nodes.toml", {"nodes": nodes})

    def _save(self, path: Path | None, content: Mapping[str, Any]) -> None:
        if path:
            with contextlib.suppress(FogorchError, OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_private(path, FORMAT, content, durably=False)
