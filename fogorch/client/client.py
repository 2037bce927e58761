"""The client: everything that the command line can do to a cluster."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import platformdirs

from fogorch.client import drafts, following, models, moves, tainting, waiting
from fogorch.client.author import Author, Basis
from fogorch.client.compose import ComposeFile, read_compose
from fogorch.client.connection import Connection, GrpcConnection
from fogorch.client.models import ModelReport
from fogorch.client.notebook import Notebook
from fogorch.client.receipts import Receipt
from fogorch.core import calls
from fogorch.core.addresses import Address
from fogorch.core.config import Config
from fogorch.core.errors import InputError, NotFoundError, UnreachableError
from fogorch.core.identity import Credentials, Role, check_labels, to_der
from fogorch.core.messages import EventQuery, Nothing, Query, UsageQuery
from fogorch.core.names import check_name
from fogorch.core.reports import Event, EventReport, NodeInfo, Placement, TaskInfo, UsageReport
from fogorch.core.signing import Trust
from fogorch.core.taints import parse_taint
from fogorch.core.tokens import Invitation, Token, invitation_id
from fogorch.core.topology import TopologyReport
from fogorch.learning.calls import ADVISE
from fogorch.learning.reports import AdviceReport, RegistryReport

Source = ComposeFile | str | os.PathLike[str]
OnSilence = Callable[[Sequence[str]], None]

_MAX_TOKEN_S = 10 * 365 * 86400


class Client:
    """Get one with `Client.connect()`. Every failure is a `FogorchError`. Use one client in each thread."""

    def __init__(self, connection: Connection, credentials: Credentials, notebook: Notebook) -> None:
        self._connection = connection
        self._credentials = credentials
        self._trust = Trust(credentials.authority)
        self._author = Author(connection, credentials, notebook)

    @classmethod
    def connect(cls, config: str | os.PathLike[str] | None = None, *, via: str | None = None) -> Self:
        """Reads `config`, or the file that FOGORCH_CONFIG names, or the user's own.

        Calls go through any node that answers or, given `via` as HOST:PORT, through that one alone.
        """
        settings = Config.read(_config_path(config))
        cluster = Trust(settings.credentials.authority).cluster
        notebook = Notebook(platformdirs.user_state_path("fogorch") / f"{cluster}.toml")
        nodes = (str(Address.parse(via)),) if via else settings.nodes
        connection = GrpcConnection(settings.credentials, nodes, notebook, exclusive=bool(via))
        return cls(connection, settings.credentials, notebook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def deploy(self, source: Source, *, zone: str | None = None) -> Receipt:
        """Deploys a Compose file, or replaces what has changed in it. Returns once the request is durable.

        A new stack's home is `zone`, or the one that it is constrained to, or that of the node reached.
        """
        compose = _read(source)
        basis = self._basis(compose, zone)
        receipt = self._author.revise(basis, drafts.redeployed(basis.request, compose.stack))
        return replace(receipt, warnings=compose.warnings + receipt.warnings)

    def preview(self, source: Source, *, zone: str | None = None) -> tuple[Placement, ...]:
        """What `deploy` would do now, from real bids. Nothing is stored or reserved."""
        compose = _read(source)
        draft = replace(drafts.redeployed(self._basis(compose, zone).request, compose.stack), moves=())
        return self._connection.call(calls.PREVIEW, draft).placements

    def scale(self, stack: str, replicas: Mapping[str, int]) -> Receipt:
        """Sets the number of replicas of each named service, and so of its whole group."""
        basis = self._author.look_up_current(stack)
        return self._author.revise(basis, drafts.scaled(basis.request, replicas))

    def remove(self, stack: str) -> Receipt:
        """Volumes stay, and so do their bindings: the stack finds its data again if it is deployed anew."""
        basis = self._author.look_up_known(stack)
        return self._author.revise(basis, drafts.removed(basis.request))

    def move(
        self,
        stack: str,
        service: str,
        *,
        replica: int | None = None,
        to: str | None = None,
        allow_empty: bool = False,
        force: bool = False,
    ) -> Receipt:
        """Moves one replica of the service's group to the node `to`, or to the best other one.

        No data is copied: the new node must hold the volumes already, unless `allow_empty`. With `force`,
        work with data starts there without waiting for its old node to confirm that it has stopped.
        """
        order = moves.Order(service, replica, to or "", allow_empty, force)
        return moves.move(self._connection, self._author, stack, order)

    def wait(
        self,
        receipt: Receipt,
        *,
        timeout_s: float = 300,
        on_progress: Callable[[Sequence[TaskInfo]], None] = lambda _: None,
    ) -> tuple[TaskInfo, ...]:
        """Returns once the change is in full effect. Raises `NotRunningError` if a service fails first."""
        return waiting.wait(self._connection, receipt, timeout_s, on_progress)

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
        return following.follow(self._connection, _name(stack), on_trouble)

    def usage(self, stack: str | None = None, *, over_s: float = 0) -> UsageReport:
        """What each host and container uses now or, given `over_s`, its mean and peak over that time."""
        return self._connection.call(calls.LIST_USAGE, UsageQuery(_name(stack), over_s))

    def topology(self) -> TopologyReport:
        """The graphs that topology sources have sent, and the round trips that one node measures now."""
        return self._connection.call(calls.READ_TOPOLOGY, Nothing())

    def advise(self, stack: str) -> AdviceReport:
        """What each service asked for and uses, and a radar chart that would be truer."""
        return self._connection.call(ADVISE, Query(check_name("stack", stack)))

    def models(self) -> ModelReport:
        """The controller's rounds and versions, and the model that each node uses."""
        return models.report(self._connection, self._trust)

    def pin_model(self, version: int | None = None) -> RegistryReport:
        """Makes every node use that version, or the one in force, and no other. Rounds pause."""
        return models.choose(self._connection, self._trust, version, pinned=True)

    def unpin_model(self) -> RegistryReport:
        return models.choose(self._connection, self._trust, None, pinned=False)

    def roll_back_model(self, version: int | None = None) -> RegistryReport:
        """Learning goes on from that version, or from the one that the version in force was trained from."""
        return models.choose(self._connection, self._trust, version, pinned=False, back=True)

    def taint(self, node: str, taint: str) -> None:
        """Keeps new work off the node unless it tolerates `taint`: `NAME`, or the milder `NAME:avoid`."""
        tainting.order(self._connection, self._author, node, parse_taint(taint), lifted=False)

    def untaint(self, node: str, taint: str) -> None:
        tainting.order(self._connection, self._author, node, parse_taint(taint), lifted=True)

    def why(self, stack: str, service: str | None = None) -> tuple[Placement, ...]:
        """The bids that placed each slot or, for one that waits, each node's answer now."""
        placements = self._connection.call(calls.EXPLAIN, Query(check_name("stack", stack))).placements
        group = service and drafts.group_of(self._author.look_up(stack).request.stack, service)
        return tuple(placement for placement in placements if not group or placement.group == group.name)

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
        if not 0 < valid_s <= _MAX_TOKEN_S:
            raise InputError("a token must be valid for some time, and for ten years at most")
        check_labels(labels or {})
        secret = secrets.token_bytes(16)
        invitation = Invitation(
            invitation_id(secret),
            time.time() + valid_s,
            check_name("zone", zone) if zone else "",
            labels or {},
            role=Role.CONTROLLER if controller else Role.SDN if sdn else Role.NODE,
        )
        doors = tuple(str(Address.parse(node.address).door) for node in self.nodes() if node.signer)
        if not doors:
            raise UnreachableError("no zone with a signer answers")
        self._author.submit([self._author.sign(invitation)])
        return Token(doors, to_der(self._credentials.authority), secret).to_text()

    def withdraw_token(self, token: str) -> None:
        """Nodes that have joined with it stay."""
        parsed = Token.from_text(token)
        if parsed.authority != to_der(self._credentials.authority):
            raise InputError("that token belongs to another cluster")
        self._author.submit([self._author.sign(Invitation(invitation_id(parsed.secret), withdrawn=True))])

    def _basis(self, compose: ComposeFile, zone: str | None) -> Basis:
        stack = compose.stack.name
        if not zone:
            with suppress(NotFoundError):  # The zone may join later.
                return self._author.look_up(stack, drafts.only_zone(compose.stack))
        basis = self._author.look_up(stack, check_name("zone", zone) if zone else "")
        if zone and zone != basis.request.home:
            raise InputError(
                f"the home of {stack} is zone {basis.request.home} for life; move it by constraints"
            )
        return basis


def _config_path(given: str | os.PathLike[str] | None) -> Path:
    if named := given or os.environ.get("FOGORCH_CONFIG"):
        return Path(named)
    own = platformdirs.user_config_path("fogorch") / "config.toml"
    if not own.exists():
        raise InputError(
            "no credentials: set FOGORCH_CONFIG to the admin.toml that `fogorch agent --init` wrote, "
            f"or move it to {own}"
        )
    return own


def _read(source: Source) -> ComposeFile:
    return source if isinstance(source, ComposeFile) else read_compose(source)


def _name(stack: str | None) -> str:
    return check_name("stack", stack) if stack else ""
