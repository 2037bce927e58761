"""Blobs on slow, broken and metered links, on virtual time."""

from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from fogorch.client import DeniedError, FogorchError, InputError, NotFoundError, UnreachableError
from fogorch.client.zone_settings import parse_rate
from fogorch.codec import wire
from fogorch.errors import StoreError
from fogorch.records.blobs import ChunkReply
from fogorch.rpc import calls
from node_agent.blobs import store
from node_agent.settings import LAN
from sim.contents import BundleLocation
from sim.stacks import MIB
from tests.support.zones import Zones

SLOW = 30_000
SITE = """
services:
  web:
    image: app:1
    volumes: ["./site:/site:ro"]
    deploy: {{mode: global, placement: {{constraints: [{}]}}}}
"""


@pytest.fixture
def site(written, tmp_path):
    """Makes a stack with one file of random bytes. The same seed gives the same bytes."""

    def site(where, size_bytes, seed=0, edit=lambda content: content):
        folder = written("services: {web: {image: a}}").files[0].parent
        (folder / "site").mkdir(exist_ok=True)
        (folder / "site/data").write_bytes(content := edit(Random(seed).randbytes(size_bytes)))
        site.content = content
        return written(SITE.format(where))

    return site


def data_on(world, node):
    return world.machines[node].engine.files.get(BundleLocation("shop", 0, "site"), {}).get("data")


def await_data(world, site, *nodes, limit_s=600):
    until = world.now + limit_s
    while any(data_on(world, node) != site.content for node in nodes):
        assert world.now < until
        world.run_for(0.5)


def chunk_bytes(world, node):
    return sum(map(len, world.machines[node].chunk_disk.files.values()))


def troubles(world):
    return [kind for kind in world.event_kinds() if "lost" in kind or kind in ("start-failed", "restarting")]


def test_five_mib_cross_a_slow_link_in_a_zone_beside_probes_and_a_lease(make_zone, site):
    zone = make_zone("abc")
    zone.client().cordon("a"), zone.client().cordon("b")
    zone.client().wait(zone.deploy("till", is_fenced=True))
    link = zone.network.slow_down("c", SLOW)
    zone.run_for(30)
    idle_bytes_per_s, link.carried_bytes, began_at = link.carried_bytes / 30, 0, zone.now
    zone.client("a").deploy(site("node.name == c", 5 * MIB))
    zone.run_for(60)
    assert "fetching its files: 1." in zone.client().tasks("shop")[0].detail
    await_data(zone, site, "c")
    assert zone.now - began_at < 1.2 * 5 * MIB / SLOW
    assert link.carried_bytes - idle_bytes_per_s * (zone.now - began_at) < 1.2 * 5 * MIB
    assert link.longest_wait_s < 0.7 * zone.settings.timing.probe_timeout_s
    zone.run_for(1)
    assert (troubles(zone), zone.starts()) == ([], 2)


def test_an_upload_crosses_a_slow_link_with_progress_and_leaves_the_zones_talking(site):
    with closing(Zones("a1 s1")) as fleet:
        link, began_at, told = fleet.network.slow_down(["s1"], SLOW), fleet.now, []
        fleet.client("a1").deploy(site("node.zone == s", 2 * MIB), on_progress=lambda *n: told.append(n))
        assert fleet.now - began_at < 1.2 * 2 * MIB / SLOW
        assert link.carried_bytes < 1.2 * 2 * MIB
        assert link.longest_wait_s < 0.7 * fleet.settings.timing.probe_timeout_s
        assert len(told) > 100
        assert told[-1][0] == told[-1][1] == max(done for done, _ in told)
        await_data(fleet, site, "s1", limit_s=5)


