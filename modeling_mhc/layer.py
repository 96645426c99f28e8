"""A pre-norm decoder layer, with a connection around its attention and another around its MLP or MoE."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3MoE

from mhc_configuration import MHCDeepseekV3Config
from mhc_kernels.recompute import StreamTrail

from .connection import StreamMaps
from .experts import stack_saved_experts
from .kinds import BUILDERS
from .moe import MHCDeepseekV3Experts, MHCDeepseekV3TopkRouter
from .precision import as_input_of


class StreamPass:
    """What the layers share in one forward pass: the streams' dtype, their trail, and the outputs asked for."""

    def __init__(
        self,
        block_size: int | None = None,
        keeps_streams: bool = False,
        keeps_maps: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.dtype = dtype
        self.trail = StreamTrail(block_size) if block_size and torch.is_grad_enabled() else None
        self.streams: list[Tensor] | None = [] if keeps_streams else None
        self.maps: list[StreamMaps] | None = [] if keeps_maps else None

    def start(self, embeddings: Tensor, n: int) -> Tensor:
        return embeddings.to(self.dtype or embeddings.dtype).unsqueeze(-2).expand(-1, -1, n, -1)

    def normalize(self, norm: Any, branch_input: Tensor) -> Any:
        return norm(as_input_of(norm, branch_input) if self.dtype else branch_input)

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
        shared = stream_pass or StreamPass()

        def attention(branch_input: Tensor) -> Any:
            return self.self_attn(hidden_states=shared.normalize(self.input_layernorm, branch_input), **kwargs)[0]

        def feed_forward(branch_input: Tensor) -> Any:
            return self.mlp(shared.normalize(self.post_attention_layernorm, branch_input))

        streams = shared.start(hidden_states, self.num_streams) if hidden_states.ndim == 3 else hidden_states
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


class MHCDeepseekV3DecoderLayer(StreamLayer, DeepseekV3DecoderLayer):
    def __init__(self, config: MHCDeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if isinstance(self.mlp, DeepseekV3MoE):
            self.mlp.gate.__class__, self.mlp.experts.__class__ = MHCDeepseekV3TopkRouter, MHCDeepseekV3Experts
        self.add_connections(config, layer_idx)
