"""Names and connections between groups, and `logs` and `exec`, on virtual time."""

import asyncio
import resource
from contextlib import closing
from dataclasses import replace
from ipaddress import IPv4Network

import pytest

from fogorch.client import DeniedError, NotFoundError, NotRunningError
from fogorch.client.sessions import Process
from fogorch.errors import EngineError, FogorchError
from fogorch.rpc.pipes import Dial, LocalPipe, Opening
from fogorch.security.identity import new_key, to_point
from fogorch.security.sessions import Session
from node_agent.network import names
from node_agent.network.outbound import MAX_CONNECTIONS
from node_agent.network.sockets import Caught, HostSockets
from node_agent.runtime.interface import ContainerKey, Ending, Health
from sim.contents import EchoExecution
from tests.support.zones import Zones

SHOP = """
services:
  front:
    image: front:1
    deploy: {placement: {constraints: [node.name == FRONT]}}
  web:
    image: IMAGE
    healthcheck: {test: [CMD, "true"]}
    networks: {default: {aliases: [www]}, back: {}}
    deploy: {replicas: 2, placement: {max_replicas_per_node: 1, constraints: [WHERE]}}
  db:
    image: db:1
    networks: [back]
networks: {back: {}}
"""


def shop(front="a", where="node.name != a", image="app:1"):
    return SHOP.replace("FRONT", front).replace("WHERE", where).replace("IMAGE", image)


class Sockets:
    """Each container answers on port 80, after half a second, with its node and its image."""

    refusal = ""

    def __init__(self, machine):
        self.machine, self.on_caught = machine, None

    async def catch(self, addresses, on_caught):
        if self.refusal:
            raise EngineError(self.refusal)
        self.on_caught = on_caught

    async def release(self, addresses):
        self.on_caught = None

    async def connect(self, address, port):
        engine, pipe = self.machine.engine, LocalPipe()
        key = next((key for key, c in engine.containers.items() if address in c.addresses), None)
        if not key or port != 80:
            raise NotFoundError("refused")

        async def answer(pid):
            await asyncio.sleep(0.5)
            if key in engine.containers and engine.containers[key].pid == pid:
                await pipe.other.send(f"{self.machine.name} {engine.launches[key].service.image}".encode())
            pipe.other.close()

        self.machine.agent.routines.let_go(answer(engine.containers[key].pid))
        return pipe


def wire_up(zone):
    for name, machine in zone.machines.items():
        machine.kill_agent()
        machine.sockets = Sockets(machine)
        zone.start(name)
    zone.settle()
    return zone


async def get(zone, name="web", source="front", port=80):
    """Returns the answer, or None if there is none."""
    machine, pipe = zone.machines[zone.nodes_of(source)[0]], LocalPipe()
    key = next(key for key in machine.engine.containers if key.service == source)
    address = next(iter(machine.engine.containers[key].addresses))
    machine.sockets.on_caught(Caught(address, machine.engine.hosts[key][name], port, pipe.other))
    try:
        return (await pipe.receive()).decode()
    except FogorchError:
        return None
    finally:
        pipe.close()


def answers(zone, count=12, **options):
    async def all_at_once():
        return set(await asyncio.gather(*(get(zone, **options) for _ in range(count))))

    return zone.loop.run(all_at_once())


@pytest.fixture
def zone(make_zone, written):
    zone = wire_up(make_zone("abcd"))
    zone.client().wait(zone.client().deploy(written(shop())))
    return zone


def test_a_container_has_the_names_of_the_other_groups_on_its_networks(zone):
    assert {service: sorted(zone.launches(service)[0].hosts) for service in ("front", "web", "db")} == {
        "front": ["web", "www"],
        "web": ["db", "front"],
        "db": ["web"],
    }


def test_connections_are_shared_among_the_healthy_replicas(zone):
    one, other = zone.nodes_of("web")
    assert answers(zone, name="www") == {f"{one} app:1", f"{other} app:1"}
    engine = zone.machines[one].engine
    engine.set_health(next(key for key in engine.containers if key.service == "web"), Health.UNHEALTHY)
    zone.run_for(0.05)
    assert answers(zone) == {f"{other} app:1"}


