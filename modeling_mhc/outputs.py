"""DeepSeek-V3's outputs, with two more fields at the end.

`hc_streams`: with `output_hc_streams=True`, `[batch, seq, n, C]` before the first layer and after each one.
`hc_maps`: with `output_hc_maps=True`, one `StreamMaps` for each sublayer. Layer l has 2l and 2l + 1.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    SequenceClassifierOutputWithPast,
)

from .connections.base import StreamMaps


@dataclass
class MHCModelOutput(MoeModelOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


@dataclass
class MHCCausalLMOutput(MoeCausalLMOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


@dataclass
class MHCSequenceClassifierOutput(SequenceClassifierOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


def averaged_hidden_states(output: Any) -> dict[str, Any]:
    """Transformers records the layers' streams, but tools that read `hidden_states` expect `[batch, seq, C]`."""
    fields = dict(output.items())
    if "hidden_states" in fields:
        states = fields["hidden_states"]
        fields["hidden_states"] = tuple(x.mean(-2) if x is not None and x.ndim == 4 else x for x in states)
    return fields
