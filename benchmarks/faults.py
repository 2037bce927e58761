"""Simulated: many seeded fault runs, with safety checked after every step and recovery at the end."""

import argparse
import hashlib
import json
import logging
import os
import statistics
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from distributed import as_completed

import sim
from sim.checks.violations import ViolationError
from sim.faults.runs import Outcome, run_faults
from sim.run.cluster import dask_client


def source_digest() -> str:
    """So that no figure mixes runs of two versions of the product or its checks."""
    digest = hashlib.sha256()
    for package in ("fogorch", "node_agent", "sim"):
        for path in sorted((Path(sim.__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def attempt(seed: int, source: str, zones: int, fence: bool, amnesia: bool) -> dict | str:
    """Returns the outcome, or the breach. Unless told, every fourth seed has three zones."""
    if source_digest() != source:
        raise RuntimeError("this worker has another version of the source")
    logging.disable()
    try:
        return asdict(run_faults(seed, zones or (3 if seed % 4 == 1 else 1), fence=fence, amnesia=amnesia))
    except ViolationError as violation:
        return str(violation)


def run_missing(options: argparse.Namespace, folder: Path) -> list[dict | str]:
    """Each result is a file, so the same command resumes."""
    source, settings = source_digest(), (options.zones, options.fence, options.amnesia)
    folder /= "-".join(map(str, (source, *settings)))
    folder.mkdir(parents=True, exist_ok=True)
    paths = {seed: folder / f"{seed}.json" for seed in range(options.first, options.first + options.seeds)}
    with dask_client(options.cluster, options.workers) as client:
        due = {client.submit(attempt, s, source, *settings): paths[s] for s in paths if not paths[s].exists()}
        for future in as_completed(due):
            draft = due[future].with_suffix(".part")
            draft.write_text(json.dumps(future.result()))
            draft.replace(due[future])
    return [json.loads(path.read_text()) for path in paths.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--zones", type=int, default=0, help="by default, 3 for every fourth seed and else 1")
    parser.add_argument("--fence", action="store_true", help="aim the faults at one fenced service")
    parser.add_argument("--amnesia", action="store_true", help="one node also loses its state")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="by default, one for each core")
    parser.add_argument("--cluster", default="", help="a Dask scheduler's address, in place of local workers")
    parser.add_argument("--keep", type=Path, help="a folder of results, from which the same command resumes")
    options = parser.parse_args()
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        results = run_missing(options, options.keep or Path(scratch))
    outcomes = [Outcome(**result) for result in results if isinstance(result, dict)]
    for breach in (result for result in results if isinstance(result, str)):
        print(breach)
    recovery_s = sorted(outcome.recovery_s for outcome in outcomes) or [0.0]
    figures = {
        "simulated": True,
        "seeds": options.seeds,
        "clean": len(outcomes),
        "faults": sum(outcome.faults for outcome in outcomes),
        "acknowledged_changes": sum(outcome.acknowledged for outcome in outcomes),
        "fenced_handovers": sum(outcome.handovers for outcome in outcomes),
        "median_recovery_s": statistics.median(recovery_s),
        "p99_recovery_s": recovery_s[len(recovery_s) * 99 // 100],
        "longest_recovery_s": recovery_s[-1],
        "wall_s": round(time.monotonic() - started_at),
    }
    print(json.dumps(figures))
    sys.exit(len(outcomes) < options.seeds)


if __name__ == "__main__":
    main()
