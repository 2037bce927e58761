"""What the three sources have in common."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from fogorch.records.topology import Topology


class Source(Protocol):
    def look(self, wanted: Sequence[str], now: float) -> Topology | None:
        """The network as it is now, or None if it cannot be seen. Called a few times a second."""


def names_of(labels: Mapping[str, str]) -> dict[str, str]:
    """For each id its label, where that is short and stands for nothing else; or else the id."""
    uses = Counter([*labels.values(), *labels])
    return {
        key: label if uses[label] == 1 and 0 < len(label) <= 100 else key for key, label in labels.items()
    }
