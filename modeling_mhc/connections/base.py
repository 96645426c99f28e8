"""Defines what the kinds with streams share: parameters, initial biases and the call into the kernels."""

import math
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor

from mhc_kernels import connect
from mhc_kernels.backends import BACKENDS, usable_backend
from mhc_kernels.recompute import RecomputationState
from mhc_kernels.reference import FREE, IDENTITY, MapSource, Norm, Settings, Weights, split_maps

from ..precision import full_precision_parameter
from .collapse import expand_streams, mean_of_streams
from .protocol import Connection, Pending, Reading, State, StreamMaps, backend_or_default, settled

CONNECTION_NAMES = ("attn_hc", "ffn_hc", "hc_head")
# This adds the names that Qwen4 and Inkling 2 use. DeepSeek-V4, GLM and HY use the same names as we do.
ALL_CONNECTION_NAMES = (
    *CONNECTION_NAMES,
    *("attn_hyper_connection", "mlp_hyper_connection", "hyper_connection_mixer"),
    *("attention_input", "mlp_input", "final_input", "message_input"),
    *("q_message_gate", "k_message_gate", "v_message_gate", "mlp_message_gate"),
)


def is_connection_weight(name: str) -> bool:
    return not set(ALL_CONNECTION_NAMES).isdisjoint(name.split("."))


class InexactError(ValueError):
    """No initial values make these connections a plain residual one."""


def unpack_maps(maps: Tensor, n: int) -> StreamMaps:
    pre, post, comb = split_maps(maps, n)
    return StreamMaps(pre, post, comb.mT)


def gate_biases(n: int, sublayer_index: int) -> Tensor:
    """Returns the initial biases of mHC's pre and post."""
    pre = 6 * torch.eye(n, device="cpu", dtype=torch.float64)[sublayer_index % n] - 3
    return torch.cat([pre, torch.zeros_like(pre)])


def exact_gate_biases(sublayer_index: int, res: Tensor, eps: float) -> Tensor:
    """Returns biases with which equal streams follow a plain residual network exactly, whatever its norms' eps.

    Pre keeps its ratios. Sinkhorn's eps shrinks the streams a little each time: pre undoes that, and post keeps pace.
    """
    n, row_sums = len(res), res.sum(-1)
    gates = gate_biases(n, sublayer_index)[:n].sigmoid()
    pre, post = (gates / gates.sum() / row_sums**sublayer_index).clamp(max=1) - eps, row_sums ** (sublayer_index + 1)
    if (row_sums - 1).abs().max() > 1e-4 or pre.min() <= 0:
        raise InexactError(
            "These connections cannot keep a trained model's function: the rows of their initial H_res sum to "
            f"{row_sums.min():.5f} to {row_sums.max():.5f}, not 1. Lower hc_eps, or choose another hc_kind."
        )
    return torch.cat([pre, post / 2]).logit()


