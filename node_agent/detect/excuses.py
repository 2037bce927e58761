"""What an agent does to its host, by fitting models or by starting and stopping work, is no anomaly."""

from collections.abc import Mapping

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.spec.usage import METRICS
from node_agent.monitor.samples import HOST, Subject


class HostExcuse:
    """A rise that the containers do not explain is excused for `patience_rows` at most.

    Otherwise one container that keeps crashing would silence its host. Pulled images explain the disk.
    """

    def __init__(self, patience_rows: int) -> None:
        self._patience_rows = patience_rows
        self._until = self._since = self._last = 0
        self._kind = ""

    def grant(self, tick: int, rows: int) -> None:
        self._until = max(self._until, tick + rows)

    def covers(self, tick: int, kind: str, rows: Mapping[Subject, Floats], means: Floats) -> bool:
        """Asked for each anomalous row of the host, until the answer is no."""
        if kind != self._kind or tick - self._last >= self._patience_rows:
            if tick > self._until:
                return False
            self._since = tick
        self._kind, self._last, metric = kind, tick, METRICS.index(kind)
        containers = np.nansum([row[metric] for subject, row in rows.items() if subject != HOST])
        is_explained = kind == "disk" or 2 * containers >= rows[HOST][metric] - means[metric]
        return bool(is_explained or tick - self._since < self._patience_rows)
