"""What providers and viewers can do, and the trail that users leave."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.client import DeniedError, FogorchError, InputError, NotFoundError, Quota
from fogorch.records.bindings import Binding, Stage
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Wanted
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Stack
from node_agent.api import audit, quotas
from sim.stacks import MIB, compose_of, group_of_one
from tests.support.zones import Zones


def stack(name, cores=0, memory_mib=0, options=None, **shape):
    group = group_of_one("app", **shape)
    limits = Resources(round(1000 * cores), memory_mib * MIB)
    service = replace(group.services[0], limits=limits, options=options or {})
    return compose_of(name, replace(group, services=(service,)))


def submit(client, *records):
    """Submits records that no command would make."""
    client._records.submit(list(map(client._records.sign, records)))


PRIVILEGED = {"privileged": "true"}


@pytest.fixture
def acme(zone):
    """This provider has the stack acme-web, beside the administrator's shop."""
    zone.deploy("shop")
    client = zone.client(user=zone.add_user("acme"))
    client.wait(client.deploy(stack("acme-web", has_data=True)))
    zone.run_for(10)
    return client


def test_a_provider_does_everything_to_its_own_stacks(zone, acme):
    acme.wait(acme.scale("acme-web", {"app": 2}))
    acme.wait(acme.roll_back("acme-web"))
    target = zone.other_than(zone.host_of("acme-web"))[0]
    acme.wait(acme.move("acme-web", "app", replica=0, to=target, allow_empty=True))
    zone.run_for(5)
    assert (zone.host_of("acme-web"), len(acme.history("acme-web"))) == (target, 3)
    assert acme.why("acme-web", "app")[0].node == target
    acme.wait(acme.remove("acme-web", volumes=True))
    assert zone.running("acme-web") == []


def test_a_provider_sees_only_its_own_stacks(zone, acme):
    seen = (*acme.tasks(), *acme.events().events, *acme.usage().rows, *acme.audit().deeds)
    assert {(type(row).__name__, row.stack) for row in seen} == {
        (kind, "acme-web") for kind in ("TaskInfo", "Event", "UsageInfo", "AuditEntry")
    }
    assert [user.name for user in acme.users()] == ["acme"]
    with pytest.raises(NotFoundError, match="did you mean 'acme-web'"):
        acme.tasks("acme-wbe")
    zone.deploy("acmes-secret")
    with pytest.raises(NotFoundError, match=r"'acme-secret'$"):
        acme.tasks("acme-secret")


def test_a_provider_is_refused_all_that_concerns_others(zone, acme):
    for act in (
        *(lambda name=name: getattr(acme, name)("shop") for name in ("tasks", "events", "usage", "why")),
        *(
            lambda name=name: getattr(acme, name)("shop")
            for name in ("history", "remove", "restart", "advise")
        ),
        lambda: acme.deploy(stack("shop")),
        lambda: acme.preview(stack("acmes")),
        lambda: acme.execute("shop", "app", ["sh"]),
        lambda: acme.cordon("b"),
        lambda: acme.label("b", {"mine": "yes"}),
        lambda: acme.change_user("acme", grants=["privileged"]),
        lambda: acme._connection.call(calls.FIND, Wanted(("request/shop",))),
        acme.token,
        acme.topology,
    ):
        with pytest.raises(DeniedError):
            act()
    assert len(zone.running("shop")) == 1


def test_a_viewer_sees_every_stack_and_no_file_and_changes_nothing(zone, acme):
    viewer = zone.client(user=zone.add_user("eve", "viewer"))
    assert {task.stack for task in viewer.tasks()} == {"shop", "acme-web"}
    assert (len(viewer.why("shop", "app")), len(viewer.users()), len(viewer.estimator().learners)) == (
        1,
        3,
        5,
    )
    for act in (viewer.history, viewer.remove, lambda name: viewer.execute(name, "app", ["sh"])):
        with pytest.raises(DeniedError):
            act("shop")


