"""What engines do differently, on real ones. To test another release, put it first on the PATH."""

import asyncio
import base64
import json
import os
import signal
from dataclasses import replace
from ipaddress import IPv4Network
from pathlib import Path

import pytest

from fogorch.errors import EngineError
from fogorch.spec.accelerators import Accelerator, Demand
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Attachment, Mount, MountKind, Network
from node_agent.docker import mesh
from node_agent.docker.client import Client
from node_agent.network.sockets import HostSockets
from node_agent.runtime.interface import Ending
from tests.support import registry as registries
from tests.support.hosts import IMAGE

pytestmark = pytest.mark.engines
on_both = pytest.mark.parametrize("engine_name", ["docker", "podman"])
on_podman = pytest.mark.parametrize("engine_name", ["podman"])

CAUGHT = IPv4Network("240.7.0.0/16")
HOSTS = {"db": "240.7.1.1"}
SERVE = "trap 'exit 0' TERM; httpd -p 80 -h /bin; touch /ready; sleep 600 & wait"


@pytest.fixture
def registry(lan, host):
    """The test is on the host's network meanwhile, as an agent would be."""
    if reason := registries.missing():
        pytest.skip(reason)
    with registries.registry(lan, private=True) as registry, host.entered():
        yield registry


@pytest.fixture
def login(registry):
    return json.dumps(registry.login).encode()


def api_of(host):
    return tuple(map(int, host.docker.version()["ApiVersion"].split(".")))


def release_of(host):
    return tuple(map(int, host.docker.version()["Version"].split(".")[:2]))


async def outcome(story, launch):
    """What a container prints, from its start to its end."""
    await story.runtime.start(launch)
    await story.ended(launch)
    printed = await story.log(launch)
    await story.runtime.remove(launch.key)
    return printed.decode()


@on_both
def test_an_image_is_read_in_its_registry_without_a_pull(host, story, runtime, registry, login):
    async def steps():
        own, before = host.docker.version()["Arch"], (await runtime.survey()).images
        bare = registry.store("bare", "arm/v6", Volumes={"/var/lib/data/": {}})
        several = registry.store("several", "arm/v7", own, Volumes={"/data": {}})
        assert (await runtime.resolve(bare, login)).platforms == ("linux/arm/v6",)
        pin = await runtime.resolve(several, login)
        assert set(pin.platforms) == {"linux/arm/v7", f"linux/{own}"}
        assert await runtime.declared_volumes(bare, login) == ("/var/lib/data",)
        assert await runtime.declared_volumes(f"{several}@{pin.digest}", login) == ("/data",)
        assert await runtime.declared_volumes(bare, login, is_local=True) is None
        assert await runtime.declared_volumes(bare) is None
        assert await runtime.declared_volumes(f"{registry.address}/absent", login) is None
        assert (await runtime.survey()).images == before

    story.run(steps())


@on_both
def test_an_image_made_here_is_not_pinned_and_a_pulled_one_is_not_unpinned(
    host, story, runtime, registry, login
):
    async def steps():
        host.docker.api.tag(IMAGE, built := f"{registry.address}/built")
        assert await runtime.resolve(built, login) is None
        host.docker.api.remove_image(built)
        await runtime.pull(pulled := registry.store("pulled", host.docker.version()["Arch"]), print, login)
        registry.process.kill()
        registry.process.wait()
        with pytest.raises(EngineError, match="refused"):
            await runtime.resolve(pulled, login)

    story.run(steps())


@on_both
def test_the_nodes_own_login_stands_in_for_one_that_has_expired(
    host, story, runtime, registry, tmp_path, monkeypatch
):
    async def steps():
        image = registry.store("private", host.docker.version()["Arch"], User="0")
        expired = json.dumps(registry.login | {"password": "yesterday's"}).encode()
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        with pytest.raises(EngineError, match=r"(?i)unauthorized|invalid username"):
            await runtime.pull(image, print, expired)
        own = base64.b64encode(f"{registries.USER}:{registries.PASSWORD}".encode()).decode()
        (tmp_path / "config.json").write_text(json.dumps({"auths": {registry.address: {"auth": own}}}))
        pinned = f"{image}@{(await runtime.resolve(image, expired)).digest}"
        assert await runtime.declared_volumes(pinned, expired) == ()
        await runtime.pull(pinned, print, expired)
        assert runtime.has_image(await runtime.survey(), pinned)

    story.run(steps())


