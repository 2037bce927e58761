import json

import pytest

from fogorch.spec.stack import Attachment, Constraint, Dependency, OnFailure, OnLoss, Pace

ALONE = {"deploy": {"replicas": 2}}


def file_of(**services):
    """JSON is YAML too."""
    services = {name: {"image": "busybox", **keys} for name, keys in services.items()}
    volumes = {"v": None, "w": None, "x": {"name": "one"}, "y": {"name": "one"}}
    return json.dumps({"services": services, "volumes": volumes})


def mounts(*written):
    return {"volumes": written}


@pytest.mark.parametrize(
    ("a", "b", "c", "groups"),
    [
        ({}, {}, {}, {"default": "abc"}),
        ({"deploy": {"resources": {}, "placement": {}}}, {}, {}, {"default": "abc"}),
        (ALONE, {}, {}, {"a": "a", "default": "bc"}),
        (
            {"deploy": {"mode": "global"}},
            {"deploy": {"placement": {"max_replicas_per_node": 1}}},
            {"x-fogorch": {"near": "a"}},
            {"a": "a", "b": "b", "c": "c"},
        ),
        (mounts("v:/v"), mounts("v:/v:ro", "w:/w"), ALONE | mounts("w:/w"), {"c": "abc"}),
        (mounts("x:/v"), ALONE | mounts("y:/v"), ALONE | mounts("y:/v"), {"b": "abc"}),
        (ALONE | mounts("/srv:/s:ro"), mounts("/srv/:/s"), {}, {"a": "ab", "default": "c"}),
        (ALONE | mounts("/srv:/s:ro"), mounts("/srv:/s:ro"), {}, {"a": "a", "default": "bc"}),
        (ALONE | mounts("/dev:/dev", "/anon"), mounts("/dev:/dev", "/anon"), {}, {"a": "a", "default": "bc"}),
        ({"network_mode": "service:c"}, {}, ALONE, {"c": "ac", "default": "b"}),
        ({"ipc": "service:c"}, {"pid": "service:c"}, ALONE, {"c": "abc"}),
        ({"volumes_from": ["c:ro"]}, {"links": ["c"]}, {"scale": 2}, {"c": "ac", "default": "b"}),
        (
            ALONE | {"network_mode": "container:vpn"},
            {"container_name": "vpn"},
            {},
            {"a": "ab", "default": "c"},
        ),
        (ALONE | mounts("./a:/s:ro"), mounts("./a/b:/s"), mounts("./ab:/s"), {"a": "ab", "default": "c"}),
        (ALONE | mounts("./a/b:/s:ro"), mounts(".:/s"), {}, {"a": "ab", "default": "c"}),
        (ALONE | mounts("./a:/s:ro"), mounts("./a/b:/s:ro"), {}, {"a": "a", "default": "bc"}),
        (ALONE | mounts("/:/host:ro"), mounts("/srv:/s"), {}, {"a": "a", "default": "bc"}),
    ],
)
def test_services_that_share_something_share_a_node(read, a, b, c, groups):
    stack = read(file_of(c=c, b=b, a=a)).stack
    assert {group.name: "".join(s.name for s in group.services) for group in stack.groups} == groups


def test_the_default_group_gives_way_to_a_service_of_its_name(read):
    stack = read(file_of(default=ALONE, _default=ALONE, web={})).stack
    assert stack.group_of("web").name == "__default"


def test_a_group_takes_the_placement_settings_of_all_its_services(read):
    def placed(most, *constraints):
        return {"placement": {"constraints": constraints, "max_replicas_per_node": most}}

    a = {"deploy": placed(3, "node.zone==north", "node.role==manager") | {"replicas": 0}}
    b = {"deploy": placed(2, "node.zone == north", "node.labels.gpu != a b"), "network_mode": "service:a"}
    (group,) = read(file_of(a=a, b=b)).stack.groups
    assert (group.replicas, group.everywhere, group.max_per_node) == (0, False, 2)
    assert group.constraints == (Constraint("node.labels.gpu", "a b", True), Constraint("node.zone", "north"))


def test_global_mode_runs_everywhere(read_web):
    assert read_web("deploy: {mode: global}").stack.groups[0].everywhere


