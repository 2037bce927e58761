"""No everyday command deletes, clones, empties or swaps data."""

from contextlib import closing

import pytest

from fogorch.client import FogorchError, InputError, StoreError
from node_agent.runtime.interface import ComposeContainer
from tests.support.shop import Shop, key, on
from tests.support.zones import Zones

DATA = {"volumes": ["data:/data"]}
ONE = {"deploy": {"replicas": 1}}
GLOBAL = {"deploy": {"mode": "global"}}
REPLACE = {"x-fogorch": {"on_loss": "replace"}}


@pytest.fixture
def shop(make_zone, written):
    return Shop(make_zone("abc"), written)


def volumes(zone):
    return {name: sorted(m.engine.volumes) for name, m in zone.machines.items() if m.engine.volumes}


def make_unattractive(shop, node):
    """An auction would now choose any other node."""
    shop.zone.client().taint(node, "busy:avoid")
    shop.zone.run_for(2)


def test_scaling_one_service_does_not_clone_anothers_data(shop):
    shop.deploy(db=DATA, proxy={})
    with pytest.raises(InputError, match=r"another db with empty data; give proxy deploy\.replicas"):
        shop.zone.client().scale("shop", {"proxy": 2})
    assert len(shop.zone.client().history("shop")) == 1

    shop.deploy(db=DATA, proxy=ONE)
    shop.wait(shop.zone.client().scale("shop", {"proxy": 2}))
    assert (len(shop.zone.nodes_of("proxy")), len(shop.zone.nodes_of("db"))) == (2, 1)


def test_data_that_is_named_scales_with_a_warning_and_a_stopped_group_comes_back(shop):
    shop.deploy(db=DATA, proxy={})
    client = shop.zone.client()
    assert "db will have 0 too" in client.scale("shop", {"proxy": 0}).warnings[0]
    shop.wait(client.scale("shop", {"proxy": 1}))
    assert "empty data of its own" in client.scale("shop", {"db": 2}).warnings[0]


@pytest.mark.parametrize("wish", [{"replicas": 2}, {"mode": "global"}])
@pytest.mark.parametrize("db", [DATA, {"image": "postgres:17"}])
def test_a_file_does_not_clone_the_data_of_a_service_that_only_comes_along(shop, wish, db):
    shop.declare("postgres:17", "/var/db")
    proxy = {"network_mode": "service:db", "deploy": wish}
    with pytest.raises(InputError, match=r"db shares .* with proxy.*give it deploy\."):
        shop.submit(db=db, proxy=proxy)
    shop.deploy(db=db | {"deploy": wish}, proxy=proxy)
    assert len(shop.zone.nodes_of("db")) > 1


def test_a_volume_that_the_image_declares_ties_work_to_its_node(shop):
    shop.declare("db:1", "/var/db")
    assert "db:1 declares a volume at /var/db, so db stays" in shop.deploy(db={}).warnings[0]
    home = shop.node("db")
    shop.zone.machines[home].power_off()
    shop.zone.run_for(300)
    assert shop.zone.nodes_of("db") == []


def test_an_images_volume_outlives_a_change_of_group_and_rm_but_not_rm_volumes(shop):
    zone = shop.zone
    shop.declare("db:1", "/var/db")
    shop.deploy(db={})
    home, before = shop.node("db"), volumes(zone)
    make_unattractive(shop, home)
    assert shop.deploy(db=ONE).warnings == ()
    shop.wait(zone.client().remove("shop"))
    assert volumes(zone) == before != {}
    shop.deploy(db={})
    assert (shop.node("db"), volumes(zone)) == (home, before)
    shop.wait(zone.client().remove("shop", volumes=True))
    zone.run_for(5)
    assert volumes(zone) == {}


def test_on_loss_replace_opts_out_and_then_the_volume_goes_with_its_task(shop):
    shop.declare("db:1", "/var/db")
    assert shop.deploy(db=REPLACE).warnings == ()
    home = shop.node("db")
    shop.zone.machines[home].power_off()
    shop.zone.run_for(30)
    assert shop.node("db") != home
    shop.zone.start(home)
    shop.wait(shop.zone.client().remove("shop"))
    shop.zone.run_for(10)
    assert volumes(shop.zone) == {}


