"""Measured on real processes: a round beside Flower's two runtimes, with TLS and the plain mean on all.

Ten processes run the same `NumPyClient`. A round's time is the median gap between two results. Only fogorch
checks each update's SHA-512, scores it, and has each result on its disk before it goes on. Needs `make
flower`.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import tomli_w

from benchmarks._figures import peak_mb
from benchmarks._platform import platform
from fogorch.cli.demo.cluster import free_port
from tests.support.fleet import eventually

BIN, APP, CLIENTS = Path(sys.prefix, "flower/bin"), Path(__file__).with_name("_flower_app.py"), 10
PROJECT = """
[project]
name = "idler"
version = "1.0.0"
[tool.flwr.app]
publisher = "bench"
[tool.flwr.app.components]
serverapp = "idler:server_app"
clientapp = "idler:client_app"
"""


class Run(ExitStack):
    """Flower's telemetry, its update check and its installing of dependencies are off."""

    def __init__(self, size: int, rounds: int) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.numbers, self.rounds = size // 4, rounds
        terms = {"folder": str(self.folder), "numbers": self.numbers, "rounds": rounds, "clients": CLIENTS}
        self._env = os.environ | {
            "BENCH_TERMS": json.dumps(terms),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            **dict.fromkeys(("FLWR_HOME", "XDG_STATE_HOME"), str(self.folder)),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        self._log = self.enter_context((self.folder / "log").open("w"))
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=flower"
        request += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        assert self.start(*request.split()).wait() == 0

    def start(self, *argv, **env: str) -> psutil.Popen:
        streams = {"stdin": subprocess.PIPE, "stdout": self._log, "stderr": self._log}
        process = psutil.Popen(argv, env=self._env | env, cwd=self.folder, **streams)
        self.callback(_end, process)
        return process

    def flowers_times(self) -> list[float]:
        path, deadline = self.folder / "rounds", time.monotonic() + 900
        while not path.exists() or len(times := path.read_text().split()) <= self.rounds:
            assert time.monotonic() < deadline, (self.folder / "log").read_text()[-3000:]
            time.sleep(0.5)
        return list(map(float, times[1:]))


def _end(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _listens(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0


def fogorch(run: Run) -> tuple[list[float], int]:
    with platform() as place:
        federations = place.owner.federations
        federations.create(
            "f", is_open=True, rounds=run.rounds, quorum=CLIENTS, rule="mean", validate_every=0
        )
        join = (BIN / "fogorch", "federation", "join", "f", "--run", f"{APP}:participant")
        sites = [run.start(*join, FOGORCH_CONFIG=str(place.key_of(f"site{n}"))) for n in range(CLIENTS)]
        eventually(lambda: federations.show("f").participants == CLIENTS, "the participants", 1)
        federations.start("f", {"00000": np.zeros(run.numbers, np.float32)})
        assert [site.wait() for site in sites] == [0] * CLIENTS
        rounds = federations.lineage("f")
        assert {report.updates for report in rounds} == {CLIENTS}
        return [report.opened_at + report.duration_s for report in rounds], peak_mb(place.controller)


def flower_start_server(run: Run) -> tuple[list[float], int]:
    server = run.start(BIN / "python", APP, "server", address := f"127.0.0.1:{free_port()}")
    eventually(lambda: _listens(address), "Flower's server")
    for _ in range(CLIENTS):
        run.start(BIN / "python", APP, "client", address)
    return run.flowers_times(), peak_mb(server)


def flower_superlink(run: Run) -> tuple[list[float], int]:
    port, certificate = str(free_port()), str(run.folder / "certificate.pem")
    own, address = ("--host", "127.0.0.1", "--port"), f"127.0.0.1:{port}"
    tls = ("--ssl-certfile", certificate, "--ssl-ca-certfile", certificate, "--ssl-keyfile", "key.pem")
    link = run.start(BIN / "flower-superlink", *tls, *own, port)
    eventually(lambda: _listens(address), "the SuperLink")
    node = (BIN / "flower-supernode", "--superlink", address, "--root-certificates", certificate)
    for _ in range(CLIENTS):
        run.start(*node, *own, str(free_port()))
    (app := run.folder / "idler").mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    shutil.copy(APP, app / "idler.py")
    links = {"default": "bench", "bench": {"address": address, "root-certificates": certificate}}
    (run.folder / "config.toml").write_text(tomli_w.dumps({"superlink": links}))
    assert run.start(BIN / "flwr", "run", app).wait() == 0, (run.folder / "log").read_text()[-3000:]
    return run.flowers_times(), peak_mb(link)


def main() -> None:
    contenders = {each.__name__: each for each in (fogorch, flower_start_server, flower_superlink)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=list(contenders), default=list(contenders))
    parser.add_argument("--bytes", type=int, nargs="+", default=[10**5, 10**7])
    options, figures = parser.parse_args(), {"simulated": False}
    if not (BIN / "flwr").exists():
        sys.exit("Flower is missing; run `make flower`")
    for size in options.bytes:
        for name in options.contenders:
            with Run(size, 3 if name == "flower_superlink" else 12 if size > 10**6 else 100) as run:
                times, peak = contenders[name](run)
            round_s = round(statistics.median(b - a for a, b in pairwise(times)), 4)
            figures.setdefault(size, {})[name] = {"round_s": round_s, "server_peak_mb": peak}
            print(size, name, figures[size][name], flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
