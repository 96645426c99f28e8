"""mHC connections, as we and each peer implement them.

All have 20 Sinkhorn rounds. One alone has the identity as its branch, and each in a stack has an RMSNorm. A step runs
forward and backward, unless it is built with `backward=False`. A peer is imported only when it is built.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mhc_kernels import hyper_connect
from mhc_kernels.connect import read
from mhc_kernels.reference import Branch, Norm, Settings, Weights
from timing import Step

STREAMS = 4
ROWS = STREAMS * (STREAMS + 2)
# A connection is a function of the streams and a branch, and its weights.
Connection = tuple[Callable[[Tensor, Branch], Tensor], list[Tensor]]


def random_streams(tokens: int, width: int, dtype: torch.dtype, device: torch.device, n: int = STREAMS) -> Tensor:
    return torch.randn(1, tokens, n, width, dtype=dtype, device=device)


def random_weights(streams: Tensor) -> list[Tensor]:
    """Returns fn, base and scale."""
    n, width = streams.shape[-2:]
    weights = 0.02 * torch.randn(n * (n + 2), n * width), torch.randn(n * (n + 2)), torch.ones(3)
    return [weight.to(streams.device).requires_grad_() for weight in weights]


def _random_norm_weight(streams: Tensor) -> Tensor:
    return torch.ones_like(streams[0, 0, 0]).requires_grad_()


def _forward_and_backward(connect: Callable[[Tensor], Tensor], streams: Tensor, weights: Iterable[Tensor]) -> Step:
    leaves = [streams.detach().requires_grad_(), *weights]
    upstream = torch.randn_like(streams)
    return lambda: torch.autograd.grad(connect(leaves[0]), leaves, upstream)


def _in_a_row(
    build: Callable[[], Connection],
    streams: Tensor,
    depth: int | None,
    compiler: str | None = None,
    backward: bool = True,
) -> Step:
    """With no `depth`, one connection alone. A compiler sees the whole stack, so it may fuse as we do."""
    built, norm_weights = (
        [build() for _ in range(depth or 1)],
        [_random_norm_weight(streams) for _ in range(depth or 0)],
    )
    branches = [
        partial(torch.rms_norm, normalized_shape=norm_weight.shape, weight=norm_weight, eps=1e-6)
        for norm_weight in norm_weights
    ] or [lambda hidden: hidden]

    def stack(x: Tensor) -> Tensor:
        for (connect, _), branch in zip(built, branches, strict=True):
            x = connect(x, branch)
        return x

    run = torch.compile(stack, fullgraph=True, dynamic=False, backend=compiler) if compiler else stack
    if not backward:
        return torch.no_grad()(partial(run, streams))
    return _forward_and_backward(run, streams, [*(weight for _, own in built for weight in own), *norm_weights])


def ours(streams: Tensor, backend: str, depth: int | None = None, backward: bool = True) -> Step:
    """Through `hyper_connect`, which fuses no write with the next read."""

    def build() -> Connection:
        weights = random_weights(streams)
        return lambda x, branch: hyper_connect(x, branch, *weights, backend=backend), weights

    return _in_a_row(build, streams, depth, backward=backward)


def fused_stack(
    streams: Tensor, backend: str, depth: int, is_delayed: bool = False
) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """Returns a stack that is fused as in a model, and its weights. With `is_delayed`, the kind is `single_pass`."""
    first_maps = torch.rand(*streams.shape[:-2], ROWS, device=streams.device) if is_delayed else None
    layers = [(random_weights(streams), _random_norm_weight(streams)) for _ in range(depth)]

    def stack(x: Tensor) -> Tensor:
        last: Any = x
        maps = first_maps
        for weights, norm_weight in layers:
            source, norm = (
                Weights(*weights, Settings(20, 1e-6, 1e-6, is_delayed=is_delayed)),
                Norm(norm_weight, 1e-6, norm_weight.dtype),
            )
            hidden, carry, writer = read(last, source, backend, norm, read_maps=maps)
            last, maps = (writer, carry, hidden), carry[1] if is_delayed else None
        return writer(carry, hidden)[0]

    return stack, [weight for weights, norm_weight in layers for weight in (*weights, norm_weight)]


def ours_fused(streams: Tensor, backend: str, depth: int, is_delayed: bool = False) -> Step:
    stack, weights = fused_stack(streams, backend, depth, is_delayed)
    return _forward_and_backward(stack, streams, weights)


def transformers_module(
    streams: Tensor, compiler: str | None = None, depth: int | None = None, backward: bool = True
) -> Step:
    """`DeepseekV4HyperConnection`, with the write-back that its decoder layer does."""
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    def build() -> Connection:
        module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=streams.shape[-1], hc_mult=streams.shape[-2]))
        module.fn, module.base, module.scale = map(torch.nn.Parameter, random_weights(streams))

        def connect(x: Tensor, branch: Branch) -> Tensor:
            post, comb, hidden = module(x)
            return post.to(x.dtype).unsqueeze(-1) * branch(hidden).unsqueeze(-2) + comb.to(x.dtype).mT @ x

        return connect, list(module.parameters())

    return _in_a_row(build, streams, depth, compiler, backward)


def hyper_connections_package(streams: Tensor) -> Step:
    from hyper_connections import ManifoldConstrainedHyperConnections

    module = ManifoldConstrainedHyperConnections(
        STREAMS, dim=streams.shape[-1], branch=torch.nn.Identity(), layer_index=0, sinkhorn_iters=20
    ).to(streams.device, streams.dtype)
    # This package keeps its streams in the batch axis.
    return _forward_and_backward(module, streams[0].transpose(0, 1).contiguous(), module.parameters())


def liger(streams: Tensor, depth: int | None = None) -> Step:
    from liger_kernel.transformers.functional import liger_mhc_forward

    def build() -> Connection:
        fn, base, scale = (weight.detach() for weight in random_weights(streams))
        weights = [weight.clone().requires_grad_() for weight in (fn.T.contiguous().to(streams.dtype), base, *scale)]

        def connect(x: Tensor, branch: Any) -> Tensor:
            return liger_mhc_forward(x, branch, *weights, tmax=20)

        return connect, weights

    return _in_a_row(build, streams, depth)
