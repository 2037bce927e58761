"""Real agents and controllers on loopback, each with a folder of its own under one that holds everything."""

import contextlib
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from fogorch.client import Client, FogorchError, UnreachableError
from fogorch.client.connection import GrpcConnection
from fogorch.client.local_state import LocalState
from fogorch.security.config import Config

PATIENCE_S = 60

_MARKER = "fogorch-demo"
# None is drawn twice: a port that was given to an agent looks free until that has started.
_PORTS = iter(random.sample(range(20000, 32000, 2), k=6000))


class LocalCluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.addresses: dict[str, str] = {}
        self.controllers: dict[str, str] = {}
        self._agents: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def exists(self) -> bool:
        return (self.folder / _MARKER).exists()

    def start(self, node: str, *flags: str) -> None:
        address = self.addresses.setdefault(node, f"127.0.0.1:{free_port()}")
        # How full this machine's disk is does not matter.
        self._launch("agent", node, address, "--runtime", "process", "--taint-at", "disk=100", *flags)

    def start_controller(self, name: str, *flags: str) -> None:
        address = self.controllers.setdefault(name, f"127.0.0.1:{free_port()}")
        self._launch("controller", name, address, *flags)

    def found(self, node: str, *flags: str, local_state: LocalState | None = None) -> Client:
        """Starts the first node, and returns its administrator."""
        self.start(node, "--init", *flags)
        config = self.folder / node / "admin.toml"
        self.await_that("the first node to found a cluster", config.exists)
        client = self.connect(config, local_state)
        self.await_that("the first node to answer", lambda: bool(client.nodes()))
        return client

    def connect(self, path: Path, local_state: LocalState | None = None) -> Client:
        """The client keeps its state in memory, so that nothing is left behind."""
        config, local_state = Config.read(path), local_state or LocalState()
        connection = GrpcConnection(config.credentials, config.nodes, local_state)
        return Client(connection, config.credentials, local_state)

    def await_that(self, what: str, has_happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            self.check()
            with contextlib.suppress(UnreachableError):
                if has_happened():
                    return
            time.sleep(0.1)
        raise FogorchError(f"waited {PATIENCE_S} s in vain for {what}")

    def check(self) -> None:
        for node, agent in self._agents.items():
            if agent.poll() is not None:
                last_line = (self.folder / f"{node}.log").read_text().strip().rpartition("\n")[2]
                raise FogorchError(f"{node} exited with {agent.returncode}: {last_line}")

    def kill(self, node: str) -> None:
        """As a power cut would: the agent and all that it runs, with no warning."""
        _kill_all_in(self.folder / node)
        self._agents.pop(node).wait()

    def freeze(self, node: str) -> None:
        """It stays silent until it is killed."""
        psutil.Process(self._agents[node].pid).suspend()

    def remove(self) -> None:
        _kill_all_in(self.folder)
        for agent in self._agents.values():
            agent.kill()
            agent.wait()
        shutil.rmtree(self.folder)

    def _launch(self, command: str, name: str, address: str, *flags: str) -> None:
        (self.folder / _MARKER).touch()
        own = ["--data-dir", str(self.folder / name), "--listen", address, "--name", name]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._agents[name] = subprocess.Popen(
                [sys.executable, "-m", "fogorch", command, *own, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def free_port() -> int:
    """The next port is free too. Both are below the range that outgoing connections draw on."""
    for port in _PORTS:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port
    raise FogorchError("no free port is left on loopback")


def _kill_all_in(folder: Path) -> None:
    """Services outlive their agent by design, so they are found by their shims' working folder."""

    def belongs(argv: list[str]) -> bool:
        match argv:
            case [_, "-m", "fogorch", "agent" | "controller", "--data-dir", path, *_]:
                return Path(path).is_relative_to(folder)
            case [_, "-I", "-S", _, path]:
                return Path(path).is_relative_to(folder)
        return False

    while roots := [p for p in psutil.process_iter(["cmdline"]) if belongs(p.info["cmdline"] or [])]:
        victims = []
        for root in roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                root.suspend()  # It must not live to see the others die, and start them again.
                victims += [root, *root.children(recursive=True)]
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
