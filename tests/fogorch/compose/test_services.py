import pytest

from fogorch.compose import ComposeError
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Argv, Dependency, Mount, MountKind, Near, Port, Restart, Volume
from fogorch.spec.usage import Handler, Reaction


@pytest.mark.parametrize("key", ["command", "entrypoint"])
@pytest.mark.parametrize(
    ("written", "argv"),
    [
        ("""echo "a b" 'c d' e\\ f g#h ''""", Argv(("echo", "a b", "c d", "e f", "g#h", ""))),
        (r'''sh -c "echo \$$HOME \"x\"\n" '\n'"."''', Argv(("sh", "-c", 'echo $HOME "x"\n', r"\n."))),
        ("echo $$(id -u) 2>&1 a", Argv(("echo", "$(id -u)"))),
        ("[echo, a b]", Argv(("echo", "a b"))),
        ('""', Argv()),
        ("[]", Argv()),
        ("null", None),
    ],
)
def test_commands_are_split_as_compose_splits_them(web, key, written, argv):
    assert getattr(web(f"{key}: {written}"), key) == argv


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("True", "true"),
        ("yes", "yes"),
        ("1.0", "1"),
        ("1.10", "1.1"),
        ("'1.10'", "1.10"),
        ("!!str 010", "010"),
        ("010", "8"),
        ("08", "8"),
        ("0x10", "16"),
        ("1_000", "1000"),
        ("1e3", "1000"),
        ("0.00001", "1e-05"),
        ("123456789.5", "1.234567895e+08"),
        ("123e4567", "123e4567"),
        ("1:20", "1:20"),
        ("2001-01-01", "2001-01-01 00:00:00 +0000 UTC"),
        ("2001-13-01", "2001-13-01"),
        ("''", ""),
    ],
)
def test_environment_values_become_text(web, written, text):
    assert web(f"environment:\n      A: {written}").environment == {"A": text}


@pytest.mark.parametrize("written", ["[A=old, A=b=c, SET, UNSET]", "{A: b=c, SET: , UNSET: }"])
def test_a_variable_without_a_value_comes_from_the_environment(web, written):
    assert web(f"environment: {written}", SET="$1").environment == {"A": "b=c", "SET": "$1"}


@pytest.mark.parametrize(
    ("written", "ports"),
    [
        ("80", [Port(80)]),
        ("22:22", [Port(22, 22)]),
        ("80:80, '80:80/TCP', 80:80/udp", [Port(80, 80), Port(80, 80, "udp")]),
        ("81-82", [Port(81), Port(82)]),
        ("8000-8001:80-81", [Port(80, 8000), Port(81, 8001)]),
        ("9000-9005:80", [Port(80, 9000)]),
        ("'127.0.0.1::80'", [Port(80, host_ip="127.0.0.1")]),
        ("'[0::1]:8080:80', '::1:8080:80'", [Port(80, 8080, host_ip="::1")]),
        ("0.0.0.0:80:80, '[::]:80:80'", [Port(80, 80, host_ip="0.0.0.0"), Port(80, 80, host_ip="::")]),
        (
            "{target: '53', published: 5353, protocol: udp, host_ip: 10.0.0.1}",
            [Port(53, 5353, "udp", "10.0.0.1")],
        ),
    ],
)
def test_each_form_of_port_is_read(web, written, ports):
    assert list(web(f"ports: [{written}]").ports) == ports


@pytest.mark.parametrize(
    ("written", "kind", "source", "read_only"),
    [
        ("data:/in/", "volume", "data", False),
        ("'/srv//a/../b/:/in:ro'", "bind", "/srv/b", True),
        ("./conf:/in:rw", "bundle", "conf", False),
        ("~/conf:/in", "bind", "/home/ada/conf", False),
        ("{type: bind, source: conf, target: /in, read_only: 'true'}", "bundle", "conf", True),
        ("{type: tmpfs, target: /in}", "tmpfs", "", False),
        ("/old:/in, /new:/in", "bind", "/new", False),
    ],
)
def test_each_form_of_mount_is_read(web, written, kind, source, read_only):
    mount = Mount(MountKind(kind), source, "/in", read_only)
    assert web(f"volumes: [{written}]", HOME="/home/ada").mounts == (mount,)


