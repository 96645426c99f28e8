"""Defines the inputs and outputs of each launch of a fused backend.

There are n streams of width C. The maps are pre, post and comb side by side, m = 2n + n^2 numbers for each token, and
`fn` has `count_rows(n, gate)` rows. The maps, the projection, `fn`, `base`, `scale` and their gradients are float32.

The first input of every launch has the shape of the streams. An input that does not apply is None, and an output that
does not apply is empty. A launch with one output gives a plain tensor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reference import Settings


class StepInputs(NamedTuple):
    """A step writes the last branch's output, computes the maps, and reads and normalises the next branch's input."""

    streams: Tensor  # [..., n, C], from before the write.
    branch_output: Tensor | None  # [..., C]. Without it, the step writes nothing.
    last_maps: Tensor | None  # [..., m]: the previous connection's maps, which write `branch_output`.
    read_maps: Tensor | None  # [..., m]. A delayed gate reads with the pre of these maps.
    fn: Tensor  # [rows, nC]
    base: Tensor  # [rows]
    scale: Tensor  # [3]
    norm_weight: Tensor | None  # [C]. Without it, the branch's input is not normalised.
    input_norm_eps: float
    input_dtype: torch.dtype
    settings: Settings


class StepOutputs(NamedTuple):
    new_streams: Tensor  # [..., n, C], if the step writes.
    branch_input: Tensor  # [..., C]
    maps: Tensor  # [..., m]
    projection: Tensor  # [..., rows + n + 1]: z, each stream's 1 / rms, and the 1 / rms of the branch's input.


class StepBackwardInputs(NamedTuple):
    """The gradients of a step's outputs, with the inputs and outputs that it saved."""

    grad: Tensor  # [..., n, C], the gradient of the next write's output.
    d_input: Tensor  # [..., C]
    d_maps: Tensor  # [..., m]
    streams: Tensor  # The streams that the step read, after its write.
    last_streams: Tensor | None  # The streams before the step's write.
    branch_output: Tensor | None
    last_maps: Tensor | None
    read_maps: Tensor | None
    fn: Tensor
    base: Tensor
    scale: Tensor
    norm_weight: Tensor | None
    maps: Tensor
    projection: Tensor
    settings: Settings


def saved_for_backward(inputs: StepInputs, outputs: StepOutputs) -> dict[str, Any]:
    """Returns the tensors of a step that its backward pass needs, under their names in `StepBackwardInputs`."""
    writes = inputs.branch_output is not None
    return {
        "streams": outputs.new_streams if writes else inputs.streams,
        "last_streams": inputs.streams if writes else None,
        "branch_output": inputs.branch_output,
        "last_maps": inputs.last_maps,
        "read_maps": inputs.read_maps,
        "fn": inputs.fn,
        "base": inputs.base,
        "scale": inputs.scale,
        "norm_weight": inputs.norm_weight,
        "maps": outputs.maps,
        "projection": outputs.projection,
    }


class StepGradients(NamedTuple):
    """The gradients of a step's inputs, each in the shape of its input."""

    d_streams: Tensor
    d_output: Tensor
    d_last_maps: Tensor
    d_read_maps: Tensor
    d_fn: Tensor
    d_base: Tensor
    d_scale: Tensor
    d_norm_weight: Tensor


class WriteInputs(NamedTuple):
    """A write on its own gives the new streams, `[..., n, C]`."""

    streams: Tensor  # [..., n, C]
    branch_output: Tensor  # [..., C]
    maps: Tensor  # [..., m]


class WriteBackwardInputs(NamedTuple):
    grad: Tensor  # [..., n, C], the gradient of the new streams.
    streams: Tensor
    branch_output: Tensor
    maps: Tensor


class WriteGradients(NamedTuple):
    """The streams' gradient is left to the backward pass of the step or the gather that read them."""

    d_output: Tensor
    d_maps: Tensor


class GatherInputs(NamedTuple):
    """A gather gives the streams' weighted sum, `[..., C]`, for a connection that computes its maps in PyTorch."""

    streams: Tensor  # [..., n, C]
    maps: Tensor  # [..., m]


class GatherBackwardInputs(NamedTuple):
    grad: Tensor  # [..., n, C], the gradient of the next write's output.
    d_input: Tensor  # [..., C]
    streams: Tensor
    maps: Tensor


class GatherGradients(NamedTuple):
    d_streams: Tensor
    d_maps: Tensor


class NormInputs(NamedTuple):
    """An RMSNorm on its own is launched only on a CPU, since torch's is already one kernel on a GPU."""

    streams: Tensor  # [..., 1, C]
    norm_weight: Tensor  # [C]
    input_norm_eps: float
    input_dtype: torch.dtype


class NormOutputs(NamedTuple):
    branch_input: Tensor  # [..., C]
    inverse_rms: Tensor  # [...], in float32.


class NormBackwardInputs(NamedTuple):
    streams: Tensor
    d_input: Tensor  # [..., C]
    norm_weight: Tensor
    inverse_rms: Tensor


class NormGradients(NamedTuple):
    d_streams: Tensor
    d_norm_weight: Tensor
