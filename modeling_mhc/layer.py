"""DeepSeek-V3's decoder layer, with a connection around its attention and another around its MLP or MoE."""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3DecoderLayer,
    DeepseekV3MoE,
    DeepseekV3TopkRouter,
)

from mhc_configuration import MHCDeepseekV3Config
from mhc_kernels.recompute import StreamTrail

from .experts import stack_saved_experts
from .kinds import BUILDERS
from .precision import FullPrecisionModule


class MHCDeepseekV3TopkRouter(FullPrecisionModule, DeepseekV3TopkRouter):
    """The stock router, kept in float32 by `.to()` too: bf16 would lose the routing bias's steps of 0.001."""


class MHCDeepseekV3DecoderLayer(DeepseekV3DecoderLayer):
    def __init__(self, config: MHCDeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if isinstance(self.mlp, DeepseekV3MoE):
            self.mlp.gate = MHCDeepseekV3TopkRouter(config)
            self.mlp.experts.register_load_state_dict_pre_hook(stack_saved_experts)
        self.attn_hc = BUILDERS[config.hc_kind](config, 2 * layer_idx)
        self.ffn_hc = BUILDERS[config.hc_kind](config, 2 * layer_idx + 1)

    def forward(
        self,
        hidden_states: Tensor,
        output_hc_maps: bool = False,
        stream_trail: StreamTrail | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Takes and returns streams `[batch, seq, n, C]`. `kwargs` go to the attention."""

        def attention(branch_input: Tensor) -> Any:
            return self.self_attn(hidden_states=self.input_layernorm(branch_input), **kwargs)[0]

        def feed_forward(branch_input: Tensor) -> Any:
            return self.mlp(self.post_attention_layernorm(branch_input))

        if self.gradient_checkpointing and self.training:
            stream_trail = None  # The layer already keeps nothing but its input.
        streams = hidden_states
        for connection, branch in ((self.attn_hc, attention), (self.ffn_hc, feed_forward)):
            # The model's recorder picks the maps out of the connection's result, as it does attention weights.
            result = connection(streams, branch, return_maps=output_hc_maps, trail=stream_trail)
            streams = result[0] if output_hc_maps else result
        return streams