@on_both
def test_a_pinned_image_is_pulled_again_for_another_platform(host, story, runtime, registry, login):
    """The machine runs both, since they have the same files."""

    async def steps():
        own = host.docker.version()["Arch"]
        image = registry.store("both", own, "arm/v7")
        pin = await runtime.resolve(image, login)
        for platform in (own, "arm/v7"):
            options = story.options(platform=f"linux/{platform}")
            job = story.launch(
                script="echo $ARCH", image=image, pin=pin, network_mode="none", options=options
            )
            assert not await runtime.has_platform(job.service.pinned_image, f"linux/{platform}")
            await runtime.pull(job.service.pinned_image, print, login, f"linux/{platform}")
            assert await runtime.has_platform(job.service.pinned_image, f"linux/{platform}")
            started = await runtime.start(job)
            assert (await runtime.survey()).images[f"{image[:-2]}@{pin.digest}"] == started.image_id
            assert await outcome(story, job) in (f"{platform}\n", f"{platform}\n" * 2)
        await runtime.remove_image(started.image_id)
        assert not runtime.has_image(await runtime.survey(), job.service.pinned_image)

    story.run(steps())


@on_both
def test_a_variable_without_a_value_unsets_the_images(host, story, runtime, registry, login):
    async def steps():
        image = registry.store("set", host.docker.version()["Arch"], Env=["KEPT=a", "GONE=b", "PATH=/bin"])
        await runtime.pull(image, print, login)
        script = "echo ${KEPT-unset} ${GONE-unset} ${DOCKER_HOST-unset}"
        job = story.launch(script=script, image=image, unset=("GONE", "DOCKER_HOST"), network_mode="none")
        assert await outcome(story, job) == "a unset unset\n"

    story.run(steps())


@on_both
def test_it_is_known_who_ended_a_container(engine_name, host, story, runtime):
    async def steps():
        script = "trap 'exit 0' TERM; trap 'exit 3' USR1; touch /ready; sleep 600 & wait"
        web, boot = story.launch(script=script, network_mode="none"), (await runtime.survey()).boot
        api = host.docker.api
        # Podman 4 tells of a stop only if the container is slow to end.
        tells_of_stops = engine_name == "docker" or release_of(host) >= (5,)
        for end, ending, code in [
            *([(api.stop, Ending.STOPPED, 0)] if tells_of_stops else []),
            (api.kill, Ending.KILLED, 137),
            (lambda name: api.kill(name, "USR1"), Ending.OWN, 3),
        ]:
            await runtime.start(web)
            await story.ready(web)
            end(web.name)
            ended = await story.ended(web)
            assert (ended.ending, ended.exit_code, ended.oom_killed) == (ending, code, False)
        await runtime.start(web)
        for act, is_paused in [(api.pause, True), (api.unpause, False)]:
            act(web.name)
            survey = await story.until(lambda survey: survey.containers[web.key].paused == is_paused)  # noqa: B023
            assert (survey.containers[web.key].running, survey.boot) == (True, boot)

    story.run(steps())


def test_an_engine_that_starts_anew_has_another_boot(host, story, runtime):
    async def steps():
        before = (await runtime.survey()).boot
        host.stop_engine()
        host.start_engine()
        with pytest.raises(EngineError):
            await story.watching
        assert (await runtime.survey()).boot != before

    story.run(steps())


@on_both
def test_a_container_from_a_committed_image_is_not_ours_and_a_rebuild_shows(host, story, runtime):
    async def steps():
        host.docker.api.tag(IMAGE, "app", "1")
        web = story.launch(image="app:1", network_mode="none")
        ours = await runtime.start(web)
        for repository in ("copy", "app"):
            host.docker.api.commit(ours.id, repository, "1", conf={"Cmd": ["sh"]})
        theirs = host.docker.containers.run(
            "copy:1", "sleep 600", name="copy", network_mode="none", detach=True
        )
        survey = await story.until(lambda s: "copy" in s.foreign_names and s.images["app:1"] != ours.image_id)
        assert survey.containers == {web.key: ours}
        await runtime.remove(web.key)
        assert (await runtime.survey()).containers == {}
        assert host.docker.containers.get(theirs.id).status == "running"

    story.run(steps())


@on_both
def test_a_volume_with_other_options_is_not_taken_for_the_one_that_was_asked_for(story, runtime):
    def in_memory(mode):
        return story.options(
            driver="local", driver_opts={"type": "tmpfs", "device": "tmpfs", "o": f"mode={mode}"}
        )

    async def steps():
        for options in (in_memory(700), in_memory(700), {}):
            await runtime.create_volume("data", "shop", options)
        with pytest.raises(EngineError, match="other driver_opts"):
            await runtime.create_volume("data", "shop", in_memory(777))
        with pytest.raises(EngineError, match="with the driver local"):
            await runtime.create_volume("data", "shop", story.options(driver="nfs"))

    story.run(steps())


