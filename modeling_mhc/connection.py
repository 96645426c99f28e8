"""The connections around a sublayer. Each is called as `connection(streams, branch)` and returns new streams."""

import os
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mhc_kernels.backends import check_backend
from mhc_kernels.connect import checked_settings, connect_with_maps
from mhc_kernels.recompute import StreamTrail
from mhc_kernels.reference import Branch, split_maps

from .precision import FullPrecisionModule, full_precision_parameter


class StreamMaps(NamedTuple):
    """Each token's maps, as in the paper: `new[j] = sum_i res[j, i] x[i] + post[j] F(sum_i pre[i] x[i])`."""

    pre: Tensor  # [..., n]
    post: Tensor  # [..., n]
    res: Tensor  # [..., n, n]


class HyperConnection(FullPrecisionModule):
    """One mHC connection, with the parameters `fn`, `base` and `scale` of Transformers' DeepSeek-V4.

    It starts out as a plain residual connection on each stream.

    Args:
        hidden_size: C, the width of a stream.
        sublayer_index: Its place among the model's connections, from 0. Connection k starts by reading mostly
            stream k mod n, which is what lets the streams grow apart.
        num_streams: n.
        iters, eps, norm_eps: As in `mhc_kernels.hyper_connect`.
        scale_init: The first value of `scale`.
        backend: As in `hyper_connect`. The default is `$MHC_BACKEND`, or else "auto".
    """

    def __init__(
        self,
        hidden_size: int,
        sublayer_index: int,
        *,
        num_streams: int = 4,
        iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        scale_init: float = 0.01,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if hidden_size < 1 or num_streams < 1:
            raise ValueError(f"hidden_size and num_streams must be at least 1; got {hidden_size} and {num_streams}.")
        self.hidden_size, self.num_streams = hidden_size, num_streams
        self.sublayer_index, self.scale_init = sublayer_index, scale_init
        self.settings = checked_settings(iters, eps, norm_eps)
        if backend is None:
            backend = check_backend(os.environ.get("MHC_BACKEND") or "auto", "MHC_BACKEND")
        self.backend = check_backend(backend)

        rows = num_streams * (num_streams + 2)
        self.fn = full_precision_parameter(rows, num_streams * hidden_size)
        self.base = full_precision_parameter(rows)
        self.scale = full_precision_parameter(3)
        self.reset_parameters()

    def _initial_values(self) -> list[tuple[Tensor, Tensor]]:
        identity = torch.eye(self.num_streams, device=self.base.device)
        pre, comb = 6 * identity[self.sublayer_index % self.num_streams] - 3, 6 * identity - 3
        return [
            (self.fn, torch.zeros_like(self.fn)),
            (self.base, torch.cat([pre, torch.zeros_like(pre), comb.flatten()])),
            (self.scale, torch.full_like(self.scale, self.scale_init)),
        ]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for parameter, value in self._initial_values():
            parameter.copy_(value)

    def forward(
        self, streams: Tensor, branch: Branch, *, return_maps: bool = False, trail: StreamTrail | None = None
    ) -> Tensor | tuple[Tensor, StreamMaps]:
        """Takes streams `[..., n, C]` through `branch`, which maps `[..., C]` to `[..., C]` and has its own norm.

        With `return_maps` the result is the pair (streams, maps). `trail` is for the models' own use.
        """
        streams, maps = connect_with_maps(
            streams, branch, self.fn, self.base, self.scale, self.settings, self.backend, trail
        )
        if not return_maps:
            return streams
        pre, post, comb = split_maps(maps, self.num_streams)
        return streams, StreamMaps(pre, post, comb.mT)

    def extra_repr(self) -> str:
        return f"{self.num_streams} x {self.hidden_size}, iters={self.settings.iters}, backend={self.backend}"


class ResidualConnection(nn.Module):
    """x + F(x) on a single stream: the baseline."""

    num_streams = 1

    def forward(
        self, streams: Tensor, branch: Branch, *, return_maps: bool = False, trail: StreamTrail | None = None
    ) -> Tensor | tuple[Tensor, StreamMaps]:
        hidden_states = streams.squeeze(-2)
        streams = (hidden_states + branch(hidden_states)).unsqueeze(-2)
        if not return_maps:
            return streams
        ones = streams.new_ones(streams.shape[:-1], dtype=torch.float32)
        return streams, StreamMaps(ones, ones, ones.unsqueeze(-1))
