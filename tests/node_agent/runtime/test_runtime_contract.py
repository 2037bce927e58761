"""What the supervisor relies on, checked against every runtime."""

import asyncio
import contextlib
import os
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from fogorch.errors import EngineError
from fogorch.spec.stack import Argv, Mount, MountKind, Port, Service
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime.image_names import image_name
from node_agent.runtime.interface import MIN_LEASE_S, Health, Runtime
from node_agent.runtime.process import ProcessRuntime
from sim.engine import SimEngine
from tests.support.hosts import IMAGE

DOCKER = pytest.param("docker", marks=pytest.mark.engines)
PODMAN = pytest.param("podman", marks=pytest.mark.engines)
containers_only = pytest.mark.parametrize("engine_name", ["sim", DOCKER, PODMAN])
real_only = pytest.mark.parametrize("engine_name", ["process", DOCKER, PODMAN])


@dataclass
class Machine:
    runtime_for: Callable[[str], Runtime]
    kill: Callable = lambda key, container: os.kill(container.pid, signal.SIGKILL)
    check_health: Callable = lambda name: None
    """Podman leaves that to systemd's timers."""
    hold: Callable | None = None
    """For an engine that runs no commands."""


@pytest.fixture(params=["sim", "process", DOCKER, PODMAN])
def engine_name(request):
    return request.param


@pytest.fixture
def machine(request, engine_name):
    def impatient(runtime):
        runtime.stop_grace_s = 1
        return runtime

    if engine_name in ("docker", "podman"):
        host = request.getfixturevalue("host")
        folder = request.getfixturevalue("tmp_path")
        machine = Machine(lambda owner: impatient(DockerRuntime(owner, folder / owner, host.docker_host)))
        return replace(machine, check_health=host.check_health) if engine_name == "podman" else machine
    if engine_name == "process":
        folder = request.getfixturevalue("process_folder")
        return Machine(lambda owner: impatient(ProcessRuntime(folder / owner)))
    sim = SimEngine(random.Random(1))
    sim.start_delay_s = sim.stop_delay_s = sim.pull_delay_s = (0.001, 0.02)
    sim.healthy_after_s = 0.01
    sim.images.add(IMAGE)
    return Machine(lambda owner: sim, lambda key, container: sim.exit(key, 137), hold=sim.hold)


@pytest.fixture
def story(machine, story_of):
    return story_of(machine.runtime_for("us"))


@pytest.fixture
def runtime(story):
    return story.runtime


def test_a_container_is_listed_from_its_start_to_its_removal(story, runtime):
    async def steps():
        web = story.launch()
        assert (await runtime.survey()).containers == {}
        started = await runtime.start(web)
        assert (started.name, started.revision, started.running) == (web.name, web.revision, True)
        assert started.exit_code is None
        survey = await runtime.survey()
        assert survey.containers == {web.key: started}
        assert web.name not in survey.foreign_names
        await runtime.remove(web.key)
        assert (await runtime.survey()).containers == {}

    story.run(steps())


def test_starting_and_removing_twice_change_nothing(story, runtime):
    async def steps():
        web = story.launch()
        first = await runtime.start(web)
        assert await runtime.start(web) == first
        assert await runtime.start(replace(web, revision="r2")) == first
        await runtime.remove(web.key)
        await runtime.remove(web.key)
        assert (await runtime.start(replace(web, revision="r2"))).revision == "r2"

    story.run(steps())


def test_a_killed_container_is_reported_and_can_start_again(machine, story, runtime):
    async def steps():
        web = story.launch(ports=(Port(8080, 8080),))
        for _ in range(2):
            started = await runtime.start(web)
            assert (started.running, started.exit_code, started.ports) == (True, None, (Port(8080, 8080),))
            assert (await runtime.survey()).containers == {web.key: started}
            machine.kill(web.key, started)
            ended = await story.ended(web)
            assert (ended.exit_code, ended.oom_killed, ended.pid, ended.ports) == (137, False, 0, ())

    story.run(steps())