def test_an_anonymous_volume_keeps_its_key_when_others_are_added(read_web):
    (alone,) = read_web("volumes: [/cache]").stack.groups[0].volumes
    both = read_web("volumes: [/a, {type: volume, target: /cache/}]").stack.groups[0].volumes
    assert alone == Volume("web-4f7cfe6fcd42")
    assert alone in both
    assert len(both) == 2


def test_a_group_lists_the_volumes_that_it_mounts(read):
    compose = read("""
        services:
          web: {image: nginx, volumes: [c:/c, b:/b, a:/a]}
        volumes: {a: {name: x}, b: {external: true}, c: {external: {name: y}}, unused: }
    """)
    assert compose.stack.groups[0].volumes == (
        Volume("a", "x"),
        Volume("b", "", True),
        Volume("c", "y", True),
    )


@pytest.mark.parametrize(
    ("keys", "restart", "max_restarts"),
    [
        ("", Restart.ALWAYS, 0),
        ("restart: unless-stopped", Restart.ALWAYS, 0),
        ("restart: no", Restart.NO, 0),
        ("restart: on-failure:3", Restart.ON_FAILURE, 3),
        ("deploy: {restart_policy: {condition: on-failure, max_attempts: 4}}", Restart.ON_FAILURE, 4),
        ("restart: always\n    deploy: {restart_policy: {condition: none}}", Restart.NO, 0),
        ("deploy: {mode: replicated-job}", Restart.ON_FAILURE, 3),
        (
            "deploy: {mode: global-job, restart_policy: {condition: any, max_attempts: 9}}",
            Restart.ON_FAILURE,
            9,
        ),
        ("restart: no\n    deploy: {mode: global-job}", Restart.NO, 0),
    ],
)
def test_each_restart_policy_is_read(web, keys, restart, max_restarts):
    assert (web(keys).restart, web(keys).max_restarts) == (restart, max_restarts)
    assert web(keys).is_job == ("-job" in keys)


def test_resources_and_the_radar_chart_are_read(web):
    service = web("""deploy: {resources: {limits: {cpus: '0.29', memory: 1.5G}, reservations: {cpus: 0.0001}}}
    x-fogorch: {radar: {cpu: 4, net_in: 0, disk: 2.5}}""")
    assert service.limits == Resources(cpu_millis=290, memory_bytes=3 * 2**29)
    assert service.reservations == Resources(cpu_millis=1)
    assert service.radar == {"cpu": 4, "disk": 2.5, "net_in": 0}


