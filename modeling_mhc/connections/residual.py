"""The baseline."""

from typing import Any

import torch
from torch import Tensor

from mhc_configuration.kinds import builds

from .protocol import Connection, State, StreamMaps


@builds("residual")
class ResidualConnection(Connection):
    """x + F(x) on a single stream."""

    num_streams = 1

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (embeddings.unsqueeze(-2),)

    def read(self, state: State) -> tuple[Tensor, State]:
        return (x := state[0].squeeze(-2)), (x,)

    @staticmethod
    def write(carry: State, output: Tensor) -> State:
        return ((carry[0] + output).to(carry[0].dtype).unsqueeze(-2),)

    @staticmethod
    def hidden(state: State) -> Tensor:
        return state[0].squeeze(-2)

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        ones = torch.ones_like(carry[0][..., :1], dtype=torch.float32)
        return StreamMaps(ones, ones, ones.unsqueeze(-1))
