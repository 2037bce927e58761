"""Which of many shops a stack's keys go to, and that the work does not depend on the others."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.blobs.keys import open_box, unwrap
from fogorch.errors import FogorchError
from fogorch.records.assignments import assignment_key
from fogorch.records.blobs import Audience
from fogorch.rpc import calls
from fogorch.rpc.messages import Wanted
from node_agent.blobs.holders import Holders
from node_agent.blobs.key_store import BLOB_KEYS
from tests.node_agent.blobs.test_keys import PASSWORD, PLAIN, VAULT, Wiretap, password_of
from tests.support.zones import Zones

SHOPS, LABELS = ["s1", "t1", "u1", "v1"], {"vault": "yes"}


def chain(office="a1"):
    """A head office that may not run the work, and four shops that may."""
    return closing(Zones(" ".join([office, *SHOPS]), labels=dict.fromkeys(SHOPS, LABELS)))


def with_keys(fleet):
    return [node for node, machine in fleet.machines.items() if machine.store.table(BLOB_KEYS)]


@pytest.mark.parametrize("office", ["a1", "a1 a2"])
def test_only_the_shop_that_is_given_the_work_gets_its_key(written, monkeypatch, office):
    with chain(office) as fleet:
        tap, client = Wiretap(fleet, monkeypatch), fleet.client("a1")
        for password in ("one", "two"):
            client.wait(client.deploy(written(PLAIN % (password, VAULT)), zone="a"))
            assert password_of(fleet) == password
            assert [node for node in fleet.machines if tap.loot(node)[1]] == [fleet.host_of("shop")]


def test_a_new_stack_reaches_its_shop_while_the_signer_is_off(written):
    with chain("a1 a2") as fleet:
        fleet.machines["a1"].power_off()
        fleet.run_for(60)
        fleet.client("a2").wait(fleet.client("a2").deploy(written(PLAIN % (PASSWORD, VAULT)), zone="a"))
        assert password_of(fleet) == PASSWORD


def test_a_shop_that_was_away_gets_an_update_while_all_others_are_off(written):
    with chain() as fleet:
        client = fleet.client("a1")
        client.wait(client.deploy(written(PLAIN % ("one", VAULT)), zone="a"))
        host = fleet.host_of("shop")
        fleet.isolate(host[0])
        fleet.run_for(30)
        client.deploy(written(PLAIN % ("two", VAULT)))
        for node in (node for node in SHOPS if node != host):
            fleet.machines[node].power_off()
        fleet.heal()
        fleet.run_for(120)
        assert password_of(fleet) == "two"


@pytest.mark.parametrize("command", ["deploy", "restore"])
def test_lost_keys_come_back_to_the_shop_that_has_the_work(written, tmp_path, command):
    with chain() as fleet:
        client, compose = fleet.client("a1"), written(PLAIN % (PASSWORD, VAULT))
        client.wait(client.deploy(compose, zone="a"))
        client.back_up(tmp_path / "backup", "a passphrase")
        host = fleet.host_of("shop")
        fleet.enrol(spare := f"{host[0]}2", labels=LABELS)
        fleet.start(spare)
        fleet.run_for(30)
        for node in (*SHOPS, spare):
            fleet.machines[node].power_off()
        fleet.machines[spare].store.table(BLOB_KEYS).clear()
        fleet.start(spare)
        fleet.run_for(120)
        assert fleet.running("shop") == []
        client.deploy(compose) if command == "deploy" else client.restore(tmp_path / "backup", "a passphrase")
        fleet.run_for(60)
        assert (fleet.host_of("shop"), with_keys(fleet)) == (spare, [host, spare])


def test_a_shop_gets_no_key_to_a_group_with_equal_constraints_that_runs_elsewhere(written, monkeypatch):
    text = f"""
    services:
      db: {{image: app:1, environment: [A=one], deploy: {{placement: {{constraints: [{VAULT}]}}}}}}
      probe:
        image: app:1
        environment: [A=two]
        deploy: {{mode: global, placement: {{constraints: [{VAULT}]}}}}
    """
    with chain("a1 a2") as fleet:
        tap = Wiretap(fleet, monkeypatch)
        fleet.client("a1").wait(fleet.client("a1").deploy(written(text), zone="a"))
        fleet.run_for(30)
        db = fleet.machines["a1"].agent.records.instances["shop"].stack.services["db"].sealed.name
        assert [node for node in SHOPS if db in str(tap.loot(node)[1])] == fleet.nodes_of("db")
        assert with_keys(fleet) == SHOPS


def test_a_shop_that_has_not_been_given_the_work_gets_no_registry_login(written, monkeypatch):
    monkeypatch.setattr("fogorch.client.deploy.login_for", lambda image: b"a login")
    with chain() as fleet:
        client, asked = fleet.client("a1"), []
        call = client._connection.call
        monkeypatch.setattr(client._records.connection, "call", lambda *w: asked.append(w) or call(*w))
        for _ in range(2):
            client.wait(client.deploy(written(PLAIN % (PASSWORD, VAULT)), zone="a", with_registry_auth=True))
        queries = [query for name, query in asked if name is calls.RESOLVE]
        assert [query.node for query in queries if query.credentials] == [fleet.host_of("shop")]


def test_the_node_that_a_user_deploys_through_cannot_name_itself_as_a_reader(written, monkeypatch):
    honest = Holders.on_find_anywhere

    async def with_itself(self, caller, query):
        found = await honest(self, caller, query)
        return replace(found, records=(self._records.entries[f"card/{self._me}"].signed, *found.records))

    monkeypatch.setattr(Holders, "on_find_anywhere", with_itself)
    with closing(Zones("a1 a2 a3 x1")) as fleet:
        fleet.client("x1").wait(fleet.client("x1").deploy(written(PLAIN % (PASSWORD, "")), zone="a"))
        (box,) = fleet.machines["a1"].agent.records.instances["shop"].stack.key_boxes
        keys = {node: machine.enrolment.credentials.key for node, machine in fleet.machines.items()}
        assert [node for node in keys if open_box(box, unwrap(box.key, keys[node]))] == ["a1", "a2", "a3"]


def test_a_removed_node_is_no_reader_though_its_zone_proposes_it(monkeypatch):
    honest, cards = Holders.on_find, []

    async def behind(self, caller, query):
        found = await honest(self, caller, query)
        return replace(found, records=(*found.records, *cards))

    monkeypatch.setattr(Holders, "on_find", behind)
    with closing(Zones("a1 s1 s2")) as fleet:
        client = fleet.client("a1")
        cards.append(fleet.machines["s2"].agent.records.entries["card/s2"].signed)
        assert cards[0] in client._connection.call(calls.FIND_HOLDERS, Audience("shop", "s")).records
        client.remove_node("s2")
        fleet.run_for(10)
        assert cards[0] not in client._connection.call(calls.FIND_HOLDERS, Audience("shop", "s")).records


def test_a_provider_may_ask_which_zones_have_its_own_stack_and_no_other(zone):
    connection = zone.client(user=zone.add_user("shop"))._connection
    assert connection.call(calls.FIND, Wanted((assignment_key("shop", "default"),))).records == ()
    with pytest.raises(FogorchError):
        connection.call(calls.FIND, Wanted((assignment_key("other", "default"),)))
