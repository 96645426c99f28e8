"""The figures of a study, in the order of its report. Each preset has its own rows of panels."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure

from mhc_configuration.presets import PRESETS

from ..stability.entries import Summary, budgets_of, has_several_budgets, has_step_times
from ..stability.gaps import Spread
from .drawing import LARGE_GAIN, heat_maps, label, log_scale_if_wide, panels, scale_for_gains, with_one_legend
from .inspection_figures import GAINS_CAPTION, HEAT_MAPS_CAPTION
from .page import Section
from .scaling_figure import SCALING_CAPTION, scaling_figure
from .stability_figure import STABILITY_CAPTION, stability_figure
from .study_drawing import (
    BANDS,
    band,
    band_of_spreads,
    held_out_mark,
    log_axis,
    looks_of,
    name_of_gap,
    only_baseline,
    with_legends,
)

FIGURES = ["loss", "cost", "ladder", "scaling", "rates", "training", "flops", "sizes", "gains_by_step", "gains"]
FIGURES += ["small_gains", *(f"heat_maps_{preset}" for preset in PRESETS)]
_FLOPS = "Training FLOPs"
_TICK_WIDTH = 0.2  # One tick label needs this fraction of the model-size axis.
_WAYS = ("forward", "backward")


class _Curve(NamedTuple):
    """One panel, with a line for each arm."""

    key: str  # The key in an arm's `curves`.
    title: str
    y: str
    is_gap: bool = False


def comparison_sections(summary: Summary) -> list[Section]:
    entries = [entry for results in summary["presets"].values() for entry in results["kinds"].values()]
    has_gaps = any(entry["baseline"] for entry in entries)
    gap, ratio = _gap_label(summary), _ratio_label(summary)
    losses = [_Curve("loss", "training loss", "Nats"), _Curve("eval_loss", "held-out loss", "Nats")]
    at_best = f"Each arm is at its best learning rate. {BANDS}"
    sections = [Section("loss", "Loss", at_best, _curves(summary, [losses], "Step"))]

    if any(entry["gap_at_equal_tokens"] and entry["seconds_per_step"] for entry in entries):
        caption = "Lower and further left is better. Bars are 95% intervals. Hollow markers are in plain PyTorch."
        sections.append(Section("cost", "The gap against the time of a step", caption, _cost(summary)))
    if has_several_budgets(summary):
        caption = f"Each point is a finished run. {at_best}"
        sections.append(Section("ladder", "The gap across token budgets", caption, _ladder(summary)))
    if summary["scaling"]:
        sections.append(Section("scaling", "Loss against compute", SCALING_CAPTION, scaling_figure(summary)))
    if len({(run["preset"], run["learning_rate"]) for run in summary["runs"]}) > len(summary["presets"]):
        sections.append(Section("rates", "Stability by learning rate", STABILITY_CAPTION, stability_figure(summary)))

    training = [
        _Curve("loss_gap", "training loss gap", gap, is_gap=True),
        _Curve("peak_grad_norm", "largest gradient norm since the last point", "Norm before clipping"),
    ]
    sections.append(Section("training", "Loss gap and gradient norm", at_best, _curves(summary, [training], "Step")))
    if has_gaps:
        held_out = [
            _Curve("eval_loss_gap", "held-out loss gap", gap, is_gap=True),
            _Curve("eval_loss_ratio", "held-out loss ratio", ratio, is_gap=True),
        ]
        sections.append(Section("flops", "The gap along a run", BANDS, _curves(summary, [held_out], _FLOPS)))
        caption = "Each final gap, with its 95% interval. A line joins an arm's presets, if they have one held-out set."
        sections.append(Section("sizes", "The gap across sizes", caption, _sizes(summary)))
    return [*sections, *_gain_sections(summary), *_heat_map_sections(summary)]


def _gain_sections(summary: Summary) -> list[Section]:
    peaks = [_Curve(f"gain_{way}", f"peak composite gain, {way}", "Amax gain") for way in _WAYS]
    by_depth = [
        [_Curve(f"{reach}_gain_{way}", f"{title}, {way}", "Amax gain") for way in _WAYS]
        for reach, title in {"single": "one sublayer", "composite": "composite"}.items()
    ]
    sections = [
        Section("gains_by_step", "Gains in training", BANDS, _curves(summary, [peaks], "Step")),
        Section("gains", "Gains by depth", f"{GAINS_CAPTION} {BANDS}", _curves(summary, by_depth, "Sublayer")),
    ]
    largest: dict[str, float] = {}
    for results in summary["presets"].values():
        for arm, entry in results["kinds"].items():
            if gains := [gain for way in _WAYS for gain in entry["curves"][f"composite_gain_{way}"]["max"]]:
                largest[arm] = max(largest.get(arm, 0), *gains)
    small = [arm for arm, gain in largest.items() if gain <= LARGE_GAIN]
    if len(small) < len(largest) and set(small) - {"residual"}:
        caption = f"The same for the arms whose gain stays below {LARGE_GAIN}, which the logarithmic axis flattens."
        figure = _curves(summary, by_depth, "Sublayer", small)
        sections.append(Section("small_gains", "Gains by depth, of the stable arms", caption, figure))
    return sections


def _heat_map_sections(summary: Summary) -> list[Section]:
    sections = []
    caption = f"{HEAT_MAPS_CAPTION} Each kind is shown at the end of its first seed that finished."
    for preset, results in summary["presets"].items():
        reports = {kind: entry["stability"] for kind, entry in results["kinds"].items() if entry["stability"]}
        if rows := {kind: report["heat_maps"] for kind, report in reports.items() if report.get("streams", 1) > 1}:
            sections.append(Section(f"heat_maps_{preset}", f"Mixing matrices, {preset}", caption, heat_maps(rows)))
    return sections


def _gap_label(summary: Summary) -> str:
    return f"Loss - {only_baseline(summary) or 'its baseline'}'s (nats)"


def _ratio_label(summary: Summary) -> str:
    return f"Loss / {only_baseline(summary) or 'its baseline'}'s"


def _margin(spread: Spread) -> float:
    return float(spread["interval_95"][1] - spread["mean"]) if spread["interval_95"] else 0.0


def _curves(summary: Summary, layout: list[list[_Curve]], x: str, arms: list[str] | None = None) -> Figure:
    """Draws the rows of `layout` for each preset, with all arms or only those given."""
    rows = [(preset, results, row) for preset, results in summary["presets"].items() for row in layout]
    figure, grid = panels(len(rows), len(layout[0]))
    looks = looks_of(summary["kinds"])
    for row_of_axes, (preset, results, row) in zip(grid, rows, strict=True):
        has_gap = any(each.is_gap for each in row)  # One legend may serve all panels, and must name a line once.
        for axes, curve in zip(row_of_axes, row, strict=True):
            for arm in arms or summary["kinds"]:
                if (entry := results["kinds"][arm])["curves"][curve.key]["step"]:
                    mark = held_out_mark(summary, entry) * any(each.key == "eval_loss" for each in row)
                    name = name_of_gap(summary, arm, entry) if has_gap else arm + mark
                    per_step = entry["flops"] / results["steps"] if x == _FLOPS else 1
                    band(axes, entry["curves"][curve.key], looks[arm] | {"label": name}, per_step)
            if "gain" in curve.key:
                scale_for_gains(axes)
            elif not curve.is_gap:
                log_scale_if_wide(axes)
            label(axes, f"{preset}: {curve.title}", x, curve.y)
    return with_legends(summary, figure)


def _cost(summary: Summary) -> Figure:
    figure, grid = panels(len(summary["presets"]), 1, height=3.8)
    looks = looks_of(summary["kinds"])
    for (axes,), (preset, results) in zip(grid, summary["presets"].items(), strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        for kind, entry in results["kinds"].items():
            if (gap := entry["gap_at_equal_tokens"]) and (time := entry["seconds_per_step"]):
                is_plain = entry["is_plain_pytorch"]
                marker = {"linestyle": "none", "markersize": 8, "fillstyle": "none" if is_plain else "full"}
                name = name_of_gap(summary, kind, entry) + " (plain PyTorch)" * is_plain
                look = looks[kind] | marker | {"label": name}
                axes.errorbar(1000 * time["mean"], gap["mean"], _margin(gap), capsize=4, **look)
        label(axes, f"{preset}: {results['tokens']:,} tokens", "Milliseconds for a step", _gap_label(summary))
    return with_one_legend(figure)


def _ladder(summary: Summary) -> Figure:
    columns = {
        "eval_loss": ("held-out loss", "Nats"),
        "gap_at_equal_tokens": ("gap at equal tokens", _gap_label(summary)),
    }
    if is_timed := has_step_times(summary):
        columns["gap_at_equal_time"] = "gap at equal time", _gap_label(summary)
    figure, grid = panels(len(summary["presets"]), len(columns), width=12)
    looks = looks_of(summary["kinds"])
    for row, (preset, results) in zip(grid, summary["presets"].items(), strict=True):
        if is_timed:
            row[2].sharey(row[1])
        for axes, (key, (title, y)) in zip(row, columns.items(), strict=True):
            for kind, entry in results["kinds"].items():
                points: dict[float, Any] = {each["tokens"]: each["kinds"][kind][key] for each in budgets_of(results)}
                name = name_of_gap(summary, kind, entry) + held_out_mark(summary, entry)
                name += " (plain PyTorch)" * (is_timed and entry["is_plain_pytorch"])
                band_of_spreads(axes, points, looks[kind] | {"label": name})
            log_axis(axes, [budget["tokens"] for budget in budgets_of(results)], ",")
            label(axes, f"{preset}: {title}", "Training tokens (log scale)", y)
    return with_legends(summary, figure)


def _sizes(summary: Summary) -> Figure:
    figure, grid = panels(1, 2)
    looks = looks_of(summary["kinds"])
    by_kind = {kind: [each["kinds"][kind] for each in summary["presets"].values()] for kind in summary["kinds"]}
    flops = [entry["flops"] for entries in by_kind.values() for entry in entries]
    limits = min(flops) / 1.5, max(flops) * 1.7
    ticks = _size_ticks(summary, least_ratio=(limits[1] / limits[0]) ** _TICK_WIDTH)
    columns = {"gap_at_equal_tokens": _gap_label(summary), "loss_ratio": _ratio_label(summary)}
    for axes, (key, y) in zip(grid.flat, columns.items(), strict=True):
        for kind, entries in by_kind.items():
            look = looks[kind] | {"label": name_of_gap(summary, kind, entries[0])}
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
    return with_legends(summary, figure)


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
