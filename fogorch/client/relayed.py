"""Asks any zone through any node, without letting that node read the answer or ask in the user's name."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from fogorch.client.connection import Connection
from fogorch.codec import wire
from fogorch.errors import DeniedError, FogorchError, NotFoundError, ProtocolError
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.envelopes import Outcome, UserAnswer, UserCall, purpose_of
from fogorch.rpc.messages import Query, StackRecords
from fogorch.rpc.relaying import is_private, merge
from fogorch.security.handshake import Handshake
from fogorch.security.identity import Credentials, Role
from fogorch.security.signing import Signed


class RelayedConnection:
    """A `Connection` that signs private calls, and merges the answers of the zones.

    Until the node refuses one, those that name no zone go unsigned. So a single zone pays little.
    """

    def __init__(self, connection: Connection, credentials: Credentials) -> None:
        self._connection = connection
        self._credentials = credentials
        self._trust = connection.trust
        self._needs_relay = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def call(self, call: Call[Q, R], argument: Q) -> R:
        if not is_private(call):
            return self._connection.call(call, argument)
        meant = _zone_named_in(argument)
        if not (meant or self._needs_relay):
            with suppress(DeniedError):
                return self._connection.call(call, argument)
            self._needs_relay = True
        return self._relay(call, argument, meant)

    def _relay(self, call: Call[Q, R], argument: Q, meant: str) -> R:
        question = UserCall(call.name, wire.encode(argument), self._connection.wall())
        signed = self._trust.sign(question, self._credentials)
        found = self._connection.call(calls.RELAY, signed)
        outcomes = dict(self._open(answer, signed) for answer in found.answers)
        if not outcomes or (meant and list(outcomes) != [meant]):
            raise ProtocolError(f"{call.name} was not answered by {f'zone {meant}' if meant else 'any zone'}")
        # The first is from the zone that the user is talking to, whose refusal stands for all.
        (first, outcome), *others = outcomes.items()
        reply, silent = wire.decode(call.reply, outcome.result()), list(found.silent)
        if isinstance(reply, StackRecords) and not reply.request:
            return replace(reply, unreachable=found.silent)
        replies = {first: reply}
        for zone, outcome in others:
            try:
                replies[zone] = wire.decode(call.reply, outcome.result())
            except NotFoundError:
                pass
            except FogorchError:
                silent.append(zone)
        is_whole = isinstance(reply, StackRecords) or (len(replies) == 1 and not silent)
        return reply if is_whole else merge(dict(sorted(replies.items())), sorted(silent))

    def _open(self, answer: UserAnswer, signed: Signed) -> tuple[str, Outcome]:
        """Returns it with the zone that it is from."""
        node = self._trust.holder_of(answer.hello.certificate)
        if node.role is not Role.NODE:
            raise DeniedError(f"the {node.role} {node.name} has answered in the place of a node")
        handshake = Handshake(self._credentials, is_static=True)
        keys = handshake.finish(answer.hello, purpose_of(signed), is_caller=True)
        return node.zone, wire.decode(Outcome, keys.decrypt(answer.data))


def _zone_named_in(argument: object) -> str:
    """A query's zone is only a hint at where its stack's home may be."""
    if isinstance(argument, Request):
        return argument.home
    return "" if isinstance(argument, Query) else getattr(argument, "zone", "")
