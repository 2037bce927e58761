import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from fogorch.errors import EngineError
from fogorch.spec.accelerators import Demand
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Argv, Mount, MountKind, Port
from node_agent.monitor import memory
from node_agent.monitor.samples import RunningContainer
from node_agent.runtime.process import ProcessRuntime
from node_agent.tasks.memory_protection import Kernel
from node_agent.worker import ProcessWorker

WITH_CHILD = (
    "sleep 600 & echo $! > child.new; mv child.new child; until test -e go; do sleep 0.02; done; exit 5"
)


@pytest.fixture
def runtime(process_folder):
    return ProcessRuntime(process_folder / "us")


@pytest.fixture
def home(process_folder):
    return process_folder / "us/shop.web.0"


def is_dead(pid):
    """An orphan's zombie is for init to reap, so it counts."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def child_of(story, home):
    await story.eventually((home / "work/child").exists)
    return int((home / "work/child").read_text())


def start_in_an_agent_that_is_killed(folder, script):
    program = """
import asyncio, os, pathlib, sys
from fogorch.spec.stack import Argv, Service
from node_agent.runtime.process import ProcessRuntime
from node_agent.runtime.interface import ContainerKey, Launch

service = Service("web", command=Argv(("sh", "-c", sys.argv[2])))
launch = Launch(ContainerKey("shop", "web", 0), "shop-web-0", "r1", "shop", service)
print(asyncio.run(ProcessRuntime(pathlib.Path(sys.argv[1])).start(launch)).pid, flush=True)
os.killpg(0, 9)
"""
    agent = subprocess.run(
        [sys.executable, "-c", program, folder, script], capture_output=True, start_new_session=True
    )
    assert agent.returncode == -signal.SIGKILL, agent.stderr
    return int(agent.stdout)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"command": None}, "no command"),
        ({"command": Argv(), "entrypoint": Argv()}, "no command"),
        ({"mounts": (Mount(MountKind.TMPFS, "", "/tmp"),)}, "volumes"),
        ({"limits": Resources(cpu_millis=500)}, "limits"),
        ({"ports": (Port(80, 8080),)}, "80:80"),
        ({"ports": (Port(80),)}, "80:80"),
        ({"options": {"user": '"nobody"'}}, "has user"),
        ({"options": {"stop_signal": '"SIGNONSENSE"'}}, "stop_signal"),
        ({"network_mode": "none"}, "network settings"),
        ({"accelerators": (Demand(()),)}, "accelerators"),
    ],
)
def test_it_refuses_what_needs_a_container(story, runtime, fields, reason):
    launch = story.launch(**fields)
    assert reason in runtime.objection(launch.service)
    with pytest.raises(EngineError, match=reason):
        asyncio.run(runtime.start(launch))


def test_a_process_gets_its_own_environment_folder_and_log(story, runtime, home, monkeypatch):
    monkeypatch.setenv("AGENT_SECRET", "hush")
    report = "import os; print(os.getcwd(), *map(os.getenv, ['a.b', 'AGENT_SECRET', 'PATH']), sep='\\n')"
    job = story.launch(
        image="ignored",
        entrypoint=Argv((sys.executable, "-c")),
        command=Argv((f"{report}; import sys; sys.stdout.flush(); sys.exit('oh no')",)),
        environment={"a.b": "c"},
    )

    async def steps():
        assert runtime.has_image(await runtime.survey(), "ignored")
        await runtime.start(job)
        assert (await story.ended(job)).exit_code == 1

    story.run(steps())
    assert (home / "log").read_text().splitlines() == [
        str(home / "work"),
        "c",
        "None",
        os.environ["PATH"],
        "oh no",
    ]
    assert home.stat().st_mode & 0o077 == 0


def test_a_log_keeps_to_its_cap_and_is_read_and_followed_across_its_parts(story, runtime, home):
    runtime.log_bytes = 1000
    batches = [b"".join(b"%d\n" % n for n in range(first, first + 120)) for first in range(1000, 6000, 1000)]

    async def steps():
        job, heard = story.launch(script="mkfifo go; cat <> go"), b""
        await runtime.start(job)
        await story.eventually((home / "work/go").exists)
        async with contextlib.aclosing(runtime.logs(job.key, tail=None, follow=True)) as log:
            for batch in batches:
                (home / "work/go").write_bytes(batch)
                while not heard.endswith(batch):
                    heard += (await anext(log)).data
        assert heard == b"".join(batches)
        assert [part.read_bytes() for part in sorted(home.glob("log*"), reverse=True)] == batches[-2:]
        lines = heard.splitlines(keepends=True)[-240:]
        for tail in (0, 119, 120, 121, 500):
            assert await story.log(job, tail) == b"".join(lines[max(0, 240 - tail) :])

        await runtime.stop(job.key)
        (home / "work/go").unlink()
        await runtime.start(job)
        await story.eventually((home / "work/go").exists)
        (home / "work/go").write_bytes(batches[0])
        async with contextlib.aclosing(
            runtime.logs(job.key, tail=None, follow=True, since_start=True)
        ) as log:
            assert (await anext(log)).data == batches[0]

    story.run(steps())


@pytest.mark.parametrize("end", ["exit", "remove", "kill the leader"])
def test_nothing_is_left_of_a_process_group(story, runtime, home, end):
    async def steps():
        web = story.launch(script=WITH_CHILD)
        leader = (await runtime.start(web)).pid
        child = await child_of(story, home)
        assert os.getpgid(child) == os.getsid(child) == leader
        if end == "remove":
            await runtime.remove(web.key)
            assert not home.exists()
        elif end == "exit":
            (home / "work/go").touch()
            assert (await story.ended(web)).exit_code == 5
        else:
            os.kill(leader, signal.SIGKILL)
            assert (await story.ended(web)).exit_code == 137
        await story.eventually(lambda: is_dead(child) and not psutil.pid_exists(leader))

    story.run(steps())


def test_removal_sends_the_stop_signal_first_and_then_kills(story, runtime, home, tmp_path):
    async def steps():
        script = f"trap 'touch {tmp_path}/asked' TERM; touch ready; while :; do sleep 600 & wait; done"
        stubborn = story.launch(script=script)
        leader = (await runtime.start(stubborn)).pid
        await story.eventually((home / "work/ready").exists)
        runtime.stop_grace_s = 600
        removal = asyncio.create_task(runtime.remove(stubborn.key))
        await story.eventually((tmp_path / "asked").exists)
        assert (await runtime.survey()).containers[stubborn.key].running
        runtime.stop_grace_s = 0
        await removal
        await story.eventually(lambda: is_dead(leader))

    story.run(steps())


def test_a_process_outlives_a_killed_agent_and_its_exit_code_is_still_known(story, runtime, home):
    leader = start_in_an_agent_that_is_killed(home.parent, WITH_CHILD)

    async def steps():
        web = story.launch()
        assert (await runtime.start(web)).pid == leader
        (home / "work/go").touch()
        assert (await story.ended(web)).exit_code == 5

    story.run(steps())


def test_after_a_reboot_it_has_exited_and_the_new_holder_of_its_pid_is_safe(story, runtime, home):
    leader = start_in_an_agent_that_is_killed(home.parent, "exec sleep 600")
    group = [leader, *(child.pid for child in psutil.Process(leader).children())]
    os.killpg(leader, signal.SIGKILL)
    asyncio.run(story.eventually(lambda: all(map(is_dead, group))))

    async def steps():
        web = story.launch()
        assert (await story.ended(web)).exit_code == 255
        await runtime.remove(web.key)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        state = home / "state"
        state.write_text(state.read_text().replace(f"\n{leader}\n", f"\n{stranger.pid}\n"))
        story.run(steps())
    assert stranger.returncode == 0


def test_a_record_lost_in_a_power_cut_is_no_obstacle(story, runtime, home):
    home.mkdir(parents=True)
    (home / "state").touch()

    async def steps():
        assert (await runtime.survey()).containers == {}
        assert (await runtime.start(story.launch())).running

    story.run(steps())


def test_starting_processes_beside_grpc_traffic_never_hangs(story, runtime):
    async def echo(request, context):
        return request

    async def chatter(channel, starts):
        call = channel.unary_unary("/test.Echo/Echo")
        for _ in range(100_000):
            assert await call(b"hello", timeout=60) == b"hello"
            if starts.done():
                return

    async def start_and_exec(launch):
        container = await runtime.start(launch)
        assert psutil.Process(container.pid).num_fds() == 6  # its state, its log and two pipes
        assert await story.execute(launch, "echo") == (b"\n", b"", 0)

    async def work():
        worker = ProcessWorker()
        assert await worker.compute(dict, {}) == {}
        await worker.close()

    async def steps():
        server = grpc.aio.server()
        handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                await channel.channel_ready()
                starts = asyncio.gather(work(), *(start_and_exec(story.launch(replica=n)) for n in range(20)))
                await asyncio.gather(*(chatter(channel, starts) for _ in range(4)))
                await starts
        finally:
            await server.stop(None)

    story.run(steps())


@pytest.mark.parametrize("kills", [0, 1])
def test_a_process_was_killed_for_memory_if_the_kernel_has_counted_a_kill(story, runtime, monkeypatch, kills):
    async def steps():
        web = story.launch(script="exec sleep 600")
        leader = (await runtime.start(web)).pid
        before = memory.kills_on_machine()
        monkeypatch.setattr(memory, "kills_on_machine", lambda _: before)
        await runtime.survey()
        monkeypatch.setattr(memory, "kills_on_machine", lambda _: before + kills)
        psutil.Process(leader).children()[0].kill()
        await story.eventually(lambda: is_dead(leader))
        ended = await story.ended(web)
        assert (ended.exit_code, ended.oom_killed, ended.has_hit_limit) == (137, bool(kills), False)

    story.run(steps())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_is_scored_by_its_reservation_and_its_shim_is_left_alone(story, runtime):
    async def steps():
        half = Resources(memory_bytes=memory.total_bytes(None) // 2)
        web = story.launch(script="exec sleep 600", reservations=half)
        shim = psutil.Process((await runtime.start(web)).pid)
        Kernel(may_lower=False).protect([(web.service, RunningContainer("web", shim.pid))])
        pids = ("self", shim.pid, shim.children()[0].pid)
        own, of_shim, of_service = (memory.read_number(Path(f"/proc/{pid}/oom_score_adj")) for pid in pids)
        assert (of_shim, of_service) == (own, pytest.approx(500, abs=2))

    story.run(steps())
