"""mHC in plain PyTorch, for any device and dtype. The fused backends are tested against this file.

    x' = H_res x + H_post^T F(H_pre x)

A connection is `compute_maps`, `read`, the branch F, and `write`. A `step` is all that lies between two branches.
`pre`, `post` and `comb` are H_pre, H_post and the transpose of H_res. `docs/method.md` has the formulas.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

Branch = Callable[[Tensor], Tensor]
Projector = Callable[[Tensor, Tensor, float], Tensor]  # `project`, or a backend's faster form of it.
MapMaker = Callable[[Tensor, Projector], Tensor]  # This computes the maps `[..., 2n + n^2]` from the streams.

# A gate turns a token's projection into its maps. In order, these belong to mhc, identity, lite, hc and kronecker.
SINKHORN, IDENTITY, PERMUTATIONS, FREE, EXCHANGES = range(5)


class Settings(NamedTuple):
    """The constants of one connection."""

    iters: int
    eps: float
    norm_eps: float
    rows_first: bool = False  # Whether Sinkhorn starts on the rows of H_res, and so ends on its columns.
    eps_everywhere: bool = True  # If False, eps is added only to Sinkhorn's divisors.
    clamp_min: float = -math.inf
    clamp_max: float = math.inf
    gate: int = SINKHORN
    is_delayed: bool = False  # Whether the read uses the previous connection's pre.
    post_magnitude: float = 2.0  # post = post_magnitude * sigmoid(logit) + post_offset
    post_offset: float = 0.0

    @property
    def offset(self) -> float:
        """What is added to pre and to the softmax."""
        return self.eps if self.eps_everywhere else 0.0


class Weights(NamedTuple):
    """All that the maps depend on, besides the streams."""

    fn: Tensor
    base: Tensor
    scale: Tensor
    settings: Settings


MapSource = Weights | MapMaker


class Norm(NamedTuple):
    """A sublayer's RMSNorm. As in Transformers, its input is rounded, and so is what its weight multiplies."""

    weight: Tensor  # [C]
    eps: float
    dtype: torch.dtype  # The dtype of the norm's output.


def count_rows(n: int, gate: int) -> int:
    """Returns the length of `base`, which is the number of logits for each token."""
    if gate in (IDENTITY, EXCHANGES):
        return 2 * n if gate == IDENTITY else 3 * n
    return 2 * n + (math.factorial(n) if gate == PERMUTATIONS else n * n)


def step(
    streams: Tensor, output: Tensor | None, maps: Tensor | None, weights: Weights, norm: Norm | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Writes the last branch's `output` by its `maps`, and reads for the next: the streams, its input and its maps."""
    n, dtype = streams.shape[-2], streams.dtype
    if output is not None and maps is not None:
        streams = write(widen(streams), output, *split_maps(maps, n)[1:]).to(dtype)
    last_maps, maps = maps, compute_maps(x := widen(streams), *weights)
    hidden = read(x, (last_maps if weights.settings.is_delayed and last_maps is not None else maps)[..., :n]).to(dtype)
    return streams, rms_norm(hidden, norm) if norm else hidden, maps


def rms_norm(hidden: Tensor, norm: Norm) -> Tensor:
    x = widen(hidden)
    normalised = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return (norm.weight * normalised.to(norm.weight.dtype)).to(norm.dtype)


def sigmoid(logits: Tensor) -> Tensor:
    """Computes the sigmoid. The gradient of `torch.sigmoid`, y (1 - y), loses precision where a gate is nearly open."""
    return torch.nn.functional.logsigmoid(logits).exp()


def compute_maps(x: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings) -> Tensor:
    """Returns each token's pre, post and comb, side by side."""
    n, base, scale = x.shape[-2], base.to(x.dtype), scale.to(x.dtype)
    if settings.gate == FREE:  # Each stream is projected on its own: to its pre, its post and its row of comb.
        parts = project(x.unsqueeze(-2), fn, settings.norm_eps).tanh().split([1, 1, n], dim=-1)
        return torch.cat([factor * part.flatten(-2) for factor, part in zip(scale, parts, strict=True)], dim=-1) + base

    pre, post, logits = gate_logits(project(x, fn, settings.norm_eps), base, scale, n)
    if settings.gate == SINKHORN:
        comb = sinkhorn(logits.unflatten(-1, (n, n)), settings).flatten(-2)
    elif settings.gate == PERMUTATIONS:
        with without_autocast(x.device):
            comb = logits.softmax(-1) @ permutations(n, x.device).mT.flatten(-2).to(x.dtype)
    elif settings.gate == EXCHANGES:  # Weight s goes from each stream i to stream i XOR s.
        stream = torch.arange(n, device=x.device)
        comb = logits.softmax(-1)[..., (stream[:, None] ^ stream).flatten()]
    else:
        comb = torch.eye(n, dtype=x.dtype, device=x.device).flatten().expand(*x.shape[:-2], -1)
    post = settings.post_magnitude * sigmoid(post) + settings.post_offset
    return torch.cat([sigmoid(pre) + settings.offset, post, comb], dim=-1)


def gate_logits(z: Tensor, base: Tensor, scale: Tensor, n: int) -> list[Tensor]:
    """Returns the logits of pre, of post, and of whatever gives comb."""
    sizes = [n, n, len(base) - 2 * n]
    return [a * part + b for a, part, b in zip(scale, z.split(sizes, dim=-1), base.split(sizes), strict=True)]


def permutations(n: int, device: torch.device) -> Tensor:
    """Returns `[n!, n, n]`, in lexicographic order.

    They are made on the device, since a host copy would synchronise.
    """
    number, order = torch.arange(math.factorial(n), device=device), list[Tensor]()
    for left in range(1, n + 1):  # Decode each index as a Lehmer code, from the last position to the first.
        rank = number // math.factorial(left - 1) % left
        order = [rank, *(later + (later >= rank) for later in order)]
    return torch.stack(order, dim=-1).unsqueeze(-1) == torch.arange(n, device=device)


def project(x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    """Returns z = fn vec(x) / rms(vec(x))."""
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
    """Returns sum_i pre[i] x[i]."""
    return (pre.unsqueeze(-1) * x).sum(-2)


def write(x: Tensor, branch_output: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Returns x'[j] = sum_i comb[i, j] x[i] + post[j] F."""
    with without_autocast(x.device):
        return comb.mT @ x + post.unsqueeze(-1) * branch_output.to(x.dtype).unsqueeze(-2)


def split_maps(values: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts `[..., 2n + n^2]` into its pre `[..., n]`, post `[..., n]` and comb `[..., n, n]` parts."""
    pre, post, comb = values.split([n, n, n * n], dim=-1)
    return pre, post, comb.unflatten(-1, (n, n))


def widen(streams: Tensor) -> Tensor:
    """Casts to float32 or better. All arithmetic is done so, and each output is rounded once."""
    return streams.to(torch.promote_types(streams.dtype, torch.float32)).contiguous()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    # Autocast runs a matmul in 16 bits even when both operands are float32.
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    # Enter the context only when needed: vLLM cannot split a traced graph that enters autocast, even to turn it off.
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
