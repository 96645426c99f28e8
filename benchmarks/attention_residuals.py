"""Attention residuals with the next norm, as we and each peer implement them.

Each builder gives a step to time: forward and backward, or forward alone. With no `depth` it is one sublayer alone.
With one, that many sublayers read the same sources, as those of a block do, so the step includes the summing of the
sources' gradients. A peer is imported only when it is built.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_kernels import attention_residual
from timing import Step

EPS = 1e-6
Sublayer = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]  # To its inputs and the sources.


class Size(NamedTuple):
    tokens: int
    width: int
    sources: int = 8
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    queries: int = 1
    has_backward: bool = True
    depth: int = 1

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device).requires_grad_(self.has_backward)

    def listed_sources(self) -> list[Tensor]:
        return [self.random(1, self.tokens, self.width) for _ in range(self.sources)]

    def stacked_sources(self) -> list[Tensor]:
        """As Inkling keeps them: the finished blocks in one tensor, and the running sum."""
        return [self.random(1, self.tokens, self.sources - 1, self.width), self.random(1, self.tokens, self.width)]

    def norm_weights(self) -> list[Tensor]:
        return [self.random(self.width) for _ in range(self.queries)]


def _step(
    size: Size,
    sources: list[Tensor],
    build: Callable[[], tuple[Sublayer, Iterable[Tensor]]],
    compiler: str | None = None,
) -> Step:
    """A compiler sees all the sublayers, so it may fuse the sums of the gradients too."""
    built = [build() for _ in range(size.depth)]

    def block(*state: Tensor) -> list[Tensor]:
        branch_inputs: list[Tensor] = []
        current: Sequence[Tensor] = state
        for sublayer, _ in built:
            own, current = sublayer(current)
            branch_inputs += own
        return branch_inputs

    run = torch.compile(block, fullgraph=True, dynamic=False, backend=compiler) if compiler else block
    if not size.has_backward:
        return torch.no_grad()(lambda: run(*sources))
    leaves = [*sources, *(weight for _, weights in built for weight in weights)]
    upstream = [torch.randn_like(sources[-1])] * (size.depth * size.queries)
    return lambda: torch.autograd.grad(run(*sources), leaves, upstream)


def ours(size: Size, backend: str, as_inkling: bool = True) -> Step:
    """With `as_inkling` it has the inputs and the maths of Transformers' module, and else those of the GPU peers."""

    def build() -> tuple[Sublayer, list[Tensor]]:
        queries, norm_weights = size.random(size.queries, size.width, dtype=torch.float32), size.norm_weights()
        scale = size.width**-0.5

        def sublayer(sources: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
            return attention_residual(
                sources, queries, norm_weights, scale=scale, normalise_values=as_inkling, backend=backend
            )

        return sublayer, [queries, *norm_weights]

    return _step(size, size.stacked_sources() if as_inkling else size.listed_sources(), build)


def transformers_module(size: Size, compiler: str | None = None, attention: str = "eager") -> Step:
    """`Inkling2BlockAttentionResidual` and its norms. `attention` is "eager" or "sdpa", either of which it may call."""
    from transformers import Inkling2TextConfig
    from transformers.models.inkling2.modeling_inkling2 import Inkling2BlockAttentionResidual, Inkling2RMSNorm

    config = Inkling2TextConfig(hidden_size=size.width, attn_implementation=attention)

    def build() -> tuple[Sublayer, list[Tensor]]:
        module = Inkling2BlockAttentionResidual(config, size.queries).to(size.device)
        torch.nn.init.normal_(module.query)
        norms = [Inkling2RMSNorm(size.width, EPS).to(size.device, size.dtype) for _ in range(size.queries)]

        def sublayer(sources: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
            return [norm(x).to(size.dtype) for norm, x in zip(norms, module(*sources), strict=True)], sources

        return sublayer, [module.query, *(norm.weight for norm in norms)]

    return _step(size, size.stacked_sources(), build, compiler)
