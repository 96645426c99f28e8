"""What the figures share. Lines differ in dash and marker as well as colour, so that they survive print."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogFormatter, MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = (":", "--", "-", "-.")
_MARKERS = "xsoD^vP*<>p"
LARGE_GAIN = 10


def style(index: int) -> dict[str, Any]:
    lines = {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}
    return lines | {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4, "linewidth": 1.5}


def panels(rows: int, columns: int, height: float = 3.1, width: float = 10) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, rows * height + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw={"hspace": 0.08})


def as_text(name: str) -> str:
    """Escapes a user's text for a figure, since Matplotlib reads $ as the start of a formula."""
    return name.replace("$", r"\$")


def label(axes: Axes, title: str, x: str, y: str) -> None:
    """Adds the titles, the grid and the legend. Call it after drawing."""
    axes.set(xlabel=x, ylabel=y)
    axes.set_title("\n".join(textwrap.fill(line, 48) for line in title.splitlines()), fontsize=10)
    if axes.get_xscale() == "linear" and x.lower().startswith(("step", "sublayer")):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True))
    if not axes.images:
        axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8, handlelength=3.5)


def with_one_legend(figure: Figure) -> Figure:
    """Moves the legend beside the panels, where it hides no point."""
    handles = {}
    for axes in figure.axes:
        if legend := axes.get_legend():
            legend.remove()
        handles.update({name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)})
    figure.legend(list(handles.values()), list(handles), loc="outside right center", fontsize=9, handlelength=3)
    return figure


def scale_for_gains(axes: Axes) -> None:
    """A gain of 1.000001 is shown as the flat line that it is, and one of 3000 on a log axis."""
    low, high = axes.dataLim.intervaly
    if high > LARGE_GAIN:
        _log_scale(axes)
    elif np.isfinite(low):
        axes.set_ylim(min(low - 0.05, 0.9), max(high * 1.05, 1.1))


def log_scale_if_wide(axes: Axes) -> None:
    """Keeps one spike, or one run that diverged, from flattening all the other lines."""
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 10 * low:
        _log_scale(axes)


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    if axes.dataLim.y1 < 1e4:  # Larger values read better as the default powers of ten.
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(1.5, 0.4)))


def heat_maps(rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """Draws the paper's Figure 8. With several models each has one row of panels, and a single model has two."""
    count = len(next(iter(rows.values())))
    figure, grid = panels(2, count // 2) if len(rows) == 1 else panels(len(rows), count, height=2.05)
    size = 9 if len(rows) == 1 else 6.5
    cells = [(name, entry) for name, entries in rows.items() for entry in entries]
    for axes, (name, entry) in zip(grid.flat, cells, strict=True):
        matrix, (first, last) = np.array(entry["matrix"]), entry["sublayers"]
        limit = max(1.0, np.abs(matrix).max())
        axes.imshow(matrix, cmap="RdBu", vmin=-limit, vmax=limit)
        text = {"fontsize": size * min(1, 4 / len(matrix))}
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 * limit else "black"
            axes.text(column, row, _short(value), ha="center", va="center", color=colour, **text)
        axes.set_xticks(range(len(matrix)), map(_short, entry["column_sums"]), **text)
        axes.set_yticks(range(len(matrix)), map(_short, entry["row_sums"]), **text)
        span = f"sublayer {first}" if first == last else f"product of {first} to {last}"
        axes.set_title(f"{name}\n{span}".strip(), fontsize=size + 1)
        axes.set_xlabel("column sums", fontsize=size)
        axes.set_ylabel("row sums", fontsize=size)
    return figure


def _short(value: float) -> str:
    """Formats a number in about four characters, which is all that fits in a cell."""
    if abs(value) >= 1e4:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:.2f}" if abs(value) < 10 else f"{value:.0f}"
