"""Counts how much of a model each process holds."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from modeling_mhc.io.sizes import skeleton

from ...muon import hidden_matrices
from ...parallel.layout import Layout
from ..arguments import MUON
from ..plan import Plan


@dataclass
class Holding:
    """The weights that a process in one row of the pipeline holds. All fields count elements."""

    weights: float = 0
    gradients: float = 0
    moments: float = 0  # Muon keeps one moment per weight. Any other optimizer is assumed to keep two, like AdamW.
    # Maps each layer to its size after FSDP2's all-gather. The key None is for the weights outside the layers.
    gathered: dict[int | None, int] = field(default_factory=dict)

    @property
    def state_bytes(self) -> int:
        return int(4 * (self.weights + self.gradients + self.moments))


def tuned_skeleton(plan: Plan) -> Any:
    with torch.device("meta"):
        return plan.options.apply_tuning(skeleton(plan.config))


def holdings(model: Any, layout: Layout, optimizer: str) -> list[Holding]:
    rows, with_muon = (
        [Holding() for _ in range(layout.pipeline_size)],
        hidden_matrices(model) if optimizer == MUON else {},
    )
    stages = layout.stage_layers(model) if layout.pipeline_size > 1 else []
    row_of = {layer: min(index, len(stages) - 1 - index) for index, layers in enumerate(stages) for layer in layers}
    for name, weight in model.named_parameters():
        layer = int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", name)) else None
        if found := re.search(r"\bmtp\.(\d+)\.", name):  # An MTP block is in the same stage as the head.
            layer = model.config.num_hidden_layers + int(found[1])
        row = rows[0 if layer is None else row_of.get(layer, 0)]
        gathered = weight.numel() // (layout.expert_size if ".experts." in name else 1)
        stored = weight.numel() / layout.data_size if layout.uses_fsdp else gathered
        row.gathered[layer] = row.gathered.get(layer, 0) + gathered
        row.weights += stored
        if weight.requires_grad:
            row.gradients += stored
            row.moments += stored * (1 if weight in with_muon else 2)
    return rows
