import json

import pytest
import torch
from transformers import AutoConfig, DeepseekV3Config

from mhc_configuration.kinds import KINDS
from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM


def count_parameters(preset):
    config = MHCDeepseekV3Config.from_preset(preset)
    with torch.device("meta"):
        model = MHCDeepseekV3ForCausalLM(config)
    total, embedding = model.num_parameters(), model.get_input_embeddings().weight.numel()
    routed = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    idle = routed * (1 - config.num_experts_per_tok / config.n_routed_experts)
    return embedding + model.lm_head.weight.numel(), total - idle - embedding, total


@pytest.mark.parametrize(
    ("preset", "table_5"),
    [
        ("3b", [331e6, 612e6, 2.97e9]),
        ("9b", [496e6, 1.66e9, 9.18e9]),
        ("27b", [662e6, 4.14e9, 27.0e9]),
        ("3b-1t", [331e6, 612e6, 2.97e9]),
    ],
)
def test_vocabulary_active_and_total_parameters_match_table_5(preset, table_5):
    assert [float(f"{count:.3g}") for count in count_parameters(preset)] == table_5


def test_small_has_about_100m_parameters():
    assert count_parameters("small")[2] == pytest.approx(100e6, rel=0.05)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hc_kind", "MHC"),
        ("hc_collapse", "sum"),
        ("hc_mult", 0),
        ("hc_mult", 9),
        ("hc_mult", 2.5),
        ("hc_mult", "4"),
        ("hc_mult", True),
        ("hc_sinkhorn_iters", 0),
        ("hc_sinkhorn_iters", 101),
        ("hc_eps", 0.0),
        ("hc_sinkhorn_order", "rows"),
        ("hc_eps_placement", "nowhere"),
        ("hc_clamp_min", float("nan")),
        ("hc_eps", float("nan")),
        ("hc_scale_init", float("inf")),
        ("rms_norm_eps", 0.0),
        ("hidden_size", -1),
        ("num_hidden_layers", 0),
        ("num_experts_per_tok", 9),
        ("num_experts_per_tok", None),
        ("n_routed_experts", 1),
        ("n_group", 3),
        ("topk_group", 2),
        ("num_key_value_heads", 128),
        ("qk_rope_head_dim", 15),
        ("q_lora_rank", 0),
        ("pad_token_id", 4096),
        ("hidden_act", "swoosh"),
        ("hc_mul", 2),
    ],
)
def test_impossible_values_are_named(field, value):
    with pytest.raises(ValueError, match=field):
        MHCDeepseekV3Config.from_preset("tiny", **{field: value})


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(ValueError, match="tiny, deep, small, 3b, 9b, 27b, 3b-1t"):
        MHCDeepseekV3Config.from_preset("7b")


def test_later_changes_are_checked_too(tmp_path):
    config = MHCDeepseekV3Config.from_preset("tiny")
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hc_mult"):
        AutoConfig.from_pretrained(tmp_path, hc_mult=0)
    config.hc_kind = "other"
    with pytest.raises(ValueError, match="hc_kind"):
        MHCDeepseekV3ForCausalLM(config)
    with pytest.raises(ValueError, match="hc_kind"):
        config.save_pretrained(tmp_path)


def test_heads_and_groups_stay_consistent():
    config = MHCDeepseekV3Config.from_preset("3b", num_attention_heads=2, n_group=None)
    assert (config.num_key_value_heads, config.n_group, config.topk_group, config.pad_token_id) == (2, 1, 1, None)


def test_defaults_are_deepseek_v3s_and_the_papers():
    fields, stock = MHCDeepseekV3Config().to_dict(), DeepseekV3Config().to_dict()
    assert {key: value for key, value in fields.items() if stock.get(key, "absent") != value} == {
        "model_type": "mhc_deepseek_v3",
        "mhc_format_version": 4,
        **{"num_nextn_predict_layers": 0, "mtp_loss_weight": 0.3, "mtp_form": None, "mtp_copies": None},
        **dict.fromkeys(["hc_pre", "hc_post", "hc_res"], "dynamic"),
        "hc_kind": "mhc",
        "hc_mult": 4,
        "hc_options": {},
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "hc_scale_init": 0.01,
        "hc_collapse": "mean",
        "hc_sinkhorn_order": "columns_first",
        "hc_eps_placement": "everywhere",
        "hc_clamp_min": None,
        "hc_clamp_max": None,
        "bias_update_rate": 0.001,
        "sequence_loss_weight": 1e-4,
    }


def test_a_config_is_saved_in_todays_format(tmp_path):
    MHCDeepseekV3Config.from_preset("3b", mhc_format_version=1).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["mhc_format_version"] == 4


def test_a_newer_format_is_refused_before_anything_else(tmp_path):
    MHCDeepseekV3Config.from_preset("3b").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"mhc_format_version": 5, "hc_mult": [4, 8]}))
    for loader in (AutoConfig, MHCDeepseekV3ForCausalLM):
        with pytest.raises(ValueError, match=r"mhc_format_version 5.*Upgrade mhc-transformers"):
            loader.from_pretrained(tmp_path)


def test_every_kind_has_a_builder():
    assert all(kind.build for kind in KINDS.values())
