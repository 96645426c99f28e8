"""The figures of the report on one model. Each panel is there only if the model's design has what it shows."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..stability.findings import maps_to_show
from ..stability.measuring import Stability
from .drawing import as_text, heat_maps, label, panels, scale_for_gains, style
from .page import Section

Panel = Callable[[Axes], None]

FIGURES = ("gains", "heat_maps", "streams", "maps", "depth", "experts")
GAINS_CAPTION = (
    "A matrix's gain is its largest |row sum| forward and its largest |column sum| backward, for each token, then "
    "averaged. The composite map runs from the first sublayer to this one forward, and from this one to the last "
    "backward. A plain residual connection has 1."
)
HEAT_MAPS_CAPTION = (
    "H_res and its products, averaged over tokens. Row j, column i is old stream i's share of new stream j. "
    "The axes give the sums, which are 1 in a doubly stochastic matrix."
)
MOVEMENT = {
    "moved": ("Distance from the start", "Largest |mean - start|"),
    "variation": ("Variation by token", "Largest standard deviation"),
}
_MAPS_CAPTION = (
    "Over the entries of each map. H_pre is taken as shares of its sum, since the sublayer's norm undoes its size. "
    "A map that stays at 0 has learned nothing."
)
_LIKENESS_CAPTION = "The spread is the streams' distance from their mean, over their size: 0 when they are one."
_SHARES_CAPTION = "A stream's share is its part of the sum of |H_pre| or of |H_post|."
_ERROR_CAPTION = "The error is the largest distance of a row or column sum of H_res from 1. Only some kinds aim at 0."
_EXPERTS_CAPTION = "The tokens that each routed expert took, over the mean of its layer."


def inspection_sections(report: Stability) -> list[Section]:
    sections = []
    if report["mixes_streams"]:
        sections.append(Section("gains", "Gains by depth", GAINS_CAPTION, _gains(report)))
        sections.append(
            Section("heat_maps", "Mixing matrices", HEAT_MAPS_CAPTION, heat_maps({"": report["heat_maps"]}))
        )
    if report.get("streams", 1) > 1:
        caption = " ".join([_LIKENESS_CAPTION, _SHARES_CAPTION, *[_ERROR_CAPTION] * report["mixes_streams"]])
        sections.append(Section("streams", "Streams", caption, _streams(report)))
        sections.append(Section("maps", "What the maps have learned", _MAPS_CAPTION, _maps(report)))
    else:
        caption = "Means over the tokens, before each sublayer." + f" {_LIKENESS_CAPTION}" * _has_likeness(report)
        sections.append(Section("depth", "By depth", caption, _depth(report)))
    if report["expert_load"]:
        sections.append(Section("experts", "Expert load", _EXPERTS_CAPTION, _experts(report)))
    return sections


def _figure_of(drawings: Sequence[Panel]) -> Figure:
    """Lays the panels out two in a row, or in one row if their number is odd."""
    columns = len(drawings) if len(drawings) % 2 else 2
    figure, grid = panels(len(drawings) // columns, columns)
    for axes, draw in zip(grid.flat, drawings, strict=True):
        draw(axes)
    return figure


def _lines(report: Stability, title: str, y: str, names: dict[str, str], axes: Axes) -> None:
    for index, (key, name) in zip((2, 1, 3), names.items(), strict=False):
        sublayers = report["first_sublayer"] + np.arange(len(report[key]))
        axes.plot(sublayers, report[key], label=name, **style(index))
    label(axes, title, "Sublayer", y)


def _by_sublayer(
    report: Stability, title: str, y: str, unit: str, rows: list[list[float]], axes: Axes, lowest: float | None = None
) -> None:
    """Draws a column for each sublayer. The columns may differ in height, as the sources of attention residuals do."""
    height, first = max(map(len, rows)), report["first_sublayer"]
    padded = np.array([row + [np.nan] * (height - len(row)) for row in rows])
    extent = first - 0.5, first + len(rows) - 0.5, height - 0.5, -0.5
    image = axes.imshow(padded.T, cmap="cividis", vmin=lowest, aspect="auto", extent=extent)
    axes.figure.colorbar(image, label=unit)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    label(axes, as_text(title), "Sublayer", y)


def _size(report: Stability) -> Panel:
    return partial(_lines, report, "Size of the hidden state", "rms", {"hidden_rms": ""})


def _has_likeness(report: Stability) -> bool:
    return "stream_cosine" in report and report.get("streams") != 1


def _likeness(report: Stability) -> Panel:
    names = {"stream_spread": "spread", "stream_cosine": "cosine"}
    return partial(_lines, report, "How alike the streams are", "Spread, or cosine", names)


def _depth(report: Stability) -> Figure:
    weights = [
        partial(_by_sublayer, report, title, "", "Weight", rows) for title, rows in report.get("weights", {}).items()
    ]
    return _figure_of([_size(report), *[_likeness(report)] * _has_likeness(report), *weights])


def _gains(report: Stability) -> Figure:
    figure, grid = panels(1, 2)
    for axes, reach, title in zip(grid.flat, ("single", "composite"), ("Single sublayer", "Composite"), strict=True):
        _lines(report, title, "Amax gain", {f"{reach}_gain_{way}": way for way in ("forward", "backward")}, axes)
        scale_for_gains(axes)
    return figure


def _streams(report: Stability) -> Figure:
    title = "Sinkhorn's remaining error" if report["uses_sinkhorn"] else "Distance from doubly stochastic"
    names = {"sinkhorn_error": "mean token", "worst_sinkhorn_error": "worst token"}
    error = partial(_lines, report, title, "Largest |sum - 1|", names)
    shares = [
        partial(_by_sublayer, report, title, "Stream", "Share", report[key], lowest=0)
        for key, title in {"read_share": "Reading", "write_share": "Writing"}.items()
    ]
    return _figure_of([_likeness(report), error if report["mixes_streams"] else _size(report), *shares])


def _maps(report: Stability) -> Figure:
    """Draws what the maps have learned. Transformers' own connections have no known initialisation to compare with."""
    known = {key: titles for key, titles in MOVEMENT.items() if report[f"pre_{key}"]}
    figure, grid = panels(1, len(known))
    for axes, (key, (title, y)) in zip(grid.flat, known.items(), strict=True):
        _lines(report, title, y, {f"{name}_{key}": f"H_{name}" for name in maps_to_show(report)}, axes)
        axes.set_ylim(0, max(0.01, axes.get_ylim()[1]))  # Rounding errors would fill the panel.
    return figure


def _experts(report: Stability) -> Figure:
    figure, grid = panels(1, 1)
    loads, axes = np.array(list(report["expert_load"].values())), grid[0, 0]
    figure.colorbar(axes.imshow(loads.T, cmap="cividis", vmin=0, aspect="auto"), label="Load / mean load")
    label(axes, "", "MoE layer, counted from the first", "Expert")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
