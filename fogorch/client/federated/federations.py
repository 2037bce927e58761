"""Federations, for their owners and their participants."""

import json
import math
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from fogorch.client.controllers import Controllers
from fogorch.client.federated.aggregator import AggregatorRunner, check_code
from fogorch.client.federated.participant import ParticipantRunner
from fogorch.client.federated.registry import Registry
from fogorch.client.federated.roles import Participant
from fogorch.client.federated.runner import plain
from fogorch.client.federated.stacks import FleetParticipants
from fogorch.client.record_client import Receipt
from fogorch.errors import InputError, ProtocolError, UnreachableError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import Definition, Federation, RoundReport, Status
from fogorch.learning.federated.messages import (
    AGGREGATOR,
    LONGEST_WAIT_S,
    Annotation,
    Cursor,
    FederationRef,
    Mail,
    StartRequest,
)
from fogorch.spec.names import check_name, suggestion

Tell = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Message:
    """For the owner, `sender` is a member's name. For others it is "aggregator" or "previous"."""

    sender: str
    round: int
    body: dict[str, Any]
    arrays: Arrays


class Federations:
    """A `seat` tells apart the participants that share one user, which the owner must name among `fleets`."""

    def __init__(
        self, controllers: Controllers, registry: Registry, deploy: Callable[[Path], Receipt]
    ) -> None:
        self._controllers = controllers
        self._call = controllers.call
        self._registry = registry
        self._deploy = deploy

    def create(self, name: str, **terms: Any) -> Federation:
        """`terms` are the fields of `Definition`."""
        return self._call(calls.CREATE, Definition(name, **_known(terms)))

    def update(self, name: str, **terms: Any) -> Federation:
        """Changes those fields of its `Definition`, from the next round on."""
        return self._call(calls.UPDATE, replace(self.show(name).definition, **_known(terms)))

    def list(self) -> tuple[Federation, ...]:
        """The open federations, and those that the user owns, has joined or is invited to."""
        return self._call(calls.LIST_FEDERATIONS, FederationRef()).federations

    def show(self, name: str) -> Federation:
        ref = FederationRef(check_name("federation", name))
        return self._call(calls.LIST_FEDERATIONS, ref).federations[0]

    def join(self, name: str, *, zone: str = "", seat: str = "") -> Federation:
        """With a `zone`, models come through its gateway, and in a hierarchy updates leave through it."""
        return self._call(calls.JOIN, FederationRef(name, seat, zone))

    def leave(self, name: str, *, seat: str = "") -> None:
        self._call(calls.LEAVE, FederationRef(name, seat))

    def expel(self, name: str, member: str) -> Federation:
        """Puts a member out for good. What it has sent in the round that is under way is dropped."""
        return self._call(calls.EXPEL, FederationRef(name, member))

    def start(self, name: str, weights: Arrays | None = None, *, version: str | int = "") -> Federation:
        """From `weights`, or a `version` of its model, or where it left off, or the version in use.

        With none of these, its members are asked for `weights()`.
        """
        if weights is not None:
            version = self._registry.push(self.show(name).definition.model, weights, interim=True).number
        return self._call(calls.START, StartRequest(name, str(version)))

    def cancel(self, name: str) -> Federation:
        """Its results stay, and it can be started again."""
        return self._call(calls.CANCEL, FederationRef(name))

    def delete(self, name: str) -> None:
        """Deletes it with its lineage and its messages. Its model stays in the registry."""
        self._call(calls.DELETE, FederationRef(name))

    def watch(self, name: str, *, on_notice: Tell = lambda _: None) -> Iterator[RoundReport]:
        """All rounds, each once it has been validated, until it is over. `on_notice` hears why it waits."""
        after, told, patience_s = 0, None, 0.0
        while True:
            cursor = Cursor(name, after, LONGEST_WAIT_S if patience_s else 1e-3)
            found = self._call(calls.READ_LINEAGE, cursor, patience_s=patience_s, on_trouble=on_notice)
            yield from found.rounds
            notices = found.federation.notices
            for notice in notices[-1:] if told is None else (each for each in notices if each not in told):
                if told is not None or not found.federation.is_over:
                    on_notice(notice.text)
            if told is None and not (notices or found.federation.is_over):
                on_notice(_waiting_for(found.federation))
            after, told, patience_s = found.rounds[-1].number if found.rounds else after, notices, math.inf
            if found.federation.is_over and after >= found.federation.round:
                return

    def lineage(self, name: str) -> tuple[RoundReport, ...]:
        """All rounds so far. The owner sees every update in them, and a participant only its own."""
        rounds: tuple[RoundReport, ...] = ()
        while page := self._call(calls.READ_LINEAGE, Cursor(name, rounds[-1].number if rounds else 0)).rounds:
            rounds += page
        return rounds

    def note(self, name: str, text: str) -> Federation:
        """Stores a notice, which all members can read."""
        return self._call(calls.ANNOTATE, Annotation(name, text))

    def credit(
        self, name: str, member: str, *, score: float | None = None, reward: float | None = None
    ) -> Federation:
        """Sets a member's totals by the owner's own reckoning. Later rounds add to them."""
        return self._call(calls.ANNOTATE, Annotation(name, "", member, score, reward))

    def send(
        self,
        name: str,
        body: Mapping[str, Any] | None = None,
        arrays: Arrays | None = None,
        *,
        to: str = "",
        seat: str = "",
    ) -> None:
        """The owner writes `to` one member or all. Others write to the owner, or to "next" in the ring."""
        data = models.to_file(arrays) if arrays else b""
        if arrays and not models.is_finite(arrays):
            raise InputError("the arrays have numbers that are not finite")
        self._call(calls.POST, Mail(name, secrets.randbits(63), to, plain(body or {}), data, seat))

    def receive(self, name: str, *, timeout_s: float = 0, seat: str = "") -> Message | None:
        """The oldest message that waits, or the first to come in that time.

        Each is received once, or twice if the connection breaks just then.
        """
        now = self._controllers.connection.now
        give_up_at = now() + timeout_s
        while True:
            cursor = Cursor(name, 0, min(max(0, give_up_at - now()), LONGEST_WAIT_S), seat)
            for message in self._call(calls.READ_MAIL, cursor, patience_s=give_up_at - now()).messages:
                with suppress(UnreachableError):  # The controller may have dropped it all the same.
                    self._call(calls.READ_MAIL, Cursor(name, message.number, seat=seat))
                try:
                    arrays = models.from_file(message.arrays) if message.arrays else {}
                except ProtocolError as error:
                    raise ProtocolError(
                        f"a message from {message.sender} had {error}, and is dropped"
                    ) from None
                return Message(message.sender, message.round, message.body, arrays)
            if now() >= give_up_at:
                return None

    def participate(
        self,
        name: str,
        participant: Participant,
        *,
        zone: str = "",
        seat: str = "",
        train_below: float | None = None,
        patience_s: float = math.inf,
        on_notice: Tell = lambda _: None,
    ) -> Federation:
        """Joins, and trains whenever it is asked to, until the federation is over.

        With `train_below`, it sits a round out unless that percentage of the machine's cores, or less, is
        busy. It waits for `patience_s` whenever no controller answers.
        """
        if not callable(getattr(participant, "fit", None)):
            raise InputError(
                f"a participant needs a method `fit`, and a {type(participant).__name__} has none"
            )
        self._call(calls.JOIN, FederationRef(name, seat, zone), patience_s=patience_s, on_trouble=on_notice)
        runner = ParticipantRunner(self._controllers, name, seat, participant, patience_s, on_notice)
        runner.train_below = train_below
        runner.run()
        return self.show(name)

    def aggregate(
        self, name: str, aggregator: object, *, patience_s: float = math.inf, on_notice: Tell = lambda _: None
    ) -> Federation:
        """Does the owner's part until the federation is over.

        `docs/guides/federations.md` has the methods to give it.
        """
        check_code(self.show(name).definition, aggregator)
        AggregatorRunner(self._controllers, name, AGGREGATOR, aggregator, patience_s, on_notice).run()
        return self.show(name)

    def deploy(self, name: str, participants: FleetParticipants, *, stack: str = "") -> Receipt:
        """Runs participants on the fleet, as a stack. Each has a seat with the name of its node."""
        found, user = self.show(name), participants.user
        content = participants.compose(name, stack or f"{found.owner}-{name}".lower().replace(".", "-")[:63])
        if user not in found.definition.fleets:
            self.update(name, fleets=(*found.definition.fleets, user))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "participants.yaml")).write_text(
                json.dumps(content, indent=1).replace("$", "$$")
            )
            return self._deploy(path)


def _waiting_for(federation: Federation) -> str:
    if federation.status is Status.CREATED:
        return f"it waits for `fogorch federation start {federation.name}`"
    quorum = federation.definition.quorum
    return f"{federation.participants} have joined; a round needs {quorum} of them to be running"


def _known(terms: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields(Definition)]
    for key in sorted(terms.keys() - names):
        raise InputError(f"a federation has no term {key[:40]!r}{suggestion(key, names)}")
    return terms
