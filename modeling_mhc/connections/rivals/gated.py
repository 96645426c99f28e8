"""Qwen's gated residual: n streams that never mix, read through a gate for each of their elements."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds
from mhc_kernels.gated.connect import GatedWrite, gated_backend, gated_inference_backends, gated_read, gated_write
from mhc_kernels.gated.reference import GatedWeights, logits_and_post, normalise_streams
from mhc_kernels.reference import Norm, widen

from ..collapse import expand_streams, mean_of_streams
from ..protocol import BackendModule, KernelConnection, Pending, Reading, State, settled


def _random(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(config.initializer_range * torch.randn(shape))


def gates_by_stream(streams: Tensor, weights: GatedWeights) -> dict[str, Tensor]:
    """Returns each stream's mean read gate and its write gate, under the titles that `mhc inspect` shows."""
    logits, post = logits_and_post(normalise_streams(streams, weights.norm_weight, weights.norm_eps), weights)
    return {"Reading gate, by stream": widen(logits).sigmoid().mean(-1), "Writing gate, by stream": cast(Tensor, post)}


class GatedRead(BackendModule):
    """The read of a gated residual. On its own, it is the head that collapses the streams."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        n, width, rank = config.hc_mult, config.hidden_size, max(1, config.hidden_size // 8)
        self.norm_eps, self.gain = config.rms_norm_eps, nn.Parameter(torch.zeros(n * width))
        self.down, self.up = _random(config, rank, n * width), _random(config, n * width, rank)

    def weights(self, inject: Tensor | None = None) -> GatedWeights:
        return GatedWeights(self.gain, self.down, self.up, inject, self.norm_eps)

    def forward(self, streams: Tensor) -> Tensor:
        return gated_read(streams, self.weights(), self.backend).branch_input


class _GatedWriter(NamedTuple):
    """A write that the next read can fuse."""

    backend: str

    def __call__(self, carry: State, output: Tensor) -> State:
        streams, post = carry
        return (gated_write(GatedWrite(streams, post, output), self.backend),)


@builds("gated")
class GatedConnection(KernelConnection):
    """The gated residual. Its state is the streams, and its carry is the streams and the write's gates."""

    has_own_norm = True
    hidden, head = staticmethod(mean_of_streams), staticmethod(GatedRead)

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.reader = GatedRead(config)
        self.inject = _random(config, config.hc_mult, config.hc_mult * config.hidden_size)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (expand_streams(embeddings, config.hc_mult),)

    def read(self, state: State) -> tuple[Tensor, State]:
        x, carry, _ = GatedConnection.forward(self, state)
        return x, carry

    def write(self, carry: State, output: Tensor) -> State:
        return _GatedWriter(self.backend)(carry, output)

    def forward(self, state: State | Pending, norm: Norm | None = None, recomputation: object = None) -> Reading:
        """Runs the last write, the norm and the read, as one step of the kernels.

        The sublayer has no norm of its own.
        """
        self.check_precision()
        last: Tensor | GatedWrite
        if isinstance(state, Pending) and isinstance(state.write, _GatedWriter):
            streams, last_post = state.carry
            last = GatedWrite(streams, last_post, state.output)
        else:
            (last,) = settled(state)
        x, streams, post = gated_read(last, self.reader.weights(self.inject), self.backend)
        return cast(Reading, (x, (streams, post), _GatedWriter(self.backend)))

    def weights_of(self, state: State) -> dict[str, Tensor]:
        return gates_by_stream(state[0], self.reader.weights(self.inject))

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str:
        n, size = self.inject.shape
        return gated_backend(self.backend, device, dtype, n, size // n)

    def prepare_inference(self, dtype: torch.dtype, norm: Norm | None) -> set[str]:
        return gated_inference_backends(self.backend, dtype, self.reader.weights(self.inject))
