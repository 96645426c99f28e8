"""One connection, forward plus backward, as we and each peer implement it.

All have four streams, 20 Sinkhorn rounds and the identity as their branch. A peer is imported only when it is built.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mhc_kernels import hyper_connect
from timing import Step

STREAMS = 4
ROWS = STREAMS * (STREAMS + 2)


def random_streams(tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(1, tokens, STREAMS, width, dtype=dtype, device=device)


def random_weights(streams: Tensor) -> list[Tensor]:
    """fn, base and scale"""
    weights = 0.02 * torch.randn(ROWS, STREAMS * streams.shape[-1]), torch.randn(ROWS), torch.ones(3)
    return [weight.to(streams.device).requires_grad_() for weight in weights]


def _forward_and_backward(connect: Callable[[Tensor], Tensor], streams: Tensor, weights: Iterable[Tensor]) -> Step:
    leaves = [streams.detach().requires_grad_(), *weights]
    upstream = torch.randn_like(streams)
    return lambda: torch.autograd.grad(connect(leaves[0]), leaves, upstream)


def ours(streams: Tensor, backend: str) -> Step:
    weights = random_weights(streams)
    return _forward_and_backward(lambda x: hyper_connect(x, lambda h: h, *weights, backend=backend), streams, weights)


def transformers_module(streams: Tensor, compiler: str | None = None) -> Step:
    """`DeepseekV4HyperConnection`, with the write-back that its decoder layer does."""
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=streams.shape[-1]))
    module.fn, module.base, module.scale = map(torch.nn.Parameter, random_weights(streams))

    def connect(x: Tensor) -> Tensor:
        post, comb, hidden = module(x)
        return post.to(x.dtype).unsqueeze(-1) * hidden.unsqueeze(-2) + comb.to(x.dtype).mT @ x

    step = torch.compile(connect, fullgraph=True, dynamic=False, backend=compiler) if compiler else connect
    return _forward_and_backward(step, streams, module.parameters())


def hyper_connections_package(streams: Tensor) -> Step:
    from hyper_connections import ManifoldConstrainedHyperConnections

    module = ManifoldConstrainedHyperConnections(
        STREAMS, dim=streams.shape[-1], branch=torch.nn.Identity(), layer_index=0, sinkhorn_iters=20
    ).to(streams.device, streams.dtype)
    # It keeps its streams in the batch axis.
    return _forward_and_backward(module, streams[0].transpose(0, 1).contiguous(), module.parameters())


def liger(streams: Tensor) -> Step:
    from liger_kernel.transformers.functional import liger_mhc_forward

    fn, base, scale = (weight.detach() for weight in random_weights(streams))
    weights = [weight.clone().requires_grad_() for weight in (fn.T.contiguous().to(streams.dtype), base, *scale)]
    branch = torch.nn.Identity()
    return _forward_and_backward(lambda x: liger_mhc_forward(x, branch, *weights, tmax=20), streams, weights)
