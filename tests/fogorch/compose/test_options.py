import json

import pytest

from fogorch.compose import ComposeError
from fogorch.compose.options import IGNORED_IN_SERVICES, REFUSED_IN_SERVICES, SERVICE_OPTIONS
from fogorch.compose.schema import SERVICE
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Attachment, Dependency, Network


def decoded(record):
    return {key: json.loads(text) for key, text in record.options.items()}


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("privileged: false\n    cap_add: []\n    user: ''", {}),
        ("init: false", {"init": False}),
        ("dns: 192.0.2.1\n    tmpfs: /run", {"dns": ["192.0.2.1"], "tmpfs": ["/run"]}),
        ("shm_size: 1k\n    stop_grace_period: 1m30s", {"shm_size": 1024, "stop_grace_period": 90}),
        ("labels: [cost=$$5, bare]", {"labels": {"cost": "$5", "bare": ""}}),
        ("extra_hosts: {cam: '[fd00::1]'}", {"extra_hosts": ["cam=fd00::1"]}),
        ("devices: [/dev/a]", {"devices": [{"source": "/dev/a", "target": "/dev/a", "permissions": "rwm"}]}),
        ("ulimits: {core: 0, a: {soft: 0, hard: 2}}", {"ulimits": {"core": 0, "a": {"soft": 0, "hard": 2}}}),
        ("deploy: {resources: {limits: {pids: 9}}}", {"pids_limit": 9}),
        ("runtime: nvidia", {"runtime": "nvidia"}),
        (
            "healthcheck: {test: a || b, interval: 500ms, start_interval: 1s}",
            {"healthcheck": {"test": ["CMD-SHELL", "a || b"], "interval": 0.5}},
        ),
        (
            "blkio_config: {device_read_bps: [{path: /dev/a, rate: 1k}]}",
            {"blkio_config": {"device_read_bps": [{"path": "/dev/a", "rate": 1024}]}},
        ),
    ],
)
def test_the_engine_gets_the_long_form(web, keys, options):
    assert decoded(web(keys)) == options


def test_each_key_of_a_service_is_read_passed_on_or_warned_of():
    read = """
        command configs container_name cpus depends_on deploy entrypoint env_file environment extends gpus
        image label_file mem_limit mem_reservation network_mode networks ports profiles restart scale secrets
        volumes x-fogorch
    """
    ignored = [
        path
        for paths in (*IGNORED_IN_SERVICES, *REFUSED_IN_SERVICES)
        for path in paths.split()
        if "." not in path
    ]
    assert sorted([*read.split(), *SERVICE_OPTIONS.split(), *ignored]) == sorted(SERVICE.keys)


@pytest.mark.parametrize(
    ("mount", "options"),
    [
        ("'/a:/a:Z,rshared'", {"selinux": "Z", "propagation": "rshared"}),
        (
            "{type: bind, source: /a, target: /a, bind: {create_host_path: false}}",
            {"create_host_path": False},
        ),
        ("'data:/a:nocopy'", {"nocopy": True}),
        ("{type: tmpfs, target: /a, tmpfs: {size: 1k, mode: 01777}}", {"size": 1024, "mode": 0o1777}),
    ],
)
def test_a_mount_keeps_its_options(web, mount, options):
    assert decoded(web(f"volumes: [{mount}]").mounts[0]) == options


def test_version_2_states_resources_beside_deploy(read_web):
    (group,) = read_web("cpus: 0.5\n    mem_limit: 1g\n    mem_reservation: 1m\n    scale: 3").stack.groups
    (web,) = group.services
    assert (web.limits, web.reservations) == (Resources(500, 2**30), Resources(memory_bytes=2**20))
    assert (group.replicas, web.options) == (3, {})


