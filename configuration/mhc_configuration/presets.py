"""Model sizes: three of our own for small machines, and the four of the paper's Table 5."""

from typing import Any

_COMMON: dict[str, Any] = {
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-20,
    # A pad token's embedding is all zeros, and attending to it gives non-finite gradients in deep models.
    "pad_token_id": None,
}
_SMALL_PRESET_FIELDS = _COMMON | {
    # This is llama.cpp's form of Sinkhorn, so these presets export exactly. Xing4.0's form adds eps in other places,
    # so at an eps of 1e-6 the two forms would differ noticeably.
    "hc_sinkhorn_order": "rows_first",
    "hc_eps": 1e-12,
    # Runs of these presets are short. At DeepSeek's settings and with no warm-up, the routers would drift faster
    # than the biases could rebalance them.
    # `mhc train` does warm up, so its recipes keep DeepSeek's settings.
    "bias_update_rate": 0.005,
    "sequence_loss_weight": 0.01,
}


def _table_5(layers: int, experts: int, hidden_size: int, expert_width: int, heads: int) -> dict[str, Any]:
    return _COMMON | {
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": 8 * expert_width,
        "moe_intermediate_size": expert_width,
        "n_routed_experts": experts,
        "num_experts_per_tok": 6,
        "n_shared_experts": 2,
        "num_attention_heads": heads,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "initializer_range": 0.006,
    }


_TINY: dict[str, Any] = _SMALL_PRESET_FIELDS | {
    "vocab_size": 4096,
    "max_position_embeddings": 256,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "num_attention_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "initializer_range": 0.02,
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _TINY,
    "deep": _TINY
    | {
        "max_position_embeddings": 128,
        "num_hidden_layers": 24,
        "hidden_size": 64,
        "intermediate_size": 192,
        "moe_intermediate_size": 64,
        "n_routed_experts": 4,
        "num_attention_heads": 2,
        "kv_lora_rank": 32,
    },
    "small": _SMALL_PRESET_FIELDS
    | {
        "vocab_size": 16384,
        "max_position_embeddings": 1024,
        "num_hidden_layers": 10,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "moe_intermediate_size": 256,
        "n_routed_experts": 18,
        "num_experts_per_tok": 4,
        "n_shared_experts": 2,
        "num_attention_heads": 8,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
        "initializer_range": 0.02,
    },
    "3b": _table_5(layers=12, experts=64, hidden_size=1280, expert_width=896, heads=16),
    "9b": _table_5(layers=18, experts=64, hidden_size=1920, expert_width=1280, heads=24),
    "27b": _table_5(layers=30, experts=72, hidden_size=2560, expert_width=1536, heads=32),
}
PRESETS["3b-1t"] = PRESETS["3b"]  # The same model, trained for longer.
