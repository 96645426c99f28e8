"""Transformers' own mHC models, at the width of `small`, with and without `use_fused_kernels`."""

import copy
from typing import Any

import torch
from transformers import (
    DeepseekV4Config,
    DeepseekV4ForCausalLM,
    Glm5NextConfig,
    Glm5NextForConditionalGeneration,
    PreTrainedModel,
)

from modeling_mhc import use_fused_kernels
from models import random_tokens
from timing import Step

_SIZES: dict[str, Any] = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "q_lora_rank": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "index_n_heads": 4,
    "index_head_dim": 64,
    "pad_token_id": None,
}


def _deepseek_v4() -> PreTrainedModel:
    attention = ["compressed_sparse_attention", "heavily_compressed_attention"] * 2
    config = DeepseekV4Config(
        **_SIZES, head_dim=64, o_groups=2, o_lora_rank=128, layer_types=attention, mlp_layer_types=["moe"] * 4
    )
    return DeepseekV4ForCausalLM(config)


def _glm5_next() -> PreTrainedModel:
    text = _SIZES | {
        "layer_types": ["linear_attention"] * 3 + ["indexed_attention"],
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "intermediate_size": 1536,
        "num_key_value_heads": 8,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "linear_num_heads": 8,
        "linear_head_dim": 64,
    }
    # It never runs, but the class with the language-model head has one.
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 16}
    vision["projection_intermediate_size"] = 16
    return Glm5NextForConditionalGeneration(Glm5NextConfig(text_config=text, vision_config=vision))


BUILDERS = {"deepseek_v4": _deepseek_v4, "glm5_next": _glm5_next}


def with_and_without_kernels(model: PreTrainedModel) -> dict[str, PreTrainedModel]:
    """On the same weights in memory."""
    fused = use_fused_kernels(copy.deepcopy(model))
    fused.load_state_dict(model.state_dict(), assign=True)
    return {"fused": fused, "as Transformers runs it": model}


def decoding_step(model: PreTrainedModel, context: int) -> Step:
    """These caches cannot be cropped, so the context grows, for both contenders alike."""
    tokens = random_tokens(model, 1, context)
    with torch.no_grad():
        cache = model.eval()(tokens, use_cache=True).cache
    return torch.no_grad()(lambda: model(tokens[:, -1:], cache=cache, use_cache=True))
