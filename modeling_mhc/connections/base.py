"""What the kinds with streams share: parameters, initial biases and the way to the kernels."""

from typing import Any

import torch
from torch import Tensor

from mhc_kernels import connect
from mhc_kernels.backends import choose_backend
from mhc_kernels.recompute import StreamTrail
from mhc_kernels.reference import MapSource, Norm, Settings, Weights, split_maps

from ..precision import full_precision_parameter
from .collapse import collapse_streams, expand_streams
from .protocol import Connection, Pending, Reading, State, StreamMaps, backend_or_default, settled

CONNECTION_NAMES = ("attn_hc", "ffn_hc", "hc_head")


def is_connection_weight(name: str) -> bool:
    return not set(CONNECTION_NAMES).isdisjoint(name.split("."))


class InexactError(ValueError):
    """No initial values make these connections a plain residual one."""


def unpack_maps(maps: Tensor, n: int) -> StreamMaps:
    pre, post, comb = split_maps(maps, n)
    return StreamMaps(pre, post, comb.mT)


def gate_biases(n: int, sublayer_index: int) -> Tensor:
    """The first biases of mHC's pre and post."""
    pre = 6 * torch.eye(n, device="cpu", dtype=torch.float64)[sublayer_index % n] - 3
    return torch.cat([pre, torch.zeros_like(pre)])


def exact_gate_biases(sublayer_index: int, res: Tensor, eps: float) -> Tensor:
    """Those with which equal streams follow a plain residual network, whatever its norms' eps.

    Pre keeps its shares. Sinkhorn's eps shrinks the streams a little each time: pre undoes that, and post keeps pace.
    """
    n, row_sums = len(res), res.sum(-1)
    shares = gate_biases(n, sublayer_index)[:n].sigmoid()
    pre, post = (shares / shares.sum() / row_sums**sublayer_index).clamp(max=1) - eps, row_sums ** (sublayer_index + 1)
    if (row_sums - 1).abs().max() > 1e-4 or pre.min() <= 0:
        raise InexactError(
            "These connections cannot keep a trained model's function: the rows of their first H_res sum to "
            f"{row_sums.min():.5f} to {row_sums.max():.5f}, not 1. Lower hc_eps, or choose another hc_kind."
        )
    return torch.cat([pre, post / 2]).logit()


class StreamConnection(Connection):
    """Its state is n streams. `fn`, `base` and `scale` give the maps, through the gate that its `settings` name."""

    settings: Settings

    def __init__(
        self,
        hidden_size: int,
        sublayer_index: int,
        num_streams: int,
        scale_init: float,
        backend: str | None,
        fn_shape: tuple[int, int],
        base_size: int,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_streams = hidden_size, num_streams
        self.sublayer_index, self.scale_init = sublayer_index, scale_init
        self.backend = backend_or_default(backend)
        self.fn = full_precision_parameter(*fn_shape)
        self.base = full_precision_parameter(base_size)
        self.scale = full_precision_parameter(3)

    def _initial_base(self, exact: bool) -> Tensor:
        raise NotImplementedError

    def source(self, fn: Tensor, base: Tensor, scale: Tensor) -> MapSource:
        """Of the maps, if its parameters had these values."""
        return Weights(fn, base, scale, self.settings)

    def initial_values(self, exact: bool = False) -> dict[str, Tensor]:
        """The paper's, or with `exact` those for a model that was trained without connections."""
        return {
            "fn": torch.zeros_like(self.fn),
            "base": self._initial_base(exact).to(self.base.device, self.base.dtype),
            "scale": torch.full_like(self.scale, self.scale_init),
        }

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Gives the parameters their initial values again."""
        for name, value in self.initial_values().items():
            getattr(self, name).copy_(value)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (expand_streams(embeddings, config.hc_mult),)

    def read(self, state: State) -> tuple[Tensor, State]:
        x, carry, _ = StreamConnection.forward(self, state)
        return x, (*carry, state[0].new_empty(0))  # The reference backend's carry is wider than the streams' dtype.

    def write(self, carry: State, output: Tensor) -> State:
        streams = carry[2]
        return connect.Writer(self.backend_for(streams.device, streams.dtype), streams.dtype, None)(carry[:2], output)

    @staticmethod
    def hidden(state: State) -> Tensor:
        return collapse_streams(state[0])

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        return unpack_maps(carry[1], carry[0].shape[-2])

    def forward(self, state: State | Pending, norm: Norm | None = None, trail: StreamTrail | None = None) -> Reading:
        """The last write, the read and the norm, as one step of the kernels."""
        is_fusable = isinstance(state, Pending) and isinstance(state.write, connect.Writer)
        last: Any = state if is_fusable else settled(state)[0]
        return connect.read(last, self.source(self.fn, self.base, self.scale), self.backend, norm, trail)

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str:
        settings = getattr(self, "settings", None)
        return str(choose_backend(self.backend, device, dtype, self.num_streams, self.hidden_size, settings))

    def extra_repr(self) -> str:
        return f"{self.num_streams} x {self.hidden_size}, backend={self.backend}"
