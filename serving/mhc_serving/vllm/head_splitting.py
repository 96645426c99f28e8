"""Splits attention for tensor parallelism. vLLM takes one GPU's heads, and two families would pass it all of them."""

import copy
from typing import Any

from vllm.model_executor.layers.linear import QKVParallelLinear

_LATENT_PLAN = {"q_proj": "colwise", "q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}


def split_attention_by_head(decoder: Any, quant_config: Any) -> None:
    plan = _LATENT_PLAN if hasattr(decoder.config, "kv_lora_rank") else {}
    for index, layer in enumerate(decoder.layers):
        if hasattr(layer.self_attn, "qkv_proj"):
            _split_packed(layer.self_attn, quant_config, f"model.layers.{index}.self_attn.qkv_proj")
            plan = {"o_proj": "rowwise"}
    decoder.tp_plan.update({f"layers.*.self_attn.{name}": style for name, style in plan.items()})


def _split_packed(attention: Any, quant_config: Any, prefix: str) -> None:
    """Splits Phi-3's one projection, whose result it slices by its counts of heads."""
    config = attention.config = copy.copy(attention.config)
    sizes = config.hidden_size, attention.head_dim, config.num_attention_heads, config.num_key_value_heads
    packed = QKVParallelLinear(*sizes, bias=False, quant_config=quant_config, prefix=prefix, return_bias=False)
    attention.qkv_proj = packed
    config.num_attention_heads, attention.num_key_value_heads = packed.num_heads, packed.num_kv_heads
