import asyncio
import json
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from fogorch.errors import EngineError
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Argv, Mount, MountKind, Port, Service
from node_agent.docker.client import Client
from node_agent.docker.logs import is_uncapped
from node_agent.docker.runtime import DockerRuntime
from tests.support import registry as registries
from tests.support.hosts import IMAGE

engines = pytest.mark.engines
MIB = 2**20
SERVE = "trap 'exit 0' TERM; echo hello > /tmp/index.html; httpd -f -p 80 -h /tmp & wait"


@pytest.fixture
def registry(site):
    if reason := registries.missing():
        pytest.skip(reason)
    with registries.registry(site) as registry:
        yield registry


def networks(host):
    return [network.name for network in host.docker.networks.list(filters={"type": "custom"})]


def output(host, launch):
    return host.docker.containers.get(launch.name).logs().decode()


@engines
def test_a_service_answers_by_name_and_on_its_published_port(site, host, story, runtime):
    async def steps():
        client = story.launch("client", "until wget -qO- http://web 2>/dev/null; do sleep 0.1; done")
        await runtime.start(story.launch("web", SERVE, ports=(Port(80, 8080),)))
        await runtime.start(client)
        await story.ended(client)
        assert output(host, client) == "hello\n"
        assert (
            site.run(["busybox", "wget", "-qO-", f"{host.ip}:8080"], capture_output=True).stdout == b"hello\n"
        )

    story.run(steps())


@engines
def test_a_network_lasts_exactly_as_long_as_its_containers(host, story, runtime):
    async def steps():
        first, second = (story.launch(script="true", replica=n) for n in range(2))
        await asyncio.gather(runtime.start(first), runtime.start(second))
        assert len(networks(host)) == 1
        await runtime.remove(first.key)
        assert len(networks(host)) == 1
        for leaving, coming in [(second, first), (first, second)] * 2:
            await asyncio.gather(runtime.remove(leaving.key), runtime.start(coming))
            assert len(networks(host)) == 1
        await runtime.remove(second.key)
        assert networks(host) == []
        with pytest.raises(EngineError):
            await runtime.start(story.launch(image="absent"))
        assert networks(host) == []

    story.run(steps())


@engines
def test_a_container_starts_again_after_its_network_was_pruned(host, story, runtime):
    async def steps():
        web = story.launch(script="ping -c1 -W5 web")
        await runtime.start(web)
        await story.ended(web)
        assert host.docker.networks.prune()["NetworksDeleted"]
        await runtime.start(web)
        assert (await story.ended(web)).exit_code == 0

    story.run(steps())


@engines
def test_limits_and_reservations_reach_the_engine(host, story, runtime):
    async def steps():
        web = story.launch(limits=Resources(512_000, 64 * MIB), reservations=Resources(500, 32 * MIB))
        await runtime.start(web)
        applied = host.docker.api.inspect_container(web.name)["HostConfig"]
        assert applied["CpuQuota"] / applied["CpuPeriod"] == 512
        assert (applied["Memory"], applied["MemoryReservation"]) == (64 * MIB, 32 * MIB)
        assert applied["CpuShares"] == {"1": 1536, "2": 3909}[host.docker.info()["CgroupVersion"]]
        assert applied["RestartPolicy"]["Name"] == "no"

    story.run(steps())


@engines
def test_a_log_is_capped_unless_its_service_says_otherwise(host, story, runtime):
    cap = {"max-size": "10m", "max-file": "2"}
    cases = [
        ({}, "json-file", cap),
        ({"options": {"max-size": "1g"}}, "json-file", {"max-size": "1g"}),
        ({"driver": "json-file", "options": {"max-file": 5}}, "json-file", cap | {"max-file": "5"}),
        ({"driver": "none"}, "none", {}),
    ]

    async def steps():
        for replica, (logging, driver, options) in enumerate(cases):
            job = story.launch("job", "true", replica, options=story.options(logging=logging))
            await runtime.start(job)
            found = host.docker.api.inspect_container(job.name)["HostConfig"]["LogConfig"]
            assert found == {"Type": driver, "Config": options}

    story.run(steps())


