"""What the figures of a study share: each arm's look and name, bands over seeds, and logarithmic axes."""

import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..stability.entries import Summary
from ..stability.gaps import Spread
from .drawing import style, with_one_legend

Look = dict[str, Any]

BANDS = "Lines are means over seeds, and bands run from the lowest seed to the highest."
# The first seven are Okabe and Ito's, which colour-blind readers can tell apart.
_KIND_COLOURS = {
    **{"residual": "#000000", "hc": "#D55E00", "mhc": "#0072B2", "identity": "#009E73", "single_pass": "#CC79A7"},
    **{"gated": "#E69F00", "depth_attention": "#56B4E9", "embedding_skip": "#7B3294", "lite": "#999933"},
    "kronecker": "#8C510A",
}
_OTHER_COLOURS = ("#E7298A", "#17BECF", "#66A61E", "#7F7F7F", "#882255", "#B8A000", "#332288")


def looks_of(arms: Iterable[str]) -> dict[str, Look]:
    """Returns each arm's colour, dash and marker. A built-in kind has the same ones in every study.

    Any other arm's look is derived from its name, so it stays the same too, unless an earlier arm has taken that look.
    """
    arms = list(arms)
    count = max(len(_OTHER_COLOURS), sum(arm not in _KIND_COLOURS for arm in arms))
    looks, taken = {}, set()
    for arm in arms:
        if arm in _KIND_COLOURS:
            looks[arm] = style(list(_KIND_COLOURS).index(arm)) | {"color": _KIND_COLOURS[arm]}
        else:
            choices = (each % count for each in itertools.count(zlib.crc32(arm.encode())))
            taken.add(index := next(each for each in choices if each not in taken))
            looks[arm] = style(index + 1) | {"color": _OTHER_COLOURS[index % len(_OTHER_COLOURS)]}
    return looks


def only_baseline(summary: Summary) -> str | None:
    """Returns the arm that all are compared with, if there is one."""
    baselines = {entry["baseline"] for results in summary["presets"].values() for entry in results["kinds"].values()}
    return baselines.pop() if len(baselines) == 1 else None


def held_out_mark(summary: Summary, entry: dict[str, Any]) -> str:
    return f" ({entry['held_out_set']})" * (len(summary["held_out_sets"]) > 1)


def name_of_gap(summary: Summary, kind: str, entry: dict[str, Any]) -> str:
    """Names a line by what it is measured against, where that is not the same for all."""
    is_plain = only_baseline(summary) or entry["baseline"] in (kind, None)
    return kind if is_plain else f"{kind}\nagainst {entry['baseline']}"


def with_legends(summary: Summary, figure: Figure) -> Figure:
    """Moves the legend outside if many names, or names of two lines, would cover a panel."""
    return figure if only_baseline(summary) and len(summary["kinds"]) <= 3 else with_one_legend(figure)


def band(axes: Axes, curve: dict[str, list[float]], look: Look, per_step: float = 1) -> None:
    x = per_step * np.array(curve["step"])
    axes.plot(x, curve["mean"], markevery=max(1, len(x) // 12), **look)
    axes.fill_between(x, curve["min"], curve["max"], color=look["color"], alpha=0.15, linewidth=0)
    if len(x) == 1:  # A band at a single point would be invisible.
        axes.vlines(x, curve["min"], curve["max"], color=look["color"], alpha=0.5)


def band_of_spreads(axes: Axes, points: dict[float, Spread | None], look: Look) -> None:
    found = {x: spread for x, spread in points.items() if spread}
    curve = {
        "step": list(found),
        "mean": [spread["mean"] for spread in found.values()],
        "min": [min(spread["by_seed"].values()) for spread in found.values()],
        "max": [max(spread["by_seed"].values()) for spread in found.values()],
    }
    band(axes, curve, look)


def log_axis(axes: Axes, points: list[float], form: str) -> None:
    """Makes the x axis logarithmic, with a tick at each point."""
    axes.set_xlim(min(points) / 1.25, max(points) * 1.25)
    axes.set_xscale("log")
    axes.set_xticks([], minor=True)
    axes.set_xticks(points, [f"{x:{form}}" for x in points], rotation=45 if len(points) > 4 else 0)
