"""Small random models of Transformers' own architectures."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from support.runs import byte_tokenizer
from support.small_models import small_config, stock_model

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "smollm3", "phi3", "gemma3_text", "olmo2"]
_SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_HY = _EXPERTS | {
    "n_routed_experts": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "hc_magnitude": 1.5,
    "hc_eps": 1e-2,
}
_QWEN4 = {
    "layer_types": ["linear_attention", "full_attention"],
    "hc_lowrank": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_QWEN4_EXPERTS = _EXPERTS | {
    "num_experts": 4,
    "shared_expert_intermediate_size": 16,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2,
    "eos_token_id": 1,
}
_INKLING = _EXPERTS | {
    "num_hidden_layers": 4,
    "n_layers_per_attn_res_block": 2,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid", "hybrid_sliding"],
    "unpadded_vocab_size": 260,
    "n_routed_experts": 4,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 8,
    "sliding_window_size": 8,
    "d_rel": 4,
    "rel_extent": 16,
}
_OWN = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3": {},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": {},
    "deepseek_v4": _EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "n_routed_experts": 4,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "sliding_window": 8,
    },
    "glm5_next_text": _EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "n_routed_experts": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "linear_num_heads": 2,
        "linear_head_dim": 8,
    },
    "hy_v4": _HY,
    "hy_v4_vl_text": _HY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _QWEN4_EXPERTS,
    "qwen4_exp_text": _QWEN4 | _QWEN4_EXPERTS,
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 2, "loop_gate_rank": 4},
}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
_VISION_OF = {  # These types have a language-model head only together with a vision tower.
    "glm5_next": _VISION | {"projection_intermediate_size": 16},
    "hy_v4_vl": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "out_hidden_size": 32,
        "max_image_size": 32,
    },
}


def stock(model_type, auto_class=AutoModelForCausalLM, **overrides):
    if model_type == "deepseek_v3":
        return stock_model(small_config(**{"vocab_size": 260, "rms_norm_eps": 1e-6} | overrides))
    if model_type in _VISION_OF:
        text = _SIZES | _OWN[f"{model_type}_text"] | overrides
        config = AutoConfig.for_model(model_type, text_config=text, vision_config=_VISION_OF[model_type])
        return AutoModelForImageTextToText.from_config(config).eval()
    model_type = model_type if model_type in _OWN else f"{model_type}_text"
    auto_class = AutoModel if model_type == "glm5_next_text" else auto_class
    return auto_class.from_config(AutoConfig.for_model(model_type, **_SIZES | _OWN[model_type] | overrides)).eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def stir_design(model):
    """Gives a model with a residual design of its own connections and norms that matter."""
    for name, parameter in stir(model).named_parameters():
        if name.endswith(("hc_base", "hc_scale", ".query")):
            parameter.normal_()
        elif name.endswith(("layernorm.weight", "hc_norm.weight")):
            parameter.add_(0.3 * torch.randn_like(parameter))
        elif "input_mix_weight" in name or "block_inject_weight" in name:
            parameter.normal_(std=0.4)
    return model


@torch.no_grad()
def stir(model):
    """Moves the connections far from their initialisation."""
    for name, parameter in model.named_parameters():
        if "_hc." in name:
            parameter.normal_(std=0.1 if name.endswith("fn") else 1.0)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):  # All zeros at first, so that the hash router's gradient would be pure rounding.
            table.copy_(torch.rand(len(table), 4).argsort()[:, :2])
    return model