def test_a_grant_is_needed_and_one_that_is_taken_back_stops_new_copies_alone(zone, acme):
    wanted = stack("acme-vpn", options=PRIVILEGED)
    with pytest.raises(DeniedError, match="privileged in app takes the grant privileged, which acme lacks"):
        acme.deploy(wanted)
    zone.client().change_user("acme", grants=["privileged"])
    acme.wait(acme.deploy(wanted))
    zone.client().change_user("acme", grants=[])
    zone.run_for(10)
    with pytest.raises(DeniedError, match="takes the grant"):
        acme.execute("acme-vpn", "app", ["sh"])
    zone.machines[zone.host_of("acme-vpn")].power_off()
    zone.run_for(30)
    assert "may not run it" in zone.waiting("acme-vpn")[0]


def test_a_stolen_node_gets_a_provider_neither_a_privilege_nor_anothers_stack(zone):
    zone.deploy("shop")
    key = zone.add_user("acme")
    forged = (
        Request(stack("acme", options=PRIVILEGED, everywhere=True).stack, 1),
        Request(stack("acme-2", options=PRIVILEGED).stack, 1),
        Request(Stack("shop"), 9, deleted=True),
    )
    zone.as_node("e", "a", calls.PUSH, News(tuple(zone.trust.sign(request, key) for request in forged)))
    zone.run_for(10)
    assert (zone.starts(), len(zone.running("shop"))) == (1, 1)


def test_an_administrators_scale_or_rollback_lends_a_provider_no_grant(zone, acme):
    forged = PastVersion(stack("acme-web", options=PRIVILEGED).stack, 1, False, "admin", "deploy", 0)
    with pytest.raises(DeniedError, match="takes the grant"):
        submit(acme, forged)
    zone.client().change_user("acme", grants=["privileged"])
    acme.deploy(stack("acme-vpn", options=PRIVILEGED))
    zone.client().change_user("acme", grants=[])
    with pytest.raises(DeniedError, match="takes the grant"):
        zone.client().scale("acme-vpn", {"app": 3})
    zone.client().deploy(stack("acme-vpn", options=PRIVILEGED, replicas=2))
    zone.client().wait(zone.client().scale("acme-vpn", {"app": 3}))


def test_a_provider_cannot_mount_anothers_secret_by_its_hash(zone, written):
    text = "services: {web: {image: 'app:1', secrets: [key]}}\nsecrets: {key: {file: ./key.txt}}"
    zone.client().wait(zone.client().deploy(written(text, files={"key.txt": "s3cret"})))
    (group,) = zone.client()._records.look_up("shop").request.stack.groups
    acme = zone.client(user=zone.add_user("acme"))
    submit(acme, Request(Stack("acme", (group,)), 1))
    zone.run_for(10)
    assert zone.running("acme") == []
    assert any("no node has its files" in event.message for event in acme.events().events)


def test_a_provider_cannot_bind_its_way_onto_a_cordoned_node(make_zone):
    zone = make_zone(checked=False)
    zone.client().cordon("e")
    acme, wanted = zone.client(user=zone.add_user("acme")), stack("acme", has_data=True).stack
    bound = [
        Binding("acme", claim, 0, "e", Stage.HANDED, 1, zone="default") for claim in wanted.groups[0].claims
    ]
    submit(acme, Request(wanted, 1), *bound)
    zone.run_for(10)
    assert zone.running("acme") == []
    assert "with the taint cordon:closed" in zone.waiting("acme")[0]


def test_a_quota_cannot_be_got_round(zone):
    acme = zone.client(user=zone.add_user("acme", quota=Quota(containers=2, cpu_millis=1000)))
    small, many = stack("acme", cores=0.1).stack, stack("acme", cores=0.1, replicas=10).stack
    with pytest.raises(InputError, match="can have no services"):
        Request(many, 1, deleted=True)
    with pytest.raises(DeniedError, match="would have 10 containers"):
        submit(acme, Request(small, 1, earlier=many.groups))
    with pytest.raises(DeniedError, match="no cpu_quota or cpu_period"):
        acme.deploy(stack("acme", cores=0.001, options={"cpu_period": "1000"}))


