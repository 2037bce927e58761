"""Engines that cannot be run here, by the replies that their sources and documents give."""

import asyncio
import math
import struct
from dataclasses import replace

import pytest

from fogorch.errors import EngineError
from fogorch.spec.accelerators import Accelerator, Demand
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Mount, MountKind, Service
from node_agent.docker.client import Endpoint
from node_agent.docker.creation import CreateContext, create_request
from node_agent.docker.features import Features, docker_features
from node_agent.docker.runtime import DockerRuntime
from node_agent.docker.streams import Stream
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.engine import check_engine, judge_engine
from node_agent.doctor.findings import Level
from node_agent.runtime.interface import ContainerKey
from tests.support.fake_servers import Reply, docker_engine

LABELS = {"fogorch.owner": "us", "fogorch.stack": "shop", "fogorch.service": "web", "fogorch.replica": "0"}
KEY = ContainerKey("shop", "web", 0)
LISTED = {"Id": "c1", "Labels": LABELS, "State": "running", "Image": "app", "Mounts": [{"Name": "data"}]}
RUNNING = {"Status": "running", "Running": True, "Paused": False, "OOMKilled": False, "Pid": 0}
INSPECTED = LISTED | {
    "Name": "/web",
    "State": RUNNING | {"StartedAt": "2026-01-01T00:00:00Z"},
    "Config": {"Labels": LABELS, "Image": "app"},
    "HostConfig": {"NetworkMode": "shop", "IpcMode": "", "PidMode": ""},
    "Mounts": [],
    "NetworkSettings": {
        "Ports": {},
        "Networks": {"shop": {"IPAddress": "172.18.0.2", "Gateway": "172.18.0.1"}},
    },
}
ONE_CONTAINER = {"containers/json": [LISTED], "containers/c1/json": INSPECTED}
CONTAINERD = {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
ROOTLESS = {"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless", "name=cgroupns"]}
CARD = Accelerator("GPU-77a0", "gpu", "Tesla T4", driver="nvidia", index=1)
TEGRA = Accelerator("tegra", "gpu", "Orin", driver="nvidia")


@pytest.fixture
def ask(tmp_path):
    def ask(question, *fields, **replies):
        with docker_engine(*fields, **replies) as engine:
            return asyncio.run(question(DockerRuntime("us", tmp_path, engine.url)))

    return ask


def request_for(launch, features):
    return create_request("us", launch, CreateContext({}, {}, {}, [], launch.service.mounts, features))


def linear_weight(shares):
    return 1 + (shares - 2) * 9999 // 262142


def quadratic_weight(shares):
    return math.ceil(10 ** ((math.log2(shares) ** 2 + 125 * math.log2(shares)) / 612 - 7 / 34))


@pytest.mark.parametrize(
    ("cgroups", "weigh", "default"),
    [("1", int, 1024), ("2", linear_weight, 100), ("2", quadratic_weight, 100)],
    ids=["cgroup v1", "older runc and crun", "later runc and crun"],
)
def test_reserving_more_cpu_is_always_better(story_of, cgroups, weigh, default):
    features = docker_features({}, {"CgroupVersion": cgroups})
    launches = (story_of.launch(reservations=Resources(millis)) for millis in (1, 100, 500, 4000, 10**6))
    weights = [default, *(weigh(request_for(each, features)["HostConfig"]["CpuShares"]) for each in launches)]
    assert weights == sorted(set(weights))
    assert weights[3] >= 1.5 * default


@pytest.mark.parametrize(
    ("arch", "machine", "platform"),
    [
        ("arm", "aarch64", "linux/arm/v7"),
        ("arm", "armv7l", "linux/arm/v7"),
        ("arm", "armv6l", "linux/arm/v6"),
        ("arm64", "aarch64", "linux/arm64"),
        ("386", "x86_64", "linux/386"),
    ],
)
def test_the_platform_is_the_engines_and_not_the_kernels(ask, arch, machine, platform):
    assert str(ask(DockerRuntime.survey, {"Arch": arch}, {"Architecture": machine}).platform) == platform


