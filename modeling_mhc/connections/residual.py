"""The baseline."""

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds
from mhc_kernels.recompute import StreamTrail
from mhc_kernels.reference import Branch

from .base import StreamMaps


@builds("residual")
class ResidualConnection(nn.Module):
    """x + F(x) on a single stream."""

    num_streams = 1

    def __init__(self, *_: object) -> None:
        super().__init__()

    def forward(
        self, streams: Tensor, branch: Branch, *, return_maps: bool = False, trail: StreamTrail | None = None
    ) -> Tensor | tuple[Tensor, StreamMaps]:
        hidden_states = streams.squeeze(-2)
        streams = (hidden_states + branch(hidden_states)).to(streams.dtype).unsqueeze(-2)
        if not return_maps:
            return streams
        ones = streams.new_ones(streams.shape[:-1], dtype=torch.float32)
        return streams, StreamMaps(ones, ones, ones.unsqueeze(-1))