@pytest.mark.parametrize(
    ("keys", "on_loss"),
    [
        ({}, OnLoss.REPLACE),
        (mounts("v:/v:ro", {"type": "tmpfs", "target": "/t"}), OnLoss.REPLACE),
        (
            mounts("/var/run/docker.sock:/d", "/srv/app.sock:/a", "/sys:/s", "/etc/localtime:/l"),
            OnLoss.REPLACE,
        ),
        (mounts("v:/v") | {"x-fogorch": {"on_loss": "replace"}}, OnLoss.REPLACE),
        (mounts("v:/v"), OnLoss.WAIT),
        (mounts("/anonymous"), OnLoss.WAIT),
        (mounts("/development:/d"), OnLoss.WAIT),
        (mounts("/run/media/usb:/d"), OnLoss.WAIT),
        (mounts("./data:/d"), OnLoss.WAIT),
        (mounts("./conf:/d:ro"), OnLoss.REPLACE),
        ({"gpus": "all"}, OnLoss.REPLACE),
        ({"devices": ["/dev/ttyUSB0"], "x-fogorch": {"on_loss": "fence"}}, OnLoss.FENCE),
        ({"devices": ["/dev/ttyUSB0"]}, OnLoss.WAIT),
        ({"x-fogorch": {"on_loss": "wait"}}, OnLoss.WAIT),
    ],
)
def test_work_with_local_data_waits_for_its_node(read, keys, on_loss):
    assert read(file_of(a={}, b=keys)).stack.groups[0].on_loss is on_loss


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        (ALONE, {"deploy": {"replicas": 3}}, "differ in deploy.replicas"),
        (ALONE, {"deploy": {"mode": "global"}}, "differ in deploy.mode"),
        ({"x-fogorch": {"on_loss": "wait"}}, {"x-fogorch": {"on_loss": "replace"}}, "x-fogorch.on_loss"),
        ({"x-fogorch": {"apart_from": "b"}}, {}, "cannot be apart"),
        ({"ports": ["80:80"]}, {"ports": ["127.0.0.1:80:81"]}, "both publish port 80/tcp"),
        ({"container_name": "app"}, {"container_name": "app"}, "container_name 'app'"),
    ],
)
def test_a_contradiction_names_both_services(refusal, a, b, cause):
    found = refusal(file_of(a=a | mounts("v:/v"), b=b | mounts("v:/v")))
    assert "'a' and 'b'" in found
    assert cause in found


def test_separate_groups_may_publish_the_same_port(read):
    stack = read(file_of(a=ALONE | {"ports": ["80:80"]}, b={"ports": ["80:80"]})).stack
    assert [port.published for group in stack.groups for port in group.ports] == [80, 80]


@pytest.mark.parametrize(
    ("a", "is_warned"),
    [
        (ALONE, False),
        (ALONE | {"expose": ["53/udp"]}, True),
        (ALONE | {"ports": ["53:53/udp"]}, True),
        (ALONE | {"ports": ["53:53/udp"], "expose": [53]}, False),
        (ALONE | {"expose": ["53/udp"], "network_mode": "host"}, False),
        ({"expose": ["53/udp"]}, False),
    ],
)
def test_only_udp_to_another_group_is_warned_of(read, a, is_warned):
    warnings = read(file_of(a=a, b={"depends_on": ["a"]})).warnings
    assert ["'a' has only UDP ports" in warning for warning in warnings] == [True] * is_warned


def test_a_link_to_another_group_becomes_an_alias(read):
    stack = read(file_of(a=ALONE, b={"links": ["a:db", "c:near"]}, c={})).stack
    (a,), (b, c) = (group.services for group in stack.groups)
    assert (a.networks, c.networks) == ((Attachment(aliases=("db",)),), (Attachment(),))
    assert (b.option("links"), b.depends_on) == (["c:near"], (Dependency("a"), Dependency("c")))


def test_a_group_takes_its_pace_from_all_its_services(read):
    a = {"update_config": {"parallelism": 0, "delay": "1m", "order": "start-first"}}
    b = {
        "update_config": {"delay": "60s", "monitor": "500ms", "max_failure_ratio": 0.5},
        "rollback_config": {"failure_action": "pause"},
    }
    (group,) = read(file_of(a={"deploy": a}, b={"deploy": b})).stack.groups
    assert group.update == Pace(0, 60, 0.5, OnFailure.ROLLBACK, 0.5, starts_first=True)
    assert group.rollback == Pace(on_failure=OnFailure.PAUSE)


@pytest.mark.parametrize(
    ("deploy", "extension", "cause"),
    [
        ({"mode": "global"}, {}, "nothing to fence"),
        ({"update_config": {"order": "start-first"}}, {}, "use stop-first"),
        ({"rollback_config": {"order": "start-first"}}, {}, "use stop-first"),
        ({}, {"on_zone_loss": "replace"}, "never changes zone"),
    ],
)
def test_what_could_run_fenced_work_twice_is_refused(refusal, deploy, extension, cause):
    assert cause in refusal(file_of(a={"deploy": deploy, "x-fogorch": {"on_loss": "fence"} | extension}))


