import asyncio

import pytest

from sim.loop import VirtualLoop


@pytest.fixture
def loop():
    loop = VirtualLoop()
    yield loop
    loop.shut_down()


def test_short_sleeps_still_end_after_a_simulated_year(loop):
    loop.run(asyncio.sleep(365 * 86400))
    for _ in range(1000):
        loop.run(asyncio.sleep(0.001))
    assert loop.time() == pytest.approx(365 * 86400 + 1, abs=0.01)


def test_a_bug_in_the_background_ends_the_run(loop):
    loop.call_later(5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.run(asyncio.sleep(10))
    assert loop.time() == 5


def test_waiting_for_nothing_is_an_error_and_not_a_hang(loop):
    with pytest.raises(RuntimeError, match="nothing will ever bring"):
        loop.run(asyncio.Event().wait())
