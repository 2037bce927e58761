"""A bug in a background loop is reported, and ends neither the loop nor the agent."""

import asyncio

import pytest

from node_agent.routines import Routines
from sim.loop import VirtualLoop


@pytest.mark.parametrize(("closed_at", "starts"), [(10, [0, 1, 2]), (1.5, [0, 1])])
def test_a_loop_that_raises_is_started_again_until_it_returns_or_is_closed(closed_at, starts):
    loop, started_at, reported = VirtualLoop(), [], []
    loop.call_exception_handler = lambda context: reported.append(str(context["exception"]))
    routines = Routines()

    async def fail_twice():
        started_at.append(loop.time())
        if len(started_at) <= 2:
            raise ValueError("a bug")

    async def play():
        routines.keep(fail_twice)
        await asyncio.sleep(closed_at)
        await routines.close()
        await asyncio.sleep(10)

    loop.run(play())
    loop.shut_down()
    assert (started_at, reported) == (starts, ["a bug"] * 2)
