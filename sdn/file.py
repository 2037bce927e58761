"""A GraphML file as a source."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fogorch.errors import InputError
from fogorch.records.topology import Topology
from sdn.graphml import read_graphml

log = logging.getLogger(__name__)


class GraphFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._stat()
        self._graph = self._read()

    def look(self, wanted: Sequence[str], now: float) -> Topology:
        if (stamp := self._stat()) != self._stamp:
            self._stamp = stamp
            try:
                self._graph = self._read()
            except InputError as error:
                log.warning("%s; the last good graph stays", error)
        return self._graph

    def _stat(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_ctime_ns

    def _read(self) -> Topology:
        graph, warnings = read_graphml(self._path)
        if not any(vertex.addresses for vertex in graph.vertices):
            warnings.append(f"{self._path}: no node has `addresses`, so placement cannot use the graph")
        for warning in warnings:
            log.warning("%s", warning)
        return graph
