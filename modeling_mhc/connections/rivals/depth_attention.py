"""Kimi's attention residuals (arXiv 2603.15031). The state is the embedding, and each block's sum of outputs so far."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds
from mhc_kernels.reference import widen

from ...precision import FullPrecisionModule
from ..protocol import Connection, State

_BLOCKS = 8


class DepthQuery(FullPrecisionModule):
    """On its own, it is the head."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm_eps, self.weight = config.rms_norm_eps, nn.Parameter(torch.zeros(config.hidden_size))

    def shares(self, state: State) -> Tensor:
        """`[..., values]`. The values are never stacked, which would keep a copy of all for each sublayer."""
        scores = [(x * self.weight).sum(-1) * (widen(x).square().mean(-1) + self.norm_eps).rsqrt() for x in state]
        return torch.stack(scores, dim=-1).softmax(-1)

    def forward(self, state: State) -> Tensor:
        first, *others = (share * x for share, x in zip(self.shares(state).split(1, dim=-1), state, strict=True))
        mixture: Tensor = sum(others, first)
        return mixture.to(state[0].dtype)


@builds("depth_attention")
class DepthAttentionConnection(Connection):
    head = staticmethod(DepthQuery)

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.query = DepthQuery(config)
        self.starts_a_block = index % (2 * math.ceil(config.num_hidden_layers / _BLOCKS)) == 0

    def read(self, state: State) -> tuple[Tensor, State]:
        return self.query(state), (*state, state[0].new_zeros(())) if self.starts_a_block else state

    @staticmethod
    def write(carry: State, output: Tensor) -> State:
        return *carry[:-1], carry[-1] + output

    @staticmethod
    def hidden(state: State) -> Tensor:
        return sum(state[1:], state[0])

    def weights_of(self, state: State) -> dict[str, Tensor]:
        return {"Attention to the embedding and to each block": self.query.shares(state)}
