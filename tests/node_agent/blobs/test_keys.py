"""Who can read a stack's environment, secrets and files, and that they are no less available for it."""

import hashlib
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.blobs.keys import open_box, unseal_keys, unwrap
from fogorch.client import DeniedError
from fogorch.codec import wire
from fogorch.errors import FogorchError
from fogorch.records.keys import KeyOrder, KeyQuery
from fogorch.records.requests import request_key
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from node_agent.blobs.key_store import BLOB_KEYS
from node_agent.runtime.launches import launches_of
from tests.support.zones import Zones

PASSWORD, TOKEN, SETTING, HOOK = (
    "hunter2-password",
    "correct horse battery",
    "a private setting",
    "T0P-SECRET",
)
SHOP = f"""
services:
  web:
    image: app:1
    environment: {{PASSWORD: %s, MODE: live}}
    secrets: [token]
    volumes: ["./conf:/conf:ro"]
    x-fogorch: {{webhook: "https://me:{HOOK}@chat.example/{HOOK}"}}
    deploy: {{placement: {{constraints: [%s]}}}}
secrets: {{token: {{file: ./token}}}}
"""
VAULT = "node.labels.vault == yes"
PLAIN = (
    "services: {web: {image: app:1, environment: {PASSWORD: %s}, deploy: {placement: {constraints: [%s]}}}}"
)


@pytest.fixture
def shop(written):
    def shop(where=VAULT, password=PASSWORD, token=TOKEN):
        return written(SHOP % (password, where), files={"token": token, "conf/app.ini": SETTING})

    return shop


def password_of(world):
    (launch,) = world.launches("web")
    return launch.service.environment["PASSWORD"]


class Wiretap:
    """Has all that each node has sent or been sent."""

    def __init__(self, world, monkeypatch):
        self.world, self.seen, send = world, defaultdict(list), world.network._send

        def tap(pending, source, target, receive, message):
            data = str(message).encode() if isinstance(message, FogorchError) else wire.encode(message)
            self.seen[source].append(data), self.seen[target].append(data)
            return send(pending, source, target, receive, message)

        monkeypatch.setattr(world.network, "_send", tap)

    def loot(self, node):
        """What a thief has: that, the node's disk, and all that the node's key opens or can ask for."""
        world, machine = self.world, self.world.machines[node]
        own, records = machine.enrolment.credentials.key, machine.agent.records
        rows = [wire.encode(row) for table in machine.store._tables.values() for row in table.values()]
        request = next(
            e for m in world.machines.values() if (e := m.agent.records.entries.get(request_key("shop")))
        )
        boxes, keys = request.record.stack.key_boxes, {}
        names = tuple(name for group in request.record.specs for name in group.key_names)
        for box in boxes:
            for wrapped in (box.key, *box.halves, request.record.stack.secret):
                keys |= open_box(box, unwrap(wrapped, own))
        for zone in {each.identity.zone for each in world.machines.values()}:
            query = KeyQuery("shop", names, records.entries[f"card/{node}"].signed, (request.signed,), zone)
            for sealed in world.loop.run(
                machine.agent._zone_client.call(zone, calls.FIND_KEYS, query)
            ).sealed:
                keys |= unseal_keys(sealed, own)
        keys |= dict.fromkeys(machine.store.table(BLOB_KEYS), b"")
        return b"\n".join([*self.seen[node], *rows, *machine.chunk_disk.files.values()]), keys


def guesses(compose):
    """The values, and each digest that a thief could work out from a right guess of the whole file."""
    (group,) = compose.stack.groups
    (service,) = group.services
    values = [value.encode() for value in (PASSWORD, TOKEN, SETTING, HOOK)]
    digests = [hashlib.sha256(value).digest() for value in values]
    digests += [bytes.fromhex(name) for name in service.blobs]
    digests += map(bytes.fromhex, (group.revision, wire.digest(service), group.container_revision(service)))
    return [*values, *(digest[:8] for digest in digests), *(digest[:8].hex().encode() for digest in digests)]