@on_both
def test_a_named_network_with_other_settings_is_remade_or_refused(host, story, runtime):
    def on(name, service, **options):
        launch = story.launch(service, networks=(Attachment("back"),))
        return replace(launch, networks=(Network("back", name, options=story.options(**options)),))

    async def steps():
        host.docker.networks.create("theirs")
        with pytest.raises(EngineError, match=r"theirs exists with another value of `internal`; remove it"):
            await runtime.start(on("theirs", "web", internal=True))
        pool = {
            "ipam": {"config": [{"subnet": "10.99.0.0/24"}]},
            "driver_opts": {"com.docker.network.driver.mtu": 1400},
        }
        for service in ("web", "db"):
            await runtime.start(on("ours", service, **pool))
        await runtime.remove(on("ours", "web").key)
        with pytest.raises(EngineError, match=r"`internal`, and is in use"):
            await runtime.start(on("ours", "web", internal=True))
        with pytest.raises(EngineError, match=r"`ipam`, and is in use"):
            await runtime.start(on("ours", "web", ipam={"config": [{"subnet": "10.98.0.0/24"}]}))
        await runtime.remove(on("ours", "db").key)
        host.docker.networks.create("ours", labels={"fogorch.owner": "us"})
        await runtime.start(on("ours", "web", internal=True))
        assert host.docker.networks.get("ours").attrs["Internal"]

    story.run(steps())


@on_both
def test_a_subpath_is_honoured_or_refused(engine_name, host, story, runtime):
    whole = Mount(MountKind.VOLUME, "data", "/data")
    part = story.launch(script="ls /data", mounts=(replace(whole, options=story.options(subpath="a")),))

    async def steps():
        await runtime.create_volume("data")
        await outcome(story, story.launch(script="mkdir /data/a; touch /data/a/inner", mounts=(whole,)))
        if engine_name == "docker" and api_of(host) >= (1, 45):
            assert await outcome(story, part) == "inner\n"
        else:
            assert "needs Docker 26" in runtime.objection(part.service)
            with pytest.raises(EngineError, match="needs Docker 26"):
                await runtime.start(part)

    story.run(steps())


def test_a_bind_mount_takes_the_mounts_below_it_as_it_is_told(host, story, runtime):
    def job(recursive):
        mount = Mount(MountKind.BIND, "/dev", "/d", True, options=story.options(recursive=recursive))
        script = "grep -m1 -o ' /d/shm tmpfs r.' /proc/mounts"
        return story.launch(script=script, mounts=(mount,), network_mode="none")

    async def steps():
        assert await outcome(story, job("disabled")) == ""
        assert await outcome(story, job("writable")) == " /d/shm tmpfs rw\n"
        if api_of(host) >= (1, 44):
            assert await outcome(story, job("readonly")) == " /d/shm tmpfs ro\n"
        else:
            assert "needs Docker 25" in runtime.objection(job("readonly").service)

    story.run(steps())


@on_both
def test_each_network_gets_its_mac_address_or_the_node_objects(engine_name, host, story, runtime):
    macs = {"a": "02:00:00:00:00:0a", "b": "02:00:00:00:00:0b"}
    networks = tuple(Attachment(key, options=story.options(mac_address=mac)) for key, mac in macs.items())
    job = story.launch(script="cat /sys/class/net/eth*/address", networks=networks)

    async def steps():
        await runtime.survey()
        if engine_name == "docker" and api_of(host) < (1, 44):
            assert "needs Docker 25" in runtime.objection(job.service)
            return
        for _ in range(2):
            await runtime.start(job)
            await story.ended(job)
            assert {*(await story.log(job, 2)).decode().split()} == {*macs.values()}
            host.docker.networks.prune()

    story.run(steps())


@pytest.mark.parametrize("kind", ["internal", "macvlan"])
def test_a_service_with_no_route_to_its_node_calls_other_groups_and_nothing_else(
    lan, host, story, runtime, kind, monkeypatch
):
    monkeypatch.setattr(mesh, "DOCKER_25", (1, 41))
    options = (
        {"internal": True} if kind == "internal" else {"driver": "macvlan", "driver_opts": {"parent": "eth0"}}
    )
    web, other = (
        replace(
            story.launch(name, SERVE, options=story.options(cap_add=["NET_ADMIN"])),
            networks=(Network("default", options=story.options(**options)),),
        )
        for name in ("web", "other")
    )
    sockets, sources = HostSockets(), []

    def on_caught(caught):
        sources.append(caught.source)
        caught.pipe.close()

    async def steps():
        await sockets.catch(CAUGHT, on_caught)
        neighbour = next(iter((await runtime.start(replace(other, hosts=HOSTS))).addresses))
        await story.ready(other)
        (await sockets.connect(neighbour, 80)).close()
        await runtime.start(web)
        await runtime.set_hosts(web.key, HOSTS)
        # As from Docker 25 on.
        await story.execute(web, "ip", "route", "delete", "default")
        await story.execute(web, "nc", "db", "5432")
        assert len(sources) == 1
        assert sources[0] in (await runtime.survey()).containers[web.key].addresses
        assert (await story.execute(web, "ping", "-4", "-c1", other.name))[2] == 0
        script = f"ping -c1 -W1 {neighbour} & ping -c1 -W1 {lan.ip}; wait"
        assert b"bytes from" not in (await story.execute(web, "sh", "-c", script))[0]

        for hosts in (HOSTS, {}):
            await asyncio.gather(runtime.stop(web.key), runtime.remove(other.key))
            host.docker.networks.prune()
            assert len((await runtime.start(replace(web, hosts=hosts))).addresses) == 1 + len(hosts)
        await runtime.remove(web.key)
        assert host.docker.networks.list(filters={"type": "custom"}) == []
        await sockets.release(CAUGHT)

    with host.entered():
        story.run(steps())