@pytest.mark.parametrize(
    "default", [{"Type": "journald", "Config": {}}, {"Type": "json-file", "Config": {"max-size": "1m"}}]
)
def test_an_engines_own_driver_or_size_for_logs_stands(default):
    assert not is_uncapped({"HostConfig": {"LogConfig": default}})


@engines
@pytest.mark.kills
def test_a_container_over_its_memory_limit_is_reported_as_oom_killed(story, runtime):
    async def steps():
        # The pause lets the engine begin to watch for the kill.
        script = "sleep 1; dd if=/dev/zero of=/dev/null bs=256M count=1; code=$?; sleep 1; exit $code"
        hog = story.launch(script=script, limits=Resources(memory_bytes=16 * MIB))
        await runtime.start(hog)
        ended = await story.ended(hog)
        assert (ended.exit_code, ended.oom_killed) == (137, True)

    story.run(steps())


@engines
def test_every_kind_of_mount_is_applied(host, story, runtime, tmp_path):
    (tmp_path / "a:b").mkdir()
    (tmp_path / "a:b/note").write_text("kept\n")
    mounts = (
        Mount(MountKind.VOLUME, "data", "/data"),
        Mount(MountKind.BIND, str(tmp_path / "made"), "/out"),
        Mount(MountKind.BIND, str(tmp_path / "a:b"), "/in", read_only=True),
        Mount(MountKind.BIND, str(tmp_path), "/all", read_only=True),
        Mount(MountKind.TMPFS, "", "/scratch"),
    )
    scripts = [
        "cp /in/note /data && ! touch /in/x && ! touch /all/x && grep 'tmpfs /scratch' /proc/mounts",
        "cp /data/note /out",
    ]

    async def steps():
        for script in scripts:
            job = story.launch(script=script, mounts=mounts)
            await runtime.create_volume("data")
            await runtime.start(job)
            assert (await story.ended(job)).exit_code == 0, output(host, job)
            await runtime.remove(job.key)

    story.run(steps())
    assert (tmp_path / "made/note").read_text() == "kept\n"


@engines
def test_command_and_entrypoint_replace_or_clear_the_images(host, story, runtime):
    base = host.docker.containers.create(IMAGE)
    base.commit("echo", conf={"Entrypoint": ["echo", "entry"], "Cmd": ["default"]})
    cases = [
        (None, None, "entry default\n"),
        (None, Argv(("mine",)), "entry mine\n"),
        (None, Argv(), "entry\n"),
        (Argv(("echo", "other")), None, "other\n"),
        (Argv(), Argv(("echo", "bare")), "bare\n"),
    ]

    async def steps():
        for replica, (entrypoint, command, printed) in enumerate(cases):
            job = story.launch(replica=replica, image="echo", entrypoint=entrypoint, command=command)
            await runtime.start(job)
            await story.ended(job)
            assert output(host, job) == printed

    story.run(steps())


@engines
def test_a_foreign_container_is_reported_and_never_touched(host, story, runtime):
    async def steps():
        web = story.launch()
        await runtime.survey()
        host.docker.networks.create(web.scope)
        theirs = host.docker.containers.run(IMAGE, "sleep 600", name=web.name, ports={80: 8080}, detach=True)
        survey = await story.until(lambda survey: survey.foreign_ports)
        assert (survey.containers, survey.foreign_names) == ({}, {web.name})
        assert survey.foreign_ports == (Port(80, 8080),)
        with pytest.raises(EngineError, match="already in use"):
            await runtime.start(web)
        await runtime.remove(web.key)
        assert host.docker.containers.get(theirs.id).status == "running"
        assert networks(host) == [web.scope]
        theirs.kill()
        await story.until(lambda survey: not survey.foreign_ports)

    story.run(steps())


@engines
def test_removal_sends_the_stop_signal_first_and_then_kills(host, story, runtime, tmp_path):
    async def steps():
        script = "trap 'touch /out/asked' TERM; touch /out/ready; while :; do sleep 600 & wait; done"
        stubborn = story.launch(script=script, mounts=(Mount(MountKind.BIND, str(tmp_path), "/out"),))
        await runtime.start(stubborn)
        await story.eventually((tmp_path / "ready").exists)
        runtime.stop_grace_s = 3
        await runtime.remove(stubborn.key)
        assert (tmp_path / "asked").exists()
        assert host.docker.containers.list(all=True) == []

    story.run(steps())