def test_a_thief_learns_nothing_of_work_that_the_node_may_not_run(shop, monkeypatch):
    """a1 is the signer and relays everything, a2 is in the stack's home, and s1 is beside the host."""
    with closing(Zones("a1 a2 s1 s2 x1", labels={"s2": {"vault": "yes"}})) as fleet:
        tap, client = Wiretap(fleet, monkeypatch), fleet.client("a1")
        client.preview(shop(), zone="a")
        client.wait(client.deploy(shop(), zone="a"))
        client.wait(client.deploy(shop(password="another", token="another")))
        client.wait(client.roll_back("shop"))
        client.wait(client.restart("shop"))
        client.why("shop"), client.history("shop"), client.events(), client.advise("shop")
        fleet.run_for(120)
        assert password_of(fleet) == PASSWORD
        for node in ("a1", "a2", "s1", "x1"):
            loot, keys = tap.loot(node)
            assert (keys, [guess for guess in guesses(shop()) if guess in loot]) == ({}, []), node
        assert b"app:1" in tap.loot("a1")[0]
        assert tap.loot("s2")[1], "the same search must find the keys of the host"


def test_revisions_and_names_cannot_be_worked_out_from_the_file(make_zone, shop):
    """Two clusters with the same file share none of them, so no guess of the file can be tested."""

    def digests(seed):
        zone = make_zone("a", seed=seed, labels={"a": {"vault": "yes"}})
        zone.client().deploy(shop())
        (group,) = zone.machines["a"].agent.records.instances["shop"].stack.groups
        (launch,) = launches_of("a", Slot("shop", "web", 0), group)
        sealed = launch.service.sealed
        chunks = {digest for _, digest in zone.machines["a"].chunk_disk.files}
        return {
            group.revision,
            launch.revision,
            *group.key_names,
            *sealed.tags.values(),
            sealed.webhook_tag,
            *chunks,
        }

    assert digests(1) == digests(1)
    assert digests(1).isdisjoint(digests(2))


def test_a_zone_that_has_not_been_given_the_work_gets_no_key(shop, monkeypatch):
    with closing(Zones("a1 a2 x1")) as fleet:
        tap = Wiretap(fleet, monkeypatch)
        fleet.client("a1").wait(fleet.client("a1").deploy(shop("node.tier == edge")))
        assert tap.loot("x1")[1] == {} != tap.loot("a2")[1]


def test_a_zone_gets_the_keys_and_files_of_its_own_groups_alone(written):
    text = """
    services:
      db: {image: app:1, environment: [A=one], volumes: ["./big:/big:ro"]}
      probe: {image: app:1, environment: [A=two], deploy: {mode: global}}
      till:
        image: app:1
        environment: [A=three]
        volumes: ["data:/data"]
        deploy: {placement: {constraints: [node.zone == s]}}
    volumes: {data: {}}
    """
    with closing(Zones("a1 s1 s2 x1")) as fleet:
        fleet.client("a1").wait(fleet.client("a1").deploy(written(text, files={"big": "bytes"}), zone="a"))
        fleet.run_for(30)
        assert [len(machine.store.table(BLOB_KEYS)) for machine in fleet.machines.values()] == [3, 2, 2, 1]
        assert [name for name, machine in fleet.machines.items() if machine.chunk_disk.files] == ["a1"]


def test_a_standby_zone_takes_over_with_the_home_gone(shop, written):
    shop()
    text = (SHOP % (PASSWORD, "")).replace("x-fogorch: {", "x-fogorch: {on_zone_loss: replace, ")
    with closing(Zones("a1 s1")) as fleet:
        fleet.client("a1").wait(fleet.client("a1").deploy(written(text)))
        fleet.run_for(30)
        fleet.machines["a1"].power_off()
        fleet.run_for(120)
        assert (fleet.host_of("shop"), password_of(fleet)) == ("s1", PASSWORD)