class StreamConnection(Connection):
    """Its state is n streams. `fn`, `base` and `scale` give the maps, through the gate that its `settings` name."""

    settings: Settings
    has_maps, hidden = True, staticmethod(mean_of_streams)
    hidden_size: int
    modes: tuple[str, ...] = ("dynamic",) * 3  # (pre, post, res)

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
        self._fn_shape, self._base_size = fn_shape, base_size  # The full sizes, when every map is dynamic.
        self.fn = full_precision_parameter(*fn_shape)
        self.base = full_precision_parameter(base_size)
        self.scale = full_precision_parameter(3)

    @property
    def no_weight_decay(self) -> Collection[str]:  # type: ignore[override]
        """Decay would pull the maps away from their start, which is a plain residual connection."""
        return ("scale",) if self.base is None else ("base", "scale")

    def _initial_base(self, exact: bool) -> Tensor:
        raise NotImplementedError

    def restrict(self, *modes: str) -> None:
        """Sets each map's mode.

        Only a dynamic map keeps its rows of `fn`, and a fixed one loses those of `base` too.
        """
        if modes == self.modes:
            return
        self.modes = modes
        if modes[2] == "fixed" and not self._is_unconstrained:
            self._never_mix()
        fn_rows, base_rows = self._rows()
        rows = sum(size for size, mode in zip(fn_rows, modes, strict=True) if mode == "dynamic")
        size = sum(size for size, mode in zip(base_rows, modes, strict=True) if mode != "fixed")
        self.register_parameter("fn", full_precision_parameter(rows, self._fn_shape[1]) if rows else None)
        self.register_parameter("base", full_precision_parameter(size) if size else None)
        self.reset_parameters()

    def _never_mix(self) -> None:
        self.settings = self.settings._replace(gate=IDENTITY)
        self._fn_shape, self._base_size = (2 * self.num_streams, self._fn_shape[1]), 2 * self.num_streams

    @property
    def _is_unconstrained(self) -> bool:
        return hasattr(self, "settings") and self.settings.gate == FREE

    def _rows(self) -> tuple[list[int], list[int]]:
        """Returns each map's number of rows, in a whole `fn` and in a whole `base`."""
        n = self.num_streams
        in_base = [n, n, self._base_size - 2 * n]
        return [1, 1, n] if self._is_unconstrained else in_base, in_base

    def _fixed_base(self, like: Tensor) -> list[Tensor]:
        """Returns the biases that give the fixed maps: 1/n, ones and I."""
        n = self.num_streams
        if self._is_unconstrained:
            return [like.new_full([n], 1 / n), like.new_ones(n), like.new_ones(n).diag().flatten()]
        share = 1 / n - (self.settings.offset if hasattr(self, "settings") else 0)
        return [like.new_full([n], math.log(share / max(1 - share, 1e-12))), like.new_zeros(n), like.new_zeros(0)]

    def source(self, fn: Any = None, base: Any = None, scale: Any = None) -> MapSource:
        """Returns the source of the maps for these parameters.

        Rows that the connection lacks are filled with constants.
        """
        if self.modes == StreamConnection.modes:
            return self._source(fn, base, scale)
        fns, bases, fn_at, base_at = [], self._fixed_base(scale), 0, 0
        for index, (mode, fn_rows, base_rows) in enumerate(zip(self.modes, *self._rows(), strict=True)):
            if mode == "dynamic" and fn_rows:
                fns.append(fn[fn_at : (fn_at := fn_at + fn_rows)])
            else:
                fns.append(scale.new_zeros(fn_rows, self._fn_shape[1]))
            if mode != "fixed" and base_rows:
                bases[index] = base[base_at : (base_at := base_at + base_rows)]
        return self._source(torch.cat(fns), torch.cat(bases), scale)

    def _source(self, fn: Tensor, base: Tensor, scale: Tensor) -> MapSource:
        return Weights(fn, base, scale, self.settings)

    def initial_values(self, exact: bool = False) -> dict[str, Tensor]:
        """Returns the paper's initialisation, or with `exact` the one for a model trained without connections."""
        parts = self._initial_base(exact)[: self._base_size].split(self._rows()[1])
        learned = [part for part, mode in zip(parts, self.modes, strict=True) if mode != "fixed"]
        values = {"scale": torch.full_like(self.scale, self.scale_init)}
        if self.fn is not None:
            values["fn"] = torch.zeros_like(self.fn)
        if self.base is not None:
            values["base"] = torch.cat(learned).to(self.base.device, self.base.dtype)
        return values

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Resets the parameters to their initial values."""
        for name, value in self.initial_values().items():
            getattr(self, name).copy_(value)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return (expand_streams(embeddings, config.hc_mult),)

    def read(self, state: State) -> tuple[Tensor, State]:
        x, carry, writer = StreamConnection.forward(self, state)
        # A carry holds only tensors, so an empty one tells `write` the streams' dtype and, by its length, the backend.
        return x, (*carry, state[0].new_empty(BACKENDS.index(cast(connect.Writer, writer).backend), 0))

    def write(self, carry: State, output: Tensor) -> State:
        mixed, maps, marker = carry
        return connect.Writer(BACKENDS[len(marker)], marker.dtype, None, self._is_delayed)((mixed, maps), output)

    @property
    def _is_delayed(self) -> bool:
        return hasattr(self, "settings") and self.settings.is_delayed

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        return unpack_maps(carry[1], carry[0].shape[-2])

    def forward(
        self, state: State | Pending, norm: Norm | None = None, recomputation: RecomputationState | None = None
    ) -> Reading:
        """Runs the last write, the read and the norm, as one step of the kernels."""
        self.check_precision()
        is_fusable = isinstance(state, Pending) and isinstance(state.write, connect.Writer)
        given: Any = state if is_fusable else settled(state)
        read_maps = (given.carry if is_fusable else given)[1] if self._is_delayed else None
        source = self.source(self.fn, self.base, self.scale)
        reading = connect.read(given if is_fusable else given[0], source, self.backend, norm, recomputation, read_maps)
        return cast(Reading, reading)

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str:
        """Returns the backend that can run on such streams. Each step is still checked before its first launch."""
        return usable_backend(self.backend, device, dtype, self.num_streams, self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.num_streams} x {self.hidden_size}, backend={self.backend}"
