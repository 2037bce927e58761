import asyncio
import os
import signal
import subprocess
import sys
import time
from itertools import count, groupby
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from node_agent import worker as worker_module
from node_agent import worker_throttle
from node_agent.detect.anomalies.default import DefaultDetector
from node_agent.worker import ProcessWorker, WorkerError

STOP, GO = (signal.SIGSTOP, 1), (signal.SIGCONT, 1)
TRAINING_INPUT = DefaultDetector(60).training_input(
    np.random.default_rng(0).normal(size=(400, 3)), np.zeros(3)
)


def test_a_model_is_fitted_at_a_low_priority_by_a_process_that_is_replaced_if_it_dies():
    async def story():
        worker, others = ProcessWorker(), set(psutil.Process().children())
        model = await worker.compute(DefaultDetector.fit, TRAINING_INPUT)
        (process,) = set(psutil.Process().children()) - others
        assert process.nice() == min(19, os.nice(0) + 14)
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


def spin(arrays):
    until = time.process_time() + float(arrays["cpu_s"])
    while time.process_time() < until:
        pass
    return {"policy": np.array(os.sched_getscheduler(0))}


def hang(_):
    time.sleep(1000)


@pytest.fixture(autouse=True)
def _let_the_worker_import_these_jobs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def outcome(job, **arrays):
    async def story():
        worker = ProcessWorker()
        try:
            return await worker.compute(job, {name: np.array(value) for name, value in arrays.items()})
        finally:
            await worker.close()

    return asyncio.run(story())


def test_a_job_that_makes_progress_has_no_deadline_and_no_policy_that_would_starve_it(monkeypatch):
    progress = count()
    monkeypatch.setattr(worker_module, "_STALL_S", 0.01)
    monkeypatch.setattr(worker_module, "_cpu_s", lambda _: next(progress) / 1000)
    assert outcome(spin, cpu_s=0.1)["policy"] == os.SCHED_BATCH
    assert next(progress) > 5


@pytest.mark.parametrize(("job", "most_cpu_s"), [(hang, 900), (spin, 0.1)])
def test_a_job_that_hangs_or_spins_for_good_is_ended(monkeypatch, job, most_cpu_s):
    monkeypatch.setattr(worker_module, "_STALL_S", 0.3)
    monkeypatch.setattr(worker_module, "_JOB_CPU_S", most_cpu_s)
    with pytest.raises(WorkerError, match="took too long"):
        outcome(job, cpu_s=1000)


@pytest.mark.live
def test_on_a_core_with_a_busy_process_the_worker_gets_a_small_share_and_is_not_starved():
    async def story():
        worker, others = ProcessWorker(), set(psutil.Process().children())
        await worker.compute(spin, {"cpu_s": np.array(0)})
        (process,) = set(psutil.Process().children()) - others
        busy = psutil.Popen([sys.executable, "-c", "while True: pass"])
        try:
            for each in (process, busy):
                each.cpu_affinity([min(os.sched_getaffinity(0))])
            await worker.compute(spin, {"cpu_s": np.array(0.1)})
            return 0.1 / busy.cpu_times().user
        finally:
            busy.kill()
            busy.wait()
            await worker.close()

    assert 0.01 < asyncio.run(story()) < 0.25


def signals_and_slices(script):
    async def measure():
        log.append("slice")
        return worker_throttle.Slice(*script.pop(0))

    log = []
    with pytest.raises(IndexError):
        asyncio.run(worker_throttle.throttle(log.append, measure))
    return [(each, len(list(same))) for each, same in groupby(log)]


def test_on_a_full_machine_the_worker_is_paused_but_never_for_good():
    runs = signals_and_slices([(spare, 1) for spare in (1, 0, 0.5, 1, 1, *[0] * 25)])
    assert runs[:8] == [("slice", 2), STOP, ("slice", 2), GO, ("slice", 2), STOP, ("slice", 24), GO]


def test_it_is_paused_only_for_what_it_got_beyond_its_share():
    assert signals_and_slices([(0, 0.03)] * 9) == [("slice", 10)]
    assert signals_and_slices([(0, 0.12)] * 9)[:4] == [("slice", 1), STOP, ("slice", 2), GO]


@pytest.mark.parametrize(
    ("idle_s", "nice_s", "own_s", "cores"),
    [(0.2, 0, 0, 1), (0, 0.3, 0.1, 0), (0, 0.2, 0.2, 0), (0.2, 0, 0.2, 1)],
)
def test_only_idle_time_is_spare(monkeypatch, idle_s, nice_s, own_s, cores):
    machine = [SimpleNamespace(idle=50 + idle_s * n, iowait=7, nice=9 + nice_s * n) for n in (0, 1)]
    own = [SimpleNamespace(user=3 + own_s * n, system=1) for n in (0, 1)]
    monkeypatch.setattr(psutil, "cpu_times", lambda: machine.pop(0))
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: own.pop(0))
    assert asyncio.run(worker_throttle.measure_slice(os.getpid())) == pytest.approx(
        (cores, own_s / 0.2), abs=1e-9
    )
