"""Each upgraded family's layer. Most are laid out as DeepSeek-V3's is."""

from typing import Any

from torch import Tensor
from transformers.models.gemma3.modeling_gemma3 import Gemma3DecoderLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
from transformers.models.mixtral.modeling_mixtral import MixtralDecoderLayer
from transformers.models.olmo2.modeling_olmo2 import Olmo2DecoderLayer
from transformers.models.phi3.modeling_phi3 import Phi3DecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer
from transformers.models.smollm3.modeling_smollm3 import SmolLM3DecoderLayer

from ..balancing import Balancing
from ..layers.layer import StreamLayer


class MHCLlamaDecoderLayer(StreamLayer, LlamaDecoderLayer): ...


class MHCMistralDecoderLayer(StreamLayer, MistralDecoderLayer): ...


class MHCMixtralDecoderLayer(StreamLayer, MixtralDecoderLayer): ...


class MHCQwen2DecoderLayer(StreamLayer, Qwen2DecoderLayer): ...


class MHCQwen3DecoderLayer(StreamLayer, Qwen3DecoderLayer): ...


class MHCQwen3MoeDecoderLayer(StreamLayer, Qwen3MoeDecoderLayer): ...


class MHCSmolLM3DecoderLayer(StreamLayer, SmolLM3DecoderLayer): ...


class MHCPhi3DecoderLayer(StreamLayer, Phi3DecoderLayer):
    def attend(self, x: Tensor, **kwargs: Any) -> Any:
        return self.resid_attn_dropout(super().attend(x, **kwargs))

    def feed_forward(self, x: Tensor, balancing: Balancing) -> Any:
        return self.resid_mlp_dropout(self.mlp(x))


class _WithPostNorms(StreamLayer):
    post_feedforward_layernorm: Any

    def attend(self, x: Tensor, **kwargs: Any) -> Any:
        return self.post_attention_layernorm(super().attend(x, **kwargs))

    def feed_forward(self, x: Tensor, balancing: Balancing) -> Any:
        return self.post_feedforward_layernorm(self.mlp(x))


class MHCGemma3DecoderLayer(_WithPostNorms, Gemma3DecoderLayer):
    norm_weight_offset = 1.0

    def pre_norms(self) -> tuple[Any, Any]:
        return self.input_layernorm, self.pre_feedforward_layernorm


class MHCOlmo2DecoderLayer(_WithPostNorms, Olmo2DecoderLayer):
    def pre_norms(self) -> tuple[Any, Any]:
        return None, None


LAYERS: dict[str, type[StreamLayer]] = {
    "mhc_llama": MHCLlamaDecoderLayer,
    "mhc_mistral": MHCMistralDecoderLayer,
    "mhc_mixtral": MHCMixtralDecoderLayer,
    "mhc_qwen2": MHCQwen2DecoderLayer,
    "mhc_qwen3": MHCQwen3DecoderLayer,
    "mhc_qwen3_moe": MHCQwen3MoeDecoderLayer,
    "mhc_smollm3": MHCSmolLM3DecoderLayer,
    "mhc_phi3": MHCPhi3DecoderLayer,
    "mhc_gemma3_text": MHCGemma3DecoderLayer,
    "mhc_olmo2": MHCOlmo2DecoderLayer,
}