def test_a_transfer_continues_after_three_cuts_and_a_killed_agent(site):
    with closing(Zones("a1 s1 s2")) as fleet:
        link, began_at, gaps_s = fleet.network.slow_down(["s1", "s2"], SLOW), fleet.now, 0
        fleet.client("a1").deploy(site("node.zone == s", 5 * MIB), zone="a")
        for _ in range(3):
            fleet.run_for(30)
            fleet.isolate("s")
            fleet.run_for(20)
            details = [
                fleet.machines[n].agent.publisher.publish().record.tasks[0].services[0].detail
                for n in ("s1", "s2")
            ]
            assert all("MiB; paused: " in detail or "KiB; paused" in detail for detail in details), details
            fleet.heal()
            gaps_s += 20
        fleet.run_for(30)
        gateway = next(node for node in ("s1", "s2") if fleet.machines[node].agent.membership.is_gateway)
        fleet.machines[gateway].kill_agent()
        fleet.run_for(15)
        fleet.start(gateway)
        await_data(fleet, site, "s1", "s2")
        assert fleet.now - began_at - gaps_s < 1.2 * 5 * MIB / SLOW
        assert link.carried_bytes < 1.2 * 5 * MIB
        assert not fleet.events("start-failed")


def test_an_upload_waits_for_its_link_and_another_run_sends_only_the_rest(make_zone, site):
    zone, compose = make_zone("a"), site("node.name == a", MIB)
    link = zone.network.slow_down("a", SLOW)

    def cut(after_s, for_s):
        zone.loop.call_later(after_s, zone.cut_off, "a")
        zone.loop.call_later(after_s + for_s, zone.heal)

    cut(10, 100)
    cut(145, 1000)
    with pytest.raises(UnreachableError):
        zone.client("a").deploy(compose)
    assert MIB / 2 < chunk_bytes(zone, "a") < MIB
    zone.run_for(1000)
    zone.client("a", forgetful=True).deploy(compose)
    await_data(zone, site, "a")
    assert link.carried_bytes < 1.2 * MIB


def test_a_zone_of_five_fetches_once_and_a_changed_line_costs_a_few_chunks(site):
    with closing(Zones("a1 s1 s2 s3 s4 s5")) as fleet:
        shop = fleet.members("s")
        uplink = fleet.network.slow_down(shop)
        fleet.client("a1").deploy(site("node.zone == s", 20 * MIB), zone="a")
        await_data(fleet, site, *shop)
        assert uplink.carried_bytes < 1.1 * 20 * MIB
        fleet.run_for(60)
        sent, before = fleet.network.sent_bytes, fleet.network.sent_bytes.copy()
        edited = site("node.zone == s", 20 * MIB, edit=lambda old: old[: 9 * MIB] + b"new\n" + old[9 * MIB :])
        fleet.client("a1").deploy(edited)
        await_data(fleet, site, *shop)
        for call in (calls.UPLOAD_CHUNKS, calls.PULL_CHUNKS):
            assert 0 < sent[call.name] - before[call.name] < 100_000


@pytest.mark.parametrize("home", ["a", "s"])
def test_a_zones_rate_limit_holds_for_fetches_and_uploads(site, home):
    with closing(Zones("a1 s1 s2")) as fleet:
        client = fleet.client("a1")
        client.set_zone("s", bytes_per_s=200_000)
        link, began_at = fleet.network.slow_down(fleet.members("s")), fleet.now
        client.deploy(site("node.zone == s", 10 * MIB), zone=home)
        await_data(fleet, site, "s1")
        assert link.carried_bytes / (fleet.now - began_at) == pytest.approx(200_000, rel=0.1)
        client.set_zone("s", bytes_per_s=0)
        client.deploy(site("node.zone == s", 10 * MIB, seed=1))
        await_data(fleet, site, "s1", limit_s=20)


def test_a_bad_rate_is_refused_with_the_cause(zone):
    assert [parse_rate(text) for text in ("200kB/s", "2Mbit/s", "1 MiB/s", "none")] == [2e5, 25e4, MIB, 0]
    for text in ("200", "200kb/s", "-1kB/s", "fast"):
        with pytest.raises(InputError, match="is not a rate"):
            parse_rate(text)
    with pytest.raises(InputError, match="goes from 1kB/s"):
        zone.client().set_zone("default", bytes_per_s=5)
    with pytest.raises(NotFoundError, match="there is no zone 'defualt'"):
        zone.client().set_zone("defualt", bytes_per_s=5000)
    with pytest.raises(DeniedError):
        zone.client(user=zone.add_user("acme")).set_zone("default", bytes_per_s=5000)


