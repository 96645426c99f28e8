"""The baseline, a plain residual connection."""

from typing import Any

import torch
from torch import Tensor

from mhc_configuration.kinds import builds
from mhc_kernels.connect import rms_norm
from mhc_kernels.reference import Norm

from .collapse import mean_of_streams
from .protocol import Connection, Pending, Reading, State, StreamMaps, settled


@builds("residual")
class ResidualConnection(Connection):
    """Computes x + F(x) on a single stream."""

    num_streams, has_maps, hidden = 1, True, staticmethod(mean_of_streams)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (embeddings.unsqueeze(-2),)

    def read(self, state: State) -> tuple[Tensor, State]:
        return (x := state[0].squeeze(-2)), (x,)

    @staticmethod
    def write(carry: State, output: Tensor) -> State:
        return ((carry[0] + output).to(carry[0].dtype).unsqueeze(-2),)

    def forward(self, state: State | Pending, norm: Norm | None = None, recomputation: object = None) -> Reading:
        """Reads the stream, with none of the checks that a user's kind needs, which would slow the baseline."""
        x, carry = self.read(settled(state))
        return x if norm is None else rms_norm(x, norm, self.backend), carry, self.write

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        ones = torch.ones_like(carry[0][..., :1], dtype=torch.float32)
        return StreamMaps(ones, ones, ones.unsqueeze(-1))
