"""Draws a replay: each metric, and the score, with the alarms shaded."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fogorch.errors import InputError
from fogorch.learning.arrays import Floats


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {path} must end in .png, .svg or .pdf")


def draw(path: Path, names: Sequence[str], columns: Floats, step_s: float, episodes: Sequence[slice]) -> None:
    hours = np.arange(len(columns) + 1) * step_s / 3600
    spans = [(hours[episode.start], hours[episode.stop] - hours[episode.start]) for episode in episodes]
    figure = Figure(figsize=(14, min(60, 1 + 1.1 * len(names))), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for panel, name, values in zip(panels, names, columns.T, strict=True):
        panel.plot(hours[:-1], values, linewidth=0.5, color="black" if panel is panels[-1] else "tab:blue")
        panel.broken_barh(spans, (0, 1), transform=panel.get_xaxis_transform(), color="tab:red", alpha=0.3)
        panel.set_ylabel(name[:24], rotation=0, horizontalalignment="right", parse_math=False)
        panel.margins(x=0)
    panels[-1].set_xlabel("hours from the first row; alarms are red")
    figure.savefig(path)
