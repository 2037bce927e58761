"""What a launch carries besides its service, on a real engine."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from fogorch.errors import EngineError
from fogorch.spec.accelerators import Accelerator, Demand
from fogorch.spec.stack import Attachment, Mount, MountKind, Network, Service
from node_agent.docker.creation import CreateContext, create_request
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime.interface import Health
from tests.support import registry as registries
from tests.support.hosts import IMAGE

engines = pytest.mark.engines


@engines
def test_a_pinned_image_comes_from_a_private_registry_whatever_its_tag_means_now(site, host, story, runtime):
    async def steps(registry):
        image, login = registry.publish(host, "app", "first"), json.dumps(registry.login).encode()
        wrong = json.dumps(registry.login | {"password": "guess"}).encode()
        for attempt in (runtime.resolve(image), runtime.pull(image, print, wrong)):
            with pytest.raises(EngineError, match=r"no basic auth|[Uu]nauthorized") as refusal:
                await attempt
            assert "guess" not in str(refusal.value)
        pin = await runtime.resolve(image, login)
        assert pin.platforms == (f"linux/{host.docker.version()['Arch']}",)
        registry.publish(host, "app", "second")
        assert (await runtime.resolve(image, login)).digest != pin.digest

        job = story.launch(script="cat /app", image=image, pin=pin, network_mode="none")
        assert not runtime.has_image(await runtime.survey(), job.service.pinned_image)
        await runtime.pull(job.service.pinned_image, print, login, pin.platforms[0])
        assert runtime.has_image(await runtime.survey(), job.service.pinned_image)
        await runtime.start(job)
        await story.ended(job)  # To one who follows, Docker may not show a last line that has no line break.
        assert await story.log(job) == b"first"

        built = f"{registry.address}/built"
        with pytest.raises(EngineError, match="manifest unknown"):
            await runtime.resolve(built, login)
        host.docker.api.tag(IMAGE, built)
        assert await runtime.resolve(built, login) is None
        host.docker.api.remove_image(built)

    if reason := registries.missing():
        pytest.skip(reason)
    with registries.registry(site, private=True) as registry, host.entered():
        story.run(steps(registry))


@engines
def test_a_user_other_than_root_gets_its_files_secrets_and_device(host, story, runtime, tmp_path):
    secret = Mount(MountKind.SECRET, "key", "/run/secrets/key", blob="b")
    secret = replace(secret, options=story.options(uid="1000", mode=0o400))
    web = story.launch(mounts=(secret,), options=story.options(user="1000"), network_mode="none")
    device = Accelerator("card", "tpu", paths=("/dev/kmsg",))
    web = replace(web, blobs={"b": b"hush"}, devices=((device,),))
    web = story.bundling(story.bundling(web, "new", {}, "/new"), "conf", {".": None, "a": b"a"}, uid=1000)

    async def steps():
        await runtime.place_files(web)
        await runtime.start(web)
        script = "cat /files/a /run/secrets/key; touch /files/a /files/b /new/c; test -c /dev/kmsg"
        assert await story.execute(web, "sh", "-ec", script) == (b"ahush", b"", 0)
        assert (await story.execute(web, "cat", secret.target, user="1001"))[2] == 1
        assert (await story.execute(web, "touch", secret.target, user="0"))[2] == 1
        mounts = host.docker.api.inspect_container(web.name)["Mounts"]
        (path,) = (Path(mount["Source"]) for mount in mounts if mount["Destination"] == secret.target)
        assert path.parent.parent == Path("/dev/shm")
        assert [folder.stat().st_mode & 0o077 for folder in (path.parent, tmp_path / "files")] == [0, 0]

        await runtime.stop(web.key)
        path.unlink()  # as a reboot would
        await runtime.start(web)
        assert (await story.execute(web, "cat", secret.target))[0] == b"hush"
        await runtime.remove(web.key)
        assert not path.parent.exists()

    story.run(steps())


@engines
def test_a_containers_names_follow_those_of_its_launch(story, runtime):
    script = "trap 'exit 0' TERM; touch /ready; sleep 600 & wait"
    web = story.launch(script=script, options=story.options(extra_hosts=["own=10.9.9.9"]))

    async def names():
        lines = (await story.execute(web, "cat", "/etc/hosts"))[0].decode().splitlines()
        assert "127.0.0.1\tlocalhost" in lines
        return sorted(tuple(line.split()[1::-1]) for line in lines if line.startswith("10."))

    async def steps():
        first = await runtime.start(replace(web, hosts={"db": "10.0.0.1", "own": "10.0.0.2"}))
        assert await names() == [("db", "10.0.0.1"), ("own", "10.9.9.9")]
        await runtime.set_hosts(web.key, {"db": "10.0.0.3", "cache": "10.0.0.4", "own": "10.0.0.2"})
        assert await names() == [("cache", "10.0.0.4"), ("db", "10.0.0.3"), ("own", "10.9.9.9")]
        await runtime.set_hosts(web.key, {})
        assert await names() == [("own", "10.9.9.9")]
        await story.ready(web)
        await runtime.stop(web.key)
        assert (await runtime.start(replace(web, hosts={"cache": "10.0.0.5"}))).id == first.id
        assert await names() == [("cache", "10.0.0.5"), ("own", "10.9.9.9")]

    story.run(steps())


@engines
def test_a_container_that_exited_for_lack_of_a_host_name_has_it_at_its_next_start(story, runtime):
    async def steps():
        job = story.launch(script="grep -w db /etc/hosts", network_mode="none")
        for hosts, code in [({}, 1), ({"db": "10.0.0.1"}, 0)]:
            await runtime.start(replace(job, hosts=hosts))
            assert (await story.ended(job)).exit_code == code

    story.run(steps())


@engines
def test_a_health_check_with_the_same_result_reports_no_change(host, story, runtime):
    check = {"test": ["CMD-SHELL", "echo >> /checks; ! test -e /ill"], "interval": 0.05, "retries": 1}
    web = story.launch(options=story.options(healthcheck=check), network_mode="host")

    async def steps():
        assert (await runtime.start(web)).addresses == {"127.0.0.1": "127.0.0.1"}
        await story.until(lambda survey: survey.containers[web.key].health is Health.HEALTHY)
        news = []
        watching = asyncio.create_task(runtime.watch(lambda: news.append(None)))
        script = "rm /checks; until test $(cat /checks | wc -l) -gt {}; do sleep 0.05; done 2>/dev/null"
        await story.execute(web, "sh", "-c", script.format(3))
        news.clear()  # A watch begins with what has happened in the second before it.
        await story.execute(web, "sh", "-c", f"{script.format(15)}; touch /ill")
        await story.until(lambda survey: survey.containers[web.key].health is Health.UNHEALTHY)
        assert len(news) < 10
        watching.cancel()

    story.run(steps())


@engines
def test_an_external_network_is_neither_made_nor_removed_and_a_named_one_is_both(host, story, runtime):
    web = story.launch(networks=(Attachment("out"), Attachment("in", ("www",))))
    inner = Network("in", "inner", options=story.options(internal=True))
    web = replace(web, networks=(inner, Network("out", "outer", external=True)))

    def networks():
        return sorted(network.name for network in host.docker.networks.list(filters={"type": "custom"}))

    async def steps():
        with pytest.raises(EngineError, match="docker network create outer"):
            await runtime.start(web)
        assert networks() == []
        host.docker.networks.create("outer")
        addresses = (await runtime.start(web)).addresses
        assert networks() == ["inner", "outer"]
        assert len(set(addresses.values())) == 2
        own = host.run(["ip", "address"], capture_output=True, text=True).stdout
        assert all(f"inet {gateway}/" in own for gateway in addresses.values())
        await runtime.remove(web.key)
        assert networks() == ["outer"]

    story.run(steps())


def test_a_gpu_is_asked_of_its_driver_and_labels_cannot_pose_as_ours(story_of):
    labels = story_of.options(labels={"fogorch.owner": "them", "fogorch.hosts": "x", "team": "a"})
    web = story_of.launch(accelerators=(Demand((), 1, ("gpu", "video")), Demand(())), options=labels)
    devices = tuple((Accelerator(f"GPU-{n}", "gpu", driver="nvidia"),) for n in range(2))
    request = create_request("us", replace(web, devices=devices), CreateContext({}, {}, {}, [], []))
    assert request["HostConfig"]["DeviceRequests"] == [
        {"Driver": "nvidia", "DeviceIDs": ["GPU-0", "GPU-1"], "Capabilities": [["gpu", "video"]]}
    ]
    assert [request["Labels"][name] for name in ("fogorch.owner", "fogorch.hosts", "team")] == [
        "us",
        "{}",
        "a",
    ]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"options": {"devices": '[{"source": "/dev/absent"}]'}}, "/dev/absent, which this node lacks"),
        ({"options": {"security_opt": '["seccomp:./a.json"]'}}, "seccomp profile"),
        ({"options": {"ulimits": "[1]"}}, "cannot read the value of ulimits"),
        ({"options": {"links": "3"}}, "cannot read the value of links"),
        ({"options": {"tty": "{"}}, "cannot read the value of tty"),
        ({"networks": (Attachment(options={"colour": "1"}),)}, "does not know the option colour"),
        ({"mounts": (Mount(MountKind.TMPFS, "", "/a", options={"nocopy": "true"}),)}, "option nocopy"),
    ],
)
def test_it_objects_to_what_it_cannot_honour(tmp_path, fields, reason):
    assert reason in DockerRuntime("us", tmp_path).objection(Service("web", IMAGE, **fields))
