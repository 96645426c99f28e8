"""Transformers' own mHC layers on our kernels.

Each class has its base's name, because `device_map` and FSDP find layers by name.
"""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.glm5_next import modeling_glm5_next as glm

from mhc_kernels.connect import connect
from mhc_kernels.reference import Branch

from ..connections.discovery import stock_weights
from ..hf_compat import CACHE, LINEAR_CACHE


class _FusedConnection:
    backend: str

    def forward(self: Any, hidden_streams: Tensor, branch: Branch | None = None) -> Any:
        """With no branch, it answers as the stock one does."""
        if branch is None:
            return super().forward(hidden_streams)  # type: ignore[misc]
        return connect(hidden_streams, branch, stock_weights(self), self.backend)[0]


class DeepseekV4HyperConnection(_FusedConnection, v4.DeepseekV4HyperConnection):
    pass


class Glm5NextTextHyperConnection(_FusedConnection, glm.Glm5NextTextHyperConnection):
    pass


class DeepseekV4DecoderLayer(v4.DeepseekV4DecoderLayer):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        streams = self.attn_hc(
            hidden_states, lambda x: self.self_attn(hidden_states=self.input_layernorm(x), **kwargs)[0]
        )
        return self.ffn_hc(streams, lambda x: self.mlp(self.post_attention_layernorm(x), input_ids=input_ids))


class Glm5NextTextDecoderLayer(glm.Glm5NextTextDecoderLayer):
    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        chosen_tokens = None

        def attention(x: Tensor) -> Any:
            nonlocal chosen_tokens
            if self.block_type == "linear_attention":
                unused = ("position_ids", "position_embeddings", "use_cache", "prev_topk_indices")
                taken = {
                    LINEAR_CACHE if key == CACHE else key: value for key, value in kwargs.items() if key not in unused
                }
                return self.self_attn(hidden_states=self.input_layernorm(x), **taken)
            output, _, chosen_tokens = self.self_attn(
                hidden_states=self.input_layernorm(x), **{"use_cache": False} | kwargs
            )
            return output

        streams = self.attn_hc(hidden_states, attention)
        return self.ffn_hc(streams, lambda x: self.mlp(self.post_attention_layernorm(x))), chosen_tokens


CONNECTION_OF: dict[Any, Any] = {
    DeepseekV4DecoderLayer: DeepseekV4HyperConnection,
    Glm5NextTextDecoderLayer: Glm5NextTextHyperConnection,
}