def test_the_next_agent_adopts_containers_and_hears_of_their_end(machine, story):
    web, earlier = story.launch(), machine.runtime_for("us")

    async def start_and_leave():
        started = await earlier.start(web)
        await earlier.close()
        return started

    async def steps(started):
        assert (await story.runtime.survey()).containers == {web.key: started}
        machine.kill(web.key, started)
        assert (await story.ended(web)).exit_code == 137

    story.run(steps(asyncio.run(start_and_leave())))


def test_calls_for_different_keys_may_overlap(story, runtime):
    async def steps():
        old, new = ([story.launch(name, replica=n) for n in range(3)] for name in ("old", "new"))
        await asyncio.gather(*map(runtime.start, old))
        await asyncio.gather(
            *(runtime.remove(o.key) for o in old), *map(runtime.start, new), runtime.survey()
        )
        containers = (await runtime.survey()).containers
        assert {key: c.running for key, c in containers.items()} == {launch.key: True for launch in new}

    story.run(steps())


def test_removal_after_a_cancelled_start_leaves_nothing(story, runtime):
    async def steps():
        for replica, patience_s in enumerate([0, 0.005, 0.1]):
            web = story.launch(replica=replica)
            starting = asyncio.create_task(runtime.start(web))
            await asyncio.sleep(patience_s)
            starting.cancel()
            await asyncio.wait([starting])
            await runtime.remove(web.key)
        marker = story.launch("marker")
        await runtime.start(marker)
        assert list((await runtime.survey()).containers) == [marker.key]

    story.run(steps())


def test_a_name_in_use_is_refused(story, runtime):
    async def steps():
        web = story.launch()
        started = await runtime.start(web)
        with pytest.raises(EngineError, match="already in use"):
            await runtime.start(replace(story.launch("other"), name=web.name))
        assert (await runtime.survey()).containers == {web.key: started}

    story.run(steps())


def test_a_port_in_use_is_refused_until_it_is_free(story, runtime):
    async def steps():
        first, second = (story.launch(replica=n, ports=(Port(8080, 8080),)) for n in range(2))
        await runtime.start(first)
        with pytest.raises(EngineError, match=r"8080.* already (allocated|in use)"):
            await runtime.start(second)
        if left := (await runtime.survey()).containers.get(second.key):
            assert (left.running, left.exit_code, left.ports) == (False, None, ())
        await runtime.remove(first.key)
        assert (await runtime.start(second)).ports == (Port(8080, 8080),)

    story.run(steps())


def test_it_objects_only_to_what_it_cannot_run(story, runtime):
    assert runtime.objection(story.launch().service) is None
    assert "web has no" in runtime.objection(Service("web"))
    assert "teleport" in runtime.objection(story.launch(options=story.options(teleport=True)).service)
    assert "stop_grace" in runtime.objection(story.launch(options={"stop_grace_period": '"x"'}).service)


@real_only
def test_a_container_gets_its_environment_and_reports_its_exit_code(story, runtime):
    async def steps():
        script = 'test "$GREETING" = "a b=c" && exit 7'
        job = story.launch(script=script, environment={"GREETING": "a b=c"})
        await runtime.start(job)
        assert (await story.ended(job)).exit_code == 7

    story.run(steps())


@real_only
def test_a_command_that_does_not_exist_is_an_error(story, runtime):
    async def steps():
        web = story.launch(command=Argv(("no-such-program",)))
        with pytest.raises(EngineError, match=r"^cannot start shop-web-0: .*no-such-program.*$"):
            await runtime.start(web)
        left = (await runtime.survey()).containers[web.key]
        assert (left.running, left.exit_code) == (False, None)

    story.run(steps())


@real_only
def test_another_owner_of_the_same_key_is_left_alone(machine, story, runtime):
    async def steps():
        web, other = story.launch(), machine.runtime_for("them")
        theirs = await other.start(replace(web, name="theirs"))
        assert (await runtime.survey()).containers == {}
        await runtime.start(web)
        await runtime.remove(web.key)
        assert (await other.survey()).containers == {web.key: theirs}
        await other.close()

    story.run(steps())


@containers_only
def test_the_engine_picks_a_port_when_none_is_given(story, runtime):
    async def steps():
        started = [await runtime.start(story.launch(replica=n, ports=(Port(80),))) for n in range(2)]
        first, second = (container.ports[0] for container in started)
        assert first.target == second.target == 80
        assert len({0, first.published, second.published}) == 3

    story.run(steps())


