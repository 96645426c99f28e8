"""The report on one model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.devices import choose_device
from modeling_mhc.io.formats import STABILITY
from modeling_mhc.io.loading import short_name
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.special_tokens import encode_prompt, opening_tokens

from ..stability.findings import readable
from ..stability.measuring import Stability, inspect_model
from ..stability.movement import MAPS
from .drawing import heat_maps, label, panels, scale_for_gains, style
from .page import Section, Table, report_folder, write_page

GAINS_CAPTION = (
    "A matrix's gain is its largest |row sum| forward and its largest |column sum| backward, for each token, then "
    "averaged. The composite map runs from the first sublayer to this one forward, and from this one to the last "
    "backward. A plain residual connection has 1."
)
HEAT_MAPS_CAPTION = (
    "H_res and its products, averaged over tokens. Row j, column i is old stream i's share of new stream j. "
    "The axes give the sums, which are 1 in a doubly stochastic matrix."
)
_MOVEMENT = {
    "moved": ("Distance from the start", "Largest |mean - start|"),
    "variation": ("Variation by token", "Largest standard deviation"),
}
_MAPS_CAPTION = (
    "Over the entries of each map. H_pre is taken as shares of its sum, since the sublayer's norm undoes its size. "
    "A map that is 0 in both panels has learned nothing."
)
_SEQUENCE_LENGTH = 512
_CHARACTERS_PER_TOKEN = 50  # More than any text needs, so that a long document is not tokenised whole.


def measure(
    source: ModelSource,
    documents: Iterable[str],
    max_tokens: int,
    parses_special_tokens: bool = False,
    context: int | None = None,
) -> Stability:
    """Models that are set side by side take the shortest `context` among them. The default is the model's own."""
    device = choose_device()
    model, tokenizer = source.load(device, "float32" if device.type == "cpu" else "auto", needs_head=False)
    tokenizer.split_special_tokens = not parses_special_tokens
    context = context or getattr(model.config.get_text_config(), "max_position_embeddings", _SEQUENCE_LENGTH)
    return inspect_model(model, _sequences(documents, tokenizer, min(context, _SEQUENCE_LENGTH), max_tokens))


def _sequences(
    documents: Iterable[str], tokenizer: PreTrainedTokenizerBase, length: int, budget: int
) -> Iterator[Tensor]:
    opening = opening_tokens(tokenizer)
    for document in filter(str.strip, documents):
        if ids := encode_prompt(tokenizer, document[: budget * _CHARACTERS_PER_TOKEN], opening)[:budget]:
            yield from torch.tensor(ids).split(length)
        if not (budget := budget - len(ids)):
            return


def write_inspection(
    model: str,
    documents: Iterable[str],
    data_name: str,
    max_tokens: int,
    folder: Path,
    parses_special_tokens: bool = False,
) -> str:
    """Returns the findings."""
    figures = ["gains", "heat_maps", "streams", "maps", "depth", "experts"]
    output = report_folder(folder, "inspect", "stability.json", figures)
    source = ModelSource.find(model, adapter=None)
    report = measure(source, documents, max_tokens, parses_special_tokens)
    model = short_name(model)
    about = STABILITY.stamped({"model": model, "model_stamp": source.fingerprint(), "data": data_name})
    lines = [*report["findings"], f"Measured on the first {report['tokens']:,} tokens of {data_name}."]
    with output.locked():
        output.write_json("stability.json", about | report)
        write_page(output, f"Stability of {model}", lines, _table(report), _sections(report))
    return "\n".join([*report["findings"], f"Report: {folder / 'report.html'}"])


def _table(report: Stability) -> Table:
    names = {
        "composite_gain_forward": "Composite gain, forward",
        "composite_gain_backward": "Composite gain, backward",
        "single_gain_forward": "Single gain, forward",
        "single_gain_backward": "Single gain, backward",
        "sinkhorn_error": "Distance of a row or column sum from 1",
        "stream_spread": "Spread of the streams",
        "hidden_rms": "Size of the hidden state (rms)",
    }
    names |= {f"{name}_{key}": f"H_{name}: {title.lower()}" for key, (title, _) in _MOVEMENT.items() for name in MAPS}
    known = {name: report[key] for key, name in names.items() if report.get(key)}
    rows = [[name, readable(max(values)), str(np.argmax(values))] for name, values in known.items()]
    return [["Mean over tokens", "Peak", "At sublayer"], *rows]