def test_a_node_that_has_lost_its_label_cannot_read_the_next_password(make_zone, shop):
    zone = make_zone("abc", labels={name: {"vault": "yes"} for name in "bc"})
    client = zone.client()
    client.wait(client.deploy(shop()))
    client.label("b", {}, remove=["vault"])
    client.wait(client.deploy(shop(password="next", token="next")))
    zone.run_for(30)
    (service,) = zone.machines["b"].agent.records.instances["shop"].stack.services.values()
    secret = next(mount.blob for mount in service.mounts if mount.source == "token")
    held = zone.machines["b"].store.table(BLOB_KEYS)
    assert len(held) == 3
    assert {f"shop/{service.sealed.name}", f"shop/{secret}"}.isdisjoint(held)


def test_a_user_gets_keys_only_for_a_stack_that_they_may_change(zone, shop):
    zone.client().deploy(shop("node.tier == edge"))
    acme, admin = zone.add_user("acme"), zone.user
    for order, user in ((KeyOrder("shop"), acme), (KeyOrder("acme"), acme), (KeyOrder("other"), admin)):
        with pytest.raises(DeniedError):
            zone.as_node("a", "b", calls.READ_KEYS, KeyQuery("shop", ("x",), zone.trust.sign(order, user)))


@pytest.mark.parametrize("is_added_first", [True, False])
def test_a_second_administrator_restarts_nothing_and_is_told_what_changes(zone, shop, is_added_first):
    where = "node.tier == edge"
    second = zone.add_user("eve", "admin") if is_added_first else None
    zone.client().wait(zone.client().deploy(shop(where)))
    eve = zone.client(user=second or zone.add_user("eve", "admin"))
    assert eve.preview(shop(where)).changes == ()
    assert not eve.deploy(shop(where)).changed
    assert [change.key for change in eve.preview(shop(where, "next")).changes] == ["environment.PASSWORD"]
    eve.wait(eve.deploy(shop(where, "next")))
    assert not zone.client().deploy(shop(where, "next")).changed
    assert [change.key for change in zone.client().history("shop")[-1].changes] == ["environment.PASSWORD"]
    assert (password_of(zone), zone.starts()) == ("next", 2)


def test_a_revoked_administrator_does_not_have_the_next_secret(zone, shop):
    eve = zone.add_user("eve", "admin")

    def secret_for(user):
        return unwrap(zone.machines["a"].agent.records.instances["shop"].stack.secret, user.key)

    zone.client("a").wait(zone.client("a").deploy(shop("node.tier == edge")))
    known = secret_for(eve)
    zone.client().revoke_user("eve")
    zone.client("a").wait(zone.client("a").deploy(shop("node.tier == edge", "next")))
    assert known not in (b"", secret_for(zone.user))
    assert not secret_for(eve)


def test_other_constraints_or_another_webhook_restart_nothing(make_zone, shop, written):
    zone = make_zone("a")
    zone.client().wait(zone.client().deploy(shop("node.tier == edge")))
    edited = written((SHOP % (PASSWORD, "node.name == a")).replace(HOOK, "another"))
    assert {c.key for c in zone.client().preview(edited).changes} == {
        "deploy.placement.constraints",
        "x-fogorch.webhook",
    }
    zone.client().wait(zone.client().deploy(edited))
    assert zone.starts() == 1


def test_either_box_of_a_shop_takes_over_alone_even_after_a_reboot(shop):
    with closing(Zones("a1 s1 s2")) as fleet:
        fleet.client("a1").wait(fleet.client("a1").deploy(shop("node.zone == s"), zone="a"))
        fleet.run_for(5)
        host = fleet.host_of("shop")
        (other,) = {"s1", "s2"} - {host}
        fleet.isolate("s")
        for node in (host, other):
            fleet.machines[node].power_off()
        fleet.start(other)
        fleet.run_for(60)
        assert (fleet.host_of("shop"), password_of(fleet)) == (other, PASSWORD)