def test_a_volume_that_was_kept_once_is_not_deleted_by_a_later_opt_out(shop):
    shop.declare("db:1", "/var/db")
    shop.deploy(db={})
    before = volumes(shop.zone)
    shop.deploy(db=REPLACE)
    shop.wait(shop.zone.client().remove("shop"))
    assert volumes(shop.zone) == before != {}


@pytest.fixture
def unseen(shop):
    assert shop.deploy_unseen(db={}, app={}).warnings == ()
    return shop


def test_a_volume_that_no_deploy_knew_of_holds_its_task_back_all_the_same(unseen):
    zone, home = unseen.zone, unseen.node("db")
    assert "db:/var/db" in zone.events("data-found")[0].message
    with pytest.raises(InputError, match="empty data"):
        zone.client().scale("shop", {"app": 2})
    with pytest.raises(InputError, match="a move copies no data"):
        zone.client().move("shop", "db")
    assert [task.service for task in zone.client().drain(home, timeout_s=30)] == ["app", "db"]
    zone.machines[home].power_off()
    zone.run_for(300)
    assert zone.nodes_of("db") == []


def test_the_next_deploy_binds_an_unknown_volume_and_restarts_nothing(unseen):
    assert "declares a volume" in unseen.deploy(db={}, app={}).warnings[0]
    assert unseen.starts("db") == 1
    with pytest.raises(FogorchError, match="without volume shop/db/0:/var/db"):
        unseen.zone.client().move("shop", "db", to=unseen.zone.other_than(unseen.node("db"))[0])


def test_an_unknown_volume_is_followed_into_another_group_while_its_node_is_away(unseen):
    zone, home = unseen.zone, unseen.node("db")
    zone.machines[home].power_off()
    zone.run_for(30)
    receipt = unseen.submit(db=ONE, app={})
    zone.run_for(60)
    assert zone.nodes_of("db") == []
    zone.start(home)
    unseen.wait(receipt)
    assert unseen.node("db") == home


@pytest.mark.parametrize("first", [{}, {"volumes": ["/var/db"]}], ids=["image", "anonymous"])
@pytest.mark.parametrize(
    "second",
    [
        {"postgres": {"image": "db:1"}},
        {"db": {"volumes": ["data:/var/db"]}},
        {"db": {"image": "db:2"}},
    ],
    ids=["renamed", "given-a-name", "moved-by-the-image"],
)
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_deploy_does_not_start_afresh_beside_a_volume_that_has_no_name(shop, first, second, is_removed):
    shop.declare("db:1", "/var/db")
    shop.declare("db:2", "/var")
    shop.deploy(db=first)
    (kept,) = volumes(shop.zone)[home := shop.node("db")]
    if is_removed:
        shop.wait(shop.zone.client().remove("shop"))
    with pytest.raises(InputError, match=r"db has data at /var/db in a volume with no name.*--allow-empty"):
        shop.submit(**second)
    shop.deploy({"allow_empty": True}, **second)
    assert kept in volumes(shop.zone)[home]


@pytest.mark.parametrize("order", [1, -1])
def test_an_anonymous_volume_and_the_images_own_are_one(shop, order):
    shop.declare("db:1", "/var/db")
    first, second = [{}, {"volumes": ["/var/db"]}][::order]
    shop.deploy(db=first)
    before = shop.engine("db").containers[key("db")].volumes
    shop.deploy(db=second)
    assert shop.engine("db").containers[key("db")].volumes == before


def test_other_storage_at_a_path_is_named_in_a_deploy_and_takes_a_flag_in_a_rollback(shop):
    shop.deploy(db=DATA)
    assert "so far stays in the volume shop_data" in shop.deploy(db={"volumes": ["other:/data"]}).warnings[0]
    with pytest.raises(InputError, match=r"so far stays in the volume shop_other.*--use-existing"):
        shop.zone.client().roll_back("shop")
    shop.wait(shop.zone.client().roll_back("shop", use_existing=True))
    assert shop.engine("db").containers[key("db")].volumes == {"/data": "shop_data"}


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_change_of_where_a_volume_keeps_its_data_is_refused(shop, is_removed):
    nfs = {"data": {"driver_opts": {"type": "nfs", "device": ":/export"}}}
    shop.deploy(db=DATA)
    if is_removed:
        shop.wait(shop.zone.client().remove("shop"))
    with pytest.raises(InputError, match="driver and driver_opts cannot change"):
        shop.submit(db=DATA, volumes=nfs)
    shop.deploy(db=DATA, volumes={"data": {"driver": "local", "labels": {"backup": "daily"}}})
    shop.wait(shop.zone.client().remove("shop", volumes=True))
    shop.deploy(db=DATA, volumes=nfs)


