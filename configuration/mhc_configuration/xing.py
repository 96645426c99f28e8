"""Xing4.0's config, which describes our DeepSeek-V3 under other names and with another form of Sinkhorn."""

from typing import Any

XING = "xing4_0"
XING_ARITHMETIC = {"hc_sinkhorn_order": "rows_first", "hc_eps_placement": "divisors"}
_CLAMPS = {"hc_clamp_min": ("mhc_h_res_clamp_min", -30), "hc_clamp_max": ("mhc_h_res_clamp_max", 30)}
_SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "q_lora_rank", "kv_lora_rank", "attention_bias"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "attention_dropout", "rms_norm_eps", "initializer_range"),
    *("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "first_k_dense_replace"),
    *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "hc_mult", "hc_sinkhorn_iters", "hc_eps"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)


def from_xing(stored: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in stored.items() if key != "auto_map"}
    clamps = {ours: fields.pop(theirs, default) for ours, (theirs, default) in _CLAMPS.items()}
    classes = [name.replace("Xing4_0", "MHCDeepseekV3") for name in stored.get("architectures") or ()]
    return fields | XING_ARITHMETIC | clamps | {"architectures": classes or None}


def to_xing(config: Any) -> dict[str, Any]:
    """Returns Xing4.0's config. Its rotary fields have the older form, which the inference engines read."""
    rope = dict(config.rope_parameters)
    theta, rope_type = rope.pop("rope_theta"), rope.pop("rope_type")
    return {
        "model_type": XING,
        "architectures": ["Xing4_0ForCausalLM"],
        **{field: getattr(config, field) for field in _SHARED_FIELDS},
        **{
            theirs: default if (own := getattr(config, ours)) is None else own
            for ours, (theirs, default) in _CLAMPS.items()
        },
        "rope_theta": theta,
        "rope_scaling": None if rope_type == "default" else rope | {"type": rope_type},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": config.num_mtp_layers,
    }
