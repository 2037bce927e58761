"""Sets aside the last day's peak of CPU and memory, and a fifth more."""

import numpy as np

DAY = 288


def estimate(service, history, usual):
    days = {axis: history[axis][-DAY:] for axis in ("cpu", "memory")}
    return {axis: 1.2 * np.nanmax(day) for axis, day in days.items() if np.isfinite(day).any()}