def test_a_network_with_a_name_is_not_reported_as_made_internal(shop):
    shop.deploy(db={"networks": ["back"]}, networks={"back": {"name": "back"}})
    with pytest.raises(InputError, match="the network back is in use"):
        shop.submit(db={"networks": ["back"]}, networks={"back": {"name": "back", "internal": True}})


@pytest.mark.parametrize("path", ["/srv/shop/db", "/srv/shop"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_work_follows_a_path_on_its_node_whatever_the_service_is_called(shop, path, is_removed):
    shop.deploy(db=ONE | {"volumes": ["/srv/shop/db:/data"]})
    make_unattractive(shop, home := shop.node("db"))
    if is_removed:
        shop.wait(shop.zone.client().remove("shop"))
    shop.deploy(postgres=ONE | {"volumes": [f"{path}:/data"]})
    assert shop.node("postgres") == home


@pytest.mark.parametrize("node", "abc")
def test_new_work_goes_where_its_data_is_already(shop, node):
    for machine in shop.zone.machines.values():
        machine.engine.paths |= {"/etc/ssl"}
    shop.zone.machines[node].engine.volumes.add("shop_data")
    shop.zone.machines[node].engine.paths |= {"/opt/models"}
    model = ONE | {"volumes": ["/opt/models:/models:ro", "/etc/ssl:/ssl:ro"]}
    shop.deploy(model=model)
    make_unattractive(shop, node)
    shop.deploy(model=model, db=ONE | {"volumes": ["data:/data", "/etc/ssl:/ssl"]})
    assert (shop.node("db"), shop.node("model")) == (node, node)


def test_new_work_waits_for_the_node_with_its_data_and_says_so(shop):
    shop.zone.machines["b"].engine.volumes.add("shop_data")
    shop.zone.client().cordon("b")
    shop.submit(db=DATA)
    shop.zone.run_for(30)
    assert "2 nodes without its data, 1 closed to new work" in shop.details()


def test_services_whose_data_is_on_two_nodes_are_not_merged_onto_one(shop):
    shop.deploy(db=on("a") | DATA | REPLACE, cache=on("b") | {"volumes": ["other:/data"]} | REPLACE)
    with pytest.raises(InputError, match="has its data on both b and a"):
        shop.submit(db=DATA, cache={"volumes": ["other:/data"]})


@pytest.mark.parametrize("placed", [GLOBAL, on("b")], ids=["global", "bound"])
@pytest.mark.parametrize("mounts", [["data:/data"], ["/srv/db:/data"], ["./db:/data"], []], ids=str)
def test_data_that_has_gone_is_not_made_anew_until_a_user_says_so(make_zone, written, placed, mounts):
    shop = Shop(zone := make_zone("abc", checked=False), written)
    shop.declare("db:1", "/data")
    shop.deploy(db=placed | {"volumes": mounts})
    machine = zone.machines["b"]
    machine.power_off()
    machine.engine.containers.clear()
    machine.engine.launches.clear()
    machine.engine.volumes.clear()
    machine.engine.files.remove("shop")
    machine.engine.paths = frozenset()
    zone.start("b")
    zone.run_for(60)
    assert "b" not in zone.nodes_of("db")
    assert "is missing on b; restore it, or start afresh with `fogorch move shop db --to b" in shop.details()

    zone.client().move("shop", "db", to="b", allow_empty=True)
    zone.run_for(90)
    assert "b" in zone.nodes_of("db")


def test_a_move_back_does_not_use_the_old_copy_unasked(shop):
    client, zone = shop.zone.client(), shop.zone
    shop.deploy(db=DATA)
    first = shop.node("db")
    for node in zone.other_than(first):
        shop.wait(client.move("shop", "db", to=node, allow_empty=True))
    for options in ({"to": first}, {"to": first, "allow_empty": True}, {"to": first, "force": True}, {}):
        with pytest.raises(FogorchError, match=r"an older copy of volume shop_data.*--use-existing"):
            client.move("shop", "db", **options)
    shop.wait(client.move("shop", "db", to=first, use_existing=True))
    assert shop.node("db") == first


def test_a_move_needs_the_paths_on_the_new_node_too(shop):
    shop.deploy(db={"volumes": ["/srv/db:/data"]})
    target = shop.zone.other_than(shop.node("db"))[0]
    with pytest.raises(FogorchError, match="without /srv/db; a move copies no data"):
        shop.zone.client().move("shop", "db", to=target)
    shop.zone.machines[target].engine.paths |= {"/srv/db"}
    shop.wait(shop.zone.client().move("shop", "db", to=target, use_existing=True))
    assert shop.node("db") == target


def test_work_that_roams_says_when_it_finds_its_old_data(shop):
    shop.deploy(db=DATA | REPLACE)
    first = shop.node("db")
    shop.wait(shop.zone.client().move("shop", "db"))
    assert shop.zone.events("old-data") == []
    shop.wait(shop.zone.client().move("shop", "db", to=first))
    assert "finds volume shop_data" in shop.zone.events("old-data")[0].message


@pytest.mark.parametrize("command", ["rm", "scale"])
def test_the_old_data_does_not_come_back_while_nothing_runs_either(make_zone, written, command):
    shop = Shop(make_zone("abc", checked=False), written)
    client = shop.zone.client()
    shop.deploy(db=DATA)
    shop.deploy(db=DATA | REPLACE)
    shop.wait(client.move("shop", "db"))
    shop.wait(client.remove("shop") if command == "rm" else client.scale("shop", {"db": 0}))
    with pytest.raises(InputError, match="would go back to the data"):
        shop.submit(db=DATA)


def test_waiting_for_its_node_again_does_not_bring_the_old_data_back(make_zone, written):
    shop = Shop(make_zone("abc", checked=False), written)
    shop.deploy(db=DATA)
    shop.deploy(db=DATA | REPLACE)
    shop.wait(shop.zone.client().move("shop", "db"))
    present = shop.node("db")
    with pytest.raises(InputError, match=f"would go back to the data.*--to {present} --force"):
        shop.submit(db=DATA)
    shop.zone.client().move("shop", "db", to=present, force=True)
    shop.deploy(db=DATA)
    assert (shop.node("db"), shop.starts("db")) == (present, 2)


def test_rm_volumes_that_no_disk_takes_deletes_nothing(shop):
    zone = shop.zone
    shop.deploy(db=DATA)
    before = volumes(zone)
    for machine in zone.machines.values():
        machine.store.is_full = True
    with pytest.raises(StoreError):
        zone.client().remove("shop", volumes=True)
    zone.run_for(60)
    for machine in zone.machines.values():
        machine.store.is_full = False
    zone.run_for(60)
    assert (volumes(zone), shop.starts("db"), shop.states()) == (before, 1, {"db": "running"})


def test_rm_volumes_frees_a_full_disk_once_another_holds_the_request(shop):
    shop.deploy(db=DATA)
    home = shop.node("db")
    shop.zone.machines[home].store.is_full = True
    shop.zone.client(home).remove("shop", volumes=True)
    shop.zone.run_for(10)
    assert volumes(shop.zone) == {}


def test_rm_volumes_deletes_a_volume_that_was_copied_for_a_move(shop):
    shop.deploy(db=DATA)
    target = shop.zone.other_than(shop.node("db"))[0]
    shop.zone.loop.run(shop.zone.machines[target].engine.create_volume("shop_data"))
    shop.zone.run_for(1)
    shop.wait(shop.zone.client().move("shop", "db", to=target, use_existing=True))
    shop.wait(shop.zone.client().remove("shop", volumes=True))
    shop.zone.run_for(5)
    assert volumes(shop.zone) == {}


def test_data_waits_for_the_zone_that_was_named_unless_the_file_names_another(written):
    with closing(Zones("n1 s1")) as fleet:
        shop = Shop(fleet, written)
        fleet.client().cordon("n1")
        south = {"deploy": {"placement": {"constraints": ["node.zone == s"]}}, "volumes": ["other:/data"]}
        services = {"db": ONE | DATA, "web": ONE, "archive": south}
        preview = fleet.client().preview(shop.file(**services), zone="n")
        assert "would wait" in next(each.summary for each in preview.placements if each.group == "db")
        shop.submit({"zone": "n"}, **services)
        fleet.run_for(60)
        receipt = shop.submit(**services | {"web": ONE | {"image": "web:2"}})
        fleet.run_for(60)
        assert [fleet.nodes_of(name) for name in services] == [[], ["s1"], ["s1"]]
        fleet.client().uncordon("n1")
        shop.wait(receipt)
        assert shop.node("db") == "n1"


def test_state_that_is_put_back_from_a_copy_does_not_repeat_an_old_rm_volumes(make_zone, written):
    shop = Shop(zone := make_zone("abc", checked=False), written)
    shop.deploy(db=on("b") | DATA)
    machine, copy = zone.machines["b"], zone.machines["b"].store.copy()
    shop.wait(zone.client().remove("shop", volumes=True))
    shop.deploy(db=on("b") | DATA)
    machine.kill_agent()
    machine.store._tables = copy
    zone.start("b")
    zone.run_for(60)
    assert (shop.starts("db"), shop.states()) == (2, {"db": "running"})


@pytest.mark.parametrize("command", ["rm", "scale"])
def test_a_volume_that_no_deploy_knew_of_is_found_again_after_its_task_has_gone(unseen, command):
    home, client = unseen.node("db"), unseen.zone.client()
    unseen.wait(client.remove("shop") if command == "rm" else client.scale("shop", {"db": 0}))
    unseen.zone.machines[home].power_off()
    unseen.set_registry(False)
    unseen.zone.run_for(30)
    receipt = unseen.submit(db={}, app={})
    unseen.zone.run_for(60)
    assert unseen.zone.nodes_of("db") == []
    unseen.zone.start(home)
    unseen.wait(receipt)
    assert unseen.node("db") == home


@pytest.mark.parametrize(
    "second", [{"db": {"image": "db:18"}}, {"pg": {"image": "db:2"}}, {"db": {"image": "db:2"} | DATA}]
)
def test_an_unknown_volume_is_not_left_behind_by_a_deploy_that_changes_the_image(shop, second):
    shop.deploy_unseen(db={})
    shop.declare("db:18", "/var")
    shop.declare("db:2", "/var/db/pg")
    with pytest.raises(InputError, match="in a volume with no name"):
        shop.submit(**second)


def test_an_unknown_volume_counts_in_a_group_that_has_other_data(shop):
    shop.deploy_unseen(db={}, app=DATA)
    with pytest.raises(InputError, match="another app and db with empty data"):
        shop.zone.client().scale("shop", {"app": 2})
    with pytest.raises(InputError, match="a volume that its image declares"):
        shop.zone.client().move("shop", "app")


def test_an_unknown_volume_is_not_bound_while_its_zone_is_out_of_reach(written):
    with closing(Zones("n1 s1")) as fleet:
        shop = Shop(fleet, written)
        fleet.client().cordon("n1")
        shop.deploy_unseen({"zone": "n"}, db={})
        fleet.isolate("s")
        fleet.run_for(60)
        with pytest.raises(InputError, match="db has its data in zone s, which does not answer"):
            fleet.client("n1").deploy(shop.file(db={}))


@pytest.mark.parametrize("is_known", [False, True])
def test_a_new_image_does_not_get_an_anonymous_volume_in_place_of_the_old_ones(shop, is_known):
    shop.declare("db:1", "/var/db")
    shop.deploy(db={})
    shop.set_registry(is_known)
    with pytest.raises(InputError, match="in a volume with no name"):
        shop.submit(db={"image": "db:2", "volumes": ["/var/db"]})


def test_an_anonymous_volume_stays_while_it_is_not_known_whether_the_new_image_declares_it(shop):
    shop.deploy(db={"volumes": ["/var/db"]})
    before = shop.engine("db").containers[key("db")].volumes
    shop.set_registry(False)
    shop.deploy(db={"image": "db:2"})
    assert shop.engine("db").containers[key("db")].volumes == before


@pytest.mark.parametrize(("first", "second"), [({"deploy": {"replicas": 2}}, GLOBAL), (GLOBAL, ONE)])
def test_a_change_of_mode_does_not_drop_copies_with_data_unasked(shop, first, second):
    shop.deploy(db=DATA | first)
    with pytest.raises(InputError, match="--allow-empty"):
        shop.submit(db=DATA | second)


def test_groups_with_data_on_two_nodes_can_be_merged_on_purpose(make_zone, written):
    shop, other = Shop(make_zone("abc", checked=False), written), {"volumes": ["other:/data"]}
    shop.deploy(db=on("a") | DATA, cache=on("b") | other)
    with pytest.raises(InputError, match="would go on with that on b alone"):
        shop.submit(db=DATA, cache=other)
    shop.deploy({"allow_empty": True}, db=DATA, cache=other)
    assert (shop.node("db"), shop.node("cache")) == ("b", "b")


def test_a_path_that_a_long_removed_service_has_elsewhere_is_named(shop):
    shop.deploy(db=on("a") | DATA, old=on("b") | {"volumes": ["/var/log/shop:/log"]})
    shop.deploy(db=on("a") | DATA)
    with pytest.raises(InputError, match="has its data on both a and b"):
        shop.submit(db=on("a") | {"volumes": ["data:/data", "/var/log/shop:/log"]})


def test_work_is_not_tied_to_a_node_that_its_constraints_rule_out(shop):
    shop.deploy(old=on("a") | {"volumes": ["/srv/old:/data"]})
    browser = on("b") | {"volumes": ["/srv:/srv"]}
    with pytest.raises(InputError, match="has its data on a, which its constraints rule out"):
        shop.submit(browser=browser)
    shop.deploy({"allow_empty": True}, browser=browser)


def test_rm_volumes_spares_a_volume_that_has_become_external(shop):
    shop.deploy(db=on("b") | DATA)
    stopped = {"deploy": on("b")["deploy"] | {"replicas": 0}}
    shop.deploy(db=stopped | DATA, volumes={"data": {"external": True, "name": "shop_data"}})
    shop.wait(shop.zone.client().remove("shop", volumes=True))
    shop.zone.run_for(5)
    assert volumes(shop.zone) == {"b": ["shop_data"]}


def test_a_path_that_a_move_left_behind_is_not_taken_up_after_rm_volumes(shop):
    db, client = {"volumes": ["/srv/db:/data"]}, shop.zone.client()
    shop.deploy(db=db)
    new = shop.zone.other_than(shop.node("db"))[0]
    shop.zone.machines[new].engine.paths |= {"/srv/db"}
    shop.wait(client.move("shop", "db", to=new, use_existing=True))
    shop.wait(client.remove("shop", volumes=True))
    make_unattractive(shop, new)
    shop.deploy(db=db)
    assert shop.node("db") == new


@pytest.mark.parametrize(
    "services",
    [
        {"db": {}, "exporter": {"network_mode": "service:db"} | REPLACE},
        {"db": {"x-fogorch": {"on_loss": "fence"}}},
    ],
)
def test_only_its_own_opt_out_makes_a_services_volume_disposable(shop, services):
    shop.declare("db:1", "/var/db")
    assert "whose data does not follow db to another node" in str(shop.deploy(**services).warnings)
    shop.wait(shop.zone.client().remove("shop"))
    assert volumes(shop.zone)


def test_a_node_that_has_missed_the_end_of_an_opt_out_keeps_the_volume(shop):
    shop.declare("db:1", "/var/db")
    shop.deploy(db=on("c") | REPLACE)
    shop.zone.cut_off("c")
    shop.submit(db=on("c"))
    shop.zone.client().remove("shop")
    shop.zone.heal()
    shop.zone.run_for(60)
    assert (shop.zone.nodes_of("db"), list(volumes(shop.zone))) == ([], ["c"])


def test_a_service_gets_its_first_volume_after_a_move(shop):
    proxy = ["/var/run/docker.sock:/var/run/docker.sock"]
    shop.deploy(db=DATA, proxy={"volumes": proxy})
    target = shop.zone.other_than(shop.node("db"))[0]
    shop.zone.loop.run(shop.zone.machines[target].engine.create_volume("shop_data"))
    shop.zone.run_for(1)
    shop.wait(shop.zone.client().move("shop", "db", to=target, use_existing=True))
    shop.deploy(db=DATA, proxy={"volumes": [*proxy, "other:/certs"]})
    assert shop.zone.events("start-failed") == []


def test_the_driver_of_a_volume_that_was_never_made_can_be_corrected(shop):
    shop.submit(db=on("z") | DATA, volumes={"data": {"driver": "nsf"}})
    assert shop.submit(db=on("z") | DATA, volumes={"data": {"driver": "nfs"}}).changed


def in_folder(name):
    return {"volumes": [{"type": "volume", "source": "data", "target": "/data", "volume": {"subpath": name}}]}


SWAPS = {
    "name": ({"db": DATA}, {"db": DATA, "volumes": {"data": {"name": "v2"}}}),
    "subpath": ({"db": in_folder("a")}, {"db": in_folder("b")}),
    "target": ({"db": {"volumes": ["data:/var/pg/data"]}}, {"db": {"volumes": ["other:/var/pg"]}}),
}


@pytest.mark.parametrize(("first", "second"), SWAPS.values(), ids=SWAPS)
def test_a_swap_is_seen_whichever_key_makes_it(shop, first, second):
    shop.deploy(**first)
    assert "its data so far stays in" in shop.deploy(**second).warnings[0]
    with pytest.raises(InputError, match="--use-existing"):
        shop.zone.client().roll_back("shop")


def test_another_key_for_the_same_volume_is_no_swap(shop):
    shop.deploy(db=DATA)
    assert shop.deploy(db={"volumes": ["pg:/data"]}, volumes={"pg": {"name": "shop_data"}}).warnings == ()


@pytest.mark.parametrize(
    "second", [{"db": {"volumes": ["data:/var/db"]}}, {"db": {"image": "db:2"}}, {"pg": {"image": "db:1"}}]
)
def test_a_rollback_knows_of_a_volume_that_its_version_did_not(shop, second):
    shop.declare("db:2", "/var")
    shop.deploy_unseen(db={})
    shop.deploy({"allow_empty": True}, **second)
    with pytest.raises(InputError, match="--use-existing"):
        shop.zone.client().roll_back("shop")


def test_a_rollback_takes_back_an_anonymous_volume(shop):
    shop.deploy(db={})
    shop.deploy(db={"volumes": ["/app/node_modules"]})
    shop.wait(shop.zone.client().roll_back("shop"))
    assert not shop.engine("db").containers[key("db")].volumes


def test_a_rollback_to_an_image_without_a_volume_lets_the_service_fail_over(shop):
    shop.declare("db:2", "/cache")
    shop.deploy(db={})
    shop.deploy(db={"image": "db:2"})
    shop.wait(shop.zone.client().roll_back("shop"))
    shop.zone.machines[shop.node("db")].power_off()
    shop.zone.run_for(60)
    assert shop.zone.nodes_of("db")


def test_a_service_that_comes_back_into_the_file_waits_for_its_images_volume(shop):
    shop.deploy_unseen(db=ONE, app=ONE)
    home = shop.node("db")
    shop.deploy(app=ONE)
    shop.deploy(app=ONE, web=ONE)
    shop.zone.machines[home].power_off()
    shop.zone.run_for(30)
    shop.submit(db=ONE, app=ONE)
    shop.zone.run_for(60)
    assert shop.zone.nodes_of("db") == []


def test_a_service_that_comes_back_does_not_use_a_stale_copy(shop):
    shop.deploy(db=ONE | DATA, app=ONE)
    shop.deploy(db=ONE | DATA | REPLACE, app=ONE)
    shop.wait(shop.zone.client().move("shop", "db"))
    shop.deploy(app=ONE)
    with pytest.raises(InputError, match="would go back to the data that it once had"):
        shop.submit(db=ONE | DATA, app=ONE)


def test_a_volume_outweighs_any_number_of_paths(shop):
    shop.zone.machines["b"].engine.volumes.add("shop_data")
    shop.zone.machines["c"].engine.paths |= {"/var/log/app", "/mnt/backup"}
    shop.deploy(db={"volumes": ["data:/data", "/var/log/app:/log", "/mnt/backup:/backup"]})
    assert shop.node("db") == "b"


def test_an_unseen_image_that_moves_its_volume_is_not_started_empty(shop):
    shop.declare("db:1", "/var/db")
    shop.declare("db:2", "/var")
    shop.deploy(db={})
    before = volumes(shop.zone)
    shop.set_registry(False)
    with pytest.raises(InputError, match="pg would start without it"):
        shop.submit(pg={"image": "db:2"})
    with pytest.raises(FogorchError, match=r"rolled back.*without its data at /var/db"):
        shop.deploy(db={"image": "db:2"})
    assert volumes(shop.zone) == before
    shop.deploy({"allow_empty": True}, db={"image": "db:2"})
    assert list(shop.engine("db").containers[key("db")].volumes) == ["/var"]


@pytest.mark.parametrize("placed", [on("b"), GLOBAL])
def test_a_backup_of_a_databases_path_can_be_dropped_without_a_flag(shop, placed):
    db = on("a") | {"volumes": ["/srv/db:/data"]}
    shop.deploy(db=db, backup=placed | {"volumes": ["/srv:/srv"]})
    shop.deploy(db=db)
    assert (shop.node("db"), shop.starts("db")) == ("a", 1)


def test_global_data_that_a_losing_rm_volumes_has_deleted_is_reported_missing(shop):
    shop.deploy(db=GLOBAL | DATA)
    shop.zone.partition("ab", "c")
    shop.zone.run_for(10)
    for number in (2, 3):
        shop.zone.client("a").deploy(shop.file(db=GLOBAL | DATA, web={"image": f"web:{number}"}))
    shop.zone.client("c", forgetful=True).remove("shop", volumes=True)
    shop.zone.run_for(10)
    shop.zone.heal()
    shop.zone.run_for(60)
    assert "volume shop_data is missing on c" in shop.details()
    shop.wait(shop.zone.client().move("shop", "db", to="c", allow_empty=True))
    assert sorted(shop.zone.nodes_of("db")) == ["a", "b", "c"]


def test_work_with_data_waits_until_compose_has_let_go_of_it(shop):
    engine = shop.zone.machines["b"].engine
    engine.of_compose = (ComposeContainer("shop", "db", ("/var/db",)), ComposeContainer("other", "db"))
    engine.halt(0)
    engine.resume()
    shop.declare("db:1", "/var/db")
    shop.zone.run_for(10)
    shop.submit(db={})
    shop.zone.run_for(30)
    assert shop.zone.nodes_of("db") == []
    assert "Compose still has db (copy db:/var/db into a named volume, and then run" in shop.details()


def test_a_user_chooses_among_several_copies_of_a_volume(shop):
    for node in "bc":
        shop.zone.machines[node].engine.volumes.add("shop_data")
    shop.submit(db=DATA)
    shop.zone.run_for(30)
    assert shop.details().startswith("2 nodes with one of several copies of its data")
    shop.deploy(db=on("c") | DATA)
    assert shop.node("db") == "c"


def test_a_refused_move_names_all_that_is_to_be_copied_and_from_where(shop):
    shop.declare("db:1", "/var/db")
    shop.deploy(db={}, uploads=DATA)
    home = shop.node("db")
    target = shop.zone.other_than(home)[0]
    with pytest.raises(FogorchError) as refusal:
        shop.zone.client().move("shop", "db", to=target)
    for node in (home, target):
        name = shop.zone.machines[node].engine.image_volume_name(key("db"), "/var/db")
        assert f"volume {name} for db:/var/db, volume shop_data" in str(refusal.value)


@pytest.mark.parametrize("first", ["data:/var/db", "/srv/db:/var/db"])
@pytest.mark.parametrize("second", [[], ["/var/db"]])
def test_a_path_that_loses_its_source_does_not_start_empty(shop, first, second):
    shop.declare("db:1", "/var/db")
    shop.deploy(db={"volumes": [first]})
    with pytest.raises(InputError, match=r"db has data at /var/db in .*, and would start without it"):
        shop.submit(db={"volumes": second})
