"""Each upgraded family's decoder. They differ only in the masks and the rotary embeddings that their layers get."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache
from transformers.masking_utils import (
    create_bidirectional_mask,
    create_causal_mask,
    create_sliding_window_causal_mask,
)

from ..decoder import StreamDecoder
from ..hf_compat import bidirectional_window_mask
from ..layers.attention_inputs import attention_inputs

_SLIDING = "sliding_attention"


class _ByLayerType(StreamDecoder):
    """Each layer has full or sliding-window attention."""

    def _attention_inputs(
        self, embeddings: Tensor, attention_mask: Any, position_ids: Tensor | None, cache: Cache | None
    ) -> list[dict[str, Any]]:
        layer_types, by_type = self.layer_types(), {}
        for layer_type in dict.fromkeys(layer_types):
            # With a static cache, `generate` builds the mask for each layer type itself.
            is_prebuilt = isinstance(attention_mask, dict)
            create_mask = partial(_prebuilt_mask, layer_type) if is_prebuilt else self.mask_function(layer_type)
            rotary_emb = self.rotary_function(layer_type)
            by_type[layer_type] = attention_inputs(
                self.config, rotary_emb, embeddings, attention_mask, position_ids, cache, create_mask
            )
        return [by_type[layer_type] for layer_type in layer_types]

    def layer_types(self) -> Any:
        return self.config.layer_types

    def mask_function(self, layer_type: str) -> Any:
        return create_sliding_window_causal_mask if layer_type == _SLIDING else create_causal_mask

    def rotary_function(self, layer_type: str) -> Any:
        return self.rotary_emb


def _prebuilt_mask(layer_type: str, attention_mask: dict[str, Any], **_: object) -> Any:
    return attention_mask[layer_type]


class _WithOneWindow(_ByLayerType):
    """All layers have sliding-window attention, or none has."""

    def layer_types(self) -> Any:
        return ["full_attention" if self.config.sliding_window is None else _SLIDING] * self.config.num_hidden_layers


class _Gemma3(_ByLayerType):
    def mask_function(self, layer_type: str) -> Any:
        if not self.config.use_bidirectional_attention:
            return super().mask_function(layer_type)
        return bidirectional_window_mask if layer_type == _SLIDING else create_bidirectional_mask

    def rotary_function(self, layer_type: str) -> Any:
        return partial(self.rotary_emb, layer_type=layer_type)


DECODERS: dict[str, type[StreamDecoder]] = {
    "mhc_llama": StreamDecoder,
    "mhc_mistral": _WithOneWindow,
    "mhc_mixtral": _WithOneWindow,
    "mhc_qwen2": _ByLayerType,
    "mhc_qwen3": _ByLayerType,
    "mhc_qwen3_moe": _WithOneWindow,
    "mhc_smollm3": _ByLayerType,
    "mhc_phi3": _WithOneWindow,
    "mhc_gemma3_text": _Gemma3,
    "mhc_olmo2": StreamDecoder,
}
