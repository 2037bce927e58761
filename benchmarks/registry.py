"""Measured on real processes: the time and the memory that a large model takes through the registry."""

import argparse
import filecmp
import json
import os
import subprocess
import time

from benchmarks._figures import peak_mb
from benchmarks._platform import platform
from tests.support.fleet import FOGORCH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=1024)
    size = parser.parse_args().mebibytes
    with platform() as place:
        folder, figures = place.cluster.folder, {"controller_before_mb": peak_mb(place.controller)}
        with (folder / "in").open("wb") as file:
            file.writelines(os.urandom(2**20) for _ in range(size))
        env = os.environ | {
            "FOGORCH_CONFIG": str(folder / "signer/admin.toml"),
            "XDG_STATE_HOME": str(folder),
        }
        for verb, name in (("push", "in"), ("pull", "out")):
            started_at = time.perf_counter()
            command = subprocess.Popen([*FOGORCH, "models", verb, "large", folder / name], env=env)
            _, status, usage = os.wait4(command.pid, 0)
            assert status == 0
            figures[f"{verb}_mb_per_s"] = round(size * 2**20 / 1e6 / (time.perf_counter() - started_at))
            figures[f"{verb}_peak_mb"] = round(usage.ru_maxrss * 1024 / 1e6)
        assert filecmp.cmp(folder / "in", folder / "out", shallow=False)
        figures["controller_peak_mb"] = peak_mb(place.controller)
    print(json.dumps({"simulated": False, **figures}))


if __name__ == "__main__":
    main()
