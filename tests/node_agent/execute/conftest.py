import asyncio

import pytest

from fogorch.core.stack import Argv, Service
from node_agent.execute.process import ProcessRuntime
from node_agent.execute.runtime import ContainerKey, Launch
from tests.support import hosts

IDLE = "trap 'exit 0' TERM; sleep 600 & wait"
PATIENCE_S = 120


@pytest.fixture(scope="module")
def site():
    if reason := hosts.missing():
        pytest.skip(reason)
    with hosts.lan(1) as site:
        yield site


@pytest.fixture
def host(site):
    """A host with an empty engine."""
    host = site.hosts[0]
    yield host
    host.start_engine()
    for container in host.docker.api.containers(all=True):
        host.docker.api.remove_container(container["Id"], force=True)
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
