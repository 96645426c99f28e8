"""The paper's connection, whose maps are computed inside the kernels."""

from typing import Any

import torch
from torch import Tensor

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import builds
from mhc_kernels.connect import checked_settings
from mhc_kernels.reference import Branch, sinkhorn

from .base import StreamConnection, exact_gate_biases, gate_biases
from .protocol import StreamMaps


class SinkhornConnection(StreamConnection):
    """mHC, as a model's layer uses it."""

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
        sinkhorn_order: str = "columns_first",
        eps_placement: str = "everywhere",
        clamp_min: float | None = None,
        clamp_max: float | None = None,
    ) -> None:
        if hidden_size < 1 or num_streams < 1:
            raise ValueError(f"hidden_size and num_streams must be at least 1; got {hidden_size} and {num_streams}.")
        rows = num_streams * (num_streams + 2)
        fn_shape = rows, num_streams * hidden_size
        super().__init__(hidden_size, sublayer_index, num_streams, scale_init, backend, fn_shape, rows)
        self.settings = checked_settings(iters, eps, norm_eps, sinkhorn_order, eps_placement, clamp_min, clamp_max)
        self.reset_parameters()

    def _initial_base(self, exact: bool) -> Tensor:
        comb = 6 * torch.eye(self.num_streams, device="cpu", dtype=torch.float64) - 3
        if exact:
            res = comb.sign().clamp(min=0) if self.modes[2] == "fixed" else sinkhorn(comb, self.settings).mT
            gates = exact_gate_biases(self.sublayer_index, res, self.settings.offset)
        else:
            gates = gate_biases(self.num_streams, self.sublayer_index)
        return torch.cat([gates, comb.flatten()])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, iters={self.settings.iters}"


class HyperConnection(SinkhornConnection):
    """One mHC connection, with the parameters `fn`, `base` and `scale` of Transformers' DeepSeek-V4.

    It starts out as a plain residual connection on each stream.

    Args:
        hidden_size: C, the width of a stream.
        sublayer_index: Its place among the model's connections, from 0. Connection k starts by reading mostly
            stream k mod n, which is what lets the streams grow apart.
        num_streams: n, the number of streams.
        iters, eps, norm_eps, sinkhorn_order, eps_placement, clamp_min, clamp_max: As in `mhc_kernels.hyper_connect`.
        scale_init: The initial value of `scale`.
        backend: As in `hyper_connect`. The default is `$MHC_BACKEND`, or else "auto".
    """

    def forward(  # type: ignore[override]
        self, streams: Tensor, branch: Branch, *, return_maps: bool = False
    ) -> Tensor | tuple[Tensor, StreamMaps]:
        """Runs a sublayer inside this connection, in place of `x + branch(x)`.

        Args:
            streams: The residual streams, `[..., n, C]`.
            branch: The sublayer with its pre-norm, from `[..., C]` to `[..., C]`.
            return_maps: Whether to return the maps too: `pre` and `post`, each `[..., n]`, and `res`, `[..., n, n]`.

        Returns:
            The new streams `[..., n, C]`, or with `return_maps` the pair (streams, maps).
        """
        if streams.shape[-2:] != (self.num_streams, self.hidden_size):
            expected = f"[..., {self.num_streams}, {self.hidden_size}]"
            raise ValueError(f"streams must have shape {expected}; got {list(streams.shape)}.")
        x, carry, write = super().forward((streams,))
        (streams,) = write(carry, branch(x))
        return (streams, self.maps(carry)) if return_maps else streams


def sinkhorn_options(config: ModelConfig) -> dict[str, Any]:
    return {
        "num_streams": config.hc_mult,
        "iters": config.hc_sinkhorn_iters,
        "eps": config.hc_eps,
        "norm_eps": config.rms_norm_eps,
        "scale_init": config.hc_scale_init,
        "sinkhorn_order": config.hc_sinkhorn_order,
        "eps_placement": config.hc_eps_placement,
        "clamp_min": config.hc_clamp_min,
        "clamp_max": config.hc_clamp_max,
    }


@builds("mhc")
def _build_mhc(config: ModelConfig, sublayer_index: int) -> SinkhornConnection:
    return SinkhornConnection(config.hidden_size, sublayer_index, **sinkhorn_options(config))
