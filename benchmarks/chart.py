"""Draws how many times faster Fedlane is than the faster peer."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(ratios: dict[str, float], machine: str, path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Time of the faster of PyTorch and JAX / Fedlane's time", title=machine)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