def test_networks_and_their_options_are_read(read):
    (group,) = read("""
        services:
          web:
            image: web
            networks: {back: {aliases: [b, a], ipv4_address: 10.9.0.5}, swarm: , lan: }
          sidecar: {image: sidecar, network_mode: "service:web"}
          plain: {image: plain, network_mode: ""}
        networks:
          back: {internal: true, ipam: {config: [subnet: 10.9.0.0/24]}}
          swarm: {driver: overlay}
          lan: {external: true, name: site}
    """).stack.groups
    plain, sidecar, web = group.services
    back = Attachment("back", ("a", "b"), {"ipv4_address": '"10.9.0.5"'})
    assert web.networks == (back, Attachment("lan"), Attachment("swarm"))
    assert plain.networks == (Attachment(),)
    assert (sidecar.networks, sidecar.network_mode) == ((), "service:web")
    assert sidecar.depends_on == (Dependency("web"),)
    assert decoded(group.networks[0]) == {"internal": True, "ipam": {"config": [{"subnet": "10.9.0.0/24"}]}}
    assert group.networks[1:] == (Network("lan", "site", external=True),)


def devices(*requests, constraints=""):
    reserved = f"resources: {{reservations: {{devices: [{', '.join(requests)}]}}}}"
    return f"deploy: {{{reserved}, placement: {{constraints: [{constraints}]}}}}"


@pytest.mark.parametrize(
    ("keys", "demands"),
    [
        ("gpus: all", [(0, "type == gpu", ("gpu",))]),
        ("gpus: [{driver: nvidia, count: 2}]", [(2, "type == gpu and driver == nvidia", ("gpu",))]),
        (devices("{capabilities: [compute, tpu]}"), [(0, "type == tpu", ("compute", "tpu"))]),
        (devices("{capabilities: [gpu], count: 0}"), []),
        (
            devices("{capabilities: [gpu], device_ids: ['0', GPU-b]}"),
            [(1, "type == gpu and id == 0", ("gpu",)), (1, "type == gpu and id == GPU-b", ("gpu",))],
        ),
        (
            devices("{capabilities: [gpu], driver: cdi, device_ids: [nvidia.com/gpu=all]}"),
            [(0, "type == gpu and driver == nvidia", ("gpu",))],
        ),
        (
            devices("{capabilities: [gpu], count: 1}", constraints="node.accelerator.memory>=8G"),
            [(1, "type == gpu and memory >= 8G", ("gpu",))],
        ),
        (devices(constraints="node.accelerator.name == *A100*"), [(1, "name == *A100*", ())]),
        (
            "deploy: {resources: {reservations: {generic_resources: "
            "[discrete_resource_spec: {kind: NVIDIA-GPU, value: 2}]}}}",
            [(2, "type == gpu", ())],
        ),
    ],
)
def test_each_way_to_ask_for_an_accelerator_is_read(read_web, keys, demands):
    (group,) = read_web(keys).stack.groups
    assert [(d.count, str(d), d.capabilities) for d in group.services[0].accelerators] == demands
    assert group.constraints == ()


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ("memroy >= 8G", "did you mean 'memory'"),
        ("name > a", "cannot be compared"),
        ("memory = 1", "such as"),
    ],
)
def test_a_bad_comparison_is_named(read_web, constraint, cause):
    with pytest.raises(ComposeError, match=f":4: .*{cause}"):
        read_web(devices(constraints=f"node.accelerator.{constraint}"))


def test_a_seccomp_profile_travels_in_place_of_its_path(written):
    text = "services: {web: {image: app, security_opt: ['seccomp:./strict.json', no-new-privileges]}}"
    stack = written(text, files={"strict.json": '{"defaultAction": "SCMP_ACT_ALLOW"}'}).stack
    assert stack.services["web"].option("security_opt") == [
        'seccomp={"defaultAction":"SCMP_ACT_ALLOW"}',
        "no-new-privileges",
    ]
    with pytest.raises(ComposeError, match="is not JSON"):
        written(text, files={"strict.json": "{"})
