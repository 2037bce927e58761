"""The node's end of `logs` and `exec`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from fogorch.codec import wire
from fogorch.errors import DeniedError, EngineError, FogorchError, NotFoundError, ProtocolError
from fogorch.records.revocations import Revocation
from fogorch.rpc.pipes import LocalPipe, Pipe
from fogorch.security.grants import lacking
from fogorch.security.identity import Role, new_key, to_point
from fogorch.security.sessions import Frame, Framer, Greeting, Session
from fogorch.security.signing import Signed, Verified
from node_agent.api.audit import Audit
from node_agent.clock import Wakeup, sleep
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey, Execution, Output
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.task_table.table import TaskTable
from node_agent.tasks.starter import Starter
from node_agent.tasks.trials import Trials

MAX_SESSIONS = 256
_GREETING_S = 60.0
_POLL_S = 0.05


@dataclass(eq=False, repr=False)
class Console:
    _me: str
    _keyring: Keyring
    _routines: Routines
    _records: RecordStore
    _engine: Engine
    _table: TaskTable
    _starter: Starter
    _trials: Trials
    _audit: Audit

    def __post_init__(self) -> None:
        self._sessions: dict[LocalPipe, str] = {}
        """The open sessions, each with the key of its user."""

    async def attach(self, signed: Signed) -> Pipe:
        entry = self._records.vouch(Session, signed)
        session = entry.record
        if not entry.author.may_change(session.stack) or session.node != self._me:
            who = f"the {entry.author.role} {entry.author.name}"
            raise DeniedError(f"{who} may have no session with {_label(session)} on {self._me}")
        if session.command:
            raise ProtocolError("a command must be sent encrypted; upgrade the client")
        if session.executes and entry.author.role is Role.PROVIDER:
            self._check_grants(entry.author.name, session)
        if not session.is_of_failure and _key(session) not in self._engine.survey.containers:
            raise NotFoundError(f"{self._me} has no container for {_label(session)}")
        if len(self._sessions) >= MAX_SESSIONS:
            raise DeniedError(f"{self._me} has {MAX_SESSIONS} sessions open already")
        pipe = LocalPipe()
        self._sessions[pipe.other] = entry.author.key
        self._routines.spawn(self._serve(entry, pipe.other))
        return pipe

    def on_revocation(self, old: object, new: Verified[Revocation]) -> None:
        for pipe, key in self._sessions.items():
            if key == new.record.holder:
                pipe.close()

    def _check_grants(self, owner: str, session: Session) -> None:
        """An administrator may have given the stack more than its provider could."""
        groups = [local.group for local in self._table.of(session.stack)]
        grants = self._records.grants_of(owner)
        if missing := lacking(owner, groups, grants, runtime=self._engine.runtime.kind):
            raise DeniedError(missing)

    async def _serve(self, entry: Verified[Session], pipe: LocalPipe) -> None:
        session, own = entry.record, new_key()
        greeting = self._keyring.sign(Greeting(session.public_key, to_point(own.public_key())))
        try:
            with closing(pipe), suppress(FogorchError, TimeoutError):
                channel = _Channel(pipe, Framer(own, session.public_key, is_user=False))
                async with asyncio.timeout(_GREETING_S):
                    await pipe.send(wire.encode(greeting))
                    first = await channel.receive()
                try:
                    if session.executes and first.command:
                        last = await self._execute(entry, channel, first)
                    else:
                        last = await self._read(session, channel)
                except FogorchError as error:
                    last = Frame(is_last=True, failure=str(error))
                await channel.send(last)
                async with asyncio.timeout(_GREETING_S):  # To hang up first could cut the last frames off.
                    while await pipe.receive():
                        pass
        finally:
            del self._sessions[pipe]

    async def _execute(self, entry: Verified[Session], channel: "_Channel", first: Frame) -> Frame:
        session = replace(entry.record, command=first.command, user=first.user)
        execution = await self._engine.runtime.execute(
            _key(session),
            session.command,
            tty=session.has_terminal,
            stdin=session.has_input,
            user=session.user,
        )
        # The arguments may hold a password.
        what = f"runs {session.command[0][:80]} in {_label(session)}"
        self._audit.record(entry.author.name, "exec", what, session.stack)
        try:
            await channel.relay(execution.output(), _feed(channel, first, execution))
            return Frame(is_last=True, exit_code=await execution.exit_code())
        finally:
            await execution.close()

    async def _read(self, session: Session, channel: "_Channel") -> Frame:
        if session.is_of_failure:
            lines = self._trials.last_lines(_key(session)).splitlines(keepends=True)
            first = max(0, len(lines) - session.tail) if session.tail >= 0 else 0
            await channel.send(Frame(b"".join(lines[first:])))
            return Frame(is_last=True)
        async with aclosing(self._logs(session)) as outputs:
            await channel.relay(outputs, channel.receive())
        return Frame(is_last=True)

    async def _logs(self, session: Session) -> AsyncGenerator[Output, None]:
        """Follows the container through restarts and updates, for as long as the task is here."""
        key, runtime, restarted = _key(session), self._engine.runtime, Wakeup()

        def on_start(started: ContainerKey) -> None:
            if started == key:
                restarted.set()

        while session.follows and key in self._starter.starting:  # That run would be read twice.
            await sleep(_POLL_S)
        self._starter.started.subscribe(on_start)
        try:
            tail = session.tail if session.tail >= 0 else None
            lines = runtime.logs(key, tail=tail, follow=session.follows)
            while True:
                async with aclosing(lines):
                    async for output in lines:
                        yield output
                while not restarted.is_set:
                    if not session.follows or not self._table.find(*key):
                        return
                    await sleep(_POLL_S)
                restarted.clear()
                lines = runtime.logs(key, tail=None, follow=True, since_start=True)
        finally:
            self._starter.started.unsubscribe(on_start)


class _Channel:
    """Carries the encrypted frames of one session."""

    def __init__(self, pipe: LocalPipe, framer: Framer) -> None:
        self._pipe = pipe
        self._framer = framer

    async def send(self, frame: Frame) -> None:
        await self._pipe.send(self._framer.write(frame))

    async def receive(self) -> Frame:
        return self._framer.read(await self._pipe.receive())

    async def relay(self, outputs: AsyncIterator[Output], listening: Coroutine[Any, Any, object]) -> None:
        """Sends all the outputs, unless the user goes first. `listening` may be stuck, and not notice."""

        async def send_all() -> None:
            async for output in outputs:
                await self.send(Frame(output.data, output.is_error))

        tasks = [asyncio.create_task(each) for each in (send_all(), listening, self._pipe.watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in (task for task in tasks if task in done):
            task.result()


async def _feed(channel: _Channel, frame: Frame, execution: Execution) -> None:
    while True:
        with suppress(EngineError):  # The process may have ended, and its last output is still to come.
            if frame.rows:
                await execution.resize(frame.rows, frame.columns)
            if frame.data or frame.is_last:
                await execution.write(frame.data)
        frame = await channel.receive()


def _key(session: Session) -> ContainerKey:
    return ContainerKey(session.stack, session.service, session.replica)


def _label(session: Session) -> str:
    return f"{session.stack[:63]}/{session.service[:63]}/{session.replica}"
