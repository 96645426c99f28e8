"""Recognises the connections of Transformers' own models, and reads their weights as the kernels take them."""

from typing import Any, Literal

import torch
from torch import nn

from mhc_kernels.reference import IDENTITY, Settings, Weights

from ..hf_compat import norm_eps

Design = Literal["mhc", "identity", "gated", "attention"]

# Classes are matched by the suffix of their name, so their modules need not be imported. The first match wins.
_DESIGNS: dict[str, Design] = {
    "HYV4HyperConnection": "identity",
    "HYV4VLHyperConnection": "identity",
    "DeepseekV4HyperConnection": "mhc",
    "Glm5NextTextHyperConnection": "mhc",
    "TextGatedResidual": "gated",
    "BlockAttentionResidual": "attention",
}


def design_of(module: nn.Module) -> Design | None:
    """Returns the design of one of Transformers' own connections, even if fused or sharded, or else None."""
    for base in type(module).__mro__:
        if base.__module__.startswith("transformers.models."):
            return next((design for ending, design in _DESIGNS.items() if base.__name__.endswith(ending)), None)
    return None


def mhc_weights(connection: Any) -> Weights:
    settings = Settings(connection.hc_sinkhorn_iters, connection.hc_eps, norm_eps(connection.input_norm))
    return Weights(connection.fn, connection.base, connection.scale, settings)


def identity_weights(connection: Any) -> Weights:
    eps, magnitude, scale = connection.hc_eps, float(connection.hc_post_magnitude), connection.scale
    settings = Settings(
        1, eps, norm_eps(connection.input_norm), gate=IDENTITY, post_magnitude=magnitude, post_offset=eps
    )
    # This gate never uses the third scale.
    return Weights(connection.fn, connection.base, torch.cat((scale, scale))[:3], settings)
