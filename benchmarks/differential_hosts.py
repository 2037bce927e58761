"""A stack on one real host: what can be done to it, and seen of it, whoever runs it."""

import contextlib
import io
import os
import signal
import socket
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import docker

from benchmarks import differential_files as files
from benchmarks.differential_files import File
from benchmarks.differential_steps import Docker, Prune, Reboot
from tests.support import hosts
from tests.support.fleet import eventually

POLL_S = 0.09


class Slot(NamedTuple):
    service: str
    replica: int

    def __str__(self) -> str:
        return f"{self.service}/{self.replica}"


Facts = dict[tuple[Slot | str, str], Any]
"""Such as `{(Slot("web", 0), "version"): "web-v2-build1"}`."""


class Container:
    def __init__(self, details: dict[str, Any]) -> None:
        self.details = details
        self.id: str = details["Id"]
        self.name: str = details["Name"].removeprefix("/")
        self.state: dict[str, Any] = details["State"]
        self.is_up = self.state["Status"] in ("running", "paused")
        self.root = Path(f"/proc/{self.state['Pid']}/root")
        """Its own view of its files, which costs far less to reach than by `docker exec`."""

    @property
    def started_at(self) -> float:
        return datetime.fromisoformat(self.state["StartedAt"]).timestamp()

    @property
    def network(self) -> Path:
        return self.root.with_name("ns").joinpath("net").readlink()

    @property
    def identity(self) -> str:
        """Empty until the server is ready."""
        with contextlib.suppress(OSError):
            return (self.root / files.PAGE).read_text()
        return ""

    @property
    def mounts(self) -> dict[str, dict[str, Any]]:
        return {m["Destination"]: m for m in self.details["Mounts"] if m["Destination"] in files.TARGETS}

    def marks(self, target: str) -> list[str]:
        return sorted(path.name for path in (self.root / target[1:]).iterdir())


class Stack:
    def __init__(self, site: hosts.Lan, name: str) -> None:
        self.name = name
        (self.host,) = site.hosts
        self.api = self.host.docker.api
        self.root = self.host.home / name
        self.project = self.root / "project"
        self.project.mkdir(parents=True)
        self._site = site
        self._builds: dict[str, int] = {}

    def slot_of(self, labels: dict[str, str]) -> Slot:
        raise NotImplementedError

    def containers(self) -> dict[Slot, Container]:
        """Raises `LookupError` while a slot has two, as when one is being replaced."""
        found = {}
        for entry in self.api.containers(all=True):
            if (slot := self.slot_of(entry["Labels"])) in found:
                raise LookupError(f"{slot} has two containers")
            with contextlib.suppress(docker.errors.NotFound):
                found[slot] = Container(self.api.inspect_container(entry["Id"]))
        return found

    def facts(self, since: float) -> Facts:
        """Raises `OSError` if a container ends meanwhile."""
        containers = self.containers()
        facts: Facts = {(slot, "started"): True for slot, c in containers.items() if c.started_at > since}
        running = {slot: container for slot, container in containers.items() if container.is_up}
        for slot, container in running.items():
            facts[slot, "state"] = container.state["Status"]
            facts[slot, "version"] = container.identity
            facts[slot, "name"] = container.name if container.name in files.CONTAINER_NAMES else ""
            facts[slot, "network"] = sorted(
                str(s) for s, c in running.items() if c.network == container.network
            )
            if container.identity:
                facts |= {(slot, target): container.marks(target) for target in container.mounts}
            bound = [
                each for port in container.details["NetworkSettings"]["Ports"].values() for each in port or ()
            ]
            for port in {int(each["HostPort"]) for each in bound}:
                facts[slot, f"port {port}"] = "paused" if container.state["Paused"] else self._answer(port)
        return facts

    def out_of_order(self, file: File, since: float, *, is_stopping: bool) -> Facts:
        """Which services were started before any replica of a dependency, or told to stop after one."""
        action = "kill" if is_stopping else "start"
        events = self.api.events(since, time.time(), {"event": action, "type": "container"}, decode=True)
        order = [self.slot_of(event["Actor"]["Attributes"]).service for event in events]
        last = {service: position for position, service in enumerate(order)}
        return {
            (name, "stopped after" if is_stopping else "started before"): other
            for name, service in file.services.items()
            for other in service.depends_on
            if name in last and other in last and (last[name] > order.index(other)) == is_stopping
        }

    def mark(self, step: int) -> None:
        """Leaves a file in all that each container can write to."""
        for slot, container in self.containers().items():
            for target, mount in container.mounts.items():
                if container.is_up and mount["RW"]:
                    (container.root / target[1:] / f"step{step}-{slot.service}.{slot.replica}").touch()

    def build(self, file: File) -> None:
        for image, number in file.builds.items() - self._builds.items():
            volume = f"VOLUME {files.IMAGE_TARGET}" if image == files.VOLUME_IMAGE else ""
            text = f"FROM {hosts.IMAGE}\nENV BUILD={number}\n{volume}"
            self.host.docker.images.build(fileobj=io.BytesIO(text.encode()), tag=image, rm=True)
        self._builds = file.builds

    def check_out(self, source: str, number: int, *, keeps_files: bool = False) -> None:
        folder = self.project / source
        for old in () if keeps_files else folder.glob("*"):
            old.unlink()
        if number:
            folder.mkdir(exist_ok=True)
            (folder / f"checkout{number}").touch()

    def disturb(self, step: Reboot | Docker | Prune) -> None:
        match step:
            case Reboot():
                self.host.stop_engine()
                self.host.start_engine()
            case Prune(kinds):
                for kind in kinds:
                    getattr(self.api, f"prune_{kind}")()
            case Docker(command, service):
                found = {slot: c for slot, c in self.containers().items() if slot.service == service}
                with contextlib.suppress(docker.errors.APIError):  # Such as for one that is not paused.
                    if found:
                        self._command(command, found[max(found)])

    def _command(self, command: str, container: Container) -> None:
        def has_ended() -> bool:
            return self.api.inspect_container(container.id)["State"]["Pid"] != container.state["Pid"]

        if command == "rm":
            self.api.remove_container(container.id, force=True)
        elif command == "rename":
            self.api.rename(container.id, f"renamed-{container.id[:12]}")
        elif command != "crash":
            getattr(self.api, command.removeprefix("docker "))(container.id)
        elif container.is_up:
            os.kill(container.state["Pid"], signal.SIGUSR1)
            eventually(has_ended, "the crash", POLL_S)

    def _answer(self, port: int) -> str:
        try:
            with self._site.entered(), socket.create_connection((self.host.ip, port), 10) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                return connection.makefile().read().rpartition("\n")[2]
        except OSError as error:
            return type(error).__name__
