"""Certificates renew themselves, whatever the clocks say, and any signer will do."""

from contextlib import closing
from dataclasses import replace

import pytest

from fogorch.client import DeniedError, NotFoundError
from fogorch.records.backups import BackupOrder
from fogorch.records.members import NodeLabels
from fogorch.rpc import calls
from fogorch.rpc.messages import Renewal
from fogorch.security.identity import LIFE_S
from node_agent.settings import WAN
from sim.hardware import SimClock
from tests.support.zones import Zones

LATER = 3 * LIFE_S


def leap(zone, seconds, but=""):
    for name in zone.other_than(but):
        zone.machines[name].clock.calendar_offset_s += seconds


def states(zone, via=""):
    return {node.name: str(node.state) for node in zone.client(via).nodes()}


def issued(zone):
    return {name: m.identity.issued_at - SimClock.calendar_offset_s for name, m in zone.machines.items()}


def test_certificates_renew_across_zones_with_no_restart_and_nothing_moves():
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        fleet.run("web", via="s1", replicas=2)
        for _ in range(4):
            leap(fleet, 0.4 * LIFE_S)
            fleet.run_for(610)
        assert min(issued(fleet).values()) > 1.5 * LIFE_S
        assert (fleet.starts(), fleet.events("node-lost"), len(fleet.events("certificate-renewed"))) == (
            2,
            [],
            16,
        )


@pytest.mark.parametrize("clock", ["right", "as when it went off", "1970"])
def test_a_box_that_was_off_past_expiry_comes_back_by_itself(zone, clock):
    zone.client().wait(zone.deploy("web", everywhere=True))
    zone.machines["e"].power_off()
    leap(zone, 0.9 * LIFE_S, but="e")
    zone.run_for(610)
    leap(zone, 0.2 * LIFE_S, but="e")
    offsets_s = {"right": zone.machines["a"].clock.calendar_offset_s, "1970": -zone.now}
    zone.machines["e"].clock.calendar_offset_s = offsets_s.get(clock, SimClock.calendar_offset_s)
    zone.start("e")
    zone.run_for(60)
    assert (states(zone)["e"], issued(zone)["e"] > LIFE_S) == ("alive", True)


def test_a_whole_fleet_comes_back_after_years(zone):
    for machine in zone.machines.values():
        machine.power_off()
    leap(zone, LATER)
    zone.start()
    zone.run_for(120)
    assert set(states(zone).values()) == {"alive"}


def test_a_removed_node_cannot_come_back_by_the_join_endpoint(zone):
    zone.machines["e"].power_off()
    zone.client().remove_node("e")
    for machine in zone.machines.values():
        machine.power_off()
    leap(zone, LATER)
    zone.start()
    zone.run_for(120)
    assert (list(states(zone)), issued(zone)["e"] < LIFE_S) == (list("abcd"), True)


def test_a_signer_that_boots_in_1970_issues_nothing_that_has_expired(zone):
    token = zone.client().token()
    zone.machines["a"].clock.calendar_offset_s = 0
    zone.join("f", token)
    zone.run_for(10)
    assert states(zone, "b")["f"] == "alive"


def test_a_node_that_cannot_renew_warns_long_before_its_certificate_expires(zone):
    zone.machines["a"].power_off()
    leap(zone, 0.7 * LIFE_S)
    zone.run_for(700)
    assert len([event for event in zone.events("renewal-failed") if "takes a signer" in event.message]) == 4


def test_a_promoted_node_renews_admits_and_adds_users_without_the_founder(zone):
    zone.join("f", zone.client().token())
    zone.client().promote("c")
    zone.run_for(5)
    assert [node.name for node in zone.client().nodes() if node.signer] == ["a", "c"]
    zone.machines["a"].power_off()
    zone.machines["c"].power_off()
    zone.run_for(30)
    with pytest.raises(NotFoundError, match="this takes a signer"):
        zone.add_user("acme")
    zone.start("c")
    leap(zone, 0.5 * LIFE_S)
    zone.run_for(700)
    zone.add_user("acme")
    token = zone.client().token(valid_s=LIFE_S)
    with pytest.raises(DeniedError, match="already has a node named f"):
        zone.join("f", token, join_endpoint="c")
    zone.join("g", token, join_endpoint="c")
    zone.run_for(10)
    assert (states(zone)["g"], issued(zone)["b"] > 0.4 * LIFE_S) == ("alive", True)


def test_a_token_is_known_and_withdrawn_at_the_signers_of_every_zone():
    with closing(Zones("n1 n2 s1 s2")) as fleet:
        fleet.client().promote("s2")
        fleet.run_for(30)
        token = fleet.client().token(zone="s")
        fleet.join("s3", token, join_endpoint="s2")
        fleet.client("s1").withdraw_token(token)
        for join_endpoint in ("n1", "s2"):
            with pytest.raises(DeniedError, match="withdrawn"):
                fleet.join("s4", token, join_endpoint=join_endpoint)


def test_a_node_gets_the_authoritys_key_only_by_its_own_labels_record(zone):
    zone.client().promote("c")
    zone.client().label("e", {"a": "b"})
    zone.run_for(5)
    thief, known = zone.machines["e"].enrolment.credentials, zone.machines["e"].agent.records
    homemade = zone.trust.sign(NodeLabels("e", thief.identity.key, "default", 9, {}, signer=True), thief)
    for node_labels in (homemade, known.labels_of("c").signed, known.labels_of("e").signed):
        with pytest.raises(DeniedError):
            zone.as_node("e", "a", calls.SIGN, zone.trust.sign(Renewal(node_labels), thief))
    with pytest.raises(DeniedError):
        zone.as_node("e", "a", calls.SIGN, zone.trust.sign(BackupOrder(0), thief))


def test_a_zone_of_boxes_without_a_clock_renews_all_the_same():
    with closing(Zones("n1 s1", timing=replace(WAN, probe_interval_s=60))) as fleet:
        fleet.run_for(200)
        leap(fleet, 0.5 * LIFE_S, but="s1")
        fleet.run_for(7200)
        assert issued(fleet)["s1"] > 0.5 * LIFE_S
