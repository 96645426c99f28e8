"""What the kinds with streams share: parameters, initial biases and the way to the kernels."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_kernels.backends import check_backend
from mhc_kernels.connect import connect
from mhc_kernels.recompute import StreamTrail
from mhc_kernels.reference import Branch, Projector, split_maps

from ..precision import FullPrecisionModule, full_precision_parameter

CONNECTION_NAMES = ("attn_hc", "ffn_hc", "hc_head")


def is_connection_weight(name: str) -> bool:
    return not set(CONNECTION_NAMES).isdisjoint(name.split("."))


class InexactError(ValueError):
    """No initial values make these connections a plain residual one."""


class StreamMaps(NamedTuple):
    """Each token's maps, as in the paper: `new[j] = sum_i res[j, i] x[i] + post[j] F(sum_i pre[i] x[i])`."""

    pre: Tensor  # [..., n]
    post: Tensor  # [..., n]
    res: Tensor  # [..., n, n]


def unpack_maps(maps: Tensor, n: int) -> StreamMaps:
    pre, post, comb = split_maps(maps, n)
    return StreamMaps(pre, post, comb.mT)


def backend_or_default(backend: str | None) -> str:
    if backend is not None:
        return check_backend(backend)
    return check_backend(os.environ.get("MHC_BACKEND") or "auto", "MHC_BACKEND")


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


class StreamConnection(FullPrecisionModule):
    """What every kind with streams has: `fn`, `base`, `scale` and a backend. A subclass says how they give the maps."""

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

    def _make_maps(self, streams: Tensor, project: Projector) -> Tensor:
        """`[..., 2n + n^2]`: pre, post, comb."""
        raise NotImplementedError

    def _connect(self, streams: Tensor, branch: Branch, trail: StreamTrail | None) -> tuple[Tensor, Tensor]:
        if streams.shape[-2:] != (self.num_streams, self.hidden_size):
            expected = f"[..., {self.num_streams}, {self.hidden_size}]"
            raise ValueError(f"streams must have shape {expected}; got {list(streams.shape)}.")
        return connect(streams, branch, self._make_maps, self.backend, trail)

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

    def forward(
        self, streams: Tensor, branch: Branch, *, return_maps: bool = False, trail: StreamTrail | None = None
    ) -> Tensor | tuple[Tensor, StreamMaps]:
        """Takes streams `[..., n, C]` through `branch`, which maps `[..., C]` to `[..., C]` and has its own norm.

        With `return_maps` the result is the pair (streams, maps). `trail` is for the models' own use.
        """
        streams, maps = self._connect(streams, branch, trail)
        return (streams, unpack_maps(maps, self.num_streams)) if return_maps else streams

    def extra_repr(self) -> str:
        return f"{self.num_streams} x {self.hidden_size}, backend={self.backend}"