def test_the_disk_is_measured_on_an_engine_whose_newest_api_reports_it_otherwise(ask):
    def df(asked):
        if asked.path >= "/v1.53":
            return {"ContainerUsage": {"TotalSize": 5}, "VolumeUsage": {"TotalSize": 7}}
        return {
            "Containers": [LISTED | {"SizeRw": 5}],
            "Volumes": [{"Name": "data", "UsageData": {"Size": 7}}],
        }

    assert ask(DockerRuntime.disk_usage, **{"system/df": df, "containers/json": [LISTED]}) == {KEY: 12}


def test_an_engine_that_has_dropped_our_api_is_spoken_to_in_its_oldest():
    assert docker_features({"ApiVersion": "1.60", "MinAPIVersion": "1.52"}, {}).api == (1, 52)


@pytest.mark.parametrize(
    ("info", "complaint", "is_local"),
    [
        (CONTAINERD, "errors:\ndenied: requested access to the resource is denied\nunauthorized", True),
        (CONTAINERD, "dial tcp: lookup registry-1.docker.io: no such host", False),
        (CONTAINERD, "x509: certificate signed by unknown authority", False),
        (CONTAINERD, "toomanyrequests: You have reached your pull rate limit", False),
        ({}, "denied: requested access to the resource is denied", False),
    ],
)
def test_with_containerds_store_the_registry_tells_whether_an_image_was_built_here(
    ask, info, complaint, is_local
):
    async def resolve(runtime):
        try:
            return await runtime.resolve("app:dev") is None
        except EngineError:
            return False

    replies = {
        "distribution/app:dev/json": Reply({"message": complaint}, 500),
        "images/app:dev/json": {"RepoDigests": ["app@sha256:abc"]},
    }
    assert ask(resolve, {}, info, **replies) == is_local


@pytest.mark.parametrize(("info", "addresses"), [({}, {"172.18.0.2": "172.18.0.1"}), (ROOTLESS, {})])
def test_a_rootless_engines_addresses_are_not_the_nodes_to_dial(ask, info, addresses):
    assert ask(DockerRuntime.survey, {}, info, **ONE_CONTAINER).containers[KEY].addresses == addresses


@pytest.mark.parametrize("path", ONE_CONTAINER)
def test_a_read_that_podman_fails_because_a_container_ends_meanwhile_is_repeated(ask, path):
    replies = iter([Reply({"message": "read /proc/10227/cgroup: no such process"}, 500), ONE_CONTAINER[path]])
    assert KEY in ask(DockerRuntime.survey, **ONE_CONTAINER | {path: lambda _: next(replies)}).containers


def test_a_log_that_the_engine_cannot_read_ends_in_an_error():
    frames = [(1, b"first\n"), (3, b"Error grabbing logs: invalid character '\\x00'\n")]
    content, shown = b"".join(struct.pack(">BxxxL", kind, len(data)) + data for kind, data in frames), []

    async def read(path):
        stream = await Stream.open(Endpoint(path), "read", "logs", tty=False)
        try:
            async for output in stream.output():
                shown.append(output.data)
        finally:
            stream.connection.close()

    with docker_engine(logs=content) as engine, pytest.raises(EngineError, match="invalid character"):
        asyncio.run(read(engine.server_address))
    assert shown == [b"first\n"]


BY_REQUEST = [{"Driver": "nvidia", "DeviceIDs": ["GPU-77a0"], "Capabilities": [["gpu"]]}]


