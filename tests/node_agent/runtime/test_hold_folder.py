"""Whoever a container runs as can hold its update, on real engines."""

import asyncio
import io
import tarfile

import pytest

from fogorch.spec.stack import Argv, Mount, MountKind
from tests.support.hosts import _busybox

pytestmark = [pytest.mark.engines, pytest.mark.parametrize("engine_name", ["docker", "podman"])]

HOLD = "/run/fogorch/hold"
READ_ONLY, OWN_RUN = {"read_only": True}, {"tmpfs": ["/run"]}
HOLDS_AT_ONCE = f"trap 'exit 0' TERM; [ ! -e {HOLD} ] && touch {HOLD}; echo $?; sleep 600 & wait"


async def holds_in_each_run(story, launch):
    """It tries only once, as its first act."""
    for runs in (1, 2):
        container = await story.runtime.start(launch)
        while len(statuses := (await story.log(launch)).split()) < runs:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert statuses == [b"0"] * runs
        assert await story.runtime.has_hold(container)
        await story.runtime.stop(launch.key)
    return container


@pytest.mark.parametrize("more", [{}, READ_ONLY, OWN_RUN, READ_ONLY | OWN_RUN], ids=str)
def test_any_user_can_hold_from_the_first_moment_of_each_run(host, story, runtime, more):
    async def steps():
        till = story.launch(script=HOLDS_AT_ONCE, options=story.options(user="1000", **more))
        assert (await holds_in_each_run(story, till)).volumes == {}
        await runtime.remove(till.key)
        assert host.docker.volumes.list() == []

    story.run(steps())


def test_a_volume_at_run_keeps_its_files_but_no_hold(story, runtime):
    async def steps():
        await runtime.create_volume("shop_run")
        script = f"touch /run/kept; {HOLDS_AT_ONCE}"
        mounts = (Mount(MountKind.VOLUME, "shop_run", "/run"),)
        await holds_in_each_run(story, story.launch(script=script, mounts=mounts))
        await runtime.start(
            other := story.launch("other", "find /run/kept /run/fogorch -type f", mounts=mounts)
        )
        await story.ended(other)
        assert await story.log(other) == b"/run/kept\n"

    story.run(steps())


@pytest.mark.parametrize("target", ["/run", "/run/fogorch"])
def test_a_folder_of_the_node_is_mounted_as_the_file_says(story, runtime, tmp_path, target):
    async def steps():
        (folder := tmp_path / "run").mkdir()
        for name in ("own", ".containerenv"):  # Podman mounts the latter.
            (folder / name).touch()
        lender = story.launch(mounts=(Mount(MountKind.BIND, str(folder), target, read_only=True),))
        borrower = story.launch("borrower", options=story.options(volumes_from=["web"]))
        for launch in (lender, borrower):
            assert not await runtime.has_hold(container := await runtime.start(launch))
            assert await story.execute(launch, "ls", target) == (b"own\n", b"", 0)
        (hold := folder / HOLD.removeprefix(f"{target}/")).parent.mkdir(exist_ok=True)
        hold.touch()
        assert await runtime.has_hold(container)

    story.run(steps())


def test_a_hold_is_not_lent_with_the_volumes(story, runtime):
    async def steps():
        lender = await runtime.start(story.launch(options=story.options(**READ_ONLY)))
        borrower = story.launch("till", options=story.options(volumes_from=["web"]))
        container = await runtime.start(borrower)
        await story.execute(borrower, "touch", HOLD)
        assert (await runtime.has_hold(container), await runtime.has_hold(lender)) == (True, False)

    story.run(steps())


def test_a_tmpfs_of_the_file_takes_the_place_of_ours(story, runtime):
    async def steps():
        till = story.launch(options=story.options(tmpfs=["/run/fogorch:size=1m"]))
        container = await runtime.start(till)
        assert (await story.execute(till, "dd", "if=/dev/zero", f"of={HOLD}", "bs=512k", "count=1"))[2] == 0
        assert await runtime.has_hold(container)

    story.run(steps())


def test_an_image_with_no_shell_can_hold(host, story, runtime):
    async def steps():
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            for name in ("sleep", "touch"):
                tar.add(_busybox(), name)
        host.docker.api.import_image_from_data(archive.getvalue(), "bare:local")
        till = story.launch(
            image="bare:local", command=Argv(("/sleep", "600")), options=story.options(user="1000")
        )
        for _ in range(2):
            assert not await runtime.has_hold(container := await runtime.start(till))
            assert await story.execute(till, "/touch", HOLD) == (b"", b"", 0)
            assert await runtime.has_hold(container)
            await runtime.stop(till.key)
        await runtime.remove(till.key)
        host.docker.images.remove("bare:local")

    story.run(steps())
