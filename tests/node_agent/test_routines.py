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


@pytest.mark.parametrize(("is_meant", "starts", "reports"), [(False, [0, 3], 1), (True, [0], 0)])
def test_a_loop_is_started_again_if_only_what_it_awaited_was_cancelled(is_meant, starts, reports):
    loop, started_at, reported = VirtualLoop(), [], []
    loop.call_exception_handler = reported.append
    routines = Routines()

    async def wait_for_a_call():
        started_at.append(loop.time())
        call = loop.create_future()
        if len(started_at) == 1:
            loop.call_later(2, (asyncio.current_task() if is_meant else call).cancel)
        await call

    async def play():
        routines.keep(wait_for_a_call)
        await asyncio.sleep(10)
        await routines.close()

    loop.run(play())
    loop.shut_down()
    assert (started_at, len(reported)) == (starts, reports)