@pytest.mark.parametrize(
    "damage",
    [b"\0" * 5000, b'{"log":"ha' + b"\0" * 70, b'{"log":"ha', b'\0\0lf\\n","stream":"stdout"}\n'],
    ids=["zeros", "half a record and zeros", "half a record", "zeros and the other half"],
)
def test_lines_after_a_power_cut_are_shown(host, story, runtime, damage):
    job = story.launch(script="echo >> /runs; wc -l < /runs", network_mode="none")

    async def run(times):
        for _ in range(times):
            await runtime.start(job)
            await story.ended(job)

    story.run(run(1))
    path = Path(host.docker.api.inspect_container(job.name)["LogPath"])
    path.write_bytes(path.read_bytes() + damage)
    story = type(story)(runtime)
    story.run(run(2))
    damaged = path.read_bytes()
    for tail, follow in [(None, False), (3, False), (None, True), (9, True)]:
        path.write_bytes(damaged)
        assert asyncio.run(story.log(job, tail, follow)) == b"1\n2\n3\n"


@on_both
@pytest.mark.kills
def test_a_kill_for_want_of_memory_is_named_though_the_engine_misses_it(story, runtime, monkeypatch):
    inspect = Client.inspect

    def unaware(self, container):
        details = inspect(self, container)
        return details | {"State": details["State"] | {"OOMKilled": False}}

    async def steps():
        monkeypatch.setattr(Client, "inspect", unaware)
        script = (
            "trap 'exec dd if=/dev/zero of=/dev/null bs=256M count=1' USR1; touch /ready; sleep 600 & wait"
        )
        hog = story.launch(script=script, limits=Resources(memory_bytes=2**25), network_mode="none")
        started = await runtime.start(hog)
        await story.ready(hog)
        await runtime.survey()
        os.kill(started.pid, signal.SIGUSR1)
        ended = await story.ended(hog)
        assert (ended.exit_code, ended.oom_killed, ended.has_hit_limit) == (137, True, True)

    story.run(steps())


@on_podman
def test_podman_gives_a_service_its_time_to_stop(story, runtime):
    async def steps():
        runtime.stop_grace_s = 60
        script = "trap 'sleep 0.2; exit 5' TERM; touch /ready; sleep 600 & wait"
        await runtime.start(web := story.launch(script=script, network_mode="none"))
        await story.ready(web)
        await runtime.stop(web.key)
        assert (await story.ended(web)).exit_code == 5

    story.run(steps())


@on_podman
def test_an_image_that_podman_built_goes_by_its_short_name(host, story, runtime):
    async def steps():
        host.docker.api.tag(IMAGE, "localhost/mine", "1")
        await story.until(lambda survey: runtime.has_image(survey, "mine:1"))
        assert (
            await outcome(story, story.launch(script="echo a", image="mine:1", network_mode="none")) == "a\n"
        )

    story.run(steps())


@on_podman
def test_podman_gives_a_gpu_by_its_cdi_name_or_says_that_it_cannot(host, story, runtime):
    job = story.launch(script="env | grep GPU_", accelerators=(Demand(()),), network_mode="none")
    job = replace(job, devices=((Accelerator("GPU-77a0", "gpu", driver="nvidia", index=1),),))

    async def steps():
        if release_of(host) >= (5, 4):
            assert await outcome(story, job) == "GPU_1=here\n"
        else:
            with pytest.raises(EngineError, match=r"use Podman 5\.4 or later"):
                await runtime.start(job)

    story.run(steps())


@on_both
def test_reading_a_log_leaves_lines_alone_that_look_like_its_records(host, story):
    async def steps():
        line = 'got {"log":"sale 17"}'
        job = story.launch(script=f"echo '{line}'", network_mode="none")
        assert await outcome(story, job) == f"{line}\n"

    story.run(steps())
