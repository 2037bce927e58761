"""Simulated: an agent's memory and disk through 30 days of deploys, removals and faults."""

import argparse
import json
import time
from dataclasses import replace
from statistics import mean

from fogorch.spec.resources import format_size
from node_agent.settings import WAN, Monitoring, Settings
from sim.churn import Churn

DAY_S = 86400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started_at = time.monotonic()
    # Probes, leases and samples are slowed down, since they would be most of the time that a run takes.
    timing = replace(WAN, probe_interval_s=30, lease_s=180)
    settings = Settings("", timing, monitoring=Monitoring(sample_s=60, samples_bytes=4 * 2**20))
    readings = []
    for reading in Churn(settings, every_s=240, names=10, seed=options.seed).run(options.days, DAY_S):
        readings.append(reading)
        memory, disk = (format_size(part.total()) for part in (reading.memory, reading.disk))
        print(f"day {len(readings)}: {memory} of memory, {disk} on disk", flush=True)
    figures = {"simulated": True, "days": options.days, "changes": readings[-1].changes}
    third = options.days // 3
    for part in ("memory", "disk"):
        sizes = [getattr(reading, part).total() for reading in readings]
        grown = getattr(readings[-1], part) - getattr(readings[-third - 1], part)
        print(part, "grew most in:", grown.most_common(6))
        figures[f"{part}_kib"] = round(mean(sizes[-third:]) / 1024)
        figures[f"{part}_last_third_against_second"] = round(
            mean(sizes[-third:]) / mean(sizes[-2 * third : -third]), 3
        )
    print(json.dumps(figures | {"wall_s": round(time.monotonic() - started_at)}))


if __name__ == "__main__":
    main()
