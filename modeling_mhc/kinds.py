"""Builds the connection that `hc_kind` names. A new kind is one entry here and one in the config's `HC_KINDS`."""

from collections.abc import Callable

from mhc_configuration import MHCDeepseekV3Config

from .connection import HyperConnection, ResidualConnection

Connection = HyperConnection | ResidualConnection


def _mhc(config: MHCDeepseekV3Config, sublayer_index: int) -> Connection:
    return HyperConnection(
        config.hidden_size,
        sublayer_index,
        num_streams=config.hc_mult,
        iters=config.hc_sinkhorn_iters,
        eps=config.hc_eps,
        norm_eps=config.rms_norm_eps,
        scale_init=config.hc_scale_init,
    )


BUILDERS: dict[str, Callable[[MHCDeepseekV3Config, int], Connection]] = {
    "mhc": _mhc,
    "residual": lambda config, sublayer_index: ResidualConnection(),
}