@engines
def test_a_survey_looks_again_only_at_what_has_changed(host, story, runtime, monkeypatch):
    paths, ask = [], Client.ask

    def record(self, method, path, *rest, **options):
        paths.append(path)
        return ask(self, method, path, *rest, **options)

    async def steps():
        first, _ = [await runtime.start(story.launch(replica=n)) for n in range(2)]
        # Events come in order, so once this one is seen, none of the earlier is still on its way.
        await runtime.survey()
        host.docker.volumes.create("marker")
        await story.until(lambda survey: "marker" in survey.volumes)
        renamed = host.docker.containers.get(first.name)
        renamed.rename("renamed")
        monkeypatch.setattr(Client, "ask", record)
        await story.until(lambda survey: "renamed" in {c.name for c in survey.containers.values()})
        await runtime.survey()
        assert [path for path in paths if path != "containers/json"] == [f"containers/{renamed.id}/json"]

    story.run(steps())


@engines
@pytest.mark.parametrize(
    ("fault", "repair", "code"), [("stop_engine", "start_engine", 0), ("power_off", "power_on", 255)]
)
def test_the_same_container_is_adopted_when_the_engine_is_back(host, story, runtime, fault, repair, code):
    async def steps():
        web = story.launch(script="trap 'exit 0' TERM; echo ready; sleep 600 & wait")
        await runtime.start(web)
        await story.eventually(lambda: output(host, web))
        await runtime.survey()
        before = host.docker.containers.get(web.name)
        getattr(host, fault)()
        with pytest.raises(EngineError):
            await story.watching
        with pytest.raises(EngineError, match=r"^cannot list the containers: .* does not answer \(.*\)$"):
            await runtime.survey()
        getattr(host, repair)()
        await story.watch()
        assert (await story.ended(web)).exit_code == code
        assert (await runtime.start(web)).running
        before.kill()
        assert (await story.ended(web)).exit_code == 137

    story.run(steps())


@engines
def test_a_pulled_image_is_there_at_once_and_can_be_removed_when_no_container_has_it(
    host, story, runtime, registry
):
    async def steps():
        image, lines = registry.publish(host, "app"), []
        before = (await runtime.survey()).images
        assert image not in before
        await runtime.pull(image, lines.append)
        assert any(" complete" in line for line in lines)
        survey = await runtime.survey()
        digest = host.docker.images.get(image).attrs["RepoDigests"][0].partition("@")[2]
        assert runtime.has_image(survey, image)
        assert runtime.has_image(survey, f"{image}@{digest}")
        await runtime.pull(f"{image}@{digest}", lines.append)
        web = story.launch(image=image)
        assert (await runtime.start(web)).running

        host.docker.api.tag(image, "elsewhere")
        await runtime.stop(web.key)
        with pytest.raises(EngineError, match="a container uses it"):
            await runtime.remove_image(survey.images[image])
        assert runtime.has_image(await runtime.survey(), image)
        await runtime.remove(web.key)
        await runtime.remove_image(survey.images[image])
        assert (await runtime.survey()).images == before
        await runtime.pull(f"{image}@{digest}", lines.append)
        await runtime.remove_image(survey.images[image])
        assert (await runtime.survey()).images == before

    story.run(steps())


@engines
def test_a_failed_pull_gives_the_reason(host, story, runtime, registry):
    async def steps():
        with pytest.raises(EngineError, match=r"cannot pull .*/absent: .*(manifest unknown|not found)"):
            await runtime.pull(f"{registry.address}/absent", print)

        image, lines = registry.publish(host, "spoilt"), []
        registry.corrupt("spoilt")
        with pytest.raises(EngineError, match=r"verification failed|unexpected commit digest"):
            await runtime.pull(image, lines.append)
        assert lines

        registry.process.send_signal(signal.SIGSTOP)
        runtime.pull_stall_s = 0.5
        with pytest.raises(EngineError, match=r"no progress for 0\.5 s"):
            await runtime.pull(image, print)

    story.run(steps())


