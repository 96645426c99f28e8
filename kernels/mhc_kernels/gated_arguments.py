"""Defines the inputs and outputs of each launch of the gated residual.

There are n streams of width C, and z is their norm. The first input of every launch has the shape of the streams. An
input that does not apply is None, and an output that does not apply is empty.

A launch that takes `last_post` and `branch_output` works on the streams that this write gives. So does its backward
pass, which makes them again: the write's own inputs are kept anyway.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 8  # Tensor cores are fastest on rows of a multiple of 16 bytes.
_THIN_RANK = 64


def joined_rows(rank: int, n: int) -> int:
    """Returns the rows of `down` and `inject` together, with zeros after them."""
    return -(-(rank + n) // _ALIGNMENT) * _ALIGNMENT


def is_thin(rank: int) -> bool:
    """Returns whether the product with `up` costs so little that the backward pass repeats it, and keeps no logits."""
    return rank <= _THIN_RANK


class GatedStepInputs(NamedTuple):
    """A step writes the last branch's output, and reads the next branch's input with all three projections."""

    streams: Tensor  # [..., n, C], from before the write.
    last_post: Tensor | None  # [..., n], in float32.
    branch_output: Tensor | None  # [..., C]. Without it, the step writes nothing.
    norm_weight: Tensor  # [nC]
    down: Tensor  # [rank, nC]. The three projections have one dtype.
    up: Tensor  # [nC, rank]
    inject: Tensor | None  # [n, nC]
    norm_eps: float
    product_dtype: torch.dtype
    has_backward: bool


class GatedStepOutputs(NamedTuple):
    new_streams: Tensor  # [..., n, C], if the step writes.
    branch_input: Tensor  # [..., C]
    post: Tensor  # [..., n], in float32, if there is an `inject`.
    kept: list[Tensor]  # The fields of `GatedKept` that apply.


class GatedKept(NamedTuple):
    """The tensors that a step saves for its backward pass, if it has one."""

    inverse_rms: Tensor | None = None  # [tokens, n], in float32.
    # [tokens, joined rows]: z's products with `down` and `inject`, in the products' dtype.
    hidden: Tensor | None = None
    logits: Tensor | None = None  # [tokens, nC], in the products' dtype. A thin rank saves no logits.


class GatedStepBackwardInputs(NamedTuple):
    grad: Tensor  # [..., n, C], the gradient that later operations give the streams that the step read.
    d_input: Tensor  # [..., C]
    d_post: Tensor | None  # [..., n]
    streams: Tensor
    last_post: Tensor | None
    branch_output: Tensor | None
    norm_weight: Tensor
    down: Tensor
    up: Tensor
    inject: Tensor | None
    inverse_rms: Tensor
    hidden: Tensor
    logits: Tensor | None
    trains_projections: bool


class GatedStepGradients(NamedTuple):
    d_streams: Tensor
    d_last_post: Tensor
    d_output: Tensor
    d_norm_weight: Tensor  # In float32.
    d_joined: Tensor  # [joined rows, nC]: the gradient of `down`, and then that of `inject`.
    d_up: Tensor


class GatedNormInputs(NamedTuple):
    """The part of a step before the projections."""

    streams: Tensor
    last_post: Tensor | None
    branch_output: Tensor | None
    norm_weight: Tensor
    norm_eps: float


def before_projections(inputs: GatedStepInputs | GatedStepBackwardInputs | GatedNormInputs) -> dict[str, Tensor | None]:
    """Returns the tensors that the write and the norm take, by name."""
    return {
        "streams": inputs.streams,
        "last_post": inputs.last_post,
        "branch_output": inputs.branch_output,
        "norm_weight": inputs.norm_weight,
    }


class GatedNormOutputs(NamedTuple):
    new_streams: Tensor
    normalised: Tensor  # z, [..., n, C]
    inverse_rms: Tensor


class GatedNormBackwardInputs(NamedTuple):
    """With `d_input` and `logits`, the gradient that reaches z through the mix is added to `d_normalised`."""

    grad: Tensor
    d_normalised: Tensor
    streams: Tensor
    last_post: Tensor | None
    branch_output: Tensor | None
    norm_weight: Tensor
    inverse_rms: Tensor
    d_input: Tensor | None = None
    logits: Tensor | None = None


class GatedNormGradients(NamedTuple):
    d_streams: Tensor
    d_last_post: Tensor
    d_output: Tensor
    d_norm_weight: Tensor


class GatedMixInputs(NamedTuple):
    """The part of a step after the projections. It gives the streams' mean of z sigmoid(logits), `[..., C]`."""

    normalised: Tensor
    logits: Tensor


class GatedMixBackwardInputs(NamedTuple):
    """Without `norm_weight`, `streams` is z itself. With it, z is made again from the streams."""

    streams: Tensor
    logits: Tensor
    d_input: Tensor
    last_post: Tensor | None = None
    branch_output: Tensor | None = None
    norm_weight: Tensor | None = None
    inverse_rms: Tensor | None = None


class GatedMixGradients(NamedTuple):
    d_logits: Tensor
    of_normalised: Tensor  # The gradient of z if z was given, and otherwise z.


class GatedWriteInputs(NamedTuple):
    """A write on its own gives the new streams."""

    streams: Tensor
    last_post: Tensor
    branch_output: Tensor


class GatedWriteBackwardInputs(NamedTuple):
    grad: Tensor  # The gradient of the new streams, which is also the gradient of the old streams.
    last_post: Tensor
    branch_output: Tensor


class GatedWriteGradients(NamedTuple):
    d_last_post: Tensor
    d_output: Tensor


class GatedActivation(NamedTuple):
    """The activation between the two matrix products of a step."""

    hidden: Tensor  # [tokens, joined rows]
    activations: Tensor  # [tokens, rank]. The kernel fills it with silu(down(z) / n).
    post: Tensor | None  # [tokens, n]. The kernel fills it with 2 sigmoid(inject(z) / n).


class GatedActivationBackward(NamedTuple):
    hidden: Tensor
    d_activations: Tensor
    d_post: Tensor | None
    d_hidden: Tensor  # The kernel fills this, with zeros in the columns of `hidden` that are not used.