@containers_only
def test_a_missing_image_is_an_error(story, runtime):
    async def steps():
        with pytest.raises(EngineError, match=r"(?i)no such image: absent|absent: no such image"):
            await runtime.start(story.launch(image="absent"))
        survey = await runtime.survey()
        assert survey.containers == {}
        assert not runtime.has_image(survey, "absent")
        assert not runtime.has_image(survey, "busybox")
        assert runtime.has_image(survey, f"docker.io/library/{IMAGE}")

    story.run(steps())


@containers_only
def test_a_volume_is_made_only_on_request_and_outlives_its_container(story, runtime):
    async def steps():
        db = story.launch(mounts=(Mount(MountKind.VOLUME, "shop_data", "/data"),))
        with pytest.raises(EngineError, match="no such volume: shop_data"):
            await runtime.start(db)
        assert (await runtime.survey()).volumes == set()
        await runtime.create_volume("shop_data")
        assert (await runtime.survey()).volumes == {"shop_data"}
        await runtime.start(db)
        await runtime.remove(db.key)
        assert (await runtime.survey()).volumes == {"shop_data"}

    story.run(steps())


def test_a_halted_simulated_engine_fails_like_a_real_one(story_of):
    engine = SimEngine(random.Random(1))
    engine.images.add(IMAGE)
    story = story_of(engine)

    async def steps():
        web = story.launch()
        await engine.start(web)
        under_way = asyncio.create_task(engine.start(story.launch("late")))
        await asyncio.sleep(0)
        engine.halt()
        with pytest.raises(EngineError):
            await engine.survey()
        engine.resume()
        for interrupted in (story.watching, under_way):
            with pytest.raises(EngineError):
                await interrupted
        assert {key: c.exit_code for key, c in (await engine.survey()).containers.items()} == {web.key: 255}

    story.run(steps())


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("busybox", "busybox:latest"),
        ("docker.io/library/busybox:1.36", "busybox:1.36"),
        ("index.docker.io/grafana/loki", "grafana/loki:latest"),
        ("library/busybox", "busybox:latest"),
        ("localhost:5000/app", "localhost:5000/app:latest"),
        ("registry.example/library/app:2", "registry.example/library/app:2"),
        ("busybox:1.36@sha256:abc", "busybox@sha256:abc"),
    ],
)
def test_an_image_has_one_name_however_it_is_spelt(spelling, name):
    assert image_name(spelling) == name


def test_a_stopped_container_is_kept_and_starts_again(runtime, story):
    launch = story.launch()

    async def tell():
        await runtime.start(launch)
        await runtime.stop(launch.key)
        assert not (await runtime.survey()).containers[launch.key].running
        assert (await runtime.start(launch)).running

    story.run(tell())


@real_only
def test_what_a_container_writes_counts_as_its_disk(runtime, story):
    launch = story.launch(script="head -c 3000000 /dev/zero > file")

    async def tell():
        await runtime.start(launch)
        await story.ended(launch)
        assert await runtime.disk_usage() == {launch.key: pytest.approx(3e6, rel=0.01)}

    story.run(tell())


def test_a_command_runs_in_a_container_only_while_that_does(story, runtime):
    async def steps():
        web, flood = story.launch(), random.Random(1).randbytes(2**21)
        with pytest.raises(EngineError, match="not here"):
            await story.log(web)
        assert (await runtime.start(web)).addresses
        assert await story.execute(web, "echo", "a b") == (b"a b\n", b"", 0)
        assert await story.execute(web, "cat", given=flood) == (flood, b"", 0)
        assert (await story.execute(web, "false"))[2] == 1
        following = asyncio.create_task(story.log(web, follow=True))
        await runtime.stop(web.key)
        assert await following == b""
        assert (await story.ended(web)).addresses == {}
        with pytest.raises(EngineError, match="not running"):
            await story.execute(web, "true")

    story.run(steps())


