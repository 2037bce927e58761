"""When a real channel is given up. The test sets the transport's clock, and gRPC keeps its own."""

import asyncio
import gc
import time

import pytest

from fogorch.cli.demo.cluster import free_port
from fogorch.errors import NotFoundError, UnreachableError
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing, Ping
from fogorch.rpc.router import Router
from fogorch.security.identity import DEFAULT_ZONE, Authority, Identity, Role, new_key
from fogorch.spec.addresses import Address
from node_agent.clock import Clock
from node_agent.transport import grpc_transport
from node_agent.transport.grpc_transport import GrpcTransport
from node_agent.transport.interface import Peer

PATIENCE_S = 10


class SetClock(Clock):
    time_s = 1.0

    def now(self):
        return self.time_s


@pytest.mark.parametrize("answers_meanwhile", [True, False])
def test_a_channel_is_dropped_after_a_long_silent_call_unless_other_calls_are_answered(answers_meanwhile):
    credentials = Authority.create(new_key()).issue(Identity(Role.NODE, "a"), new_key(), time.time())
    address, clock, router = Address("127.0.0.1", free_port()), SetClock(), Router(DEFAULT_ZONE)
    peer = Peer("a", str(address))

    async def echo(caller, ping):
        return ping

    router.add(calls.PROBE, echo)
    router.add(calls.READ_TASKS, lambda *_: asyncio.Event().wait())

    async def keeps_its_channel():
        transport = GrpcTransport(credentials, address, clock, PATIENCE_S)
        await transport.serve(router)
        try:
            await transport.call(peer, calls.PROBE, Ping(0), 30)
            slow = asyncio.create_task(transport.call(peer, calls.READ_TASKS, Nothing(), 2))
            await asyncio.sleep(0)
            clock.time_s += 2 * PATIENCE_S
            if answers_meanwhile:
                await transport.call(peer, calls.PROBE, Ping(0), 30)
            with pytest.raises(UnreachableError):
                await slow
            return peer in transport._links
        finally:
            await transport.stop_serving()
            await transport.close()

    assert asyncio.run(keeps_its_channel()) == answers_meanwhile


@pytest.mark.parametrize("meanwhile", ["nothing", "a renewal", "the end"])
def test_a_long_call_outlasts_the_idle_time_and_is_never_cancelled(monkeypatch, meanwhile):
    monkeypatch.setattr(grpc_transport, "_IDLE_S", 0.02)
    credentials = Authority.create(new_key()).issue(Identity(Role.NODE, "a"), new_key(), time.time())
    address, router = Address("127.0.0.1", free_port()), Router(DEFAULT_ZONE)
    arrived, may_answer = asyncio.Event(), asyncio.Event()

    async def echo_late(caller, ping):
        arrived.set()
        await may_answer.wait()
        return ping

    router.add(calls.PROBE, echo_late)

    async def outcome():
        transport = GrpcTransport(credentials, address, Clock(), PATIENCE_S)
        await transport.serve(router)
        try:
            call = asyncio.create_task(transport.call(Peer("a", str(address)), calls.PROBE, Ping(7), 60))
            await arrived.wait()
            if meanwhile == "a renewal":
                transport.renew(credentials)
            elif meanwhile == "the end":
                await transport.close()
            await asyncio.sleep(20 * grpc_transport._IDLE_S)
            may_answer.set()
            return await call
        except UnreachableError:
            return None
        finally:
            await transport.stop_serving()
            await transport.close()

    assert asyncio.run(outcome()) == (None if meanwhile == "the end" else Ping(7))


def test_a_refusal_that_comes_after_its_caller_has_gone_is_not_logged_as_a_bug():
    credentials = Authority.create(new_key()).issue(Identity(Role.NODE, "a"), new_key(), time.time())
    address, router = Address("127.0.0.1", free_port()), Router(DEFAULT_ZONE)
    arrived, may_answer, bugs = asyncio.Event(), asyncio.Event(), []

    async def refuse_late(caller, ping):
        arrived.set()
        await may_answer.wait()
        raise NotFoundError("it is not here")

    async def leave_early():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: bugs.append(context))
        transport = GrpcTransport(credentials, address, SetClock(), PATIENCE_S)
        await transport.serve(router)
        call = asyncio.create_task(transport.call(Peer("a", str(address)), calls.PROBE, Ping(0), 30))
        await arrived.wait()
        call.cancel()
        await transport.stop_serving()
        await transport.close()
        may_answer.set()
        await asyncio.sleep(0.05)
        gc.collect()

    router.add(calls.PROBE, refuse_late)
    asyncio.run(leave_early())
    assert bugs == []
