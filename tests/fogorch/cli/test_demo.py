import re
import signal
import subprocess

import psutil

from tests.support.fleet import FOGORCH


def leftovers(home):
    running = (p.info for p in psutil.process_iter(["cmdline", "cwd"]))
    processes = [p for p in running if f"{home}/fogorch-demo" in f"{p['cmdline']} {p['cwd']}"]
    return processes + list(home.glob("fogorch-demo*"))


def test_the_demo_shows_bids_healing_and_learning_and_can_be_kept_used_and_stopped(stranger):
    output = stranger.run("demo", "--keep").stdout
    try:
        stranger.env["FOGORCH_CONFIG"] = re.search(r"export FOGORCH_CONFIG=(\S+)", output)[1]
        assert set(stranger.states().values()) == {"alive"}
    finally:
        for command in re.findall(r"^  fogorch (.*)", output, flags=re.MULTILINE):
            stranger.run(*command.split())
    assert leftovers(stranger.home) == []
    before, after = output.split("Killing gateway")
    assert re.search(r"NODE +SCORE", before)
    assert (before.count("running  gateway") > 0, after.count("running  gateway")) == (True, 0)
    assert after.count(" running  ") == 7
    assert re.search(r"version 1: .* better", after)
    asked, *_, reserved = map(float, re.findall(r"(?:asked for|set aside after .* min) +([\d.]+)", after))
    assert reserved < asked / 2


def test_a_demo_that_is_disturbed_fails_and_cleans_up(stranger):
    for disturb in (
        lambda demo: demo.send_signal(signal.SIGTERM),
        lambda demo: psutil.Process(demo.pid).children()[-1].kill(),
    ):
        with subprocess.Popen(
            [*FOGORCH, "demo"], env=stranger.env, stdout=subprocess.PIPE, text=True
        ) as demo:
            next(line for line in demo.stdout if line.startswith("2. "))
            disturb(demo)
            demo.communicate()
        assert demo.returncode != 0
        assert leftovers(stranger.home) == []
