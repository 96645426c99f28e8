"""The launches that make up a fused mHC connection.

This file allocates a launch's outputs, and a backend's launcher fills them. `arguments.py` has their names and shapes.
A backend adds comb's gradient where it has both streams at hand: `cpu` in the read, and `triton` in the write.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .arguments import (
    GatherBackwardInputs,
    GatherGradients,
    GatherInputs,
    NormBackwardInputs,
    NormGradients,
    NormInputs,
    NormOutputs,
    StepBackwardInputs,
    StepGradients,
    StepInputs,
    StepOutputs,
    WriteBackwardInputs,
    WriteGradients,
    WriteInputs,
)
from .launching import empty_like, empty_like_if_given, filled_by
from .reference import SINKHORN, count_rows


def _sizes(inputs: Any) -> dict[str, int]:
    return _sizes_for(inputs[0].shape, inputs.settings.gate if hasattr(inputs, "settings") else SINKHORN)


@lru_cache(maxsize=64)
def _sizes_for(streams_shape: torch.Size, gate: int) -> dict[str, int]:
    """Returns the number of elements that a launch touches of each input."""
    *_, n, width = streams_shape
    tokens, rows = streams_shape.numel() // (n * width), count_rows(n, gate)
    return {
        **dict.fromkeys(("streams", "last_streams", "grad"), tokens * n * width),
        **dict.fromkeys(("branch_output", "d_input"), tokens * width),
        **dict.fromkeys(("maps", "last_maps", "read_maps", "d_maps"), tokens * n * (n + 2)),
        **{"projection": tokens * (rows + n + 1), "inverse_rms": tokens},
        **{"fn": rows * n * width, "base": rows, "scale": 3, "norm_weight": width},
    }


@filled_by(lambda launcher: launcher.step, _sizes)
def step(inputs: StepInputs) -> StepOutputs:
    streams, fn = inputs.streams, inputs.fn
    *tokens, n, width = streams.shape
    return StepOutputs(
        new_streams=streams.new_empty(0) if inputs.branch_output is None else empty_like(streams),
        branch_input=streams.new_empty((*tokens, width), dtype=inputs.input_dtype),
        maps=fn.new_empty((*tokens, n * (n + 2))),
        projection=fn.new_empty((*tokens, fn.shape[0] + n + 1)),
    )


@filled_by(lambda launcher: launcher.step_backward, _sizes)
def step_backward(inputs: StepBackwardInputs) -> StepGradients:
    fn = inputs.fn
    return StepGradients(
        d_streams=empty_like(inputs.streams),
        d_output=empty_like_if_given(inputs.branch_output, fn),
        d_last_maps=empty_like_if_given(inputs.last_maps, fn),
        d_read_maps=empty_like_if_given(inputs.read_maps, fn),
        d_fn=empty_like(fn),
        d_base=empty_like(inputs.base),
        d_scale=empty_like(inputs.scale),
        d_norm_weight=fn.new_empty(0 if inputs.norm_weight is None else inputs.norm_weight.shape),
    )


@filled_by(lambda launcher: launcher.write, _sizes)
def write(inputs: WriteInputs) -> Tensor:
    return empty_like(inputs.streams)


@filled_by(lambda launcher: launcher.write_backward, _sizes)
def write_backward(inputs: WriteBackwardInputs) -> WriteGradients:
    return WriteGradients(d_output=empty_like(inputs.branch_output), d_maps=empty_like(inputs.maps))


@filled_by(lambda launcher: launcher.gather, _sizes)
def gather(inputs: GatherInputs) -> Tensor:
    *tokens, _, width = inputs.streams.shape
    return inputs.streams.new_empty((*tokens, width))


@filled_by(lambda launcher: launcher.gather_backward, _sizes)
def gather_backward(inputs: GatherBackwardInputs) -> GatherGradients:
    return GatherGradients(d_streams=empty_like(inputs.streams), d_maps=empty_like(inputs.maps))


@filled_by(lambda launcher: launcher.normalise, _sizes)
def normalise(inputs: NormInputs) -> NormOutputs:
    streams = inputs.streams
    *tokens, _, width = streams.shape
    return NormOutputs(
        branch_input=streams.new_empty((*tokens, width), dtype=inputs.input_dtype),
        inverse_rms=streams.new_empty(tokens, dtype=torch.float32),
    )


@filled_by(lambda launcher: launcher.normalise_backward, _sizes)
def normalise_backward(inputs: NormBackwardInputs) -> NormGradients:
    d_norm_weight = inputs.inverse_rms.new_empty(inputs.norm_weight.shape)
    return NormGradients(d_streams=empty_like(inputs.streams), d_norm_weight=d_norm_weight)
