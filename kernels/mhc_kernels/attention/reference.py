"""Attention residuals in plain PyTorch, for any device and dtype. The fused backends are tested against this file.

    h = sum_j softmax_j(scale w . RMSNorm(x_j)) x_j

The x_j are the *sources*, and w is a learned *query*. All arithmetic is in float32 or better, and each result is
rounded once. The sources are never stacked, which would keep a copy of all of them for each sublayer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention_arguments import AttentionSettings
from ..reference import widen


def normalised(x: Tensor, eps: float) -> Tensor:
    return x * inverse_rms(x, eps)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def attention_weights(sources: Sequence[Tensor], query: Tensor, settings: AttentionSettings) -> Tensor:
    """Returns each token's softmax over the sources, `[..., L]`, for one query `[C]`."""
    scores = [(x * query).sum(-1, keepdim=True) * inverse_rms(x, settings.eps) for x in map(widen, sources)]
    return (settings.scale * torch.cat(scores, dim=-1)).softmax(-1)


def mix_sources(
    sources: Sequence[Tensor], query: Tensor, norm_weight: Tensor | None, settings: AttentionSettings
) -> Tensor:
    """Returns one query's mixture of the sources, `[..., C]`, after the RMSNorm with this weight if there is one."""
    sources = [widen(x) for x in sources]
    weights = attention_weights(sources, query, settings).split(1, dim=-1)
    values = [normalised(x, settings.eps) for x in sources] if settings.normalises_values else sources
    first, *others = (weight * value for weight, value in zip(weights, values, strict=True))
    mixture = sum(others, first)
    return mixture if norm_weight is None else norm_weight * normalised(mixture, settings.norm_eps)