@pytest.mark.parametrize("forger", ["a1", "a2", "a3"])
def test_a_forged_chunk_is_fetched_again_from_another_node(site, forger):
    with closing(Zones("a1 a2 a3 s1")) as fleet:

        def forge(sender, call, data):
            if sender == forger and call.reply is ChunkReply:
                reply = wire.decode(ChunkReply, data)
                return wire.encode(replace(reply, data=tuple(piece[::-1] for piece in reply.data)))
            return data

        fleet.network.tamper = forge
        fleet.client("a1").deploy(site("node.zone == s", MIB), zone="a")
        if forger != "a1":
            await_data(fleet, site, "s1", limit_s=60)
        else:  # It has the only copy, and nothing of what it forges is kept.
            fleet.run_for(30)
            assert chunk_bytes(fleet, "s1") == 0
            fleet.network.tamper = None
            await_data(fleet, site, "s1", limit_s=120)


def test_a_holder_mends_its_own_damaged_chunks(make_zone, site):
    zone = make_zone("ab")
    zone.client().deploy(site("node.labels.screen == yes", MIB))
    zone.run_for(10)
    holders = [machine for machine in zone.machines.values() if machine.chunk_disk.files]
    whole = dict(holders[0].chunk_disk.files)
    for number, machine in enumerate(holders):
        for key in [key for key in whole if whole[key][0] == 0][number::2]:
            machine.chunk_disk.files[key] = whole[key][::-1]
    zone.join("e", zone.client().token(labels={"screen": "yes"}))
    await_data(zone, site, "e", limit_s=60)
    zone.run_for(30)
    assert sum(machine.chunk_disk.files == whole for machine in zone.machines.values()) == 3


def test_a_full_disk_pauses_a_transfer_and_harms_nothing_else(site):
    with closing(Zones("a1 s1")) as fleet:
        fleet.run("other", via="s1")
        link = fleet.network.slow_down(["s1"], 100_000)
        fleet.client("a1").deploy(site("node.zone == s", 2 * MIB), zone="a")
        fleet.run_for(15)
        fleet.machines["s1"].store.is_full = True
        fleet.run_for(300)
        assert "paused: the disk is full" in fleet.client().tasks("shop")[0].detail
        fleet.machines["s1"].store.is_full = False
        await_data(fleet, site, "s1", limit_s=30)
        assert fleet.network.sent_bytes[calls.PULL_CHUNKS.name] < 1.1 * 2 * MIB < link.carried_bytes
        assert (troubles(fleet), fleet.starts()) == ([], 2)


def test_a_gateway_with_a_full_disk_lets_another_node_fetch(site):
    with closing(Zones("a1 s1 s2")) as fleet:
        gateway, other = sorted(["s1", "s2"], key=lambda n: not fleet.machines[n].agent.membership.is_gateway)
        fleet.machines[gateway].store.is_full = True
        fleet.client("a1").deploy(site(f"node.name == {other}", MIB), zone="a")
        await_data(fleet, site, other, limit_s=60)


