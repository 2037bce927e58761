"""Finds the controllers, and calls whichever of them answers."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from fogorch.client.connection import Connection
from fogorch.errors import BusyError, FogorchError, NotFoundError, StoreError, UnreachableError
from fogorch.records.members import ControllerRecord
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import Query
from fogorch.security.identity import ANY_CONTROLLER, ANY_NODE, server_name
from fogorch.security.signing import Signed, Trust
from fogorch.spec.addresses import Address

VARIABLE = "FOGORCH_CONTROLLER"
_TIMEOUT_S = 120.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3.0


class Controllers:
    """Nodes say where they are, unless `VARIABLE` lists their addresses."""

    def __init__(self, connection: Connection, trust: Trust) -> None:
        self.connection = connection
        self.trust = trust
        self._named = os.environ.get(VARIABLE, "").replace(",", " ").split()
        self._known: list[tuple[str, str]] = []
        self._zone_aggregators: dict[str, str] = {}

    def call(
        self,
        call: Call[Q, R],
        argument: Q,
        *,
        timeout_s: float = _TIMEOUT_S,
        patience_s: float = 0,
        on_trouble: Callable[[str], None] = lambda _: None,
    ) -> R:
        """Tries each once, and then goes on trying for `patience_s`. `on_trouble` is told of that once."""
        give_up_at, pause_s = None, _FIRST_PAUSE_S
        while True:
            try:
                return self.call_known(call, argument, timeout_s, self._known or self._find())
            except (UnreachableError, BusyError) as error:
                if give_up_at is None:
                    give_up_at = self.connection.now() + patience_s
                    on_trouble(str(error))
                if self.connection.now() >= give_up_at:
                    self._known = []
                    raise
            self.connection.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            with suppress(FogorchError):  # One may have moved.
                self._find()

    def call_known(
        self, call: Call[Q, R], argument: Q, timeout_s: float, places: list[tuple[str, str]] | None = None
    ) -> R:
        """It asks no node, so any thread may do this."""
        causes = []
        for place in places or self._known:
            try:
                reply = self.connection.call_at(*place, call, argument, timeout_s)
            except (UnreachableError, StoreError, BusyError) as error:
                causes.append(str(error))
            else:
                self._known = sorted(self._known, key=lambda other: other != place)
                return reply
        raise UnreachableError(f"no controller could answer: {'; '.join(causes)}")

    def call_zone_aggregator(
        self, zone: str, call: Call[Q, R], argument: Q, timeout_s: float = _TIMEOUT_S
    ) -> R:
        if zone not in self._zone_aggregators:
            self._zone_aggregators[zone] = self.connection.call(
                calls.FIND_ENDPOINTS, Query(zone=zone)
            ).zone_aggregator
        try:
            return self.connection.call_at(self._zone_aggregators[zone], ANY_NODE, call, argument, timeout_s)
        except BusyError:
            self.connection.sleep(1)
            return self.connection.call_at(self._zone_aggregators[zone], ANY_NODE, call, argument, timeout_s)
        except UnreachableError:
            del self._zone_aggregators[zone]
            raise

    def _find(self) -> list[tuple[str, str]]:
        found = [(str(Address.parse(address)), ANY_CONTROLLER) for address in self._named]
        found = found or self._places(self.connection.call(calls.FIND_ENDPOINTS, Query()).controllers)
        if not found:
            raise NotFoundError(
                "the cluster has no controller; `fogorch controller --help` says how to add one"
            )
        self._known = found
        return found

    def _places(self, records: Iterable[Signed]) -> list[tuple[str, str]]:
        entries = [self.trust.verify(ControllerRecord, signed) for signed in records]
        for entry in entries:
            entry.record.check_author(entry.author, self.trust)
        return [(entry.record.address, server_name(entry.record.name)) for entry in entries]
