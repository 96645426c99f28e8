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
    """Returns the dtype of the matrix products' operands, which is autocast's or else that of the streams."""
    device = streams.device.type
    is_lowered = device != "meta" and streams.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_lowered else streams.dtype


def projected(values: Tensor, projection: Projection) -> Tensor:
    if not isinstance(projection, Tensor):
        return projection(values)
    dtype = product_dtype(values)
    return functional.linear(values.to(dtype), projection.to(dtype))


def normalise_streams(streams: Tensor, norm_weight: Tensor, norm_eps: float) -> Tensor:
    """Returns z, `[..., n, C]`."""
    x = widen(streams)
    normalised = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm_eps)
    return (normalised * (1 + norm_weight.to(x.dtype).view(x.shape[-2:]))).to(streams.dtype)


def logits_and_post(z: Tensor, weights: GatedWeights) -> tuple[Tensor, Tensor | None]:
    """Returns the logits of the read's gates `[..., n, C]`, and the write's gates `[..., n]` unless it is a head."""
    n, flat = z.shape[-2], z.flatten(-2)
    logits = projected(functional.silu(projected(flat, weights.down) / n), weights.up)
    post = None if weights.inject is None else 2 * torch.sigmoid(widen(projected(flat, weights.inject)) / n)
    return logits.unflatten(-1, z.shape[-2:]), post


def mix_streams(z: Tensor, logits: Tensor) -> Tensor:
    """Returns the branch's input, `[..., C]`."""
    return (torch.sigmoid(widen(logits)) * z).mean(-2).to(z.dtype)


def read_streams(streams: Tensor, weights: GatedWeights) -> tuple[Tensor, Tensor | None]:
    """Returns the branch's input, and post."""
    z = normalise_streams(streams, weights.norm_weight, weights.norm_eps)
    logits, post = logits_and_post(z, weights)
    return mix_streams(z, logits), post


def write_streams(streams: Tensor, post: Tensor, branch_output: Tensor) -> Tensor:
    """Returns x'[i] = x[i] + post[i] F."""
    return (widen(streams) + post.unsqueeze(-1) * branch_output.unsqueeze(-2)).to(streams.dtype)