@real_only
def test_a_command_has_the_services_surroundings_and_may_have_a_terminal(engine_name, story, runtime):
    async def steps():
        web = story.launch(script=f"echo here > file; echo up; {story.launch().service.command.words[2]}")
        await runtime.start(replace(web, service=replace(web.service, environment={"A": "b"})))
        async with contextlib.aclosing(runtime.logs(web.key, tail=None, follow=True)) as lines:
            assert (await anext(lines)).data == b"up\n"
        script = "cat file; echo $A >&2; head -c1; exit 3"
        given = b"x" if engine_name == "podman" else b"x" * 2**22  # With input left over, it loses output.
        assert await story.execute(web, "sh", "-c", script, given=given) == (b"here\nx", b"b\n", 3)
        assert (await story.execute(web, "no-such-program"))[2] in (126, 127)

        script = "read line; stty size < /dev/tty; cat; exit 4"
        shell = await runtime.execute(web.key, ["sh", "-c", script], tty=True, stdin=True)
        await shell.resize(33, 99)
        await shell.write(b"go\n")
        await shell.write(b"")
        assert b"".join([part.data async for part in shell.output()]).split() == [b"go", b"33", b"99"]
        assert await shell.exit_code() == 4
        await shell.close()

        idle = await runtime.execute(web.key, ["sh", "-c", "echo on; sleep 600"], tty=False, stdin=False)
        output = idle.output()
        assert (await anext(output)).data == b"on\n"
        waiting = asyncio.ensure_future(anext(output, None))
        await asyncio.sleep(0)
        await idle.close()
        assert await waiting is None

    story.run(steps())


@real_only
def test_a_log_is_followed_to_the_services_own_stop_signal_and_keeps_its_tail(engine_name, story, runtime):
    async def steps():
        script = "trap 'echo bye; exit 9' USR1; trap '' TERM; seq 30000; sleep 600 & wait"
        web = story.launch(script=script, options=story.options(stop_signal="SIGUSR1", stop_grace_period=90))
        runtime.stop_grace_s, heard = 0, b""
        await runtime.start(web)
        async for part in runtime.logs(web.key, tail=None, follow=True):
            heard += part.data
            if heard.endswith(b"\n30000\n"):
                await runtime.stop(web.key)
        lines = heard.splitlines(keepends=True)
        assert lines == [*(b"%d\n" % n for n in range(1, 30001)), b"bye\n"]
        assert (await story.ended(web)).exit_code == 9
        # In a tail, Podman 4.3 puts the parts of a line that it has split in the wrong order.
        for tail in (0, 1) if engine_name == "podman" else (0, 2, 15000, 40000):
            assert await story.log(web, tail) == b"".join(lines[max(0, len(lines) - tail) :])

    story.run(steps())


def test_a_container_ends_with_its_lease_which_any_agent_can_extend_until_then(machine, story, runtime):
    async def steps():
        now, web, successor = asyncio.get_running_loop().time, story.launch(), machine.runtime_for("us")
        with pytest.raises(EngineError, match="about to end"):
            await runtime.start(replace(web, lease_until=now() + MIN_LEASE_S - 0.1))
        with pytest.raises(EngineError, match="has ended"):
            await runtime.extend_lease(web.key, now() + 600)
        assert (await runtime.survey()).containers == {}

        # Both have the same short lease at first, but only one is renewed by the next agent.
        left = story.launch("left")
        until = now() + MIN_LEASE_S + 2
        starts = [asyncio.create_task(runtime.start(replace(one, lease_until=until))) for one in (web, left)]
        while (await asyncio.wait(starts, timeout=0.05))[1]:
            until = now() + MIN_LEASE_S + 2
            for one in (web, left):
                await runtime.extend_lease(one.key, until)
        await successor.extend_lease(web.key, now() + 600)
        await successor.extend_lease(web.key, now())
        await story.ended(left)
        with pytest.raises(EngineError, match="has ended"):
            await successor.extend_lease(left.key, now() + 600)
        assert await successor.start(replace(web, lease_until=now() + 600)) == starts[0].result()
        assert (await runtime.start(replace(left, lease_until=now() + 600))).running
        await asyncio.gather(runtime.remove(web.key), runtime.remove(left.key))

    story.run(steps())


