import asyncio
import os
import signal
import subprocess
import sys
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from node_agent import worker_throttle
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.worker import ProcessWorker, WorkerError

TRAINING_INPUT = DefaultDetector(60).training_input(
    np.random.default_rng(0).normal(size=(400, 3)), np.zeros(3)
)


def test_a_model_is_fitted_at_the_lowest_priority_by_a_process_that_is_replaced_if_it_dies():
    async def story():
        worker, others = ProcessWorker(), set(psutil.Process().children())
        model = await worker.compute(DefaultDetector.fit, TRAINING_INPUT)
        (process,) = set(psutil.Process().children()) - others
        assert process.nice() == 19
        process.kill()
        with pytest.raises(WorkerError, match="died"):
            await worker.compute(DefaultDetector.fit, TRAINING_INPUT)
        np.testing.assert_equal(await worker.compute(DefaultDetector.fit, TRAINING_INPUT), model)
        await worker.close()
        assert set(psutil.Process().children()) <= others
        return model

    np.testing.assert_allclose(
        asyncio.run(story())["threshold"], DefaultDetector.fit(TRAINING_INPUT)["threshold"]
    )


def test_a_job_that_is_cancelled_takes_its_process_along():
    async def story():
        worker, others = ProcessWorker(), set(psutil.Process().children())
        job = asyncio.create_task(worker.compute(DefaultDetector.fit, TRAINING_INPUT))
        await asyncio.sleep(0.05)
        (process,) = set(psutil.Process().children()) - others
        job.cancel()
        await asyncio.wait([job])
        assert job.cancelled()
        assert not process.is_running()
        assert "threshold" in await worker.compute(DefaultDetector.fit, TRAINING_INPUT)
        await worker.close()

    asyncio.run(story())


def test_the_agent_itself_loads_no_library_that_it_can_do_without():
    heavy = {"sklearn", "scipy", "isotree", "pandas", "numpy.random", "docker", "requests", "typer", "yaml"}
    agent = "fogorch.cli.main, node_agent.startup, node_agent.docker.runtime"
    script = f"import sys, {agent}; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_on_a_full_machine_the_worker_is_paused_but_never_for_good():
    async def spare_cores():
        log.append("slice")
        return script.pop(0)

    log, script = [], [1, 0, 0.5, 1, 1, *[0] * 25]
    with pytest.raises(IndexError):
        asyncio.run(worker_throttle.throttle(log.append, spare_cores))
    runs = [(each, len(list(same))) for each, same in groupby(log)]
    stop, go = (signal.SIGSTOP, 1), (signal.SIGCONT, 1)
    assert runs[:8] == [("slice", 2), stop, ("slice", 2), go, ("slice", 2), stop, ("slice", 24), go]


@pytest.mark.parametrize(
    ("idle_s", "nice_s", "own_s", "cores"),
    [(0.2, 0, 0, 1), (0, 0.3, 0.1, 1), (0, 0.2, 0.2, 0), (0.2, 0, 0.2, 1)],
)
def test_what_others_use_under_nice_is_spare_and_its_own_use_is_not(
    monkeypatch, idle_s, nice_s, own_s, cores
):
    machine = [SimpleNamespace(idle=50 + idle_s * n, iowait=7, nice=9 + nice_s * n) for n in (0, 1)]
    own = [SimpleNamespace(user=3 + own_s * n) for n in (0, 1)]
    monkeypatch.setattr(psutil, "cpu_times", lambda: machine.pop(0))
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: own.pop(0))
    assert asyncio.run(worker_throttle.spare_cores(os.getpid())) == pytest.approx(cores, abs=1e-9)