def test_dependencies_are_read_with_their_conditions(read):
    compose = read("""
        services:
          app:
            image: app
            depends_on:
              migrate: {condition: service_completed_successfully}
              db: {condition: service_healthy}
              debug: {condition: service_started, required: false}
          db: {image: db}
          debug: {image: debug, profiles: [debug], privileged: true}
          migrate: {command: ./migrate, depends_on: [db]}
    """)
    app, _, migrate = compose.stack.groups[0].services
    assert app.depends_on == (Dependency("db", healthy=True), Dependency("migrate", completed=True))
    assert (migrate.image, migrate.depends_on, migrate.restart) == (
        "",
        (Dependency("db"),),
        Restart.ON_FAILURE,
    )
    assert [warning.partition(".yaml:")[2] for warning in compose.warnings] == [
        "7: the optional dependency 'debug' is left out: its profile is off"
    ]


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ("build: .", "services.web.build is ignored: nodes do not build"),
        ("healthcheck: {start_interval: 1s}", "healthcheck.start_interval is ignored: checks run at"),
        ("networks: {default: {interface_name: a}}", "web.networks.default.interface_name is ignored"),
        ("deploy: {placement: {constraints: [node.role == manager]}}", "there are no managers"),
        ("ports: [{target: 80, name: http}]", "ports.name is ignored"),
        ("ports: [{target: 80, mode: ingress}]", "only where the service runs"),
        ("ports: [9000-9005:80]", "9000 is used"),
        ("volumes: [$PWD/conf:/conf]", "shop/conf is looked up on the node that wins"),
        ("volumes: [~/conf:/conf]", "/home/ada/conf is looked up on the node that wins"),
        ("volumes: [/a:/in, /b:/in]", "mounts '/in' too"),
        ("command: make && make install", "ends before '&&'"),
        ("environment: {VERSION: 3.10}", "'VERSION' is read as 3.1"),
        ("command: [$UNSET]", "UNSET is not set"),
        ("deploy: {placement: {preferences: [spread: node.labels.rack]}}", "only node.zone can be used"),
        ("x-fogorc: {on_loss: wait}", "a service's x-fogorch is read"),
        ("deploy: {x-fogorch: {on_loss: wait}}", "a service's x-fogorch is read"),
    ],
)
def test_what_has_no_effect_is_named(read_web, folder, keys, text):
    (warning,) = read_web(keys, HOME="/home/ada", PWD=str(folder)).warnings
    assert warning.startswith(f"{folder}/compose.yaml:4: ")
    assert text in warning