def test_a_replica_on_the_same_node_comes_first_and_then_the_nearest(zone, written):
    near, far = zone.nodes_of("web")
    zone.machines["a"].meter.distance = lambda address: 0.001 if address.host == near else 0.03
    answers(zone, 1)
    assert answers(zone) == {f"{near} app:1"}
    zone.client().wait(zone.client().deploy(written(shop(front=far))))
    assert answers(zone) == {f"{far} app:1"}


def keep_calling(zone):
    results = []

    async def note():
        results.append(await get(zone))

    async def call():
        async with asyncio.TaskGroup() as calls:
            while True:
                calls.create_task(note())
                await asyncio.sleep(0.1)

    zone.loop.create_task(call())
    return results


@pytest.mark.parametrize("replicas", ["1", "2"])
def test_no_request_fails_during_an_update_or_a_move(zone, written, replicas):
    client = zone.client()
    client.wait(client.scale("shop", {"web": int(replicas)}))
    results = keep_calling(zone)
    client.wait(client.deploy(written(shop(image="app:2").replace("replicas: 2", f"replicas: {replicas}"))))
    client.wait(client.move("shop", "web", replica=0))
    zone.run_for(2)
    assert None not in results
    assert results[-1].endswith("app:2")


def test_a_connection_goes_round_a_node_that_has_just_gone_silent(zone):
    gone, left = zone.nodes_of("web")
    zone.cut_off(gone)
    assert answers(zone) == {f"{left} app:1"}


def test_a_connection_to_a_closed_port_is_broken_off(zone):
    assert answers(zone, 1, port=81) == {None}


def test_a_host_refuses_a_service_that_shares_no_network(zone):
    host, agent = zone.nodes_of("db")[0], zone.machines["a"].agent
    with pytest.raises(DeniedError, match="front shares no network"):
        zone.loop.run(
            agent.peers.open(
                agent.peers.find(host), Opening(agent.zone, host, Dial("shop", "front", "db", 80)), 1
            )
        )


def test_a_new_service_gets_its_name_in_running_containers_and_rm_ends_the_catching(zone, written):
    text = shop().replace("services:", "services:\n  extra: {image: 'extra:1', deploy: {replicas: 1}}")
    starts = zone.starts()
    zone.client().wait(zone.client().deploy(written(text)))
    assert zone.starts() == starts + 1
    assert answers(zone, 1, name="extra") == {f"{zone.nodes_of('extra')[0]} extra:1"}
    zone.client().wait(zone.client().remove("shop"))
    assert not any(machine.sockets.on_caught for machine in zone.machines.values())


def test_a_node_that_cannot_catch_connections_runs_the_work_and_says_so(make_zone, written, monkeypatch):
    monkeypatch.setattr(Sockets, "refusal", "iptables failed: Permission denied")
    zone = wire_up(make_zone("abc"))
    zone.client().wait(zone.client().deploy(written(shop())))
    assert zone.launches("front")[0].hosts == {}
    assert "Permission denied" in zone.events("names-failed")[0].message


def test_names_logs_and_exec_cross_zones(written):
    with closing(Zones("a1 a2 b1 g1 g2")) as fleet:
        client = wire_up(fleet).client("b1")
        client.wait(client.deploy(written(shop("a1", "node.zone == g")), zone="a"))
        assert answers(fleet) <= {"g1 app:1", "g2 app:1"}
        with client.execute("shop", "web", ["echo", "far"]) as process:
            assert list(process) == [(b"far\n", False)]


def test_addresses_are_stable_distinct_and_within_the_nodes_range(written):
    services = ", ".join(f"s{number}: {{image: 'a:1', deploy: {{replicas: 1}}}}" for number in range(400))
    own = names.range_of("cluster", "node")
    addresses = names.addresses_of(written(f"services: {{{services}}}").stack, own)
    assert len(set(addresses.values())) == 400
    assert own.subnet_of(IPv4Network("240.0.0.0/4"))
    assert all(IPv4Network(address).subnet_of(own) for address in addresses.values())
    assert names.addresses_of(written("services: {s0: {image: 'b:1'}}").stack, own) == {"s0": addresses["s0"]}


