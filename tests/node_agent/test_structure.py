"""The agent stays easy to change: no folder holds too much of it, and no object ties it all together."""

import ast
import inspect
from collections import Counter
from pathlib import Path

import pytest

import node_agent
from node_agent.blobs.disk import ChunkDisk, FileChunkDisk
from node_agent.docker.runtime import DockerRuntime
from node_agent.docker.streams import DockerExecution
from node_agent.monitor.meter import HostMeter, Meter
from node_agent.runtime.interface import Execution, Runtime
from node_agent.runtime.process import ProcessRuntime
from node_agent.runtime.process.streams import ProcessExecution
from node_agent.store.tables import SqliteStore, Store
from node_agent.transport.grpc_transport import GrpcTransport
from node_agent.transport.interface import Transport
from node_agent.worker import ProcessWorker, Worker
from sim.contents import EchoExecution
from sim.engine import SimEngine
from sim.hardware import SimChunkDisk, SimMeter, SimStore, SimWorker
from sim.network import SimTransport
from tests.support.parts import parts_of

ROOT = Path(node_agent.__file__).parent
MODULES = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("[!_]*.py")}


def test_no_folder_has_more_than_15_percent_of_the_lines():
    lines = Counter()
    for path, text in MODULES.items():
        lines[path.parts[0]] += len(text.splitlines())
    assert [folder for folder, count in lines.items() if count > 0.15 * lines.total()] == []


def test_no_object_is_shared_by_more_than_a_fifth_of_the_modules(zone):
    shared = {"Clock", "Timing", *(type(part).__name__ for part in parts_of(zone.machines["a"].agent))}
    imports = (
        n for text in MODULES.values() for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom)
    )
    users = Counter(each.name for line in imports for each in line.names if each.name in shared)
    assert {"Membership", "RecordStore", "Instances", "Peers"} <= users.keys()
    assert {name: count for name, count in users.items() if count > len(MODULES) / 5} == {}


@pytest.mark.parametrize(
    ("interface", "kinds"),
    [
        (Runtime, [DockerRuntime, ProcessRuntime, SimEngine]),
        (Execution, [DockerExecution, ProcessExecution, EchoExecution]),
        (Transport, [GrpcTransport, SimTransport]),
        (Store, [SqliteStore, SimStore]),
        (ChunkDisk, [FileChunkDisk, SimChunkDisk]),
        (Meter, [HostMeter, SimMeter]),
        (Worker, [ProcessWorker, SimWorker]),
    ],
)
def test_each_implementation_names_its_parameters_as_the_interface_does(interface, kinds):
    """mypy lets the names differ, and a call by keyword would then fail on one of them alone."""

    def parameters(kind):
        methods = (name for name in vars(interface) if not name.startswith("_"))
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in methods}

    for kind in kinds:
        assert parameters(kind) == parameters(interface), kind
