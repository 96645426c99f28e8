"""The launches of a fused gated residual. This file allocates their outputs, and a backend's launcher fills them.

A step holds its matrix products, so that torch.compile sees no choice that depends on the number of tokens.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..gated_arguments import (
    GatedMixBackwardInputs,
    GatedMixGradients,
    GatedMixInputs,
    GatedNormBackwardInputs,
    GatedNormGradients,
    GatedNormInputs,
    GatedNormOutputs,
    GatedStepBackwardInputs,
    GatedStepGradients,
    GatedStepInputs,
    GatedStepOutputs,
    GatedWriteBackwardInputs,
    GatedWriteGradients,
    GatedWriteInputs,
    is_thin,
    joined_rows,
)
from ..launching import empty_like, empty_like_if_given, filled_by


def _gated_sizes(inputs: Any) -> dict[str, int]:
    return _gated_sizes_for(inputs[0].shape, inputs.down.shape[0] if hasattr(inputs, "down") else 0)


@lru_cache(maxsize=64)
def _gated_sizes_for(streams_shape: torch.Size, rank: int) -> dict[str, int]:
    """Returns the number of elements that a launch touches of each input."""
    *_, n, width = streams_shape
    tokens = streams_shape.numel() // (n * width)
    return {
        **dict.fromkeys(("streams", "grad", "normalised", "d_normalised", "logits"), tokens * n * width),
        **dict.fromkeys(("branch_output", "d_input"), tokens * width),
        **dict.fromkeys(("last_post", "d_post", "inverse_rms"), tokens * n),
        **dict.fromkeys(("down", "up"), rank * n * width),
        **{"inject": n * n * width, "norm_weight": n * width, "hidden": tokens * joined_rows(rank, n)},
    }


@filled_by(lambda launcher: launcher.gated_step, _gated_sizes)
def gated_step(inputs: GatedStepInputs) -> GatedStepOutputs:
    streams, kept = inputs.streams, []
    (*tokens, n, width), new = streams.shape, streams.new_empty
    if inputs.has_backward:
        count, rank, dtype = streams.numel() // (n * width), inputs.down.shape[0], inputs.product_dtype
        kept = [new((count, n), dtype=torch.float32), new((count, joined_rows(rank, n)), dtype=dtype)]
        if not is_thin(rank):
            kept.append(new((count, n * width), dtype=dtype))
    return GatedStepOutputs(
        new_streams=new(0) if inputs.branch_output is None else empty_like(streams),
        branch_input=new((*tokens, width)),
        post=new(0 if inputs.inject is None else (*tokens, n), dtype=torch.float32),
        kept=kept,
    )


@filled_by(lambda launcher: launcher.gated_step_backward, _gated_sizes)
def gated_step_backward(inputs: GatedStepBackwardInputs) -> GatedStepGradients:
    down, is_trained = inputs.down, inputs.trains_projections
    return GatedStepGradients(
        *_norm_gradients(inputs),
        d_joined=down.new_empty((inputs.hidden.shape[1], down.shape[1]) if is_trained else 0),
        d_up=down.new_empty(inputs.up.shape if is_trained else 0),
    )


def _norm_gradients(inputs: GatedStepBackwardInputs | GatedNormBackwardInputs) -> GatedNormGradients:
    return GatedNormGradients(
        d_streams=empty_like(inputs.streams),
        d_last_post=empty_like_if_given(inputs.last_post, inputs.inverse_rms),
        d_output=empty_like_if_given(inputs.branch_output, inputs.streams),
        d_norm_weight=inputs.inverse_rms.new_empty(inputs.norm_weight.shape),
    )


@filled_by(lambda launcher: launcher.gated_normalise, _gated_sizes)
def gated_normalise(inputs: GatedNormInputs) -> GatedNormOutputs:
    streams = inputs.streams
    return GatedNormOutputs(
        new_streams=streams.new_empty(0) if inputs.branch_output is None else empty_like(streams),
        normalised=empty_like(streams),
        inverse_rms=streams.new_empty(streams.shape[:-1], dtype=torch.float32),
    )


@filled_by(lambda launcher: launcher.gated_normalise_backward, _gated_sizes)
def gated_normalise_backward(inputs: GatedNormBackwardInputs) -> GatedNormGradients:
    return _norm_gradients(inputs)


@filled_by(lambda launcher: launcher.gated_mix, _gated_sizes)
def gated_mix(inputs: GatedMixInputs) -> Tensor:
    *tokens, _, width = inputs.normalised.shape
    return inputs.normalised.new_empty((*tokens, width))


@filled_by(lambda launcher: launcher.gated_mix_backward, _gated_sizes)
def gated_mix_backward(inputs: GatedMixBackwardInputs) -> GatedMixGradients:
    return GatedMixGradients(d_logits=empty_like(inputs.logits), of_normalised=empty_like(inputs.streams))


@filled_by(lambda launcher: launcher.gated_write, _gated_sizes)
def gated_write(inputs: GatedWriteInputs) -> Tensor:
    return empty_like(inputs.streams)


@filled_by(lambda launcher: launcher.gated_write_backward, _gated_sizes)
def gated_write_backward(inputs: GatedWriteBackwardInputs) -> GatedWriteGradients:
    return GatedWriteGradients(d_last_post=empty_like(inputs.last_post), d_output=empty_like(inputs.branch_output))
