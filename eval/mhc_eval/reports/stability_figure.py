"""The figure of loss, peak gain and peak gradient norm against the learning rate. Every run is a point in it."""

import statistics
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..stability.entries import Summary, budgets_of
from ..stability.runs import peak_gain
from .drawing import label, log_scale_if_wide, panels, scale_for_gains, with_one_legend
from .study_drawing import Look, held_out_mark, log_axis, looks_of

Record = dict[str, Any]  # One of a summary's `runs`.

STABILITY_CAPTION = (
    "Each small point is one run, and lines join the medians of the runs that were tried at every learning rate. "
    "The peaks are over the whole run: the composite gain at each evaluation, forward or backward, and the gradient "
    "norm at each step, before clipping. A ring is a run that diverged. It stands above the losses, and at the last "
    "peaks that it logged."
)
_RING: Look = {"marker": "o", "markersize": 9, "fillstyle": "none", "linestyle": "none"}
_DODGE = 0.025  # Arms are shifted apart by this fraction of the learning rate, so that their points do not overlap.


_COLUMNS: dict[tuple[str, str], Callable[[Record], float | None]] = {
    ("final held-out loss", "Nats"): lambda run: run["eval_loss"],
    ("peak composite gain", "Amax gain"): peak_gain,
    ("peak gradient norm", "Norm before clipping"): lambda run: run["peak_grad_norm"],
}


def stability_figure(summary: Summary) -> Figure:
    """Draws a row of panels for each preset and budget."""
    budgets = [(preset, budget) for preset, results in summary["presets"].items() for budget in budgets_of(results)]
    figure, grid = panels(len(budgets), len(_COLUMNS), width=12)
    looks = looks_of(summary["kinds"])
    for row, (preset, budget) in zip(grid, budgets, strict=True):
        runs = [run for run in summary["runs"] if (run["preset"], run["steps"]) == (preset, budget["steps"])]
        for place, (arm, entry) in enumerate(budget["kinds"].items()):
            own = [run for run in runs if run["arm"] == arm]
            look = looks[arm] | {"label": arm + held_out_mark(summary, entry)}
            shift = 1 + _DODGE * min(1, 8 / len(looks)) * (place - (len(looks) - 1) / 2)
            for axes, value_of in zip(row, _COLUMNS.values(), strict=True):
                _draw_arm(axes, own, value_of, look, shift)
            if rates := [shift * run["learning_rate"] for run in own if run["diverged"]]:
                top = row[0].get_xaxis_transform()
                row[0].plot(rates, [0.95] * len(rates), transform=top, color=look["color"], **_RING)
        _scale(row, any(run["diverged"] for run in runs))
        for axes, (title, y) in zip(row, _COLUMNS, strict=True):
            log_axis(axes, sorted({run["learning_rate"] for run in runs}), "g")
            label(axes, f"{preset}, {budget['tokens']:,} tokens:\n{title}", "Learning rate (log scale)", y)
    return with_one_legend(figure)


def _draw_arm(
    axes: Axes, runs: list[Record], value_of: Callable[[Record], float | None], look: Look, shift: float
) -> None:
    trials: dict[float, list[float]] = {}
    for run in sorted(runs, key=lambda run: run["learning_rate"]):
        if (value := value_of(run)) is not None:
            point: Look = _RING if run["diverged"] else {"marker": ".", "markersize": 5, "alpha": 0.6}
            axes.plot(rate := shift * run["learning_rate"], value, color=look["color"], **point)
            if run["is_trial"] and not run["diverged"]:
                trials.setdefault(rate, []).append(value)
    axes.plot(list(trials), list(map(statistics.median, trials.values())), **look)


def _scale(row: list[Axes], has_diverged: bool) -> None:
    loss, gain, norm = row
    scale_for_gains(gain)
    log_scale_if_wide(norm)
    if has_diverged:  # The rings that mark diverged runs get a strip of their own.
        low, high = loss.get_ylim()
        loss.set_ylim(low, low + (high - low) / 0.9)
        loss.axhspan(high, loss.get_ylim()[1], color="grey", alpha=0.12, linewidth=0)
        loss.text(0.02, 0.95, "diverged", transform=loss.transAxes, va="center", fontsize=8, color="grey")
