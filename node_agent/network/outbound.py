"""The calling side: it gives containers their names, catches their connections and finds each a replica.

A connection is held, unanswered, until a replica has accepted it. So a client sees no failure while replicas
come and go, and no byte is ever sent to two of them.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

from fogorch.errors import EngineError, FogorchError, NotFoundError
from fogorch.records.requests import Request
from fogorch.rpc.pipes import Dial, Opening, Pipe, splice
from fogorch.security.handshake import Hello
from fogorch.security.signing import Verified
from node_agent.clock import Clock, sleep
from node_agent.network import names
from node_agent.network.encrypted import open_encrypted
from node_agent.network.routes import Routes
from node_agent.network.sockets import Caught, Sockets
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey, Launch
from node_agent.runtime.launches import keys_of
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.task_table.removed_services import RemovedServices
from node_agent.task_table.table import TaskTable
from node_agent.zones.handshakes import Handshakes
from node_agent.zones.streams import StreamRelay

MAX_CONNECTIONS = 4096
_PATIENCE_S = 10.0
_RETRY_S = 0.1
_SURVEY_S = 3.0

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Outbound:
    _keyring: Keyring
    _clock: Clock
    _routines: Routines
    _events: EventLog
    _engine: Engine
    _table: TaskTable
    _sockets: Sockets
    _streams: StreamRelay
    _handshakes: Handshakes
    _routes: Routes
    _removed: RemovedServices

    def __post_init__(self) -> None:
        self._range = names.range_of(self._keyring.trust.cluster, self._keyring.identity.name)
        self._lock = asyncio.Lock()
        self._is_catching = self._is_stale = False
        self._failure = ""
        self._given: dict[ContainerKey, Mapping[str, str]] = {}
        self._pids: dict[ContainerKey, int] = {}
        self._restarted: set[ContainerKey] = set()
        """Containers that were restarted by hand. That makes the engine forget names that came later."""
        self._connections = 0

    async def find_hosts(self, launch: Launch) -> Mapping[str, str]:
        """If connections cannot be caught here, the engine's names for this node's own containers must do."""
        async with self._lock:
            self._pids.pop(launch.key, None)
            hosts = self._hosts(launch.key)
            self._given[launch.key] = hosts if hosts and await self._catch() else {}
            return self._given[launch.key]

    def refresh(self) -> None:
        """Brings running containers' names up to date, and catches connections only while one has names."""
        if not self._is_stale:
            self._is_stale = True
            self._routines.spawn(self._refresh())

    async def connect(self, dial: Dial, *, may_leave_zone: bool, hello: Hello | None = None) -> Pipe:
        """Tries each node and zone once. `hello` is that of a caller for which this node relays."""
        healthy, others = self._routes.nodes(dial)
        places = [(self._keyring.identity.zone, node) for node in (*healthy, *others)]
        places += [(zone, "") for zone in self._routes.zones(dial)] if may_leave_zone else []
        for zone, node in places:
            try:
                if node:
                    pipe = await self._streams.open(Opening(zone, node, dial, hello=hello))
                else:
                    pipe = await open_encrypted(self._streams, self._handshakes, zone, dial)
            except FogorchError as error:
                log.debug("%s: %s", dial, error)
                self._routes.note_failure(zone, node)
            else:
                self._routes.note_success(dial, zone, node)
                return pipe
        raise NotFoundError(f"no replica of {dial.service} takes connections on port {dial.port}")

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if self._table.of(new.record.stack.name):
            self.refresh()

    def on_survey(self) -> None:
        for key in (key for key, hosts in self._given.items() if hosts):
            container = self._engine.survey.containers.get(key)
            if not container:
                if self._pids.pop(key, None):
                    self.refresh()
            elif container.running and self._pids.setdefault(key, container.pid) != container.pid:
                self._pids[key] = container.pid
                self._restarted.add(key)
                self.refresh()

    def _hosts(self, key: ContainerKey) -> Mapping[str, str]:
        stack = self._removed.stack_with(key.stack, key.service)
        has_names = len(stack.groups) > 1 and self._engine.runtime.kind != "process"
        return names.hosts_of(stack, key.service, self._range) if has_names else {}

    async def _refresh(self) -> None:
        async with self._lock:
            self._is_stale = False
            keys = (key for local in self._table for key in keys_of(local.task.slot, local.group))
            leaving = (key for key in self._given if key in self._engine.survey.containers)
            wanted = {key: self._hosts(key) for key in (*keys, *leaving)}
            restarted, self._restarted = self._restarted, set()
            self._pids = {key: pid for key, pid in self._pids.items() if key in wanted}
            self._given = {key: hosts for key, hosts in self._given.items() if key in wanted}
            if any(wanted.values()) and not await self._catch():
                return
            for key, hosts in wanted.items():
                container = self._engine.survey.containers.get(key)
                is_outdated = key in restarted or hosts != self._given.get(key, {})
                if container and container.running and is_outdated:
                    with suppress(EngineError):
                        await self._engine.runtime.set_hosts(key, hosts)
                        self._given[key] = hosts
            if self._is_catching and not any(wanted.values()):
                self._is_catching = False
                await self._sockets.release(self._range)

    async def _catch(self) -> bool:
        if not self._is_catching:
            try:
                await self._sockets.catch(self._range, self._on_caught)
            except EngineError as error:
                if str(error) != self._failure:
                    message = f"containers here cannot reach other nodes by name: {error}"
                    self._events.record("names-failed", message)
                self._failure = str(error)
            else:
                self._is_catching = True
        return self._is_catching

    def _on_caught(self, caught: Caught) -> None:
        if self._connections >= MAX_CONNECTIONS:
            caught.pipe.close()
        else:
            self._connections += 1
            self._routines.spawn(self._carry(caught))

    async def _carry(self, caught: Caught) -> None:
        clock, since = self._clock, self._clock.now()
        try:
            with closing(caught.pipe):
                # A container may be quicker than the survey that shows it.
                while not (dial := self._identify(caught)) and clock.now() - since < _SURVEY_S:
                    await sleep(_RETRY_S / 5)
                while dial and clock.now() - since < _PATIENCE_S:
                    with suppress(NotFoundError):
                        return await splice(caught.pipe, await self.connect(dial, may_leave_zone=True))
                    await sleep(max(_RETRY_S, (clock.now() - since) / 10))
        finally:
            self._connections -= 1
        return None

    def _identify(self, caught: Caught) -> Dial | None:
        for key, container in self._engine.survey.containers.items():
            if caught.source in container.addresses and caught.address in self._given.get(key, {}).values():
                addresses = names.addresses_of(self._removed.stack_with(key.stack, key.service), self._range)
                for service, address in addresses.items():
                    if address == caught.address:
                        return Dial(key.stack, key.service, service, caught.port)
        return None
