"""The client: everything that the command line can do to a cluster."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fogorch.client import (
    accounts,
    backup,
    credentials,
    estimator,
    events,
    history,
    logs,
    nodes,
    request_edits,
    revocation,
    stack_change,
    status,
    tokens,
    waiting,
    zone_settings,
)
from fogorch.client.accounts import User
from fogorch.client.authority import RotationReport, Rotator
from fogorch.client.backup import BackupReport
from fogorch.client.connection import Connection
from fogorch.client.controllers import Controllers
from fogorch.client.deploy import Deployment, Preview
from fogorch.client.estimator import EstimatorReport
from fogorch.client.history import Version
from fogorch.client.local_state import LocalState
from fogorch.client.logs import LogLine
from fogorch.client.moves import SlotMove
from fogorch.client.rebalance import Rebalancing
from fogorch.client.record_client import Receipt, RecordClient
from fogorch.client.relayed import RelayedConnection
from fogorch.client.sessions import Process
from fogorch.client.stack_change import StackChange
from fogorch.client.status import StackStatus
from fogorch.errors import DeniedError, FogorchError, InputError, NotRunningError
from fogorch.learning.calls import ADVISE
from fogorch.learning.reports import AdviceReport, ReleaseReport
from fogorch.records.rollouts import FailedCopy
from fogorch.records.taints import CORDON, Effect, Taint, parse_taint
from fogorch.records.tasks import State
from fogorch.records.topology import TopologyReport
from fogorch.records.users import Quota
from fogorch.rpc import calls
from fogorch.rpc.messages import EventQuery, Nothing, Query, UsageQuery
from fogorch.rpc.reports import (
    AuditReport,
    Event,
    EventReport,
    MoveInfo,
    MoveReport,
    NodeInfo,
    Placement,
    TaskInfo,
    UsageReport,
)
from fogorch.security.grants import Grant, parse_grants
from fogorch.security.identity import Credentials, Role
from fogorch.security.sessions import Session
from fogorch.spec.names import check_name, several

if TYPE_CHECKING:
    from fogorch.client.deploy import Source
    from fogorch.client.federated.federations import Federations
    from fogorch.client.federated.registry import Registry

OnSilence = Callable[[Sequence[str]], None]

_LINES_SHOWN = 10


class Client:
    """Get one with `Client.connect()`. Every failure is a `FogorchError`. Use one client in each thread."""

    def __init__(self, connection: Connection, credentials: Credentials, local_state: LocalState) -> None:
        connection = self._connection = RelayedConnection(connection, credentials)
        self._credentials = credentials
        self._records = RecordClient(connection, credentials, local_state)
        self._controllers = Controllers(connection, self._records.trust)

    @classmethod
    def connect(cls, config: str | os.PathLike[str] | None = None, *, via: str | None = None) -> Self:
        """Reads `config`, or the file that FOGORCH_CONFIG names, or the user's own.

        Calls go through any node that answers or, given `via` as HOST:PORT, through that one alone.
        """
        return cls(*credentials.connect(config, via))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @property
    def cluster(self) -> str:
        """The cluster's id, which never changes."""
        return self._records.trust.cluster

    @cached_property
    def registry(self) -> Registry:
        """Users' own models."""
        from fogorch.client.federated.registry import Registry

        return Registry(self._controllers)

    @cached_property
    def federations(self) -> Federations:
        from fogorch.client.federated.federations import Federations

        return Federations(self._controllers, self.registry, self.deploy)

    def deploy(
        self,
        source: Source,
        *,
        zone: str | None = None,
        pin: bool = True,
        with_registry_auth: bool = False,
        voters: Sequence[str] = (),
        allow_empty: bool = False,
        now: bool = False,
        on_progress: Callable[[int, int], None] = lambda done_bytes, total_bytes: None,
    ) -> Receipt:
        """Deploys a Compose file, or updates what has changed in it. Returns once the request is durable.

        A new stack's home is `zone`, or the one that it is constrained to, or that of the node reached. With
        `pin`, each image is fixed to the digest that its registry has now. `with_registry_auth` sends what
        `docker login` has stored along. `voters` are the nodes that grant the leases of fenced services.
        With `allow_empty`, a service may start on empty storage while the data that it had is left behind.
        With `now`, the update waits neither for its window nor for holds.
        `on_progress` is told how many bytes of the files to upload have arrived, and how many there are.
        """
        deployment = Deployment(self._records, source, zone, pin, with_registry_auth, voters, allow_empty)
        return deployment.submit(on_progress, now=now)

    def preview(
        self,
        source: Source,
        *,
        zone: str | None = None,
        pin: bool = True,
        with_registry_auth: bool = False,
        voters: Sequence[str] = (),
        allow_empty: bool = False,
    ) -> Preview:
        """What `deploy` would change now, and where things would go, from real bids. Nothing is stored."""
        return Deployment(self._records, source, zone, pin, with_registry_auth, voters, allow_empty).preview()

    def scale(self, stack: str, replicas: Mapping[str, int]) -> Receipt:
        """Sets the number of replicas of each named service, and so of its whole group.

        It is refused if that would start a further, empty copy of a service with data that is not named.
        """
        return stack_change.scale(self._records, stack, replicas)

    def restart(self, stack: str, services: Sequence[str] = (), *, now: bool = False) -> Receipt:
        """Makes the services' containers anew, at the pace of an update. A job runs again.

        By default that is all services but the jobs. `now` is as for `deploy`.
        """
        state, services = self._records.look_up_current(stack), several(services)
        draft = request_edits.restarted(state.request, services)
        restarted = [group.name for group in draft.stack.groups if group not in state.request.stack.groups]
        command = " ".join(["restart", *services])
        return self._records.revise(state, draft, command, urgent=restarted if now else ())

    def history(self, stack: str) -> tuple[Version, ...]:
        """The last few versions, oldest first."""
        return history.versions(self._records, self._records.look_up_known(stack))

    def roll_back(
        self, stack: str, version: int | None = None, *, use_existing: bool = False, now: bool = False
    ) -> Receipt:
        """Deploys a past version again, with its digests, files and secrets.

        By default, the last that differs. One that had other volumes or paths takes `use_existing`.
        """
        return stack_change.roll_back(self._records, stack, version, use_existing=use_existing, now=now)

    def remove(self, stack: str, *, volumes: bool = False) -> Receipt:
        """Removes a stack. It finds its data again if it is deployed anew, unless `volumes` deletes that."""
        return StackChange(self._records, self._records.look_up_known(stack), {}).remove(volumes=volumes)

    def logs(
        self,
        stack: str,
        services: Sequence[str] = (),
        *,
        replica: int | None = None,
        tail: int | None = None,
        follow: bool = False,
        failed: bool = False,
        on_trouble: Callable[[str], None] = lambda _: None,
    ) -> Iterator[LogLine]:
        """The last `tail` lines of each container, or all. With `follow` it goes on without end.

        With `failed`, these are the last lines of the containers in which the newest version has failed.
        """
        if failed:
            failures = self.status(stack).failures
            chosen = [
                f
                for f in failures
                if f.service in (several(services) or [f.service]) and replica in (None, f.replica)
            ]
            if not chosen:
                on_trouble(f"no such container has failed in the newest version of {stack}")
            return self._last_lines(stack, chosen, tail, on_trouble)

        def open_log(task: TaskInfo, tail: int | None) -> Process:
            session = Session(task.node, stack, task.service, task.replica, tail=-1 if tail is None else tail)
            return Process(self._connection, self._credentials, task.zone, replace(session, follows=follow))

        find = partial(self._containers, stack, several(services), replica)
        if follow:
            return logs.follow(find, open_log, tail, on_trouble, self._connection.now)
        return logs.read(find(), open_log, tail, on_trouble)

    def execute(
        self,
        stack: str,
        service: str,
        command: Sequence[str],
        *,
        replica: int | None = None,
        node: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        user: str = "",
    ) -> Process:
        """Runs `command` in the service's first running container. `terminal` is its rows and columns."""
        if not command or isinstance(command, str):
            raise InputError("the command to run must be a list of words")
        tasks = (task for task in self._containers(stack, [service], replica) if node in (None, task.node))
        task = next((t for t in tasks if t.state in (State.RUNNING, State.CHECKING, State.UNHEALTHY)), None)
        if not task:
            raise NotRunningError(
                f"no such container of {service} runs; `fogorch ps {stack}` shows how they stand"
            )
        session = Session(
            task.node, stack, service, task.replica, b"", tuple(command), bool(terminal), stdin, user
        )
        return Process(self._connection, self._credentials, task.zone, session, terminal or (0, 0))

    def move(
        self,
        stack: str,
        service: str,
        *,
        replica: int | None = None,
        to: str | None = None,
        allow_empty: bool = False,
        force: bool = False,
        use_existing: bool = False,
    ) -> Receipt:
        """Moves one replica of the service's group to the node `to`, or to the best other one.

        No data is copied: the new node must hold the volumes already, unless `allow_empty`. With `force`,
        work with data starts there without waiting for its old node to confirm that it has stopped. A node
        that once had the data may have an older copy, which is used only with `use_existing`.
        """
        state = self._records.look_up_current(stack)
        move = SlotMove(self._records, state, service, replica, to or "", allow_empty, force, use_existing)
        return move.submit()

    def rebalance(
        self,
        stack: str | None = None,
        *,
        dry_run: bool = False,
        timeout_s: float = 300,
        on_progress: Callable[[MoveInfo], None] = lambda _: None,
    ) -> MoveReport:
        """Moves work to where it is clearly better off, and returns once it runs there. Data never moves.

        Raises `RebalanceError` if a zone does not answer or a move fails. `dry_run` only lists the moves.
        """
        if dry_run:
            return self._connection.call(calls.PLAN_MOVES, Query(_name(stack)))
        user = self._credentials.identity
        if user.role not in calls.REBALANCE.roles:
            raise DeniedError(f"the {user.role} {user.name} may not move work; --dry-run lists the moves")
        return Rebalancing(self._connection, _name(stack), timeout_s, on_progress).run()

    def wait(
        self,
        receipt: Receipt,
        *,
        timeout_s: float = 300,
        on_progress: Callable[[Sequence[TaskInfo]], None] = lambda _: None,
    ) -> tuple[TaskInfo, ...]:
        """Returns once the change is in full effect, in every zone.

        Raises `NotRunningError` if a service fails first. Its notes have the last lines of a failed update.
        """
        try:
            return waiting.wait(self._connection, receipt, timeout_s, on_progress)
        except waiting.UpdateFailedError as error:
            with suppress(FogorchError):
                for line in self._last_lines(receipt.stack, error.failures[:1], _LINES_SHOWN, lambda _: None):
                    error.add_note(str(line))
            raise

    def status(self, stack: str) -> StackStatus:
        """For each zone that runs the stack: its version, its health, and when it was last seen."""
        report = self._connection.call(calls.LIST_TASKS, Query(check_name("stack", stack)))
        return status.summarize(stack, report, self._connection.wall())

    def tasks(
        self, stack: str | None = None, *, on_silence: OnSilence = lambda _: None
    ) -> tuple[TaskInfo, ...]:
        """`on_silence` is told the zones that did not answer."""
        report = self._connection.call(calls.LIST_TASKS, Query(_name(stack)))
        on_silence(report.unreachable)
        return report.tasks

    def nodes(self, *, on_silence: OnSilence = lambda _: None) -> tuple[NodeInfo, ...]:
        report = self._connection.call(calls.LIST_NODES, Nothing())
        on_silence(report.unreachable)
        return report.nodes

    def events(self, stack: str | None = None) -> EventReport:
        return self._connection.call(calls.LIST_EVENTS, EventQuery(_name(stack)))

    def follow_events(
        self, stack: str | None = None, *, on_trouble: Callable[[str], None] = lambda _: None
    ) -> Iterator[Event]:
        """Past events, and then each new one, without end. `on_trouble` is told when nodes stop answering."""
        return events.follow(self._connection, _name(stack), on_trouble)

    def usage(
        self, stack: str | None = None, *, over_s: float = 0, node: str | None = None, points: int = 0
    ) -> UsageReport:
        """What each host and container uses now or, given `over_s`, its mean and peak over that time.

        For one `node`, each row can have a series of up to `points` points over that time: a week at most.
        """
        return self._connection.call(calls.LIST_USAGE, UsageQuery(_name(stack), over_s, node or "", points))

    def topology(self) -> TopologyReport:
        """The graphs that topology sources have sent, and the round trips that one node measures now."""
        return self._connection.call(calls.READ_TOPOLOGY, Nothing())

    def advise(self, stack: str) -> AdviceReport:
        """What each service asked for and uses, and a radar chart that would be truer."""
        return self._connection.call(ADVISE, Query(check_name("stack", stack)))

    def estimator(self) -> EstimatorReport:
        """The controller's rounds and versions, and the model that each node uses."""
        return estimator.report(self._controllers)

    def pin_estimator(self, version: int | None = None) -> ReleaseReport:
        """Makes every node use that version, or the one in force, and no other. Rounds pause."""
        return estimator.choose(self._controllers, version, pinned=True)

    def unpin_estimator(self) -> ReleaseReport:
        return estimator.choose(self._controllers, None, pinned=False)

    def roll_back_estimator(self, version: int | None = None) -> ReleaseReport:
        """Learning goes on from that version, or from the one that the version in force was trained from."""
        return estimator.choose(self._controllers, version, pinned=False, back=True)

    def taint(self, node: str, taint: str) -> None:
        """Keeps new work off the node unless it tolerates `taint`: `NAME`, or the milder `NAME:avoid`."""
        nodes.set_taint(self._records, node, parse_taint(taint), lifted=False)

    def untaint(self, node: str, taint: str) -> None:
        nodes.set_taint(self._records, node, parse_taint(taint), lifted=True)

    def cordon(self, node: str) -> None:
        """The node takes no new work, whatever that tolerates. What runs there stays."""
        nodes.set_taint(self._records, node, Taint(CORDON, Effect.CLOSED), lifted=False)

    def drain(self, node: str, *, timeout_s: float | None = None) -> tuple[TaskInfo, ...]:
        """Cordons the node and moves its work away. Given `timeout_s`, it waits and returns what stays."""
        nodes.set_taint(self._records, node, Taint(CORDON, Effect.DRAIN), lifted=False)
        return () if timeout_s is None else nodes.await_drained(self._connection, node, timeout_s)

    def uncordon(self, node: str) -> None:
        nodes.set_taint(self._records, node, Taint(CORDON, Effect.CLOSED), lifted=True)

    def why(self, stack: str, service: str | None = None) -> tuple[Placement, ...]:
        """The bids that placed each slot or, for one that waits, each node's answer now."""
        placements = self._connection.call(calls.EXPLAIN, Query(check_name("stack", stack))).placements
        found = tuple(placement for placement in placements if not service or service in placement.services)
        if service and not found:
            self._check_service(stack, service)
        return found

    def token(
        self,
        *,
        valid_s: float = 86400,
        zone: str | None = None,
        labels: Mapping[str, str] | None = None,
        controller: bool = False,
        sdn: bool = False,
    ) -> str:
        """Lets any number of nodes, or else of controllers or topology sources, join for `valid_s`.

        A zone or labels given here are all that nodes get.
        """
        if controller + sdn + bool(zone or labels) > 1:
            raise InputError(
                "a token is for controllers, topology sources or nodes, and only nodes have zones"
            )
        role = Role.CONTROLLER if controller else Role.SDN if sdn else Role.NODE
        return tokens.create(self._records, role, valid_s, zone or "", labels or {})

    def withdraw_token(self, token: str) -> None:
        """No further node can join with the token. Those that have joined stay."""
        tokens.withdraw(self._records, token)

    def label(self, node: str, labels: Mapping[str, str], *, remove: Collection[str] = ()) -> dict[str, str]:
        """Sets and removes labels, and returns all. Work that they now rule out moves away if it can."""
        return nodes.relabel(self._records, node, labels, several(remove))

    def set_zone(self, zone: str, *, bytes_per_s: int) -> None:
        """Limits how fast files and secrets enter and leave the zone, together. 0 lifts the limit."""
        zone_settings.set_rate(self._records, zone, bytes_per_s)

    def promote(self, node: str) -> None:
        """Has the node fetch the authority's key, and so become a signer. That cannot be undone."""
        nodes.promote(self._records, node)

    def remove_node(self, name: str, *, force: bool = False) -> tuple[str, ...]:
        """Revokes a node, a controller or a topology source, and frees its name. Returns warnings.

        It takes `force` for the last signer, and for a live node with work that has not been drained.
        """
        return revocation.remove_node(self._records, name, force=force)

    def users(self) -> tuple[User, ...]:
        return accounts.users(self._records)

    def add_user(
        self,
        name: str,
        role: Role | str,
        config: str | os.PathLike[str],
        *,
        grants: Collection[Grant | str] = (),
        quota: Quota | None = None,
    ) -> User:
        """Writes the new user's key to `config`, a new file that `connect` can read."""
        terms = (parse_grants(several(grants)), quota or Quota())
        return accounts.add(self._records, name, role, Path(config), *terms)

    def change_user(
        self, name: str, *, grants: Collection[Grant | str] | None = None, quota: Quota | None = None
    ) -> User:
        """Replaces a provider's grants, its quota or both. What runs already runs on."""
        wanted = None if grants is None else parse_grants(several(grants))
        return accounts.change(self._records, name, wanted, quota)

    def revoke_user(self, name: str) -> tuple[str, ...]:
        """The user's stacks run on, and their tokens end. Returns warnings."""
        return revocation.revoke_user(self._records, name)

    @staticmethod
    def rekey(config: str | os.PathLike[str] | None = None) -> None:
        """Replaces the key in the user's settings. The old one ends, and what it has signed stays."""
        credentials.change_key(config)

    def audit(self, stack: str | None = None) -> AuditReport:
        """Who changed what, oldest first."""
        return self._connection.call(calls.LIST_AUDIT, Query(_name(stack)))

    def back_up(self, path: str | os.PathLike[str], passphrase: str) -> BackupReport:
        """Saves the authority, the users, and every stack with its files and secrets, but no volumes."""
        return backup.back_up(self._records, Path(path), passphrase)

    def restore(self, path: str | os.PathLike[str], passphrase: str) -> BackupReport:
        """Puts back what the cluster has lost. What it holds that is newer stays, so this can be repeated."""
        return backup.restore(self._records, Path(path), passphrase)

    def rotate_authority(
        self,
        *,
        finish: bool = False,
        dry_run: bool = False,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
    ) -> RotationReport:
        """Gives the authority a new key or, with `finish`, drops the old one.

        It waits up to a minute for the live nodes to renew. `keep` and `drop` decide on the keys that no
        administrator has vouched for, which an error names.
        """
        rotator = Rotator(self._records, keep, drop)
        return rotator.preview() if dry_run else rotator.finish() if finish else rotator.begin()

    def _check_service(self, stack: str, service: str) -> None:
        """Raises an error that suggests the likely name, unless the stack has that service."""
        request_edits.group_of(self._records.look_up(stack).request.stack, service)

    def _last_lines(
        self, stack: str, failures: Sequence[FailedCopy], tail: int | None, on_trouble: Callable[[str], None]
    ) -> Iterator[LogLine]:
        def open_log(task: TaskInfo, tail: int | None) -> Process:
            session = Session(task.node, stack, task.service, task.replica, tail=-1 if tail is None else tail)
            return Process(
                self._connection, self._credentials, task.zone, replace(session, is_of_failure=True)
            )

        tasks = [
            TaskInfo(stack, f.service, f.group, f.replica, State.FAILED, f.node, zone=f.zone)
            for f in failures
        ]
        return logs.read(tasks, open_log, tail, on_trouble) if tasks else iter(())

    def _containers(self, stack: str, services: Sequence[str], replica: int | None) -> list[TaskInfo]:
        tasks = self.tasks(check_name("stack", stack))
        for service in (service for service in services if all(task.service != service for task in tasks)):
            self._check_service(stack, service)
        placed = (task for task in tasks if task.node and task.state is not State.WAITING)
        return [t for t in placed if (t.service in services or not services) and replica in (None, t.replica)]


def _name(stack: str | None) -> str:
    return check_name("stack", stack) if stack else ""
