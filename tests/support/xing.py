"""A small random Xing4.0, with the released config's fields and tensor names, and its function in float64."""

import io
import json

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from support.runs import sentences

AWKWARD_TEXTS = [
    "Café déjà vu: naïve Ångström, señor!",
    "In 1987, 3.14159 and 1,000,000 were 42nd.",
    "It's they'll we've I'M don't o'clock",
    "  two   three\t\ttabs\n\n\nlines \r\n end  ",
    "日本語 🙂 __init__",
]
_SHARED = {
    **{"attention_bias": False, "attention_dropout": 0.0, "bos_token_id": 1, "eos_token_id": 2, "hidden_act": "silu"},
    **{"vocab_size": 400, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "rms_norm_eps": 1e-6},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 16},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "max_position_embeddings": 262144, "rope_theta": 10000},
    **{"n_routed_experts": 8, "num_experts_per_tok": 4, "n_shared_experts": 1, "moe_intermediate_size": 32},
    **{"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.0, "first_k_dense_replace": 2},
    **{"tie_word_embeddings": False, "initializer_range": 0.1},
    "rope_scaling": {"type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_OWN = {
    **{"model_type": "xing4_0", "architectures": ["Xing4_0ForCausalLM"], "dtype": "float32"},
    **{"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "mhc_h_res_clamp_min": -30, "mhc_h_res_clamp_max": 30},
    **{"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "num_nextn_predict_layers": 1,
    "auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
}


def random_prediction_layer(index, width, vocabulary):
    """What DeepSeek-V3's and Xing4.0's have beside an ordinary layer's weights."""
    shapes = {"eh_proj": (width, 2 * width), **dict.fromkeys(["embed_tokens", "shared_head.head"], (vocabulary, width))}
    weights = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    weights |= {name: torch.rand(width) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
    return {f"model.layers.{index}.{name}.weight": weight for name, weight in weights.items()}


def write_xing(folder, mixing_std=3.0, **overrides):
    """At the default `mixing_std` Sinkhorn does not converge, so that its order shows."""
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**json.loads(json.dumps(_SHARED))))
    for name, tensor in model.state_dict().items():
        if "norm" in name or name.endswith("correction_bias"):
            tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights |= {key.replace(".2.", ".3.", 1): each.clone() for key, each in weights.items() if "layers.2." in key}
    weights |= random_prediction_layer(3, width=32, vocabulary=400)
    for prefix in (f"model.layers.{layer}.{place}_hc.hc_" for layer in range(3) for place in ("attn", "ffn")):
        weights[prefix + "fn"] = torch.randn(24, 128) / 128**0.5
        weights[prefix + "base"] = torch.cat([torch.randn(8), mixing_std * torch.randn(16)])
        weights[prefix + "scale"] = torch.rand(3) + 0.5
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_SHARED | _OWN | overrides))
    (folder / "remote.py").write_text("raise SystemExit('The remote code was run.')")
    _write_tokenizer(folder)
    return folder


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200) + AWKWARD_TEXTS[:3] * 5),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 390, "byte_fallback": True, "minloglevel": 2, "num_threads": 1},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        **options,
    )
    return model.getvalue()


def _write_tokenizer(folder):
    symbols = ["<_user>", "<_bot>", "\n", "\n\n", "_", "__", *"0123456789"]
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(user_defined_symbols=symbols))
    settings = {
        "tokenizer_class": "Xing4_0Tokenizer",
        "auto_map": {"AutoTokenizer": ["remote.Xing4_0Tokenizer", None]},
        **{"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": False},
        "additional_special_tokens": ["<_user>", "<_bot>"],
        "chat_template": "{% for each in messages %}<_user>{{ each.content }}{% endfor %}<_bot>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@torch.no_grad()
def float64_logits(folder, ids):
    """Attention, experts and norms are stock DeepSeek-V3's. The connections follow Xing4.0's definition."""
    stored, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config = DeepseekV3Config(**{key: stored[key] for key in _SHARED})
    stock = DeepseekV3ForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float64, experts_implementation="eager", attn_implementation="sdpa"
    )

    def connection(prefix, x, branch):
        fn, base, scale = (weights[f"{prefix}.hc_{name}"].double() for name in ("fn", "base", "scale"))
        z = torch.rms_norm(x.flatten(2), [fn.shape[1]], eps=config.rms_norm_eps) @ fn.T
        z = z * scale.repeat_interleave(torch.tensor([4, 4, 16])) + base
        h_res = z[..., 8:].unflatten(-1, (4, 4)).clamp(stored["mhc_h_res_clamp_min"], stored["mhc_h_res_clamp_max"])
        h_res = (h_res - h_res.amax(-1, keepdim=True)).exp()
        for axis in (-1, -2) * stored["hc_sinkhorn_iters"]:
            h_res = h_res / (h_res.sum(axis, keepdim=True) + stored["hc_eps"])
        output = branch(torch.einsum("bti,btic->btc", z[..., :4].sigmoid(), x))
        return h_res @ x + torch.einsum("bti,btc->btic", 2 * z[..., 4:8].sigmoid(), output)

    x = stock.model.embed_tokens(ids)[:, :, None].expand(-1, -1, 4, -1)
    rotary = stock.model.rotary_emb(x, torch.arange(ids.shape[1])[None])
    for index, layer in enumerate(stock.model.layers):
        prefix = f"model.layers.{index}"
        x = connection(f"{prefix}.attn_hc", x, lambda h, at=layer: at.self_attn(at.input_layernorm(h), rotary, None)[0])
        x = connection(f"{prefix}.ffn_hc", x, lambda h, at=layer: at.mlp(at.post_attention_layernorm(h)))
    return stock.lm_head(stock.model.norm(x.mean(2))).float()
