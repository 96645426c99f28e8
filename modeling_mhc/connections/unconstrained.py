"""Hyper-connections as they were before mHC: its paper's equation 5, after Zhu et al. (arXiv 2409.19606)."""

import torch
from torch import Tensor

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import builds
from mhc_kernels.reference import FREE, Settings

from .base import StreamConnection


@builds("hc")
class UnconstrainedConnection(StreamConnection):
    """H = alpha tanh(theta u^T) + b, where u is each stream under its own RMSNorm.

    `fn` is theta, with a row for pre, one for post and n for res. `scale` is alpha, and `base` is b, laid out as mHC's.
    """

    def __init__(self, config: ModelConfig, sublayer_index: int) -> None:
        n, width = config.hc_mult, config.hidden_size
        super().__init__(width, sublayer_index, n, config.hc_scale_init, None, (n + 2, width), n * (n + 2))
        self.settings = Settings(iters=1, eps=0.0, norm_eps=float(config.rms_norm_eps), gate=FREE)
        self.reset_parameters()

    def _initial_base(self, exact: bool) -> Tensor:
        n = self.num_streams
        comb = identity = torch.eye(n, device="cpu")
        own, following = identity[self.sublayer_index % n], identity[(self.sublayer_index + 1) % n]
        if self.modes[0] == "fixed":
            # With a fixed pre, only H_res can break the streams' symmetry. This offset does, and keeps their mean.
            comb = identity + 0.1 * (own - following) / n
        return torch.cat([own, identity.sum(0), comb.flatten()])