def test_supported_keys_and_extensions_give_no_warning(read_web):
    keys = "x-note: 1\n    ports: [80:80]\n    volumes: [data:/a, /b:/b:ro]\n    command: tr '|' x"
    assert read_web(keys).warnings == ()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("enviroment: {}", "did you mean 'environment'?"),
        ("deploy: {replica: 2}", "'replica' is not a key of services.web.deploy; did you mean 'replicas'?"),
        ("ports: [{taget: 80}]", "did you mean 'target'?"),
        ("x-fogorch: {radar: {memroy: 1}}", "did you mean 'memory'?"),
        ("x-fogorch: {onloss: wait}", "did you mean 'on_loss'?"),
        ("x-fogorch: {on_loss: wiat}", "did you mean 'wait'?"),
        ("healthcheck: {interval: 30}", "with its unit, such as 30s"),
        ("deploy: {update_config: {failure_action: rolback}}", "did you mean 'rollback'?"),
        ("volumes: ['C:\\a:/a']", "a path on a Linux node"),
        ("x-fogorch: {radar: {cpu: 6}}", "'cpu' must be a number from 0 to 5, but is 6"),
        ("x-fogorch: {radar: {cpu: .nan}}", "must be a number"),
        ("x-fogorch: {radar: [1]}", "'radar' must be a mapping, but is a list"),
        ("command: echo 'a", "never closed"),
        ("command: [sleep, 1]", "must be text in quotes, but is 1"),
        ('command: "a\\0b"', "NUL"),
        ('command: "\\ud800"', "invalid Unicode"),
        ("environment: [A = 1]", "'A ' cannot name a variable"),
        ("environment: [A: 1]", "must be NAME=value or NAME, but is a mapping"),
        ("environment: {A: [1]}", "'A' must be text, but is a list"),
        ("ports: 80:80", "'ports' must be a list"),
        ("ports: [0]", "must be 1 or more"),
        ("ports: [70000:80]", "70000 cannot be used"),
        ("ports: [http]", "'http' is not a port"),
        ("ports: [1-2:3-5]", "differ in length"),
        ("ports: [localhost:80:80]", "'localhost' is not an IP address"),
        ("ports: [80/upd]", "did you mean 'udp'?"),
        ("ports: [{published: 80}]", "needs a 'target'"),
        ("ports: [80:80, 80:81]", "publishes port 80/tcp twice"),
        ("ports: [1-65535]", "more than 20,000 ports"),
        ("ports: [1-4097]", "more than 4,096 ports"),
        ("volumes: [dta:/a]", "does not declare 'dta'; did you mean 'data'?"),
        ("volumes: [conf/nginx:/a]", "a path starts with"),
        ("volumes: [/a:ro]", "must be an absolute path"),
        ("volumes: [':/a']", "no part empty"),
        pytest.param(f"volumes: [.{'/a' * 3000}:/a]", "up to 4,096 characters", id="long path"),
        ("volumes: [~/a:/a]", "HOME"),
        ("volumes: [{type: bind, target: /a}]", "needs a 'source'"),
        ("restart: allways", "did you mean 'always'?"),
        ("restart: on-failure:4294967296", "must be a number from 0 to 4,294,967,295"),
        ("container_name: my web", "must be 2 to 253 letters"),
        ("depends_on: [webb]", "did you mean 'web'?"),
        ("depends_on: [web]", "cycle: web -> web"),
        ("network_mode: service:vpn", "no service 'vpn'"),
        ("deploy: {replicas: -1}", "0 or more"),
        ("scale: 10001", "from 0 to 10,000"),
        ("deploy: {replicas: 1.5}", "a whole number"),
        ("deploy: {replicas: true}", "must be a whole number"),
        pytest.param(f"deploy: {{replicas: {'9' * 5000}}}", "must be a whole number", id="5000 digits"),
        ("deploy: {mode: global, replicas: 2}", "'replicas' cannot be set"),
        ("deploy: {resources: {limits: {cpus: 1e300}}}", "must be a number"),
        ("deploy: {resources: {limits: {memory: 99999P}}}", "larger than any machine"),
        ("deploy: {placement: {constraints: [node.zone = a]}}", "KEY == VALUE"),
        ("deploy: {placement: {constraints: [node.hostnam == a]}}", "did you mean 'node.hostname'?"),
        ("deploy: {placement: {constraints: [node.label.gpu == a]}}", "did you mean 'node.labels.gpu'?"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(read_web, keys, cause):
    with pytest.raises(ComposeError) as caught:
        read_web(keys)
    assert caught.value.line == 4
    assert cause in caught.value.cause


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("web: {build: ., command: serve}", "push an image for 'web' first"),
        ("web: {extends: base}", "this file has no service 'base'"),
        ("web: {command: []}", "needs an 'image', or a 'command'"),
        ("web:", "'web' is empty"),
        ("web: {image: $UNSET, command: serve}", "must be the name of an image"),
        ("web: nginx", "'web' must be a mapping"),
        ("my web: {image: nginx}", "cannot name a service"),
    ],
)
def test_a_service_needs_a_name_and_something_to_run(refusal, service, cause):
    found = refusal(f"services:\n  {service}")
    assert found.startswith("2: ")
    assert cause in found


def test_what_docker_would_refuse_later_is_refused_now(refusal):
    assert refusal("services: {web: {image: 'Bad Image::'}}").startswith("1: 'image' must be the name of an")
    resources = "{limits: {memory: 1G}, reservations: {memory: 2G}}"
    assert "above the memory limit" in refusal(
        f"services: {{a: {{image: b, deploy: {{resources: {resources}}}}}}}"
    )


def test_anomaly_handlers_and_tolerations_are_read(read_web, web):
    assert web("x-fogorch: {on_anomaly: restart}").on_anomaly == (Reaction("any", (Handler.RESTART,)),)
    chosen = web(
        "x-fogorch: {on_anomaly: {memory: [webhook, move], cpu: record}, webhook: 'https://a.example'}"
    )
    assert [(r.kind, *r.handlers) for r in chosen.on_anomaly] == [
        ("cpu", "record"),
        ("memory", "webhook", "move"),
    ]
    assert chosen.webhook == "https://a.example"
    for written, names in (("gpu", ("gpu",)), ("[lab, cpu]", ("cpu", "lab"))):
        assert read_web(f"x-fogorch: {{tolerate: {written}}}").stack.groups[0].tolerates == names


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("on_anomaly: {memroy: restart}", "did you mean 'memory'"),
        ("on_anomaly: {cpu: restrat}", "did you mean 'restart'"),
        ("webhook: 'file:///etc/hostname'", "must be an http:// or https:// address"),
        ("tolerate: [gpu=true]", "cannot name a taint"),
    ],
)
def test_a_mistake_about_handlers_or_taints_is_named(refusal, keys, cause):
    assert cause in refusal(f"services: {{web: {{image: a, x-fogorch: {{{keys}}}}}}}")


