"""Transformers' own models with a residual design, with and without `use_fused_kernels`.

Each has C = 1024 and 12 layers with thin sublayers, so that its connections are much of the work. Attention has 4 heads
of 32, an indexer picks 128 tokens, an MLP or an expert is 128 wide, 2 of 4 experts are active, and the vocabulary is
1024. The kinds of attention alternate as in each type's default config. Qwen's rank is 160, which is the released share
of C. Inkling has six blocks of two layers, and its looped form runs the middle four layers three times.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from modeling_mhc import use_fused_kernels
from models import random_tokens
from timing import Step

_WIDTH, _LAYERS, _HEADS, _HEAD_SIZE, _THIN = 1024, 12, 4, 32, 128
_SIZES: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": _WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _HEADS,
    "head_dim": _HEAD_SIZE,
    "intermediate_size": _THIN,
    "moe_intermediate_size": _THIN,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_INDEXED = {
    "n_routed_experts": 4,
    "q_lora_rank": _THIN,
    "index_n_heads": _HEADS,
    "index_head_dim": _HEAD_SIZE,
    "index_topk": _THIN,
}
_LATENT = _INDEXED | {"kv_lora_rank": _THIN, "v_head_dim": _HEAD_SIZE}
_HY = _LATENT | {"qk_nope_head_dim": _HEAD_SIZE // 2, "qk_rope_head_dim": _HEAD_SIZE // 2}
_QWEN = {
    "hc_lowrank": 160,
    "linear_num_key_heads": _HEADS,
    "linear_num_value_heads": _HEADS,
    "linear_key_head_dim": _HEAD_SIZE,
    "linear_value_head_dim": _HEAD_SIZE,
    "indexer_n_heads": _HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": _HEAD_SIZE,
    "indexer_budget": _THIN,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
}
_QWEN_EXPERTS = _QWEN | {"num_experts": 4, "shared_expert_intermediate_size": _THIN}
_INKLING = {
    "unpadded_vocab_size": 1024,
    "n_routed_experts": 4,
    "n_layers_per_attn_res_block": 2,
    "swa_num_attention_heads": _HEADS,
    "swa_num_key_value_heads": _HEADS,
    "swa_head_dim": _HEAD_SIZE,
}
_UNUSED_VISION = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": _WIDTH}


def _text_model(model_type: str, fields: dict[str, Any]) -> PreTrainedModel:
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | fields)))


def _with_vision(model_type: str, fields: dict[str, Any], vision: dict[str, Any]) -> PreTrainedModel:
    """The vision tower never runs, but these types have a language-model head only together with one."""
    text = copy.deepcopy(_SIZES | fields)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=_UNUSED_VISION | vision)
    return AutoModelForImageTextToText.from_config(config)


BUILDERS: dict[str, Callable[[], PreTrainedModel]] = {
    "deepseek_v4": partial(
        _text_model,
        "deepseek_v4",
        _INDEXED | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": _THIN // 2, "partial_rotary_factor": 0.5},
    ),
    "glm5_next": partial(
        _with_vision,
        "glm5_next",
        _LATENT | {"qk_nope_head_dim": _HEAD_SIZE, "linear_num_heads": _HEADS, "linear_head_dim": _HEAD_SIZE},
        {"depth": 1, "num_heads": 2, "projection_intermediate_size": 16},
    ),
    "hy_v4": partial(_text_model, "hy_v4", _HY),
    "hy_v4_vl": partial(
        _with_vision,
        "hy_v4_vl",
        _HY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        {"num_hidden_layers": 1, "num_attention_heads": 2, "max_image_size": 32},
    ),
    "qwen4": partial(_text_model, "qwen4_text", _QWEN),
    "qwen4_moe": partial(_text_model, "qwen4_moe_text", _QWEN_EXPERTS),
    "qwen4_exp": partial(_text_model, "qwen4_exp_text", _QWEN_EXPERTS),
    "inkling2": partial(_text_model, "inkling2_text", _INKLING),
    "inkling2_loop": partial(
        _text_model, "inkling2_loop_text", _INKLING | {"loop_layer_index_start": 4, "loop_layer_index_end": 8}
    ),
}


def with_and_without_kernels(model: PreTrainedModel) -> dict[str, PreTrainedModel]:
    """Returns the model with and without the fused kernels. The two share their weights."""
    fused = use_fused_kernels(copy.deepcopy(model))
    fused.load_state_dict(model.state_dict(), assign=True)
    return {"fused": fused, "as Transformers runs it": model}


def decoding_step(model: PreTrainedModel, context: int) -> Step:
    """These caches cannot be cropped, so the context grows, for both contenders alike."""
    tokens = random_tokens(model, 1, context)
    with torch.no_grad():
        cache = model.eval()(tokens, use_cache=True).cache
    return torch.no_grad()(lambda: model(tokens[:, -1:], cache=cache, use_cache=True))
