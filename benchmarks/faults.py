"""Simulated: many seeded fault runs, with safety checked after every step and recovery at the end."""

import argparse
import json
import logging
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from sim.faults import Outcome, run_faults
from sim.safety import ViolationError


def attempt(seed: int, fence: bool, amnesia: bool) -> Outcome | str:
    logging.disable()
    try:
        return run_faults(seed, fence=fence, amnesia=amnesia)
    except ViolationError as violation:
        return str(violation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--fence", action="store_true", help="aim the faults at one fenced service")
    parser.add_argument("--amnesia", action="store_true", help="one node also loses its state")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    started_at, passed = time.monotonic(), []
    with ProcessPoolExecutor(options.workers) as pool:
        for result in pool.map(
            partial(attempt, fence=options.fence, amnesia=options.amnesia),
            range(options.first, options.first + options.seeds),
            chunksize=5,
        ):
            if isinstance(result, Outcome):
                passed.append(result)
            else:
                print(result, flush=True)
    recovery_s = sorted(outcome.recovery_s for outcome in passed) or [0.0]
    figures = {
        "simulated": True,
        "seeds": options.seeds,
        "passed": len(passed),
        "faults": sum(outcome.faults for outcome in passed),
        "acknowledged_changes": sum(outcome.acknowledged for outcome in passed),
        "fenced_handovers": sum(outcome.handovers for outcome in passed),
        "median_recovery_s": statistics.median(recovery_s),
        "p99_recovery_s": recovery_s[len(recovery_s) * 99 // 100],
        "longest_recovery_s": recovery_s[-1],
        "wall_s": round(time.monotonic() - started_at),
    }
    print(json.dumps(figures))
    sys.exit(len(passed) < options.seeds)


if __name__ == "__main__":
    main()
