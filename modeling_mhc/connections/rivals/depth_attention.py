"""Kimi's attention residuals (arXiv 2603.15031). The state is the embedding, and each block's sum of outputs so far."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds
from mhc_kernels.attention.connect import attention_backend, read_sources
from mhc_kernels.attention.reference import attention_weights
from mhc_kernels.attention_arguments import AttentionSettings
from mhc_kernels.reference import Norm

from ...precision import FullPrecisionModule
from ..protocol import BackendModule, KernelConnection, Pending, Reading, State, settled

ATTENTION_TITLE = "Attention to the embedding and to each block"
_BLOCKS = 8


class DepthQuery(FullPrecisionModule):
    """One sublayer's query."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm_eps, self.weight = float(config.rms_norm_eps), nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, state: State, output: Tensor | None, norm: Norm | None, backend: str) -> tuple[Tensor, State]:
        """Returns the sublayer's input, and the state with any `output` added to its last block."""
        if norm is None:
            settings, norm_weights, dtype = AttentionSettings(self.norm_eps), [], None
        else:
            settings, norm_weights, dtype = AttentionSettings(self.norm_eps, norm.eps), [norm.weight], norm.dtype
        (x,), state = read_sources(
            state, self.weight, norm_weights, settings, backend, branch_output=output, dtype=dtype
        )
        return x, state


class DepthHead(BackendModule):
    """The last query, whose mixture goes to the final norm."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm_eps, self.weight = float(config.rms_norm_eps), nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, state: State) -> Tensor:
        (x,), _ = read_sources(state, self.weight, (), AttentionSettings(self.norm_eps), self.backend)
        return x


def _start_a_block(state: State, output: Tensor) -> State:
    return *state, output.to(state[0].dtype)


def _add_to_the_block(state: State, output: Tensor) -> State:
    """Adds the output to the current block's sum. The next read fuses this write, if it gets it as `Pending`."""
    return *state[:-1], (state[-1] + output).to(state[0].dtype)


@builds("depth_attention")
class DepthAttentionConnection(KernelConnection):
    """Attention residuals. The carry is the state that was read."""

    head = staticmethod(DepthHead)

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.query = DepthQuery(config)
        self.starts_a_block = index % (2 * math.ceil(config.num_hidden_layers / _BLOCKS)) == 0

    def read(self, state: State) -> tuple[Tensor, State]:
        x, carry, _ = DepthAttentionConnection.forward(self, state)
        return x, carry

    def write(self, carry: State, output: Tensor) -> State:
        return (_start_a_block if self.starts_a_block else _add_to_the_block)(carry, output)

    def forward(self, state: State | Pending, norm: Norm | None = None, recomputation: object = None) -> Reading:
        """Runs the last write, the read and the norm, as one launch of the kernels."""
        self.check_precision()
        if isinstance(state, Pending) and state.write is _add_to_the_block:
            x, carry = self.query(state.carry, state.output, norm, self.backend)
        else:
            x, carry = self.query(settled(state), None, norm, self.backend)
        return x, carry, _start_a_block if self.starts_a_block else _add_to_the_block

    @staticmethod
    def hidden(state: State) -> Tensor:
        return sum(state[1:], state[0])

    def weights_of(self, state: State) -> dict[str, Tensor]:
        weights = attention_weights(state, self.query.weight, AttentionSettings(self.query.norm_eps))
        return {ATTENTION_TITLE: weights}

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str:
        return attention_backend(self.backend, device, dtype, len(self.query.weight))

    def prepare_inference(self, dtype: torch.dtype, norm: Norm | None) -> set[str]:
        device, width = self.query.weight.device, len(self.query.weight)
        sublayers = {attention_backend(self.backend, device, dtype, width, norm, adds) for adds in (False, True)}
        return {self.backend_for(device, dtype), *sublayers}  # `backend_for` gives the head's backend.
