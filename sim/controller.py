"""A real controller on a simulated network."""

from collections.abc import Callable
from typing import Any

from controller.context import Context
from controller.database import Database
from controller.estimator.rounds import Policy
from controller.service import Controller
from fogorch.learning.arrays import Arrays
from fogorch.records.members import ControllerRecord
from fogorch.security.identity import Credentials
from sim.hardware import SimClock
from sim.network import Network, SimTransport


class SimController:
    def __init__(
        self, credentials: Credentials, network: Network, database: Database, first: Arrays, policy: Policy
    ) -> None:
        self.record = ControllerRecord(credentials.identity.name, f"{credentials.identity.name}:7500", 1)
        self.clock = SimClock(network.loop)
        self.database = database
        self._transport = SimTransport(network, credentials.identity, self.record.address, self.clock)
        self._context = Context(credentials, database, self.clock.wall, _at_once, _at_once)
        self._controller = Controller(self._context, first, policy)

    async def start(self) -> None:
        await self._transport.serve(self._context.router)

    def kill(self) -> None:
        self._transport.router = None
        self._controller.close()


async def _at_once(work: Callable[[], Any]) -> Any:
    return work()