class ScriptedEngine(socketserver.ThreadingUnixStreamServer):
    """Answers a pull with `messages`, a little apart. With `hangs`, it then says nothing more."""

    daemon_threads = True
    messages = ()
    hangs = False

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.begin()
            self.say({"ApiVersion": "1.41"})
            self.wfile.write(b"0\r\n\r\n")

        def do_POST(self):
            self.begin()
            try:
                for message in self.server.messages:
                    self.say(message)
                    time.sleep(0.05)
                if not self.server.hangs:
                    self.wfile.write(b"0\r\n\r\n")
                self.rfile.read()
            except ConnectionError:
                pass
            self.close_connection = True
            self.server.hung_up.set()

        def begin(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

        def say(self, message):
            line = json.dumps(message).encode() + b"\r\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def __init__(self, path):
        super().__init__(path, self.Handler)
        self.url = f"unix://{path}"
        self.hung_up = threading.Event()

    def pull(self, stall_s):
        runtime, lines = DockerRuntime("us", Path(self.server_address).parent, self.url), []
        runtime.pull_stall_s = stall_s
        asyncio.run(runtime.pull("app", lines.append))
        return lines


@pytest.fixture
def scripted():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ScriptedEngine(f"{folder}/engine") as engine:
        threading.Thread(target=engine.serve_forever, args=[0.02]).start()
        yield engine
        engine.shutdown()


def downloading(mebibytes):
    return {
        "id": "ab",
        "status": "Downloading",
        "progressDetail": {"current": mebibytes * MIB, "total": 60 * MIB},
    }


def test_a_slow_pull_is_never_cut_off(scripted):
    scripted.messages = map(downloading, range(1, 61))
    assert scripted.pull(stall_s=2) == [f"ab: Downloading {n} MiB of 60 MiB" for n in range(1, 61)]


@pytest.mark.parametrize("repeats", [1, 2000])
def test_a_stalled_pull_fails_and_is_called_off(scripted, repeats):
    scripted.messages, scripted.hangs = [downloading(1)] * repeats, repeats == 1
    with pytest.raises(EngineError, match=r"^cannot pull app: no progress for 0\.3 s$"):
        scripted.pull(stall_s=0.3)
    assert scripted.hung_up.wait(60)


def test_a_hung_pull_does_not_keep_the_agent_from_exiting(scripted):
    scripted.messages, scripted.hangs = [downloading(1)], True
    program = f"""
import asyncio, pathlib
from node_agent.docker.runtime import DockerRuntime

async def main():
    begun = asyncio.Event()
    runtime = DockerRuntime("us", pathlib.Path("unused"), {scripted.url!r})
    pull = asyncio.create_task(runtime.pull("app", lambda line: begun.set()))
    await begun.wait()

asyncio.run(main())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.parametrize("address", ["unix:///tmp/{}/absent.sock", "nonsense://{}"])
def test_a_wrong_docker_host_gives_an_error_of_one_line(address, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", address.format(tmp_path.name))
    with pytest.raises(EngineError, match=r"^cannot list the containers: .{10,100}$"):
        asyncio.run(DockerRuntime("us", tmp_path).survey())


def test_it_objects_to_a_memory_limit_that_docker_would_refuse(tmp_path):
    service = Service("web", IMAGE, limits=Resources(memory_bytes=MIB))
    assert "6 MiB" in DockerRuntime("us", tmp_path).objection(service)


@engines
def test_a_volume_that_the_image_declares_outlives_its_containers(host, runtime, story):
    base = host.docker.containers.create(IMAGE)
    base.commit("stateful", changes=["VOLUME /data/"])
    base.remove()
    first = story.launch(image="stateful", script="echo kept > /data/file")
    second = story.launch(image="stateful", script="grep kept /data/file")

    async def tell():
        await runtime.start(first)
        await story.ended(first)
        await runtime.remove(first.key)
        await runtime.start(second)
        assert (await story.ended(second)).exit_code == 0
        await runtime.remove(second.key)
        name = runtime.image_volume_name(second.key, "/data")
        assert await runtime.declared_volumes("stateful") == ("/data",)
        assert [volume.name for volume in host.docker.volumes.list()] == [name]
        await runtime.remove_volume(name)
        assert not host.docker.volumes.list()

    story.run(tell())
