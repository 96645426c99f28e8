"""Qwen's gated residual: n streams that never mix, read through a gate for each of their elements."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds
from mhc_kernels.reference import widen

from ...precision import FullPrecisionModule
from ..collapse import expand_streams, mean_of_streams
from ..protocol import Connection, State


def _random(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(config.initializer_range * torch.randn(shape))


class GatedRead(FullPrecisionModule):
    """On its own, it is the head."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        n, width, rank = config.hc_mult, config.hidden_size, max(1, config.hidden_size // 8)
        self.norm_eps, self.gain = config.rms_norm_eps, nn.Parameter(torch.zeros(n * width))
        self.down, self.up = _random(config, rank, n * width), _random(config, n * width, rank)

    def normalised_and_gates(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Both are `[..., nC]`."""
        z = torch.rms_norm(widen(streams), streams.shape[-1:], eps=self.norm_eps).flatten(-2) * (1 + self.gain)
        return z, (nn.functional.silu(z @ self.down.T / streams.shape[-2]) @ self.up.T).sigmoid()

    def forward(self, streams: Tensor) -> Tensor:
        z, gates = self.normalised_and_gates(streams)
        return (gates * z).view(streams.shape).mean(-2).to(streams.dtype)


@builds("gated")
class GatedConnection(Connection):
    has_own_norm = True
    hidden, head = staticmethod(mean_of_streams), staticmethod(GatedRead)

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.reader, self.inject = (
            GatedRead(config),
            _random(config, config.hc_mult, config.hc_mult * config.hidden_size),
        )

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (expand_streams(embeddings, config.hc_mult),)

    def read(self, state: State) -> tuple[Tensor, State]:
        (streams,) = state
        z, gates = self.reader.normalised_and_gates(streams)
        post = 2 * (z @ self.inject.T / len(self.inject)).sigmoid()
        return (gates * z).view(streams.shape).mean(-2), (streams, post)

    @staticmethod
    def write(carry: State, output: Tensor) -> State:
        streams, post = carry
        return (streams + post.unsqueeze(-1) * output.unsqueeze(-2),)

    def weights_of(self, state: State) -> dict[str, Tensor]:
        gates = self.reader.normalised_and_gates(state[0])[1].view(state[0].shape)
        return {"Reading gate, by stream": gates.mean(-1), "Writing gate, by stream": self.read(state)[1][1]}