def _sections(report: Stability) -> list[Section]:
    by_depth = "Means over the tokens, before each sublayer."
    sections = (
        _map_sections(report) if "heat_maps" in report else [Section("depth", "By depth", by_depth, _depth(report))]
    )
    if report["expert_load"]:
        caption = "The tokens that each routed expert took, over the mean of its layer."
        sections.append(Section("experts", "Expert load", caption, _experts(report)))
    return sections


def _depth(report: Stability) -> Figure:
    figure, grid = panels(1, 1 + len(report["weights"]))
    grid[0, 0].plot(report["hidden_rms"], **style(2))
    label(grid[0, 0], "Size of the hidden state", "Sublayer", "rms")
    for axes, (title, rows) in zip(grid[0, 1:], report["weights"].items(), strict=True):
        padded = np.array([row + [np.nan] * (max(map(len, rows)) - len(row)) for row in rows])
        figure.colorbar(axes.imshow(padded.T, cmap="cividis", aspect="auto"), label="Weight")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        label(axes, title.replace("$", r"\$"), "Sublayer", "")
    return figure


def _map_sections(report: Stability) -> list[Section]:
    streams = (
        "The spread is the streams' distance from their mean, over their size: 0 when they are one. A stream's share "
        "is its part of the sum of |H_pre| or of |H_post|. Sinkhorn's remaining error is the largest distance of a "
        "row or column sum from 1; only some kinds aim at 0."
    )
    return [
        Section("gains", "Gains by depth", GAINS_CAPTION, _gains(report)),
        Section("heat_maps", "Mixing matrices", HEAT_MAPS_CAPTION, heat_maps({"": report["heat_maps"]})),
        Section("streams", "Streams", streams, _streams(report)),
        Section("maps", "What the maps have learned", _MAPS_CAPTION, _maps(report)),
    ]


def _gains(report: Stability) -> Figure:
    figure, grid = panels(1, 2)
    for axes, reach, title in zip(grid.flat, ("single", "composite"), ("Single sublayer", "Composite"), strict=True):
        for index, direction in ((2, "forward"), (1, "backward")):
            axes.plot(report[f"{reach}_gain_{direction}"], label=direction, **style(index))
        scale_for_gains(axes)
        label(axes, title, "Sublayer", "Amax gain")
    return figure


def _streams(report: Stability) -> Figure:
    figure, grid = panels(2, 2)
    error = "Sinkhorn's remaining error" if report["uses_sinkhorn"] else "Distance from doubly stochastic"
    lines = {
        ("How alike the streams are", "Spread, or cosine"): {"stream_spread": "spread", "stream_cosine": "cosine"},
        (error, "Largest |sum - 1|"): {
            "sinkhorn_error": "mean token",
            "worst_sinkhorn_error": "worst token",
        },
    }
    for axes, ((title, y), names) in zip(grid[0], lines.items(), strict=True):
        for index, (key, name) in zip((2, 1), names.items(), strict=True):
            axes.plot(report[key], label=name, **style(index))
        label(axes, title, "Sublayer", y)
    for axes, (key, title) in zip(grid[1], {"read_share": "Reading", "write_share": "Writing"}.items(), strict=True):
        image = axes.imshow(np.array(report[key]).T, cmap="cividis", vmin=0, aspect="auto")
        figure.colorbar(image, label="Share")
        axes.set_yticks(range(report["streams"]))
        label(axes, title, "Sublayer", "Stream")
    return figure


def _maps(report: Stability) -> Figure:
    figure, grid = panels(1, 2)
    for axes, (key, (title, y)) in zip(grid.flat, _MOVEMENT.items(), strict=True):
        for index, name in enumerate(MAPS):
            if values := report[f"{name}_{key}"]:
                axes.plot(values, label=f"H_{name}", **style(index))
        axes.set_ylim(0, max(0.01, axes.get_ylim()[1]))  # Rounding errors would fill the panel.
        label(axes, title if axes.lines else f"{title}: not known", "Sublayer", y)
    return figure


def _experts(report: Stability) -> Figure:
    figure, grid = panels(1, 1)
    loads, axes = np.array(list(report["expert_load"].values())), grid[0, 0]
    figure.colorbar(axes.imshow(loads.T, cmap="cividis", vmin=0, aspect="auto"), label="Load / mean load")
    label(axes, "", "MoE layer, counted from the first", "Expert")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
