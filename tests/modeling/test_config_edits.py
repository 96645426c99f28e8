"""A config field that is edited after the model is built takes effect, or saving refuses."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from modeling_mhc import add_hyper_connections
from support.small_models import BALANCED, assert_same, random_ids, stirred_model
from support.stock_models import stir, stock

MODELS = {"deepseek_v3": stirred_model, "llama": lambda: stir(add_hyper_connections(stock("llama")))}
OF_ALL = [
    {"hc_sinkhorn_iters": 1},
    {"hc_eps": 1e-3},
    {"hc_mult": 2},
    {"hc_kind": "identity"},
    {"hc_res": "static"},
    {"hc_clamp_max": 0.5},
    {"rms_norm_eps": 0.1},
    {"hidden_act": "relu"},
    {"num_hidden_layers": 4},
    {"vocab_size": 300},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
]
OF_DEEPSEEK = [
    {"num_experts_per_tok": 3},
    {"hc_collapse": "learned"},
    {"n_shared_experts": 2},
    {"bias_update_rate": 0.1},
]


@pytest.mark.parametrize(
    ("family", "edit"),
    [*((family, edit) for family in MODELS for edit in OF_ALL), *(("deepseek_v3", edit) for edit in OF_DEEPSEEK)],
    ids=str,
)
def test_an_edit_that_the_model_has_not_followed_is_refused_and_can_be_undone(tmp_path, family, edit):
    model, ids = MODELS[family](), random_ids()
    before = {key: getattr(model.config, key) for key in edit}
    model.config.update(edit)
    with pytest.raises(ValueError, match=f"edited after the model was built: {next(iter(edit))}"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.config.update(before)
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    "edit",
    [
        {"num_hidden_layers": 2},
        {"pad_token_id": 0, "eos_token_id": 1, "use_cache": False},
        {"max_position_embeddings": 4096},
        {"bias_update_rate": 0.0, "sequence_loss_weight": 0.5, "mtp_loss_weight": 0.1},
        {"a_note_of_mine": "text"},
    ],
    ids=str,
)
def test_an_edit_that_takes_effect_is_saved(tmp_path, edit):
    model, ids = stirred_model(**BALANCED), random_ids()
    model.config.update(edit)
    random_state = torch.get_rng_state()
    model.save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {key: getattr(loaded.config, key) for key in edit} == edit
    assert_same(loaded(ids).logits, model(ids).logits)


def test_an_edit_of_both_the_modules_and_the_config_is_saved(tmp_path):
    model, ids = stirred_model(), random_ids()
    model.resize_token_embeddings(128)
    model.config.routed_scaling_factor = 1.5
    for layer in model.model.layers[1:]:
        layer.mlp.gate.routed_scaling_factor = 1.5
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
