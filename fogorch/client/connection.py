"""How the client reaches the cluster: an interface that the simulator shares, and the real one over gRPC."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import grpc

from fogorch.client.local_state import LocalState
from fogorch.codec import wire
from fogorch.errors import BusyError, FogorchError, UnreachableError
from fogorch.rpc import calls, channels, joining
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import Nothing
from fogorch.rpc.pipes import Chunk, Opening
from fogorch.security.identity import ANY_NODE, Credentials
from fogorch.security.signing import Trust

_STAGGER_S = 0.25
_PING_TIMEOUT_S = 8.0
_PING_EVERY_S = 1.0
_CALL_TIMEOUT_S = 120.0
_STREAM_PING_S = 20.0
_CATCH_UP_S = 30.0
_ATTEMPTS = 3
_PAUSES_WHEN_BUSY_S = (0.05, 0.2, 1, 2, 4)


class BlockingPipe(Protocol):
    """One thread may send while another receives, and any thread may close it."""

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None: ...


class Connection(Protocol):
    @property
    def trust(self) -> Trust:
        """It follows the authority to a new key, as soon as a node that is called knows of one."""

    def call(self, call: Call[Q, R], argument: Q) -> R:
        """Calls any node that answers. The call may be sent twice, which all of a user's calls allow."""

    def call_at(self, address: str, tls_name: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        """Calls the controller or node at that address. Any thread may do this."""

    def open(self, opening: Opening) -> BlockingPipe: ...

    def shun(self, address: str) -> None:
        """No later call goes through that node, unless the user has named it as the only one."""

    def now(self) -> float: ...

    def wall(self) -> float: ...

    def sleep(self, duration_s: float) -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False, repr=False)
