"""A pre-norm decoder layer, with a connection around its attention and another around its MLP or MoE."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3DecoderLayer,
    DeepseekV3MoE,
    DeepseekV3TopkRouter,
)

from mhc_configuration import MHCDeepseekV3Config
from mhc_kernels.recompute import StreamTrail

from .connection import StreamMaps
from .experts import stack_saved_experts
from .kinds import BUILDERS
from .precision import FullPrecisionModule


class StreamPass:
    """What the layers share in one forward pass: the trail for recomputation, and the outputs that were asked for."""

    def __init__(self, block_size: int | None = None, keeps_streams: bool = False, keeps_maps: bool = False) -> None:
        self.trail = StreamTrail(block_size) if block_size and torch.is_grad_enabled() else None
        self.streams: list[Tensor] | None = [] if keeps_streams else None
        self.maps: list[StreamMaps] | None = [] if keeps_maps else None

    def finish(self) -> dict[str, Any]:
        """The output's fields. It keeps nothing, since a checkpointed layer holds it and will run again."""
        fields = {"hc_streams": self.streams, "hc_maps": self.maps}
        self.trail = self.streams = self.maps = None
        return {name: tuple(values) for name, values in fields.items() if values is not None}


class StreamLayer(nn.Module):
    """Comes before a stock layer among the bases."""

    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    gradient_checkpointing: bool

    def add_connections(self, config: Any, layer_idx: int) -> None:
        self.attn_hc = BUILDERS[config.hc_kind](config, 2 * layer_idx)
        self.ffn_hc = BUILDERS[config.hc_kind](config, 2 * layer_idx + 1)
        self.num_streams = self.attn_hc.num_streams
        if hasattr(self.mlp, "experts"):
            self.mlp.experts.register_load_state_dict_pre_hook(stack_saved_experts)

    def forward(self, hidden_states: Tensor, stream_pass: StreamPass | None = None, **kwargs: Any) -> Tensor:
        """Takes and returns streams `[batch, seq, n, C]`, or starts them from `[batch, seq, C]`."""

        def attention(branch_input: Tensor) -> Any:
            return self.self_attn(hidden_states=self.input_layernorm(branch_input), **kwargs)[0]

        def feed_forward(branch_input: Tensor) -> Any:
            return self.mlp(self.post_attention_layernorm(branch_input))

        shared, streams = stream_pass or StreamPass(), hidden_states
        if streams.ndim == 3:
            streams = streams.unsqueeze(-2).expand(-1, -1, self.num_streams, -1)
        if shared.streams is not None and not shared.streams:
            shared.streams.append(streams)
        # A checkpointed layer already keeps nothing but its input.
        trail = None if self.gradient_checkpointing and self.training else shared.trail
        for connection, branch in ((self.attn_hc, attention), (self.ffn_hc, feed_forward)):
            if shared.maps is None:
                streams = connection(streams, branch, trail=trail)
            else:
                streams, maps = connection(streams, branch, return_maps=True, trail=trail)
                shared.maps.append(maps)
        if shared.streams is not None:
            shared.streams.append(streams)
        return streams


class MHCDeepseekV3TopkRouter(FullPrecisionModule, DeepseekV3TopkRouter):
    """The stock router, kept in float32 by `.to()` too: bf16 would lose the routing bias's steps of 0.001."""


class MHCDeepseekV3DecoderLayer(StreamLayer, DeepseekV3DecoderLayer):
    def __init__(self, config: MHCDeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if isinstance(self.mlp, DeepseekV3MoE):
            self.mlp.gate = MHCDeepseekV3TopkRouter(config)
        self.add_connections(config, layer_idx)
