"""The report on one model."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from modeling_mhc.inference import load_for_inference
from modeling_mhc.io.devices import choose_placement, default_dtype
from modeling_mhc.io.formats import STABILITY
from modeling_mhc.io.loading import short_name
from modeling_mhc.io.sources import ModelSource

from ..stability.findings import maps_to_show, readable
from ..stability.measuring import Stability, inspect_model
from .inspection_figures import FIGURES, MOVEMENT, inspection_sections
from .page import Table, report_folder, write_page

# It takes a tokenizer, the maximum sequence length and the maximum number of tokens, and returns the sequences.
Sampler = Callable[[PreTrainedTokenizerBase, int, int], Iterable[list[int]]]

_SEQUENCE_LENGTH = 512


def measure(
    source: ModelSource,
    sample: Sampler,
    max_tokens: int,
    device: str | None = None,
    dtype: str | None = None,
    context: int | None = None,
) -> Stability:
    """Loads a model and measures it. `context` limits the sequence length, and defaults to the model's own."""
    placement = choose_placement(device)
    model, tokenizer = load_for_inference(source, placement, dtype or default_dtype(placement), needs_head=False)
    context = context or getattr(model.config.get_text_config(), "max_position_embeddings", _SEQUENCE_LENGTH)
    return inspect_model(model, map(torch.tensor, sample(tokenizer, min(context, _SEQUENCE_LENGTH), max_tokens)))


def write_inspection(
    model: str, sample: Sampler, data_name: str, max_tokens: int, folder: Path, device: str | None, dtype: str | None
) -> str:
    """Writes the report's files, and returns its findings as text."""
    output = report_folder(folder, "inspect", ["stability.json"], FIGURES)
    source = ModelSource.find(model, adapter=None)
    report = measure(source, sample, max_tokens, device, dtype)
    model = short_name(model)
    about = STABILITY.stamped({"model": model, "model_stamp": source.fingerprint(), "data": data_name})
    lines = [*report["findings"], f"Measured on the first {report['tokens']:,} tokens of {data_name}."]
    with output.locked():
        output.write_json("stability.json", about | report)
        write_page(output, f"Stability of {model}", lines, _table(report), inspection_sections(report))
    return "\n".join([*report["findings"], f"Report: {folder / 'report.html'}"])


def _table(report: Stability) -> Table:
    of_mixing = {
        "composite_gain_forward": "Composite gain, forward",
        "composite_gain_backward": "Composite gain, backward",
        "single_gain_forward": "Single gain, forward",
        "single_gain_backward": "Single gain, backward",
        "sinkhorn_error": "Distance of a row or column sum from 1",
    }
    names = of_mixing if report["mixes_streams"] else {}
    names["hidden_rms"] = "Size of the hidden state (rms)"
    if report.get("streams") != 1:
        names["stream_spread"] = "Spread of the streams"
        for key, (title, _) in MOVEMENT.items():
            names |= {f"{name}_{key}": f"H_{name}: {title.lower()}" for name in maps_to_show(report)}
    rows = [
        [name, readable(max(report[key])), str(report["first_sublayer"] + np.argmax(report[key]))]
        for key, name in names.items()
        if report.get(key)
    ]
    return [["Mean over tokens", "Peak", "At sublayer"], *rows]
