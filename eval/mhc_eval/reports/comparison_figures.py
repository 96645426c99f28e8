"""The figures of a study. Each preset has a row of panels, and each kind one line style throughout."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mhc_configuration.presets import PRESETS

from ..stability.gaps import Spread
from .drawing import heat_maps, label, panels, scale_for_gains, style, with_one_legend
from .inspection_figures import GAINS_CAPTION, HEAT_MAPS_CAPTION
from .page import Section

Summary = dict[str, Any]

FIGURES = ["cost", "ladder", "rates", "training", "flops", "sizes", "gains_by_step", "gains"]
FIGURES += [f"heat_maps_{preset}" for preset in PRESETS]
_FLOPS = "Training FLOPs"
_TICK_SHARE = 0.2  # Of the axis of sizes, for one label.
_BANDS = "Lines are means over seeds, and bands run from the lowest seed to the highest."


def has_ladder(summary: Summary) -> bool:
    return any(results["smaller_budgets"] for results in summary["presets"].values())


def only_baseline(summary: Summary) -> str | None:
    """Gives the arm that all are set against, if there is one."""
    baselines = {entry["baseline"] for results in summary["presets"].values() for entry in results["kinds"].values()}
    return baselines.pop() if len(baselines) == 1 else None


def held_out_mark(summary: Summary, entry: dict[str, Any]) -> str:
    return f" ({entry['held_out_set']})" * (len(summary["held_out_sets"]) > 1)


def comparison_sections(summary: Summary) -> list[Section]:
    gap, ratio = _gap_label(summary), _ratio_label(summary)
    grid = partial(_grid, summary)
    training = {"loss_gap": ("training loss gap", gap), "grad_norm": ("gradient norm", "Norm before clipping")}
    held_out = {"eval_loss_gap": ("held-out loss gap", gap), "eval_loss_ratio": ("held-out loss ratio", ratio)}
    peaks = {f"gain_{way}": (f"peak composite gain, {way}", "Amax gain") for way in ("forward", "backward")}
    depth = {f"composite_gain_{way}": (f"composite gain, {way}", "Amax gain") for way in ("forward", "backward")}
    first_seed = " Each kind is shown at the end of its first seed that finished."
    cost = "Lower and further left is better. Bars are 95% intervals. A hollow marker is a time in plain PyTorch."
    sizes = "Each final gap, with its 95% interval. A line joins an arm's presets, if they have one held-out set."
    sections = [Section("cost", "The gap against the time of a step", cost, _cost(summary))]
    if has_ladder(summary):
        caption = "Each point is a finished run at its kind's best rate. " + _BANDS
        sections.append(Section("ladder", "The gap across token budgets", caption, _ladder(summary)))
    entries = [entry for results in summary["presets"].values() for entry in results["kinds"].values()]
    if len(entries[0]["by_learning_rate"]) > 1:
        caption = "A rate at which every seed diverged has no point. " + _BANDS
        sections.append(Section("rates", "Loss by learning rate", caption, _rates(summary)))
    sections += [
        Section("training", "Loss gap and gradient norm", _BANDS, grid(training, "Step")),
        Section("flops", "The gap along a run", _BANDS, grid(held_out, _FLOPS)),
        Section("sizes", "The gap across sizes", sizes, _sizes(summary)),
        Section("gains_by_step", "Gains in training", _BANDS, grid(peaks, "Step")),
        Section("gains", "Gains by depth", f"{GAINS_CAPTION} {_BANDS}", grid(depth, "Sublayer")),
    ]
    for preset, results in summary["presets"].items():
        reports = {kind: entry["stability"] for kind, entry in results["kinds"].items() if entry["stability"]}
        if rows := {kind: report["heat_maps"] for kind, report in reports.items() if report.get("streams", 1) > 1}:
            title = f"Mixing matrices, {preset}"
            sections.append(Section(f"heat_maps_{preset}", title, HEAT_MAPS_CAPTION + first_seed, heat_maps(rows)))
    has_gaps = any(entry["baseline"] for entry in entries)
    return [section for section in sections if has_gaps or section.name not in ("cost", "flops", "sizes")]


def _gap_label(summary: Summary) -> str:
    return f"Loss - {only_baseline(summary) or 'its baseline'}'s (nats)"


def _ratio_label(summary: Summary) -> str:
    return f"Loss / {only_baseline(summary) or 'its baseline'}'s"


def _name(summary: Summary, kind: str, entry: dict[str, Any], is_gap: bool) -> str:
    """Names a line by what it is measured against, where that is not the same for all."""
    if not is_gap:
        return kind
    is_plain = only_baseline(summary) or entry["baseline"] in (kind, None)
    return kind if is_plain else f"{kind}\nagainst {entry['baseline']}"


def _with_legends(summary: Summary, figure: Figure) -> Figure:
    """Names of two lines would cover a panel."""
    return figure if only_baseline(summary) else with_one_legend(figure)


def _margin(spread: Spread) -> float:
    return float(spread["interval_95"][1] - spread["mean"]) if spread["interval_95"] else 0.0


def _grid(summary: Summary, columns: dict[str, tuple[str, str]], x: str) -> Figure:
    figure, grid = panels(len(summary["presets"]), len(columns))
    for row, (preset, results) in zip(grid, summary["presets"].items(), strict=True):
        for axes, (key, (title, y)) in zip(row, columns.items(), strict=True):
            for index, (kind, entry) in enumerate(results["kinds"].items()):
                if entry["curves"][key]["step"]:
                    per_step = entry["flops"] / results["steps"] if x == _FLOPS else 1
                    name = _name(summary, kind, entry, is_gap=any("loss" in each for each in columns))
                    _band(axes, entry["curves"][key], style(index) | {"label": name}, per_step)
            if "gain" in key and axes.lines:
                scale_for_gains(axes)
            label(axes, f"{preset}: {title}", x, y)
    return _with_legends(summary, figure)


def _band(axes: Axes, curve: dict[str, list[float]], look: dict[str, Any], per_step: float = 1) -> None:
    x = per_step * np.array(curve["step"])
    axes.plot(x, curve["mean"], markevery=max(1, len(x) // 12), **look)
    axes.fill_between(x, curve["min"], curve["max"], color=look["color"], alpha=0.15, linewidth=0)


def budgets_of(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [*results["smaller_budgets"], results]


def _spreads(axes: Axes, points: dict[float, Spread | None], look: dict[str, Any]) -> None:
    found = {x: spread for x, spread in points.items() if spread}
    curve = {
        "step": list(found),
        "mean": [spread["mean"] for spread in found.values()],
        "min": [min(spread["by_seed"].values()) for spread in found.values()],
        "max": [max(spread["by_seed"].values()) for spread in found.values()],
    }
    _band(axes, curve, look)


def _log_axis(axes: Axes, points: list[float], form: str) -> None:
    axes.set_xlim(min(points) / 1.15, max(points) * 1.15)
    axes.set_xscale("log")
    axes.set_xticks([], minor=True)
    axes.set_xticks(points, [f"{x:{form}}" for x in points])


def _cost(summary: Summary) -> Figure:
    figure, grid = panels(len(summary["presets"]), 1, height=3.8)
    for (axes,), (preset, results) in zip(grid, summary["presets"].items(), strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        for index, (kind, entry) in enumerate(results["kinds"].items()):
            if (gap := entry["gap_at_equal_tokens"]) and (time := entry["seconds_per_step"]):
                is_plain = entry["is_plain_pytorch"]
                marker = {"linestyle": "none", "markersize": 8, "fillstyle": "none" if is_plain else "full"}
                name = _name(summary, kind, entry, is_gap=True) + " (plain PyTorch)" * is_plain
                look = style(index) | marker | {"label": name}
                axes.errorbar(1000 * time["mean"], gap["mean"], _margin(gap), capsize=4, **look)
        label(axes, f"{preset}: {results['tokens']:,} tokens", "Milliseconds for a step", _gap_label(summary))
    return with_one_legend(figure)


def _ladder(summary: Summary) -> Figure:
    columns = {
        "eval_loss": ("held-out loss", "Nats"),
        "gap_at_equal_tokens": ("gap at equal tokens", _gap_label(summary)),
        "gap_at_equal_time": ("gap at equal time", _gap_label(summary)),
    }
    figure, grid = panels(len(summary["presets"]), len(columns))
    for row, (preset, results) in zip(grid, summary["presets"].items(), strict=True):
        row[2].sharey(row[1])
        for axes, (key, (title, y)) in zip(row, columns.items(), strict=True):
            for index, (kind, entry) in enumerate(results["kinds"].items()):
                points = {budget["tokens"]: budget["kinds"][kind][key] for budget in budgets_of(results)}
                name = _name(summary, kind, entry, is_gap=True) + held_out_mark(summary, entry)
                # One legend for all panels must name a line once.
                is_marked = entry["is_plain_pytorch"] and (key == "gap_at_equal_time" or not only_baseline(summary))
                _spreads(axes, points, style(index) | {"label": name + " (plain PyTorch)" * is_marked})
            _log_axis(axes, [budget["tokens"] for budget in budgets_of(results)], ",")
            label(axes, f"{preset}: {title}", "Training tokens (log scale)", y)
    return _with_legends(summary, figure)


def _rates(summary: Summary) -> Figure:
    presets = summary["presets"]
    figure, grid = panels(len(presets), len(budgets_of(next(iter(presets.values())))))
    for row, (preset, results) in zip(grid, presets.items(), strict=True):
        for axes, budget in zip(row, budgets_of(results), strict=True):
            rates: set[float] = set()  # Each kind's grid widens by itself.
            for index, (kind, entry) in enumerate(budget["kinds"].items()):
                points = {trial["learning_rate"]: trial["eval_loss"] for trial in entry["by_learning_rate"]}
                _spreads(axes, points, style(index) | {"label": kind + held_out_mark(summary, entry)})
                rates.update(points)
            _log_axis(axes, sorted(rates), "g")
            label(axes, f"{preset}: {budget['tokens']:,} tokens", "Learning rate (log scale)", "Held-out loss (nats)")
    return with_one_legend(figure)


def _sizes(summary: Summary) -> Figure:
    figure, grid = panels(1, 2)
    by_kind = {kind: [each["kinds"][kind] for each in summary["presets"].values()] for kind in summary["kinds"]}
    flops = [entry["flops"] for entries in by_kind.values() for entry in entries]
    limits = min(flops) / 1.5, max(flops) * 1.7
    ticks = _size_ticks(summary, least_ratio=(limits[1] / limits[0]) ** _TICK_SHARE)
    columns = {"gap_at_equal_tokens": _gap_label(summary), "loss_ratio": _ratio_label(summary)}
    for axes, (key, y) in zip(grid.flat, columns.items(), strict=True):
        for index, (kind, entries) in enumerate(by_kind.items()):
            look = style(index) | {"label": _name(summary, kind, entries[0], is_gap=True)}
            for held_out in summary["held_out_sets"]:
                drawn = [each for each in entries if each[key] and each["held_out_set"] == held_out]
                if points := sorted((each["flops"], each[key]["mean"], _margin(each[key])) for each in drawn):
                    x, means, margins = zip(*points, strict=True)
                    axes.errorbar(x, means, margins, capsize=4, **look)
                    look.pop("label", None)
        axes.set_xscale("log")
        axes.set_xlim(*limits)
        axes.set_xticks([], minor=True)
        axes.set_xticks(list(ticks), list(ticks.values()))
        label(axes, "Final held-out loss", "Training FLOPs (log scale)", y)
    return _with_legends(summary, figure)


def _size_ticks(summary: Summary, least_ratio: float) -> dict[float, str]:
    """Marks the baselines' FLOPs, and then those of the other arms, as far as their labels do not overlap."""
    arms = [
        (kind != entry["baseline"], entry["flops"], preset + held_out_mark(summary, entry))
        for preset, results in summary["presets"].items()
        for kind, entry in results["kinds"].items()
    ]
    ticks: dict[float, str] = {}
    for _, flops, name in sorted(arms):
        if all(max(flops / other, other / flops) >= least_ratio for other in ticks):
            ticks[flops] = f"{flops:.1e}\n{name}"
    return ticks
