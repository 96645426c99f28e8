"""mHC in plain PyTorch, for any device and dtype. The fused backends are tested against this file.

    x' = H_res x + H_post^T F(H_pre x)

A connection is `compute_maps`, `read`, the branch F, and `write`. `pre`, `post` and `comb` are H_pre, H_post and the
transpose of H_res. `docs/method.md` has the same steps as formulas.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

Branch = Callable[[Tensor], Tensor]
Projector = Callable[[Tensor, Tensor, float], Tensor]  # `project`, or a backend's faster form of it.
MapMaker = Callable[[Tensor, Projector], Tensor]  # From the streams to the maps `[..., 2n + n^2]`.


class Settings(NamedTuple):
    """The constants of one connection."""

    iters: int
    eps: float
    norm_eps: float
    rows_first: bool = False  # Whether Sinkhorn starts on the rows of H_res, and so ends on its columns.
    eps_everywhere: bool = True  # Or else only in Sinkhorn's divisors.
    clamp_min: float = -math.inf
    clamp_max: float = math.inf

    @property
    def offset(self) -> float:
        """What is added to pre and to the softmax."""
        return self.eps if self.eps_everywhere else 0.0


class Weights(NamedTuple):
    """All that mHC's maps depend on, besides the streams."""

    fn: Tensor
    base: Tensor
    scale: Tensor
    settings: Settings


MapSource = Weights | MapMaker


def sigmoid(logits: Tensor) -> Tensor:
    """`torch.sigmoid`'s gradient, y (1 - y), loses its digits where a gate is nearly open."""
    return torch.nn.functional.logsigmoid(logits).exp()


def compute_maps(x: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings) -> Tensor:
    """Each token's pre, post and comb, side by side like the rows of `fn`."""
    n = x.shape[-2]
    z_pre, z_post, z_comb = split_maps(project(x, fn, settings.norm_eps), n)
    base_pre, base_post, base_comb = split_maps(base.to(x.dtype), n)
    scale_pre, scale_post, scale_comb = scale.to(x.dtype)

    pre = sigmoid(scale_pre * z_pre + base_pre) + settings.offset
    post = 2 * sigmoid(scale_post * z_post + base_post)
    comb = sinkhorn(scale_comb * z_comb + base_comb, settings)
    return torch.cat([pre, post, comb.flatten(-2)], dim=-1)


def project(x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    """z = fn vec(x) / rms(vec(x))"""
    flat = widen(x).flatten(-2)
    with without_autocast(x.device):
        return (flat @ fn.to(flat.dtype).T) / torch.sqrt(flat.square().mean(-1, keepdim=True) + norm_eps)


def sinkhorn(logits: Tensor, settings: Settings) -> Tensor:
    """Makes `[..., n, n]` nearly doubly stochastic. The softmax is the first round's first step."""
    eps, (first, second) = settings.eps, (-2, -1) if settings.rows_first else (-1, -2)
    if (settings.clamp_min, settings.clamp_max) != (-math.inf, math.inf):
        logits = logits.clamp(settings.clamp_min, settings.clamp_max)
    if settings.eps_everywhere:
        comb = torch.softmax(logits, dim=first) + eps
    else:
        comb = torch.exp(logits - logits.detach().amax(first, keepdim=True))
        comb = comb / (comb.sum(first, keepdim=True) + eps)
    comb = comb / (comb.sum(second, keepdim=True) + eps)
    for _ in range(settings.iters - 1):
        comb = comb / (comb.sum(first, keepdim=True) + eps)
        comb = comb / (comb.sum(second, keepdim=True) + eps)
    return comb


def read(x: Tensor, pre: Tensor) -> Tensor:
    """sum_i pre[i] x[i]"""
    return (pre.unsqueeze(-1) * x).sum(-2)


def write(x: Tensor, branch_output: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """x'[j] = sum_i comb[i, j] x[i] + post[j] F"""
    with without_autocast(x.device):
        return comb.mT @ x + post.unsqueeze(-1) * branch_output.to(x.dtype).unsqueeze(-2)


def split_maps(values: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts `[..., 2n + n^2]` into its pre `[..., n]`, post `[..., n]` and comb `[..., n, n]` parts."""
    pre, post, comb = values.split([n, n, n * n], dim=-1)
    return pre, post, comb.unflatten(-1, (n, n))


def widen(streams: Tensor) -> Tensor:
    """All arithmetic is in float32 or better, so that each output is rounded once."""
    return streams.to(torch.promote_types(streams.dtype, torch.float32)).contiguous()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    # Autocast lowers a matrix product even when both operands are float32.
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
