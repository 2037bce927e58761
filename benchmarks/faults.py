"""Simulated: many seeded fault runs, with safety checked after every step and recovery at the end."""

import argparse
import hashlib
import json
import logging
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from sim.checks.violations import ViolationError
from sim.faults import Outcome, run_faults

ROOT = Path(__file__).parents[1]


def attempt(seed: int, zones: int, fence: bool, amnesia: bool, folder: Path | None) -> Outcome | str:
    kept = folder / f"{seed}.json" if folder else None
    if kept and kept.exists():
        result = json.loads(kept.read_text())
        return result if isinstance(result, str) else Outcome(**result)
    logging.disable()
    try:
        result = run_faults(seed, zones, fence=fence, amnesia=amnesia)
    except ViolationError as violation:
        result = str(violation)
    if kept:
        draft = kept.with_suffix(".part")
        draft.write_text(json.dumps(result, default=asdict))
        draft.replace(kept)
    return result


def source_digest(*settings: object) -> str:
    """So that no figure mixes runs of two versions of the product or its checks."""
    digest = hashlib.sha256(repr(settings).encode())
    for package in ("fogorch", "node_agent", "sim"):
        for path in sorted((ROOT / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--zones", type=int, default=1)
    parser.add_argument("--fence", action="store_true", help="aim the faults at one fenced service")
    parser.add_argument("--amnesia", action="store_true", help="one node also loses its state")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    parser.add_argument("--keep", type=Path, help="a folder of results, from which the same command resumes")
    options = parser.parse_args()
    settings = {"zones": options.zones, "fence": options.fence, "amnesia": options.amnesia}
    if folder := options.keep and options.keep / source_digest(settings):
        folder.mkdir(parents=True, exist_ok=True)
    started_at, outcomes = time.monotonic(), []
    with ProcessPoolExecutor(options.workers) as pool:
        seeds = range(options.first, options.first + options.seeds)
        for result in pool.map(partial(attempt, **settings, folder=folder), seeds):
            if isinstance(result, Outcome):
                outcomes.append(result)
            else:
                print(result, flush=True)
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