def test_fenced_work_is_told_that_its_data_stays(read):
    (warning,) = read(file_of(a=mounts("v:/v", "w:/w:ro") | {"x-fogorch": {"on_loss": "fence"}})).warnings
    assert warning.endswith(
        "the data in '/v' does not follow 'a' to another node, unless its driver shares it"
    )


def affinity(**wishes):
    return {"x-fogorch": wishes}


def test_affinity_is_between_groups_and_apart_is_mutual(read):
    stack = read(file_of(a=affinity(beside=["c"]), b=affinity(apart_from=["a", "b"]), c={})).stack
    assert [(g.name, g.beside, g.apart, g.max_per_node) for g in stack.groups] == [
        ("a", ("default",), ("b",), 0),
        ("b", (), ("a",), 1),
        ("default", (), (), 0),
    ]


@pytest.mark.parametrize(
    ("a", "b", "c", "cause"),
    [
        (affinity(beside="b"), affinity(beside="a"), {}, "a -> b -> a"),
        (affinity(beside="b"), affinity(near="a"), {}, "a -> b -> a"),
        (affinity(beside="b"), affinity(apart_from="a"), {}, "'a' and 'b' must be apart"),
        (affinity(beside="b"), affinity(beside="c"), affinity(apart_from="a"), "'a' and 'c' must be apart"),
        (affinity(beside=["b", "c"]), ALONE, affinity(apart_from="b"), "on the node of 'a'"),
        (affinity(beside="bb"), {}, {}, "no service 'bb' runs; did you mean 'b'?"),
    ],
)
def test_affinity_that_cannot_be_met_is_refused(refusal, a, b, c, cause):
    assert cause in refusal(file_of(a=a, b=b, c=c))


def test_awaiting_the_end_of_a_service_that_is_always_restarted_is_warned_of(read):
    awaits = {"depends_on": {"a": {"condition": "service_completed_successfully"}}}
    (warning,) = read(file_of(a={"restart": "always"}, b=awaits)).warnings
    assert "'a' is restarted whenever it ends" in warning


def test_an_error_about_a_cycle_lists_its_services(refusal):
    text = file_of(a={"depends_on": ["b"]}, b={"depends_on": ["c"]}, c={"depends_on": ["a"]})
    assert refusal(text).endswith("a -> b -> c -> a")


def test_reordering_a_file_changes_no_revision(read):
    def revisions(order):
        app = {
            "environment": order(["A=1", "B=2"]),
            "ports": order(["80:80", "53:53/udp"]),
            "volumes": order(["v:/v", "w:/w", "/anonymous"]),
            "depends_on": order(["b", "c"]),
            "deploy": {"placement": {"constraints": order(["node.zone==a", "node.name!=b"])}},
        }
        services = dict(order([("a", app), ("b", {}), ("c", {})]))
        return [(group.name, group.revision) for group in read(file_of(**services)).stack.groups]

    assert revisions(list) == revisions(lambda items: items[::-1])


def test_a_group_is_updated_by_the_most_careful_settings_of_its_services(read):
    bold = {"order": "start-first", "parallelism": 0, "delay": "1s", "failure_action": "continue"}
    careful = {"order": "stop-first", "parallelism": 3, "delay": "9s", "failure_action": "pause"}
    compose = read(
        file_of(app={"deploy": {"update_config": bold}}, db={"deploy": {"update_config": careful}})
    )
    assert compose.stack.groups[0].update == Pace(3, 9, on_failure=OnFailure.PAUSE, starts_first=False)
    assert "'app' shares a node with 'db', whose more careful order holds" in str(compose.warnings)


@pytest.mark.parametrize("name", ["tunnel", "shop-vpn-1"])
def test_a_container_of_the_same_file_stands_for_its_service(read, name):
    vpn = {"container_name": name} if name == "tunnel" else {}

    def app(kind, lender):
        modes = dict.fromkeys(("network_mode", "ipc", "pid"), f"{kind}:{lender}")
        return modes | {"volumes_from": [f"container:{lender}:ro" if kind == "container" else f"{lender}:ro"]}

    stacks = (
        read(file_of(vpn=vpn, app=keys)).stack for keys in (app("container", name), app("service", "vpn"))
    )
    assert len({stack.groups[0].revision for stack in stacks}) == 1
    assert (
        read(file_of(app=app("container", "other"))).stack.services["app"].network_mode == "container:other"
    )


def test_check_warns_of_copies_that_would_not_share_their_data(read):
    (alone,) = read(file_of(web=ALONE | mounts("v:/v"))).warnings
    assert "each replica of 'web' gets a volume v of its own" in alone
    along = read(file_of(db=mounts("v:/v"), proxy=ALONE | mounts("v:/v:ro"))).warnings
    assert "this cannot be deployed: db shares a volume" in str(along)