def test_every_node_has_the_key_before_a_partition(make_zone, written):
    zone = make_zone("abcdefghij")
    zone.client().wait(zone.client().deploy(written(PLAIN % (PASSWORD, ""))))
    zone.run_for(2)
    assert all(machine.store.table(BLOB_KEYS) for machine in zone.machines.values())


@pytest.mark.parametrize("nodes", ["a1 a2", "a1 s1 s2", "a1 a2 s1 s2"])
def test_a_deploy_reaches_the_only_eligible_node_when_that_returns(shop, nodes):
    only = nodes.split()[-1]
    with closing(Zones(nodes, labels={only: {"vault": "yes"}})) as fleet:
        away = [only] if only == "a2" else fleet.members("s")
        for node in away:
            fleet.machines[node].power_off()
        fleet.run_for(60)
        receipt = fleet.client("a1").deploy(shop(), zone="a")
        assert not any("signer" in warning for warning in receipt.warnings)
        fleet.start(*away)
        fleet.client("a1").wait(receipt)
        assert (fleet.host_of("shop"), password_of(fleet)) == (only, PASSWORD)
        assert not fleet.machines["a1"].store.table(BLOB_KEYS)


@pytest.mark.parametrize("nodes", ["a", "ab"])
def test_a_deploy_reaches_a_node_that_has_yet_to_join(make_zone, shop, nodes):
    zone = make_zone(nodes)
    receipt = zone.client().deploy(shop())
    assert any("the signer a can read" in warning for warning in receipt.warnings) == (nodes == "a")
    zone.join("z", zone.client().token(labels={"vault": "yes"}))
    zone.client().wait(receipt)
    assert password_of(zone) == PASSWORD


def test_a_box_that_replaces_the_only_eligible_one_needs_no_user(make_zone, shop):
    zone = make_zone("abc", labels={"c": {"vault": "yes"}})
    zone.client().wait(zone.client().deploy(shop()))
    zone.machines["c"].power_off()
    zone.join("z", zone.client().token(labels={"vault": "yes"}))
    zone.run_for(60)
    assert (zone.host_of("shop"), password_of(zone)) == ("z", PASSWORD)


def test_deploying_again_brings_keys_that_the_cluster_has_lost(make_zone, shop):
    zone = make_zone("abcd", labels={name: {"vault": "yes"} for name in "bcd"})
    zone.client().wait(zone.client().deploy(shop()))
    for name in "bcd":
        zone.machines[name].power_off()
    zone.join("z", zone.client().token(labels={"vault": "yes"}))
    zone.run_for(60)
    assert zone.running("shop") == []
    assert "if those are gone, deploy it again" in zone.client().tasks("shop")[0].detail
    zone.client().deploy(shop())
    zone.run_for(400)
    assert password_of(zone) == PASSWORD


def test_an_environment_costs_a_deploy_no_further_call(zone, written, monkeypatch):
    made, client = [], zone.client()
    call = client._connection.call
    monkeypatch.setattr(client._connection, "call", lambda *words: made.append(words[0].name) or call(*words))
    rounds = []
    for name, texts in {"bare": ["{}", "{}"], "sealed": ["{A: one}", "{A: two}"]}.items():
        for number, text in enumerate(texts):
            text = f"services: {{web: {{image: 'app:{number}', environment: {text}}}}}"
            client.deploy(replace(compose := written(text), stack=replace(compose.stack, name=name)))
        rounds.append([each for each in made if each != "Find"])
        made.clear()
    assert rounds[0] == rounds[1]
    zone.network.reset_counts()
    zone.run_for(5)
    assert zone.network.calls["FindKeys"] + zone.network.calls["ReadKeys"] == 0