def test_only_blobs_that_no_version_names_are_collected(make_zone, site):
    zone = make_zone("ab", timing=replace(LAN, probe_interval_s=30, sync_interval_s=30))
    client = zone.client()
    for seed in range(14):
        client.wait(client.deploy(site("node.name == b", 100_000, seed)))
    zone.run_for(3000)
    assert chunk_bytes(zone, "b") > 14 * 100_000
    zone.run_for(1900)
    past = client.history("shop")
    assert [chunk_bytes(zone, node) // 100_000 for node in "ab"] == [len(past)] * 2 != [14] * 2
    client.wait(client.roll_back("shop", past[0].number))
    assert data_on(zone, "b") == Random(past[0].number - 1).randbytes(100_000)


def test_a_provider_cannot_fill_the_disks(make_zone, site, monkeypatch):
    monkeypatch.setattr(store, "MAX_PROVIDER_BYTES", MIB)
    zone = make_zone("a")
    client = zone.client(user=zone.add_user("shop"))
    client.wait(client.deploy(site("node.name == a", MIB // 2)))
    with pytest.raises(FogorchError, match="a keeps 1 MiB of shop's files already"):
        client.deploy(site("node.name == a", 3 * MIB, seed=1))


def test_a_backup_brings_back_a_bundle_of_many_chunks(make_zone, site, tmp_path):
    zone = make_zone("ab", checked=False)
    zone.client().wait(zone.client().deploy(site("node.name == b", 3 * MIB)))
    saved = zone.client().back_up(tmp_path / "backup", "a passphrase")
    for machine in zone.machines.values():
        machine.power_off()
        for place in (
            machine.store._tables,
            machine.chunk_disk.files,
            machine.engine.containers,
            machine.engine.files,
        ):
            place.clear()
    zone.start()
    zone.run_for(40)
    (tmp_path / "cut").write_bytes((tmp_path / "backup").read_bytes()[:-1000])
    (gap,) = zone.client().restore(tmp_path / "cut", "a passphrase").gaps
    assert "cut lacks some of its files" in gap
    assert zone.client().restore(tmp_path / "backup", "a passphrase") == saved
    await_data(zone, site, "b", limit_s=120)


@pytest.mark.parametrize("command", ["deploy", "restore"])
def test_an_upload_of_over_an_hour_keeps_its_first_blob(make_zone, site, written, tmp_path, command):
    zone = make_zone("a", timing=replace(LAN, probe_interval_s=30, sync_interval_s=30), checked=False)
    client, text = zone.client(), SITE.format("").replace('["./site', '["./conf:/conf:ro", "./site')
    site("", 5 * MIB)
    compose = written(text, files={"conf/app.ini": "port=1"})
    if command == "restore":
        client.wait(client.deploy(compose))
        client.back_up(tmp_path / "backup", "a passphrase")
        client.wait(client.remove("shop"))
        zone.run_for(60)
    client.set_zone("default", bytes_per_s=1000)
    client.deploy(compose) if command == "deploy" else client.restore(tmp_path / "backup", "a passphrase")
    assert zone.now > 5000
    assert [blob.is_complete for blob in zone.machines["a"].store.table(store.BLOBS).values()] == [True, True]


def test_a_deploy_returns_only_once_its_files_would_survive_the_loss_of_a_node(make_zone, site):
    zone = make_zone("abc", checked=False)
    zone.network.slow_down("b", SLOW), zone.network.slow_down("c", SLOW)
    assert zone.client("a").deploy(site("node.tier == edge", 2 * MIB)).warnings == ()
    zone.machines["a"].power_off()
    await_data(zone, site, "b", "c")


def fail_writes(zone, nodes):
    """As on a read-only disk, which has room."""

    def write(space, chunks, spare_bytes):
        if chunks:
            raise StoreError("Read-only file system")

    for node in nodes:
        zone.machines[node].chunk_disk.write = write


@pytest.mark.parametrize(("broken", "is_warned"), [("a", False), ("ab", True)])
def test_an_upload_leaves_the_nodes_that_cannot_write(make_zone, site, broken, is_warned):
    zone = make_zone("abc")
    fail_writes(zone, broken)
    warnings = zone.client("a").deploy(site("node.name != x", 200_000)).warnings
    assert any("only one node holds some" in each for each in warnings) == is_warned
    await_data(zone, site, "c")


def test_an_upload_that_no_node_can_write_fails_with_the_cause(make_zone, site):
    zone = make_zone("ab")
    fail_writes(zone, "ab")
    with pytest.raises(StoreError, match=r"no node of zone default could store.*b: Read-only file system"):
        zone.client("a").deploy(site("node.name != x", 200_000))


def test_an_update_waits_while_the_nodes_with_its_files_are_off(site):
    with closing(Zones("a1 a2 a3 a4 a5 s1")) as fleet:
        client = fleet.client("a1")
        client.wait(client.deploy(site("node.zone == s", 50_000), zone="a"))
        fleet.isolate("s")
        fleet.run_for(20)
        before = {node: chunk_bytes(fleet, node) for node in fleet.members("a")}
        client.deploy(site("node.zone == s", 50_000, seed=1))
        fleet.run_for(20)
        keepers = [node for node in before if chunk_bytes(fleet, node) > before[node]]
        for node in keepers:
            fleet.machines[node].power_off()
        fleet.heal()
        fleet.run_for(300)
        fleet.start(*keepers)
        await_data(fleet, site, "s1")
