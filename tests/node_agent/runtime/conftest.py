import asyncio
import hashlib
import json
from dataclasses import replace

import pytest

from fogorch.codec import wire
from fogorch.spec.bundles import Bundle, File
from fogorch.spec.stack import Argv, Mount, MountKind, Service
from node_agent.docker.runtime import DockerRuntime
from node_agent.runtime.interface import ContainerKey, Launch
from node_agent.runtime.process import ProcessRuntime
from tests.support import hosts, podman

IDLE = "trap 'exit 0' TERM; sleep 600 & wait"
PATIENCE_S = 120


@pytest.fixture(scope="package")
def site():
    if reason := hosts.missing():
        pytest.skip(reason)
    with hosts.lan(1) as site:
        yield site


@pytest.fixture(scope="package")
def podman_site():
    if reason := podman.missing():
        pytest.skip(reason)
    with hosts.lan(1, kind=podman.PodmanHost) as site:
        yield site


@pytest.fixture
def engine_name():
    """Which one `host` has. A test takes others by parametrizing this."""
    return "docker"


@pytest.fixture
def lan(request, engine_name):
    return request.getfixturevalue("podman_site" if engine_name == "podman" else "site")


@pytest.fixture
def host(lan):
    """A host with an empty engine."""
    host = lan.hosts[0]
    yield host
    host.start_engine()
    podman.remove_containers(host)
    host.docker.networks.prune()
    for volume in host.docker.volumes.list():
        volume.remove()


@pytest.fixture
def process_folder(tmp_path):
    """Ends whatever was left running in any owner's folder below it."""

    async def clear(folder):
        runtime = ProcessRuntime(folder)
        runtime.stop_grace_s = 0
        await asyncio.gather(*map(runtime.remove, (await runtime.survey()).containers))
        await runtime.close()

    yield tmp_path
    for folder in {state.parent.parent for state in tmp_path.glob("*/*/state")}:
        asyncio.run(clear(folder))


class Story:
    """What the tests of every runtime need, for one runtime."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.watching = None
        self._news = asyncio.Event()

    @staticmethod
    def launch(name="web", script=IDLE, replica=0, network="shop", **fields):
        defaults = {"image": hosts.IMAGE, "command": Argv(("sh", "-c", script))}
        service = Service(name, **defaults | fields)
        return Launch(ContainerKey("shop", name, replica), f"shop-{name}-{replica}", "r1", network, service)

    @staticmethod
    def options(**values):
        return {key: json.dumps(value) for key, value in values.items()}

    @staticmethod
    def bundling(launch, source, files, target="/files", **fields):
        """The launch with one more bundle. `files` has each path's bytes, or None for a folder."""
        entries = (
            File(p, True, mode=0o755, **fields)
            if c is None
            else File(p, size_bytes=len(c), digest=hashlib.sha256(c).digest(), **fields)
            for p, c in files.items()
        )
        bundle = Bundle(tuple(entries))
        pieces = [bundle.header, *filter(None, files.values())]
        mount = Mount(MountKind.BUNDLE, source, target, blob=wire.digest(bundle) if files else "")
        service = replace(launch.service, mounts=(*launch.service.mounts, mount))
        return replace(launch, service=service, bundles={**launch.bundles, mount.blob: pieces})

    async def log(self, launch, tail=None, follow=False):
        return b"".join([part.data async for part in self.runtime.logs(launch.key, tail=tail, follow=follow)])

    async def execute(self, launch, *argv, given=None, **options):
        """What the command printed, what it complained of, and its exit code."""
        execution = await self.runtime.execute(
            launch.key, argv, tty=False, stdin=given is not None, **options
        )

        async def feed():
            for data in (given, b"") if given else ():
                await execution.write(data)

        feeding = asyncio.create_task(feed())
        parts = [part async for part in execution.output()]
        code = await execution.exit_code()
        await execution.close()
        await feeding
        return *(b"".join(p.data for p in parts if p.is_error == wanted) for wanted in (False, True)), code

    async def ready(self, launch):
        """Waits for its script to `touch /ready`. A start returns before it has set a trap or listens."""
        await self.execute(launch, "sh", "-c", "until rm /ready; do sleep 0.05; done")

    def run(self, story):
        """Runs the coroutine beside a watch, as an agent would."""

        async def main():
            await self.watch()
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await story
            finally:
                self.watching.cancel()
                await asyncio.gather(self.watching, return_exceptions=True)
                await self.runtime.close()

        asyncio.run(main())

    async def watch(self):
        self._news.clear()
        self.watching = asyncio.create_task(self.runtime.watch(self._news.set))
        await asyncio.wait_for(self._news.wait(), PATIENCE_S)

    async def until(self, condition):
        """Surveys again only when told of a change, so a missed or premature notice makes it hang."""
        while True:
            self._news.clear()
            if condition(survey := await self.runtime.survey()):
                return survey
            await self._news.wait()

    async def ended(self, launch):
        survey = await self.until(lambda survey: not survey.containers[launch.key].running)
        return survey.containers[launch.key]

    @staticmethod
    async def eventually(condition):
        """For what no runtime reports."""
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.fixture
def story_of():
    return Story


@pytest.fixture
def runtime(host, tmp_path):
    runtime = DockerRuntime("us", tmp_path / "files", host.docker_host)
    runtime.stop_grace_s = 1
    return runtime


@pytest.fixture
def story(runtime, story_of):
    return story_of(runtime)