def test_an_agent_has_more_descriptors_than_connections():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, soft), hard))
    try:
        HostSockets()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(3 * MAX_CONNECTIONS, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_logs_come_in_whole_lines_and_name_a_node_that_does_not_answer(zone):
    for launch, node in ((launch, node) for node in zone.nodes_of("web") for launch in zone.launches("web")):
        for data in (b"one\ntw", b"o\r\n\xff"):
            zone.machines[node].engine.say(launch.key, data)
    assert [line.text for line in zone.client().logs("shop", ["web"], replica=1)] == ["one", "two", "\ufffd"]
    zone.cut_off(zone.nodes_of("web")[0])
    troubles = []
    assert len(list(zone.client().logs("shop", ["web"], on_trouble=troubles.append))) == 3
    assert "cannot reach" in troubles[0]
    with pytest.raises(NotFoundError, match="did you mean 'web'"):
        zone.client().logs("shop", ["wbe"])


def test_a_followed_log_goes_on_after_a_crash_with_no_line_twice(zone):
    key, client = ContainerKey("shop", "db", 0), zone.client()
    node = zone.nodes_of("db")[0]
    engine, session = zone.machines[node].engine, Session(node, *key, follows=True)
    engine.say(key, b"first")
    with Process(client._connection, zone.user, "default", session) as process:
        outputs = iter(process)
        assert next(outputs).data == b"first"
        engine.behaviour = lambda _: engine.say(key, b"second")
        engine.exit(key, 1)
        assert next(outputs).data == b"second"


def test_a_log_that_is_followed_from_the_middle_of_a_start_is_not_repeated(zone):
    key, node = ContainerKey("shop", "db", 0), zone.nodes_of("db")[0]
    engine, session = zone.machines[node].engine, Session(node, *key, follows=True)
    start = engine.start

    async def start_and_answer_late(launch):
        container = await start(launch)
        engine.say(key, b"start %d" % engine.starts[key])
        await asyncio.sleep(2)
        return container

    engine.start = start_and_answer_late
    engine.exit(key, 1)
    zone.run_for(1)
    with Process(zone.client()._connection, zone.user, "default", session) as process:
        outputs = iter(process)
        assert next(outputs).data == b"start 2"
        zone.run_for(3)
        engine.exit(key, 1)
        assert next(outputs).data == b"start 3"


def test_exec_passes_input_output_and_the_exit_code_and_leaves_an_event(zone):
    with zone.client("a").execute("shop", "web", ["cat", "--password=x"], stdin=True) as process:
        process.write(b"hello")
        process.end_input()
        assert [output.data for output in process] == [b"--password=x\n", b"hello"]
    with zone.client("a").execute("shop", "db", ["false"]) as failing:
        assert (list(failing), failing.exit_code, process.exit_code) == ([], 1, 0)
    assert zone.events("exec")[0].message == "admin runs cat in shop/web/0"
    with pytest.raises(NotRunningError, match="no such container"):
        zone.client().execute("shop", "web", ["true"], replica=7)


def test_exec_ends_with_its_user_although_the_command_reads_no_input(zone, monkeypatch):
    closed = []

    async def close(execution):
        closed.append(execution)

    monkeypatch.setattr(EchoExecution, "write", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(EchoExecution, "close", close)
    with zone.client(zone.nodes_of("db")[0]).execute("shop", "db", ["sleep"], stdin=True) as process:
        process.write(b"unread")
        zone.run_for(1)
    zone.run_for(1)
    assert closed


def test_a_node_can_neither_sign_a_session_nor_replay_one(zone):
    host, agent = zone.nodes_of("web")[0], zone.machines["a"].agent
    session = Session(
        host, *next(key for key in zone.machines[host].engine.containers if key.service == "web")
    )
    session = replace(session, executes=True, public_key=to_point(new_key().public_key()))

    async def attach(signed):
        pipe = await agent.peers.open(agent.peers.find(host), Opening(agent.zone, host, session=signed), 1)
        await pipe.receive()
        await pipe.send(bytes(16))
        await pipe.receive()

    with pytest.raises(DeniedError, match="the node a may have no session"):
        zone.loop.run(attach(agent.keyring.sign(session)))
    with pytest.raises(FogorchError, match="hung up"):
        zone.loop.run(attach(zone.trust.sign(session, zone.user)))
    assert zone.events("exec") == []


EACH_SITE = """
services:
  db: {image: "db:1", volumes: ["data:/data"], deploy: DB}
  api: {image: "api:1", deploy: {placement: {constraints: [node.name == n1]}}}
volumes: {data: {}}
"""


@pytest.mark.parametrize(
    ("nodes", "placed", "own"),
    [
        ("n1 s1", "{mode: global}", "n1"),
        ("n1 n2 s1", "{mode: global}", "n1"),
        ("n1 n2 s1", "{mode: global, placement: {constraints: [node.name != n1]}}", "n2"),
        ("n1 s1", "{replicas: 2, placement: {preferences: [spread: node.zone]}}", "n1"),
    ],
)
def test_calls_to_a_service_with_data_go_only_to_the_sites_own_copy(written, nodes, placed, own):
    with closing(Zones(nodes)) as fleet:
        wire_up(fleet).run_for(20)
        fleet.client().wait(fleet.client("n1").deploy(written(EACH_SITE.replace("DB", placed))))
        assert answers(fleet, name="db", source="api") == {f"{own} db:1"}
        engine = fleet.machines[own].engine
        key = next(key for key in engine.containers if key.service == "db")
        engine.start_delay_s = (3, 3)
        engine.exit(key, 1)
        assert answers(fleet, name="db", source="api") == {f"{own} db:1"}
        engine.exit(key, 0, ending=Ending.STOPPED)
        assert answers(fleet, name="db", source="api") == {None}
        if own != "n1":
            fleet.machines[own].power_off()
            fleet.run_for(60)
            assert answers(fleet, name="db", source="api") == {None}


def test_a_site_with_no_copy_of_its_own_calls_another(written):
    with closing(Zones("n1 s1")) as fleet:
        text = EACH_SITE.replace("DB", "{mode: global, placement: {constraints: [node.zone == s]}}")
        wire_up(fleet).client().wait(fleet.client("n1").deploy(written(text)))
        fleet.run_for(10)
        assert answers(fleet, name="db", source="api") == {"s1 db:1"}


@pytest.mark.parametrize("node", ["n1", "n2", "s1"])
def test_a_dependant_can_still_call_while_its_stack_is_being_removed(written, node):
    text = EACH_SITE.replace("DB", f"{{placement: {{constraints: [node.name == {node}]}}}}")
    with closing(Zones("n1 n2 s1")) as fleet:
        client = wire_up(fleet).client("n1")
        client.wait(client.deploy(written(text.replace('"api:1",', '"api:1", depends_on: [db],'))))
        fleet.run_for(20)
        fleet.machines["n1"].engine.stop_delay_s = (20, 20)
        client.remove("shop")
        fleet.run_for(12)
        assert answers(fleet, name="db", source="api") == {f"{node} db:1"}


def test_a_container_that_is_restarted_by_hand_gets_its_later_names_again(zone):
    engine, key = zone.machines["a"].engine, ContainerKey("shop", "front", 0)
    zone.run_for(5)
    names = engine.hosts[key]
    engine.exit(key, 0, ending=Ending.STOPPED)
    engine.launches[key] = replace(engine.launches[key], hosts={})
    engine.start_by_hand(key)
    zone.run_for(1)
    assert engine.hosts[key] == names != {}


@pytest.mark.parametrize("nodes", ["n1 n2", "n1 s1 w1"])
def test_a_caller_with_no_copy_of_its_own_keeps_to_the_one_that_it_first_reached(written, nodes):
    with closing(Zones(nodes)) as fleet:
        wire_up(fleet).run_for(20)
        text = EACH_SITE.replace("DB", "{mode: global, placement: {constraints: [node.name != n1]}}")
        fleet.client().wait(fleet.client("n1").deploy(written(text)))
        fleet.run_for(20)
        (first,) = answers(fleet, name="db", source="api")
        for name in ("n3", "n4", "n5") if "n2" in nodes else ():
            fleet.enrol(name)
            fleet.machines[name].sockets = Sockets(fleet.machines[name])
            fleet.start(name)
        fleet.stop_agent("n1")
        fleet.start("n1")
        fleet.run_for(30)
        engine = fleet.machines[first.split()[0]].engine
        engine.start_delay_s = (3, 3)
        engine.exit(ContainerKey("shop", "db", 0), 1)
        assert answers(fleet, name="db", source="api") == {first}
