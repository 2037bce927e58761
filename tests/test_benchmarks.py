"""No test runs the benchmarks, so a renamed class would otherwise break one unnoticed."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_benchmark_can_be_imported():
    names = [f"benchmarks.{path.stem}" for path in ROOT.glob("benchmarks/[a-z]*.py")]
    assert len(names) > 20
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=ROOT, check=True)