class GrpcConnection:
    """Stays with one node while it answers. With `exclusive`, it uses no nodes but the given ones.

    `on_renewed` is given the credentials that it has got because the authority's key was replaced.
    """

    _credentials: Credentials
    _nodes: Sequence[str]
    _local_state: LocalState
    exclusive: bool = False
    on_renewed: Callable[[Credentials], None] = lambda _: None

    def __post_init__(self) -> None:
        self.trust = Trust.of(self._credentials)
        self._marks_seen = {"", channels.rotation_mark(self._credentials)}
        self._tls = channels.mutual_tls(self._credentials)
        self._channels: dict[str, grpc.Channel] = {}
        self._direct: dict[str, grpc.Channel] = {}
        self._dialling = threading.Lock()
        self._entry = ""
        self._shunned = {""}
        self._pinged_at = -math.inf

    def call(self, call: Call[Q, R], argument: Q) -> R:
        for pause_s in _PAUSES_WHEN_BUSY_S:
            try:
                return self._call(call, argument)
            except BusyError:
                self.sleep(pause_s)
        return self._call(call, argument)

    def _call(self, call: Call[Q, R], argument: Q) -> R:
        for _ in range(_ATTEMPTS - 1):
            entry = self._find_entry()
            try:
                return self._attempt(entry, call, argument)
            except UnreachableError:
                self._pinged_at = -math.inf
        return self._attempt(self._find_entry(), call, argument)

    def call_at(self, address: str, tls_name: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        with self._dialling:
            if address not in self._direct:
                options = channels.stream_options(tls_name, _PING_TIMEOUT_S)
                options.append(("grpc.min_reconnect_backoff_ms", round(1000 * _PING_TIMEOUT_S)))
                self._direct[address] = grpc.secure_channel(address, self._tls, options)
            channel = self._direct[address]
        try:
            return channels.call_on(channel, address, call, argument, timeout_s)
        except UnreachableError:
            self._direct.pop(address, None)  # It would not try to connect again at once.
            raise

    def open(self, opening: Opening) -> BlockingPipe:
        """The pipe has a channel of its own, so it stays open when calls turn to another node."""
        entry, options = self._find_entry(), channels.stream_options(ANY_NODE, _STREAM_PING_S)
        return _GrpcPipe(grpc.secure_channel(entry, self._tls, options), entry, opening)

    def shun(self, address: str) -> None:
        self._local_state.save_nodes([node for node in self._local_state.nodes if node != address])
        if not self.exclusive:
            self._shunned.add(address)
            self._pinged_at = -math.inf

    def now(self) -> float:
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def close(self) -> None:
        self._hang_up(keep="")
        while self._direct:
            self._direct.popitem()[1].close()

    def _attempt(self, entry: str, call: Call[Q, R], argument: Q) -> R:
        """Some calls are slow by nature. Pings tell a node that works on one from a node that is gone."""
        pending = self._send(entry, call, argument, _CALL_TIMEOUT_S)
        while True:
            try:
                pending.exception(timeout=_PING_EVERY_S)
            except grpc.FutureTimeoutError:
                if self._find_entry(head_start_s=_PING_TIMEOUT_S / 4) != entry:
                    raise UnreachableError(f"{entry} stopped answering") from None
            else:
                reply = _reply(pending, entry, call)
                if call in (calls.UPLOAD_CHUNKS, calls.DOWNLOAD_CHUNKS):
                    self._pinged_at = self.now()  # A transfer's answers do for pings, which cost bytes.
                return reply

    def _find_entry(self, head_start_s: float = _STAGGER_S) -> str:
        if self.now() - self._pinged_at >= _PING_EVERY_S:
            remembered = () if self.exclusive else self._local_state.nodes
            # Live nodes are remembered first, so a dead one in the settings delays only one command.
            known = dict.fromkeys([self._entry, *remembered, *self._nodes])
            candidates = [node for node in known if node not in self._shunned] or list(self._nodes)
            entry = ""
            try:
                entry = self._first_to_answer(candidates, head_start_s)
            finally:
                self._hang_up(keep=entry)
            self._entry, self._pinged_at = entry, self.now()
        return self._entry

    def _first_to_answer(self, candidates: list[str], patience_s: float) -> str:
        """Each silence or failure doubles the number of nodes that are tried at once."""
        ended: queue.SimpleQueue[str] = queue.SimpleQueue()
        pings: dict[str, grpc.Future[bytes]] = {}
        errors: dict[str, FogorchError] = {}
        while len(errors) < len(candidates):
            for address in candidates[len(pings) : 2 * len(pings) + 1]:
                pings[address] = self._send(address, calls.LIST_CONTACTS, Nothing(), _PING_TIMEOUT_S)
                pings[address].add_done_callback(lambda _, address=address: ended.put(address))  # type: ignore[misc]
            try:
                address = ended.get(timeout=patience_s)
                contacts = _reply(pings[address], address, calls.LIST_CONTACTS)
            except queue.Empty:
                patience_s = _STAGGER_S
            except FogorchError as error:
                errors[address] = error
            else:
                seen = dict.fromkeys([address, *contacts.addresses])
                self._local_state.save_nodes([node for node in seen if node not in self._shunned])
                trailer = dict(cast(Any, pings[address]).trailing_metadata())
                self._follow_rotation(address, trailer.get(channels.ROTATION_HEADER, ""))
                return address
        for refusal in errors.values():
            if not isinstance(refusal, UnreachableError):
                raise refusal
        others = f", and no other of the {len(errors)} known nodes answers" if len(errors) > 1 else ""
        raise UnreachableError(f"cannot reach the cluster: {errors[candidates[0]]}{others}")

    def _follow_rotation(self, address: str, mark: str) -> None:
        """If no signer answers, the old certificate still serves, and the next client tries again."""
        if mark in self._marks_seen:
            return
        new = self._credentials
        with suppress(FogorchError):
            self.trust.learn_from(self._ask(address, calls.READ_REVOCATION, Nothing()).records)
            self._marks_seen.add(mark)
            if not self.trust.is_current(new.identity.certificate):
                new, _ = joining.renew_by(partial(self._ask, address, calls.CERTIFY), new, self.trust)
        if (new := self.trust.updated(new)) != self._credentials:
            self._credentials, self._tls = new, channels.mutual_tls(new)
            self.on_renewed(new)

    def _ask(self, address: str, call: Call[Q, R], argument: Q) -> R:
        return _reply(self._send(address, call, argument, _CATCH_UP_S), address, call)

    def _send(self, address: str, call: Call[Q, R], argument: Q, timeout_s: float) -> "grpc.Future[bytes]":
        if address not in self._channels:
            self._channels[address] = grpc.secure_channel(
                address, self._tls, channels.channel_options(ANY_NODE)
            )
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channels[address].unary_unary(call.path)
        # Only the main thread is interrupted. A call that gRPC has half begun would block `close` for good.
        with ThreadPoolExecutor(1) as aside:
            return aside.submit(method.future, wire.encode(argument), timeout=timeout_s).result()

    def _hang_up(self, keep: str) -> None:
        for address in self._channels.keys() - {keep}:
            self._channels.pop(address).close()


class _GrpcPipe:
    def __init__(self, channel: grpc.Channel, address: str, opening: Opening) -> None:
        self._channel = channel
        self._address = address
        self._outgoing = queue.SimpleQueue[Chunk | None]()
        self._room = threading.Semaphore(0)
        self._outgoing.put(Chunk(opening=opening))
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(calls.CONSOLE.path)
        self._incoming = method(self._encoded())
        try:
            self.receive()
        except FogorchError:
            self.close()
            raise

    def send(self, data: bytes) -> None:
        self._room.acquire()
        if not self._incoming.is_active():
            self._room.release()
            raise UnreachableError(f"{self._address} has hung up")
        self._outgoing.put(Chunk(data))

    def receive(self) -> bytes:
        try:
            return wire.decode(Chunk, next(self._incoming)).data
        except grpc.RpcError as failure:
            raise channels.error_from(failure.code(), failure.details(), self._address) from None
        except StopIteration:
            raise UnreachableError("the connection to the node was lost") from None

    def close(self) -> None:
        self._incoming.cancel()
        self._outgoing.put(None)
        self._room.release()
        self._channel.close()

    def _encoded(self) -> Iterator[bytes]:
        while chunk := self._outgoing.get():
            self._room.release()
            yield wire.encode(chunk)


def _reply(ended: "grpc.Future[bytes]", address: str, call: Call[Q, R]) -> R:
    try:
        return wire.decode(call.reply, ended.result())
    except grpc.RpcError as failure:
        raise channels.error_from(failure.code(), failure.details(), address) from None
