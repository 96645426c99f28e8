"""Models that are quick to run, and their stock DeepSeek-V3 twins."""

import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config

from modeling_mhc import MHCDeepseekV3Config

VOCAB = 96
SIZES = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_attention_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "initializer_range": 0.1,
    "eos_token_id": None,
}
PAPERS_FORM = {"hc_sinkhorn_order": "columns_first", "hc_eps": 1e-6}
UNBALANCED = {"bias_update_rate": 0.0, "sequence_loss_weight": 0.0}
BALANCED = {"bias_update_rate": 0.001, "sequence_loss_weight": 1e-4}


def small_config(**overrides):
    """With the form of Sinkhorn that Transformers' own connections have, and with no balancing, as its models."""
    return MHCDeepseekV3Config.from_preset("tiny", **SIZES | PAPERS_FORM | UNBALANCED | overrides)


def fresh_model(auto_class=AutoModelForCausalLM, **overrides):
    return auto_class.from_config(small_config(**overrides)).eval()


def stirred_model(auto_class=AutoModelForCausalLM, **overrides):
    """Its connections are far from their initialisation, at which many mistakes would change nothing."""
    model = fresh_model(auto_class, **overrides)
    for name, parameter in model.named_parameters():
        if is_connection(name):
            torch.nn.init.normal_(parameter, std=0.1 if name.endswith("fn") else 1.0)
    return model


def stock_model(config):
    fields = {
        key: value
        for key, value in config.to_dict().items()
        if not key.startswith(("hc_", "mhc_", "model_type", *BALANCED))
    }
    return AutoModelForCausalLM.from_config(DeepseekV3Config(**fields)).eval()


def is_connection(name):
    return "_hc." in name or "hc_head." in name


def routing_biases(model):
    return [each for name, each in model.state_dict(keep_vars=True).items() if name.endswith("correction_bias")]


def random_ids(batch=2, length=12):
    return torch.randint(2, VOCAB, (batch, length))


def gradients(model, ids):
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same(actual, expected):
    """Equal up to float32 rounding."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