def test_a_quota_counts_limits_over_all_zones_and_never_forbids_shrinking():
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        key = fleet.add_user("acme", quota=Quota(stacks=3, containers=6, cpu_millis=2000))
        fleet.run_for(15)
        north, south = fleet.client("n1", user=key), fleet.client("s1", user=key)
        north.deploy(stack("acme-a", cores=0.5, replicas=3))
        for wanted, cause in (
            (stack("acme-b"), "app needs deploy.resources.limits.cpus"),
            (stack("acme-b", cores=1), "would have 2.5 cores, and its quota is 2 cores"),
            (stack("acme-b", cores=0.1, everywhere=True), "would have 7 containers"),
        ):
            with pytest.raises(DeniedError, match=cause):
                south.deploy(wanted)
        south.deploy(stack("acme-b", cores=0.5))
        assert south.users()[0].used == Quota(2, 4, 2000, 0)

        fleet.client().change_user("acme", quota=Quota(containers=1))
        fleet.run_for(15)
        south.scale("acme-a", {"app": 2})
        with pytest.raises(DeniedError, match=r"quota is 1 container$"):
            south.scale("acme-a", {"app": 3})


def test_a_provider_cannot_fill_the_record_store_or_put_a_stack_beyond_removal(zone, acme, monkeypatch):
    for record, cause in (
        (Request(Stack("acme-web"), 2**32 - 1), "too far ahead"),
        (PastVersion(Stack("acme-never"), 1, False, "", "", 0), "belongs to no request"),
        (HomeRecord("acme-never", "default"), "takes an administrator"),
    ):
        with pytest.raises(FogorchError, match=cause):
            submit(acme, record)
    monkeypatch.setattr(quotas, "MAX_NAMES_OF_PROVIDER", 2)
    acme.deploy(stack("acme-2"))
    acme.remove("acme-2")
    with pytest.raises(InputError, match="has used 2 names"):
        acme.deploy(stack("acme-3"))
    acme.deploy(stack("acme-2"))


def test_the_names_of_stacks_are_capped_and_old_ones_can_be_used_again(zone, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_KEYS", 2)
    for name in ("one", "two"):
        zone.deploy(name)
        zone.client().remove(name)
    with pytest.raises(InputError, match="keeps 2 names of stacks"):
        zone.deploy("three")
    zone.client().wait(zone.deploy("one"))


def test_bad_users_are_refused_with_the_cause(zone, acme, tmp_path):
    for name, role, terms, cause in (
        ("acme", "viewer", {}, "there is a user acme already"),
        ("acme-labs", "provider", {}, "cannot name a provider"),
        ("eve", "node", {}, "there is no role 'node'"),
        ("eve", "viewer", {"grants": ["devices"]}, "only a provider has grants"),
        ("eve", "provider", {"grants": ["root"]}, "there is no grant 'root'"),
    ):
        with pytest.raises(InputError, match=cause):
            zone.client().add_user(name, role, tmp_path / "key.toml", **terms)
    assert not (tmp_path / "key.toml").exists()


def test_the_audit_trail_says_who_did_what_and_outlives_the_node_that_accepted_the_change(zone, acme):
    acme.scale("acme-web", {"app": 2})
    zone.client("a").label("b", {"camera": "yes"})
    zone.client("a").revoke_user("acme")
    for machine in zone.machines.values():
        machine.power_off()
    zone.start(*"bcde")
    zone.run_for(30)
    assert [entry.message for entry in zone.client().audit().deeds] == [
        "admin submitted version 1 of shop",
        "admin made acme provider",
        "acme submitted version 1 of acme-web",
        "acme submitted version 2 of acme-web (scale app=2)",
        "admin made b a node with camera=yes",
        "admin revoked the provider acme",
    ]


def test_a_busy_user_pushes_only_its_own_audit_entries_out_of_the_trail(zone, acme, monkeypatch):
    monkeypatch.setattr(audit, "MAX_AUDIT_ENTRIES", 8)
    for _ in range(20):
        acme.restart("acme-web")
    entries = zone.client().audit().deeds
    assert sum(entry.user == "admin" for entry in entries) == 2
    assert max(len(machine.store.table(audit.AUDIT_ENTRIES)) for machine in zone.machines.values()) == 8
