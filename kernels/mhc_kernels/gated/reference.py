"""Qwen's gated residual in plain PyTorch, for any device and dtype. The fused backends are tested against this file.

z     = RMSNorm of each stream, times 1 + norm_weight
input = the mean over the streams of z * sigmoid(up(silu(down(z) / n)))
post  = 2 sigmoid(inject(z) / n)
x'[i] = x[i] + post[i] F(input)
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..reference import widen

Projection = Tensor | Callable[[Tensor], Tensor]  # A weight `[out, in]`, or a module that is called in its place.


class GatedWeights(NamedTuple):
    """The parameters of one connection, laid out as in Transformers' `Qwen4TextGatedResidual`."""

    norm_weight: Tensor  # [nC]. The norm multiplies by 1 + norm_weight.
    down: Projection  # [rank, nC]
    up: Projection  # [nC, rank]
    inject: Projection | None  # [n, nC]. A head has none.
    norm_eps: float


def product_dtype(streams: Tensor) -> torch.dtype:
    """Gives the dtype of the matrix products' operands, which is autocast's or else that of the streams."""
    device = streams.device.type
    is_lowered = device != "meta" and streams.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_lowered else streams.dtype


def projected(values: Tensor, projection: Projection) -> Tensor:
    if not isinstance(projection, Tensor):
        return projection(values)
    dtype = product_dtype(values)
    return functional.linear(values.to(dtype), projection.to(dtype))


def normalise_streams(streams: Tensor, norm_weight: Tensor, norm_eps: float) -> Tensor:
    """Gives z, `[..., nC]`."""
    x = widen(streams)
    normalised = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm_eps)
    return (normalised.flatten(-2) * (1 + norm_weight.to(x.dtype))).to(streams.dtype)


def read_logits(z: Tensor, weights: GatedWeights, n: int) -> Tensor:
    """Gives the logits of the read's gates, `[..., nC]`."""
    return projected(functional.silu(projected(z, weights.down) / n), weights.up)


def write_gates(z: Tensor, weights: GatedWeights, n: int) -> Tensor | None:
    """Gives post, `[..., n]`."""
    return None if weights.inject is None else 2 * torch.sigmoid(widen(projected(z, weights.inject)) / n)


def read_streams(streams: Tensor, weights: GatedWeights) -> tuple[Tensor, Tensor | None]:
    """Gives the branch's input `[..., C]`, and post."""
    n, z = streams.shape[-2], normalise_streams(streams, weights.norm_weight, weights.norm_eps)
    gated = torch.sigmoid(widen(read_logits(z, weights, n))) * z
    return gated.view(streams.shape).mean(-2).to(streams.dtype), write_gates(z, weights, n)


def write_streams(streams: Tensor, post: Tensor, branch_output: Tensor) -> Tensor:
    """x'[i] = x[i] + post[i] F"""
    return (widen(streams) + post.unsqueeze(-1) * branch_output.unsqueeze(-2)).to(streams.dtype)
