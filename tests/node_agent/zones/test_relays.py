"""A node that passes on calls and streams can neither read nor alter them."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.errors import FogorchError, NotFoundError, UnreachableError
from fogorch.records.zones import HomeLocation
from fogorch.rpc import calls
from fogorch.rpc.envelopes import Reply
from fogorch.rpc.messages import Query
from fogorch.rpc.pipes import LocalPipe
from node_agent.network.sockets import Caught
from tests.support.wiretap import Wiretap
from tests.support.zones import Zones

QUESTION, ANSWER = "the-secret-question", "the-secret-answer"
SHOP = """
services:
  front: {image: "front:1", deploy: {placement: {constraints: [node.name == a2]}}}
  db: {image: "db:1", deploy: {placement: {constraints: [node.name == b2]}}}
"""


class Sockets:
    """Each container notes what it is sent, and answers once that has ended."""

    def __init__(self, machine):
        self.machine, self.heard = machine, []

    async def catch(self, addresses, on_caught):
        self.on_caught = on_caught

    async def release(self, addresses):
        pass

    async def connect(self, address, port):
        pipe = LocalPipe()

        async def serve():
            while data := await pipe.other.receive():
                self.heard.append(data)
            self.heard.append("the end")
            for data in (ANSWER.encode(), b""):
                await pipe.other.send(data)

        self.machine.agent.routines.let_go(serve())
        return pipe


@pytest.fixture
def fleet():
    """The gateways are a1 and b1."""
    with closing(
        Zones("a1 a2 b1 b2 b3 c1", labels={"a1": {"gateway": "true"}, "b1": {"gateway": "true"}})
    ) as fleet:
        fleet.heard = []
        for name, machine in fleet.machines.items():
            machine.kill_agent()
            machine.sockets = Sockets(machine)
            fleet.start(name)
            listen(fleet, name)
        fleet.run_for(30)
        yield fleet


def listen(fleet, node):
    async def answer(caller, query):
        if query.zone:
            fleet.heard.append((node, caller.name, query.zone))
            await asyncio.sleep(10 * query.is_fresh)
        if query.zone == "nothing":
            raise NotFoundError(ANSWER)
        return HomeLocation(unreachable=(ANSWER,) if query.zone else ())

    fleet.machines[node].agent._zone_client._for_zone.add_identified(calls.READ_HOME_RECORD, answer)


def ask(fleet, text=QUESTION, *, is_slow=False):
    client = fleet.machines["a2"].agent._zone_client
    return fleet.complete(client.call_slow("b", calls.READ_HOME_RECORD, Query("", text, is_slow))).unreachable


def connect(fleet):
    machine, pipe = fleet.machines["a2"], LocalPipe()
    ((key, container),) = machine.engine.containers.items()
    caught = Caught(next(iter(container.addresses)), machine.engine.hosts[key]["db"], 80, pipe.other)

    async def talk():
        machine.sockets.on_caught(caught)
        for data in (QUESTION.encode(), b"and more", b""):
            await pipe.send(data)
        return [await pipe.receive(), await pipe.receive()]

    return fleet.complete(talk())


def rewrite_replies(fleet, node, rewrite):
    handlers = fleet.machines[node].agent.router.handlers
    forward = handlers[calls.FORWARD]

    async def rewritten(caller, envelope):
        return await rewrite(envelope, lambda envelope: forward(caller, envelope))

    handlers[calls.FORWARD] = rewritten


def test_a_gateway_sees_nothing_of_a_call_its_answer_or_its_error(fleet):
    relay, callee = Wiretap(fleet.machines["a1"]), Wiretap(fleet.machines["b1"])
    assert ask(fleet) == (ANSWER,)
    with pytest.raises(NotFoundError, match=ANSWER):
        ask(fleet, "nothing")
    assert fleet.heard == [("b1", "a2", QUESTION), ("b1", "a2", "nothing")]
    assert len(relay.arguments_of(calls.FORWARD)) == 3  # Only the first call needs a handshake.
    assert not any(text in tap for text in (QUESTION, ANSWER, "ReadCharter") for tap in (relay, callee))


def flipped(data):
    return data and data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("attack", ["the call", "the answer", "an old answer", "an error", "its own keys"])
def test_a_gateway_that_alters_a_call_only_makes_it_fail(fleet, attack):
    thief, old = fleet.machines["a1"].agent, []

    async def rewrite(envelope, forward):
        if attack == "its own keys":
            return await thief.router.handlers[calls.DELIVER]("a1", replace(envelope, zone="a"))
        if envelope.hello:
            return await forward(envelope)
        if attack == "an error":
            raise NotFoundError("there is no such thing")
        if attack == "the call":
            return await forward(replace(envelope, data=flipped(envelope.data)))
        old.append(await forward(envelope))
        return old[0] if attack == "an old answer" else Reply(flipped(old[-1].data))

    rewrite_replies(fleet, "a1", rewrite)
    if attack == "an old answer":
        ask(fleet, "an earlier question")
    with pytest.raises(UnreachableError):
        ask(fleet)
    assert bool(fleet.heard) == ("answer" in attack)


def test_a_gateway_cannot_deliver_a_call_again_much_later(fleet):
    relay = Wiretap(fleet.machines["a1"])
    ask(fleet)
    envelope = relay.arguments_of(calls.FORWARD)[-1]
    fleet.run_for(300)
    assert (fleet.as_node("a1", "a1", calls.FORWARD, envelope), len(fleet.heard)) == (Reply(), 1)


@pytest.mark.parametrize("event", ["restarts", "loses power", "has been called for hours"])
def test_a_call_finds_a_new_session_when_the_node_that_had_it(fleet, event):
    ask(fleet)
    if event == "restarts":
        fleet.machines["b1"].kill_agent()
        fleet.start("b1")
        listen(fleet, "b1")
    elif event == "loses power":
        fleet.machines["b1"].power_off()
    else:
        fleet.run_for(3700)
    asked_at = fleet.now
    assert ask(fleet) == (ANSWER,)
    assert fleet.now - asked_at < 6


def test_other_contacts_pass_a_call_on_to_the_node_that_has_the_session(fleet):
    ask(fleet)
    fleet.partition(["a1"], ["b1"])
    assert ask(fleet, is_slow=True) == (ANSWER,)
    assert {node for node, *_ in fleet.heard} == {"b1"}


def test_an_open_session_ends_when_its_caller_is_revoked(fleet):
    ask(fleet)
    thief = fleet.machines["a2"].agent
    envelopes = Wiretap(fleet.machines["a1"])
    ask(fleet)
    fleet.machines["a2"].power_off()
    fleet.run_for(10)
    fleet.client("a1").remove_node(thief.me)
    fleet.run_for(30)
    assert fleet.as_node("a1", "a1", calls.FORWARD, envelopes.arguments_of(calls.FORWARD)[0]).data
    assert len(fleet.heard) == 2


@pytest.fixture
def shop(fleet, written):
    fleet.client("a1").wait(fleet.client("a1").deploy(written(SHOP)))
    fleet.run_for(5)
    return fleet


def test_neither_gateway_sees_what_goes_through_a_connection_by_name(shop):
    taps = [Wiretap(shop.machines[node]) for node in ("a1", "b1")]
    assert connect(shop) == [ANSWER.encode(), b""]
    assert shop.machines["b2"].sockets.heard == [QUESTION.encode(), b"and more", "the end"]
    assert all("front" in tap and QUESTION not in tap and ANSWER not in tap for tap in taps)


@pytest.mark.parametrize("relay", ["a1", "b1"])
@pytest.mark.parametrize("attack", ["flip", "repeat", "cut short"])
def test_a_gateway_that_alters_a_connection_only_breaks_it(shop, relay, attack):
    later = {
        "flip": lambda data: [flipped(data)],
        "repeat": lambda _: passed[:1],
        "cut short": lambda _: [b""],
    }
    passed = []

    def alter(data):
        passed.append(data)
        return [data] if len(passed) == 1 else later[attack](data)

    Wiretap(shop.machines[relay]).alter = alter
    with pytest.raises(FogorchError):
        connect(shop)
    assert shop.machines["b2"].sockets.heard == [QUESTION.encode()]


def test_no_relay_sees_a_command_its_output_or_a_log(shop):
    taps = [Wiretap(shop.machines[node]) for node in ("a1", "a2", "b1")]
    engine, client = shop.machines["b2"].engine, shop.client("a2")
    (key,) = engine.containers
    engine.say(key, ANSWER.encode())
    with client.execute(key.stack, "db", ["echo", QUESTION]) as process:
        assert QUESTION.encode() in b"".join(output.data for output in process)
    assert ANSWER in repr(list(client.logs(key.stack, "db")))
    assert all("Session" in tap and QUESTION not in tap and ANSWER not in tap for tap in taps)
