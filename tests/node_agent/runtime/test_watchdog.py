"""A fenced service writes down the time for as long as it lives, by the clock that its lease is kept on."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import docker.errors
import psutil
import pytest

from fogorch.errors import EngineError
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime import watchdog
from node_agent.runtime.process import ProcessRuntime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the services read /proc/uptime")

STUBBORN = "trap 'echo asked' TERM; while :; do read up _ < /proc/uptime; echo $up; sleep 0.05; done"
AGENT = """
import asyncio, os, pathlib, sys
from fogorch.spec.stack import Argv, Service
from node_agent.runtime import watchdog
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime.process import ProcessRuntime
from node_agent.runtime.interface import ContainerKey, Launch

folder, engine, name, script, number, moment = sys.argv[1:]
folder = pathlib.Path(folder)
runtime = DockerRuntime("us", folder, engine) if engine else ProcessRuntime(folder)
service = Service(name, "busybox:local", Argv(("sh", "-c", script)), network_mode="host")
key, spawn = ContainerKey("shop", name, 0), os.posix_spawn

def fail():
    os.killpg(0, int(number))

def grant():
    until = asyncio.get_running_loop().time() + 6
    print(watchdog.now() + 6, flush=True)
    return until

async def main():
    start = asyncio.create_task(runtime.start(Launch(key, name, "r1", "shop", service, lease_until=grant())))
    while (await asyncio.wait([start], timeout=0.05))[1]:
        await runtime.extend_lease(key, grant())
    start.result()
    fail()
    await runtime.extend_lease(key, grant())

if moment == "starting":
    os.posix_spawn = lambda *given, **more: (spawn(*given, **more), fail())[0]
asyncio.run(main())
"""


@pytest.fixture(params=["", pytest.param("host", marks=pytest.mark.engines)], ids=["process", "docker"])
def engine(request):
    return request.param and request.getfixturevalue("host").docker_host


@pytest.fixture
def story(engine, process_folder, story_of):
    folder = process_folder / "us"
    return story_of(DockerRuntime("us", folder, engine) if engine else ProcessRuntime(folder))


def our_child_with(text):
    everyone = (process for process in psutil.process_iter(["ppid", "cmdline"]) if process.info["cmdline"])
    (found,) = (p for p in everyone if p.info["ppid"] == os.getpid() and text in " ".join(p.info["cmdline"]))
    return found


def watchdog_of(container):
    """A shim is its own service's."""
    return our_child_with(container.id) if container.id else psutil.Process(container.pid)


def test_a_service_is_dead_in_time_though_its_agent_is_killed_or_paused(story, engine, process_folder):
    agents = {}

    async def steps():
        for agent, _ in agents.values():
            await asyncio.to_thread(os.waitid, os.P_PID, agent.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        for name, (agent, leases) in agents.items():
            launch, until = story.launch(name), float(leases.read_text().split()[-1])
            await asyncio.sleep(until - watchdog.now())
            if name == "paused-running":
                agent.send_signal(signal.SIGCONT)
                assert b"cannot extend the lease" in (await asyncio.to_thread(agent.communicate))[1]
            agent.kill()
            await story.until(lambda s, key=launch.key: s.containers[key].exit_code is not None)
            words = (await story.log(launch)).split()
            assert b"asked" in words
            assert max(float(word) for word in words if word != b"asked") < until
            await story.runtime.remove(launch.key)

    with contextlib.ExitStack() as cleanup:
        for fate, number in [("killed", signal.SIGKILL), ("paused", signal.SIGSTOP)]:
            for moment in ("starting", "running"):
                name = f"{fate}-{moment}"
                leases = process_folder / name
                arguments = [process_folder / "us", engine, name, STUBBORN, str(number.value), moment]
                agent = subprocess.Popen(
                    [sys.executable, "-c", AGENT, *arguments],
                    stdout=cleanup.enter_context(leases.open("w")),
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
                cleanup.enter_context(agent)
                cleanup.callback(agent.kill)
                agents[name] = agent, leases
        story.run(steps())


def test_a_lease_cannot_be_extended_once_its_watchdog_has_died(story):
    async def steps():
        now, web = asyncio.get_running_loop().time, story.launch(network_mode="host")
        await story.runtime.start(web)
        guard = watchdog_of(await story.runtime.start(replace(web, lease_until=now() + 600)))
        await story.runtime.extend_lease(web.key, now() + 600)
        assert guard.memory_info().rss < 20 * 2**20
        guard.kill()
        await story.eventually(lambda: not guard.is_running())
        with pytest.raises(EngineError, match="its watchdog has died"):
            await story.runtime.extend_lease(web.key, now() + 600)
        await story.runtime.remove(web.key)

    story.run(steps())


def test_a_watchdog_is_exempt_from_the_oom_killer_or_the_agent_warns(story, caplog):
    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    async def steps():
        now, web = asyncio.get_running_loop().time, story.launch(network_mode="host")
        started = await story.runtime.start(replace(web, lease_until=now() + 600))
        await story.runtime.extend_lease(web.key, now() + 600)
        guard = watchdog_of(started)
        assert (score(guard.pid) == -1000) != ("can be killed when memory runs out" in caplog.text)
        assert -1000 not in [score(child.pid) for child in guard.children()]
        await story.runtime.remove(web.key)

    story.run(steps())


@pytest.mark.engines
def test_a_watchdog_that_is_told_to_go_takes_its_container_along_though_the_engine_hangs(
    host, story_of, tmp_path
):
    story = story_of(DockerRuntime("us", tmp_path, host.docker_host))
    dockerd = our_child_with(f"--host={host.docker_host}")

    async def steps():
        web = story.launch(script=STUBBORN, network_mode="none")
        started = await story.runtime.start(replace(web, lease_until=asyncio.get_running_loop().time() + 600))
        service, guard = psutil.Process(started.pid), watchdog_of(started)
        dockerd.suspend()
        try:
            guard.terminate()
            await story.eventually(lambda: not service.is_running())
        finally:
            dockerd.resume()
        assert (await story.ended(web)).exit_code == 137
        await story.eventually(lambda: not guard.is_running())
        with pytest.raises(docker.errors.APIError, match="permit"):
            host.docker.api.start(started.id)  # as a start that the engine got round to only now

    story.run(steps())
