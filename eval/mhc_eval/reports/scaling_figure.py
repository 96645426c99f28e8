"""The figure of a study's scaling laws, and of the compute multipliers that follow from them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..stability.entries import Summary
from ..stability.scaling import Law
from .drawing import as_text, label, panels, with_one_legend
from .study_drawing import Look, log_axis, looks_of

SCALING_CAPTION = (
    "Points are mean final losses, with the range over seeds. Each line is a fit of E + A / FLOPs^alpha. The compute "
    "multiplier is the baseline's FLOPs over the arm's, at the lowest loss that both reach, so above 1 is better. "
    "Its bar is the 95% interval over seeds, which does not cover a law of the wrong form."
)


def scaling_figure(summary: Summary) -> Figure:
    """Draws a row of panels for each fit."""
    figure, grid = panels(len(summary["scaling"]), 2, height=3.4, width=12)
    names = [*summary["kinds"], *(name for fit in summary["scaling"] for name in fit["kinds"])]
    looks = looks_of(dict.fromkeys(names))
    for (losses, multipliers), fit in zip(grid, summary["scaling"], strict=True):
        for name, line in fit["kinds"].items():
            _draw_law(losses, line, looks[name] | {"label": as_text(name)})
        flops = [point["flops"] for line in fit["kinds"].values() for point in line["points"]]
        log_axis(losses, list(np.geomspace(min(flops), max(flops), 3)), ".1e")
        label(losses, fit["title"], "Training FLOPs (log scale)", "Final held-out loss (nats)")
        _draw_multipliers(multipliers, fit["kinds"], looks)
    return with_one_legend(figure)


def _draw_law(axes: Axes, line: dict[str, Any], look: Look) -> None:
    flops = np.array([point["flops"] for point in line["points"]], dtype=float)
    spreads = [point["eval_loss"] for point in line["points"]]
    axes.plot(flops, [each["mean"] for each in spreads], **{**look, "linestyle": "none"})
    lowest, highest = ([end(each["by_seed"].values()) for each in spreads] for end in (min, max))
    axes.vlines(flops, lowest, highest, color=look["color"], linewidth=1)
    if line["law"]:
        between = np.geomspace(flops.min(), flops.max(), 50)
        axes.plot(between, Law(**line["law"]).loss_at(between), color=look["color"], ls=look["linestyle"])


def _draw_multipliers(axes: Axes, lines: dict[str, Any], looks: dict[str, Look]) -> None:
    found = {name: line["compute_multiplier"] for name, line in lines.items() if line["compute_multiplier"]}
    axes.axvline(1, color="grey", linewidth=0.8)
    for place, (name, multiplier) in enumerate(found.items()):
        axes.plot(multiplier["mean"], place, color=looks[name]["color"], marker=looks[name]["marker"])
        if multiplier["interval_95"]:
            axes.hlines(place, *multiplier["interval_95"], color=looks[name]["color"])
    axes.set_yticks(range(len(found)), map(as_text, found), fontsize=8)
    axes.set_ylim(max(1, len(found)) - 0.5, -0.5)
    label(axes, "Compute multiplier" if found else "No compute multiplier", "Baseline's FLOPs / arm's FLOPs", "")