@containers_only
def test_health_is_reported_when_it_changes(machine, story, runtime):
    async def steps():
        web = story.launch(options=story.options(healthcheck={"test": ["CMD", "true"], "interval": 0.2}))
        assert (await runtime.start(web)).health in (Health.STARTING, Health.HEALTHY)
        await runtime.survey()
        machine.check_health(web.name)
        await story.until(lambda survey: survey.containers[web.key].health is Health.HEALTHY)
        await runtime.stop(web.key)
        assert (await story.ended(web)).health is None

    story.run(steps())


@containers_only
def test_a_container_in_anothers_network_is_orphaned_after_that_ones_restart(story, runtime):
    async def steps():
        vpn, app = story.launch("vpn"), story.launch("app", network_mode="service:vpn", networks=())
        with pytest.raises(EngineError, match="needs the container of vpn"):
            await runtime.start(app)
        assert (await runtime.start(vpn)).addresses == (await runtime.start(app)).addresses != {}
        for end in (runtime.stop, runtime.remove):
            await end(vpn.key)
            addresses = (await runtime.start(vpn)).addresses
            # On Podman it goes with the one whose network it is in.
            await story.until(
                lambda survey: app.key not in survey.containers or survey.containers[app.key].is_orphaned
            )
            await runtime.stop(app.key)
            assert (await runtime.start(app)).addresses == addresses
            assert not any(
                container.is_orphaned for container in (await runtime.survey()).containers.values()
            )

    story.run(steps())


@containers_only
def test_only_a_stacks_own_data_is_removed_and_a_bundle_is_never_made_by_a_start(story, runtime):
    async def steps():
        web = story.bundling(story.bundling(story.launch(), "conf", {".": b"x"}), "data", {}, "/data")
        with pytest.raises(EngineError, match=r"\./conf is missing"):
            await runtime.start(web)
        await runtime.remove(web.key)
        assert await runtime.place_files(web) == []
        for name, stack in [
            ("theirs", ""),
            ("theirs", "shop"),
            ("old", "shop"),
            ("kept", "shop"),
            ("bars", "bar"),
        ]:
            await runtime.create_volume(name, stack)
        await runtime.remove_data("shop", ["kept"])
        assert (await runtime.survey()).volumes == {"theirs", "kept", "bars"}
        assert [await runtime.has_files("shop", 0, source) for source in ("conf", "data")] == [False, False]

    story.run(steps())


@containers_only
def test_a_container_tells_its_image_and_its_volumes_which_cannot_be_removed_under_it(story, runtime):
    async def steps():
        db = story.launch(mounts=(Mount(MountKind.VOLUME, "shop_data", "/data"),))
        await runtime.create_volume("shop_data")
        started = await runtime.start(db)
        assert started.volumes == {"/data": "shop_data"}
        assert started.image_id == (await runtime.survey()).images[IMAGE]
        await runtime.stop(db.key)
        with pytest.raises(EngineError, match=r"in use|being used"):
            await runtime.remove_volume("shop_data")
        await runtime.remove(db.key)
        for _ in range(2):
            await runtime.remove_volume("shop_data")
        assert (await runtime.survey()).volumes == set()

    story.run(steps())


@real_only
def test_a_path_of_the_node_is_looked_for(story, runtime, tmp_path):
    async def steps():
        (tmp_path / "file").touch()
        paths = [tmp_path, tmp_path / "file", tmp_path / "absent", tmp_path / "file/below"]
        assert [await runtime.has_path(str(path)) for path in paths] == [True, True, False, False]

    story.run(steps())


@containers_only
def test_a_hold_is_one_containers_own_and_ends_with_its_file_or_its_run(machine, story, runtime):
    async def hold(launch, is_held):
        if machine.hold:
            machine.hold(launch.key, is_held=is_held)
        else:
            assert (await story.execute(launch, "touch" if is_held else "rm", "/run/fogorch/hold"))[2] == 0

    async def steps():
        till, web = story.launch("till"), story.launch()
        holder, other = await runtime.start(till), await runtime.start(web)
        for is_held in (True, False, True):
            await hold(till, is_held)
            assert (await runtime.has_hold(holder), await runtime.has_hold(other)) == (is_held, False)
        await runtime.stop(till.key)
        assert not await runtime.has_hold(await story.ended(till))
        assert not await runtime.has_hold(await runtime.start(till))

    story.run(steps())