@pytest.mark.parametrize(
    ("written", "near"),
    [
        ("near: 10.1.2.7", Near("10.1.2.7:80")),
        ("near: 'cam.example:554', max_latency_ms: 20", Near("cam.example:554", max_latency_ms=20)),
        ("near: 'fd00::7'", Near("[fd00::7]:80")),
        ("near: Box-3", Near(node="box-3")),
        ("near: db", Near(service="db")),
    ],
)
def test_near_is_an_address_a_node_or_a_service(read, written, near):
    stack = read(f"services: {{db: {{image: a}}, web: {{image: a, x-fogorch: {{{written}}}}}}}").stack
    assert (stack.group_of("web").near, stack.group_of("db").near) == (near, None)


def test_spreading_over_zones_and_on_zone_loss_are_read(read_web):
    keys = "deploy: {placement: {preferences: [spread: node.zone]}}\n    x-fogorch: {on_zone_loss: replace}"
    (group,) = read_web(keys).stack.groups
    assert group.spreads
    assert group.outlives_zone


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("x-fogorch: {max_latency_ms: 5}", "needs 'near'"),
        ("x-fogorch: {near: a.b, max_latency_ms: 5ms}", "must be a number"),
        ("x-fogorch: {near: web}", "leads back"),
        ("x-fogorch: {on_zone_loss: move}", "one of wait, replace"),
        ("x-fogorch: {on_zone_loss: replace}, volumes: [/a:/a]", "never changes zone"),
        ("deploy: {placement: {constraints: [node.tier == egde]}}", "did you mean 'edge'?"),
    ],
)
def test_a_mistake_in_near_or_spreading_is_named(refusal, keys, cause):
    assert cause in refusal(f"services: {{web: {{image: a, {keys}}}}}")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("volumes: [/a:/a:readonly]", "'readonly' is not a mount option; read only is 'ro'"),
        ("networks: {default: {gw_priority: 1}}", "gw_priority cannot be honoured"),
        ("pre_start: [{command: migrate}]", "pre_start cannot be honoured"),
        ("volumes: [{type: npipe, source: a, target: /a}]", "cannot make a mount of type npipe"),
        ("volumes: [{type: cluster, source: a, target: /a}]", "cannot make a mount of type cluster"),
        ("volumes: [{type: volume, source: data, target: /a, volume: {subpath: ../b}}]", "not a plain path"),
        (
            "configs: [c]\nconfigs: {c: {content: a, template_driver: golang}}",
            "template_driver is for Swarm's store",
        ),
    ],
)
def test_what_decides_where_data_goes_is_never_ignored(read_web, keys, cause):
    with pytest.raises(ComposeError, match=cause):
        read_web(keys)


def test_subpath_and_recursive_reach_the_node(web):
    service = web(
        "volumes: [{type: volume, source: data, target: /a, volume: {subpath: first}},"
        " {type: bind, source: /srv, target: /b, bind: {recursive: disabled}}]"
    )
    assert [dict(m.options) for m in service.mounts] == [{"subpath": '"first"'}, {"recursive": '"disabled"'}]


def test_a_variable_with_no_value_anywhere_is_unset(web):
    service = web("environment: [KNOWN, UNKNOWN, EMPTY=]", KNOWN="1")
    assert (service.environment, service.unset) == ({"EMPTY": "", "KNOWN": "1"}, ("UNKNOWN",))


def test_a_read_only_source_that_does_not_exist_is_warned_of(read_web):
    assert "./conf does not exist here" in read_web("volumes: [./conf:/conf:ro]").warnings[0]