def test_a_key_that_no_node_has_fails_the_start(make_zone, shop):
    zone = make_zone("abcd", labels={name: {"vault": "yes"} for name in "bcd"})
    zone.client().wait(zone.client().deploy(shop()))
    for name in "bcd":
        zone.machines[name].power_off()
    zone.run_for(60)
    for name in "bcd":
        zone.client().remove_node(name)
    zone.join("z", zone.client().token(labels={"vault": "yes"}))
    zone.run_for(60)
    assert "deploy it again" in zone.events("start-failed")[0].message


def test_an_update_waits_while_the_only_node_with_its_key_is_off(written):
    with closing(Zones("a1 s1 s2")) as fleet:
        client = fleet.client("a1")
        client.wait(client.deploy(written(PLAIN % ("one", "node.zone == s")), zone="a"))
        gateway = next(n for n in ("s1", "s2") if fleet.machines[n].agent.membership.is_gateway)
        fleet.isolate("s")
        fleet.run_for(60)
        client.deploy(written(PLAIN % ("two", "node.zone == s")))
        fleet.machines[gateway].power_off()
        fleet.run_for(60)
        fleet.heal()
        fleet.run_for(240)
        fleet.start(gateway)
        fleet.run_for(60)
        assert password_of(fleet) == "two"


def test_a_binding_from_before_the_data_was_deleted_gets_its_zone_no_key(written):
    text = """
    services:
      db:
        image: app:1
        environment: [A=%s]
        volumes: ["data:/data"]
        deploy: {placement: {constraints: [%s]}}
    volumes: {data: {}}
    """
    with closing(Zones("a1 s1")) as fleet:
        client, s1 = fleet.client("a1"), fleet.machines["s1"].agent

        def keys_given(proofs):
            (service,) = fleet.machines["a1"].agent.records.instances["shop"].stack.services.values()
            query = KeyQuery("shop", service.key_names, s1.records.entries["card/s1"].signed, proofs, "a")
            return fleet.loop.run(s1._zone_client.call("a", calls.FIND_KEYS, query)).sealed

        client.wait(client.deploy(written(text % ("one", "node.zone == s")), zone="a"))
        kept = tuple(entry.signed for entry in s1.records.instances["shop"].bindings.values())
        assert kept
        client.wait(client.remove("shop", volumes=True))
        client.wait(client.deploy(written(text % ("two", "")), zone="a"))
        assert (fleet.host_of("shop"), keys_given(kept)) == ("a1", ())


@pytest.mark.parametrize("eligible", ["b", "bcd"])
def test_a_rollback_works_after_all_eligible_nodes_were_replaced(make_zone, shop, eligible):
    zone = make_zone(f"a{eligible}", labels={name: {"vault": "yes"} for name in eligible})
    client = zone.client("a")
    client.wait(client.deploy(shop()))
    client.wait(client.deploy(shop(password="next", token="next")))
    client.wait(client.restart("shop"))
    for gone, new in zip(eligible, "xyz", strict=False):
        zone.join(new, client.token(labels={"vault": "yes"}))
        zone.run_for(30)
        zone.machines[gone].power_off()
        zone.run_for(60)
    client.wait(client.roll_back("shop"))
    assert password_of(zone) == PASSWORD
    assert TOKEN.encode() in zone.launches("web")[0].blobs.values()


def test_a_node_may_have_the_keys_of_a_past_version_if_it_meets_both_constraints(make_zone, written):
    """So it can start a task of that version again after it has lost its state."""
    zone = make_zone("abcd", labels={name: {"vault": "yes"} for name in "bcd"})
    client, names = zone.client(), []
    for password, where in (("one", VAULT), ("two", "node.name != d"), ("three", "node.name != d")):
        client.wait(client.deploy(written(PLAIN % (password, where))))
        names += zone.machines["a"].agent.records.instances["shop"].stack.groups[0].key_names

    def is_given(node):
        query = KeyQuery(
            "shop", (names[0],), zone.machines[node].agent.records.entries[f"card/{node}"].signed
        )
        return bool(zone.as_node(node, "b", calls.READ_KEYS, query).names)

    assert list(filter(is_given, "acd")) == ["c"]
