"""What users have asked for: each version of each stack, and each move."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from fogorch.client import ComposeFile
from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.bindings import Binding
from fogorch.records.requests import ChangeKind, Request, request_key
from fogorch.security.signing import Signed
from fogorch.spec.stack import MountKind, OnLoss, Stack
from node_agent.store.records import RECORDS
from sim.checks.containers import Build
from sim.checks.violations import Report, ViolationError
from sim.client import Command
from sim.machine import Machine
from sim.world import World


@dataclass(eq=False)
class Version:
    """`deletions` are the `rm --volumes` that it builds on, itself included."""

    request: Request
    digest: int
    parent: Version | None
    sent_at: float
    command: Command | None
    deletions: frozenset[Version] = frozenset()
    is_stored: bool = False
    """Whether a disk has ever held it, or a version that builds on it."""

    @property
    def stack(self) -> Stack:
        return self.request.stack

    @property
    def rank(self) -> tuple[int, bool, int]:
        """The highest wins, as the manual says."""
        return self.request.counter, self.request.deleted, self.digest

    @cached_property
    def builds(self) -> set[Build]:
        return {Build.of(self.stack.name, service) for service in self.stack.services.values()}

    @property
    def lineage(self) -> Iterator[Version]:
        """Yields this version, and then each that it builds on, back to the first."""
        version: Version | None = self
        while version:
            yield version
            version = version.parent

    def __str__(self) -> str:
        return f"version {self.request.counter} of {self.stack.name}"


@dataclass(eq=False)
class Move:
    """Of two moves of one replica's data, the one with the higher `number` was made knowing the other."""

    version: Version
    group: str
    replica: int
    node: str
    number: int
    sent_at: float
    command: Command

    def has(self, flag: str) -> bool:
        return bool(self.command.arguments.get(flag))


class Users:
    """It also checks that what the client sends is what its user asked for."""

    def __init__(self, world: World, report: Report) -> None:
        self.versions: dict[str, dict[int, Version]] = defaultdict(dict)
        """By stack and digest."""
        self.moves: dict[str, list[Move]] = defaultdict(list)
        self.on_version: list[Callable[[Version], None]] = []
        self._world = world
        self.lost_at = math.inf
        """When the fleet lost its disks, and was restored from a backup."""
        self._report = report
        world.observers.on_submit.append(self._note_submit)

    def note_disaster(self) -> None:
        self.lost_at = self._world.now

    def stored_on(self, machine: Machine, stack: str) -> Version | None:
        signed = machine.store.table(RECORDS).get(request_key(stack))
        try:
            return self.version_of(signed) if signed else None
        except (DeniedError, ProtocolError):  # The disk is damaged.
            return None

    def version_of(self, signed: Signed, command: Command | None = None) -> Version:
        """One that a user signed without a command, as in a backup, is taken at its word."""
        entry = self._world.trust.verify(Request, signed)
        request, known = entry.record, self.versions[entry.record.stack.name]
        if entry.digest not in known:
            parent = known.get(request.parent)
            version = known[entry.digest] = Version(request, entry.digest, parent, self._world.now, command)
            deletes = (
                command.arguments.get("volumes")
                if command
                else ChangeKind.of(request.note) is ChangeKind.PURGE
            )
            version.deletions = (parent.deletions if parent else frozenset()) | (
                {version} if deletes else set()
            )
            for listener in self.on_version:
                listener(version)
        return known[entry.digest]

    def _note_submit(self, command: Command, records: tuple[Signed, ...]) -> None:
        version = self.version_of(next(r for r in records if r.is_a(Request)), command)
        arguments = command.arguments
        if command.name == "move" and (group := version.stack.group_of(arguments["service"])):
            steps = (self._world.trust.verify(Binding, r).record for r in records if r.is_a(Binding))
            node, number = next(((step.node, step.moves) for step in steps), ("", 0))
            where = (group.name, arguments.get("replica") or 0, arguments.get("to") or node)
            self.moves[version.stack.name].append(Move(version, *where, number, self._world.now, command))
        before = (each for each in self.versions[version.stack.name].values() if each.sent_at < self.lost_at)
        if self.lost_at <= self._world.now and any(each.rank >= version.rank for each in before):
            self._report(ViolationError(f"{version} loses to one from before the restore"))
        if not self._is_as_asked(command, version):
            self._report(ViolationError(f"{version} is not what its user's {command.name} asked for"))

    def _is_as_asked(self, command: Command, version: Version) -> bool:
        sent = version.stack
        if command.name == "deploy" and isinstance(source := command.arguments["source"], ComposeFile):
            return (_replicas(sent), _images(sent)) == (_replicas(source.stack), _images(source.stack))
        if command.name in ("scale", "restart", "move"):
            basis = version.parent if version.parent and version.command is command else version
            asked = _replicas(basis.stack) | self._scaled(basis, command.arguments.get("replicas", {}))
            # A rollback may have added a service, or dropped one.
            return all(asked.get(name, count) == count for name, count in _replicas(sent).items())
        return command.name != "remove" or not sent.groups

    def _scaled(self, basis: Version, wish: Mapping[str, int]) -> dict[str, int]:
        """Services that share a group are scaled together, but a database must be named to get new data."""
        replicas = {}
        for group in basis.stack.groups:
            most = max(spec.replicas for each in basis.lineage if (spec := each.stack.group(group.name)))
            for count in {wish[service.name] for service in group.services if service.name in wish}:
                is_cloning = group.on_loss is OnLoss.WAIT and count > max(1, most)
                for service in group.services:
                    has_data = any(m.kind is MountKind.VOLUME and not m.read_only for m in service.mounts)
                    if service.name in wish or not (is_cloning and has_data):
                        replicas[service.name] = count
        return replicas


def _replicas(stack: Stack) -> dict[str, int]:
    return {service.name: group.replicas for group in stack.groups for service in group.services}


def _images(stack: Stack) -> dict[str, str]:
    return {name: service.image for name, service in stack.services.items()}