@pytest.mark.parametrize("named", [[], [{"source": "nvidia.com/gpu=all"}]], ids=["requested", "named"])
@pytest.mark.parametrize(
    ("device", "features", "runtime", "requests"),
    [
        (CARD, Features(has_nvidia_hook=True), None, BY_REQUEST),
        (CARD, Features(has_nvidia_hook=True, has_cdi=True), None, BY_REQUEST),
        (CARD, Features(has_cdi=True), None, [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]),
        (TEGRA, Features(has_nvidia_hook=True, has_nvidia_runtime=True, has_cdi=True), "nvidia", []),
        (
            TEGRA,
            Features(has_nvidia_hook=True, has_cdi=True),
            None,
            [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}],
        ),
    ],
)
def test_a_gpu_is_handed_over_in_the_way_that_the_engine_takes(
    story_of, named, device, features, runtime, requests
):
    web = story_of.launch(accelerators=(Demand(()),), options=story_of.options(devices=named))
    request = request_for(replace(web, devices=((device,),)), features)
    assert (request["HostConfig"].get("Runtime"), request["HostConfig"]["DeviceRequests"]) == (
        runtime,
        requests,
    )
    assert request["Env"] == (["NVIDIA_VISIBLE_DEVICES=all"] if runtime else [])


def test_a_jetson_without_nvidias_runtime_says_what_to_do(story_of):
    web = replace(story_of.launch(accelerators=(Demand(()),)), devices=((TEGRA,),))
    with pytest.raises(EngineError, match="nvidia-ctk runtime configure"):
        request_for(web, Features(has_nvidia_hook=True))


@pytest.mark.parametrize(
    ("kind", "options", "api", "field", "needed"),
    [
        (MountKind.VOLUME, {"subpath": "a/b"}, "1.45", {"Subpath": "a/b"}, "Docker 26"),
        (MountKind.BIND, {"recursive": "readonly"}, "1.44", {"ReadOnlyForceRecursive": True}, "Docker 25"),
    ],
)
def test_a_mounts_option_is_sent_to_an_engine_that_has_it(ask, story_of, kind, options, api, field, needed):
    web = story_of.launch(mounts=(Mount(kind, "/source", "/a", True, options=story_of.options(**options)),))

    async def objection(runtime):
        await runtime.survey()
        return runtime.objection(web.service)

    assert ask(objection, {"ApiVersion": api, "MinAPIVersion": "1.24"}) is None
    assert needed in ask(objection, {"ApiVersion": f"1.{int(api[2:]) - 1}", "MinAPIVersion": "1.24"})
    (sent,) = request_for(web, Features())["HostConfig"]["Mounts"]
    assert field.items() <= sent[f"{kind.title()}Options"].items()


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"recursive": ["?"]}, "does not know"), ({"recursive": "disabled", "selinux": "z"}, "rules out")],
)
def test_it_objects_to_a_mount_that_no_engine_can_make(tmp_path, story_of, options, reason):
    mount = Mount(MountKind.BIND, "/a", "/a", options=story_of.options(**options))
    assert reason in DockerRuntime("us", tmp_path).objection(Service("web", "app", mounts=(mount,)))


def test_the_doctor_asks_the_agents_engine():
    with docker_engine({"Arch": "arm"}, ROOTLESS | {"Runtimes": {"runc": {}, "nvidia": {}}}) as engine:
        agent = AgentProcess(environment={"DOCKER_HOST": engine.url})
        platform, rootless = check_engine(agent, [TEGRA])
    assert (platform.level, platform.text) == (Level.OK, "it runs images for linux/arm/v7")
    assert (rootless.level, "is rootless" in rootless.text) == (Level.WARNING, True)
    assert list(check_engine(agent, [TEGRA])) == []


@pytest.mark.parametrize(
    ("features", "devices", "has_systemd", "words"),
    [
        (Features(has_nvidia_hook=True), [CARD], False, []),
        (Features(), [CARD], True, ["cannot give Tesla T4"]),
        (Features(has_nvidia_hook=True), [TEGRA], True, ["cannot give Orin"]),
        (Features(is_rootless=True), [], True, ["is rootless", "ignores limits"]),
        (Features(podman=(4, 3)), [CARD], False, ["only internal", "no health checks", "cannot give"]),
    ],
)
def test_the_doctor_says_what_an_engine_cannot_do(features, devices, has_systemd, words):
    findings = judge_engine(features, devices, has_systemd=has_systemd)
    assert all(word in finding.text for word, finding in zip(words, findings, strict=True))
