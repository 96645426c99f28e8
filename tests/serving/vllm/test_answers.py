"""vLLM's answers are Transformers', for every family and every kind."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from mhc_configuration.kinds import KINDS
from mhc_kernels import launching
from modeling_mhc.connections.base import is_connection_weight
from support.stock_models import FAMILIES, saved
from support.vllm_engines import (
    LATENT,
    ask,
    bf16_ratio,
    cases,
    engine_for,
    largest_error,
    model_inside,
    random_prompts,
    small_model,
)

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "short_factor": [1 + index / 8 for index in range(16)],
    "long_factor": [4.0] * 16,
}
# Each family and each kind appears once. The slow cases put each kind into each layout of a layer.
CASES = [
    ("deepseek_v3", {"hc_kind": "mhc", "hc_collapse": "learned", "q_lora_rank": 32, "n_group": 2, "topk_group": 1}),
    ("llama", {"hc_kind": "mhc", "num_key_value_heads": 1}),
    ("mistral", {"hc_kind": "hc"}),
    ("mixtral", {"hc_kind": "gated"}),
    ("qwen2", {"hc_kind": "lite"}),
    ("qwen3", {"hc_kind": "identity"}),
    ("qwen3_moe", {"hc_kind": "single_pass"}),
    ("smollm3", {"hc_kind": "depth_attention"}),
    ("llama", {"hc_kind": "embedding_skip"}),
    ("phi3", {"hc_kind": "residual", "rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    ("gemma3_text", {"hc_kind": "kronecker", "final_logit_softcapping": 2.0}),
    ("olmo2", {"hc_kind": "mhc", "hc_pre": "static", "hc_post": "fixed"}),
]
SLOW_CASES = [
    *((family, {"hc_kind": kind}) for family in ("deepseek_v3", "gemma3_text", "olmo2") for kind in KINDS),
    *(("llama", {"hc_mult": n}) for n in (1, 3, 8)),
    ("llama", {"hc_kind": "lite", "hc_mult": 5}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    (
        "deepseek_v3",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale_all_dim": 1.0}},
    ),
    ("deepseek_v3", {"first_k_dense_replace": 3}),
    ("deepseek_v3", {"n_shared_experts": 0}),
    ("deepseek_v3", {"norm_topk_prob": False, "attention_bias": True, "rope_interleave": False}),
]


def test_the_quick_cases_have_every_family_and_kind():
    assert {family for family, _ in CASES} == {"deepseek_v3", *FAMILIES}
    assert {fields["hc_kind"] for _, fields in CASES} == set(KINDS)


@cases(CASES, SLOW_CASES)
def test_mixed_lengths_in_chunks_and_from_a_cached_prefix(family, fields, tmp_path, record_property):
    model, prompts = small_model(family, **fields), random_prompts(1, 7, 100, 33, 70)
    with engine_for(saved(model, tmp_path), max_num_batched_tokens=24, block_size=32) as engine:
        step_sizes = []
        model_inside(engine).model.register_forward_hook(lambda *call: step_sizes.append(call[2][0].shape[1]))
        replies = ask(engine, prompts)
        again = ask(engine, [prompts[4][:66] + prompts[1], prompts[4]], scores_prompts=False)
    assert max(step_sizes) == 24
    assert [reply.num_cached_tokens for reply in again] == [64, 64]
    record_property("error", error := largest_error(model, replies + again))
    assert error < 1e-4


@pytest.mark.parametrize("q_lora_rank", [None, pytest.param(32, marks=pytest.mark.slow)])
def test_a_latent_of_deepseeks_size_is_cached_as_it_is(q_lora_rank, tmp_path, record_property):
    model = small_model("deepseek_v3", **LATENT, q_lora_rank=q_lora_rank)
    with engine_for(saved(model, tmp_path)) as engine:
        assert type(model_inside(engine).model.layers[0].self_attn.attn).__name__ == "MLAAttention"
        replies = ask(engine, random_prompts(1, 7, 40))
    record_property("error", error := largest_error(model, replies))
    assert error < 1e-4


@cases([("deepseek_v3", {"hc_collapse": "learned"}), ("llama", {})], [("deepseek_v3", LATENT), *CASES[2:]])
def test_bf16_is_as_near_to_float32_as_transformers_own_is(family, fields, tmp_path, record_property):
    model = small_model(family, **fields)
    with engine_for(saved(model, tmp_path), dtype="bfloat16") as engine:
        inside = model_inside(engine).state_dict()
        replies = ask(engine, random_prompts(*range(100, 116)), new_tokens=12)

    exact = {name: each for name, each in model.state_dict().items() if is_connection_weight(name) or ".gate." in name}
    torch.testing.assert_close({name: inside[name] for name in exact}, exact, rtol=0, atol=0)
    assert inside["model.layers.0.self_attn.o_proj.weight"].dtype == torch.bfloat16

    record_property("ratio", ratio := bf16_ratio(model, tmp_path, replies))
    assert ratio < 1.5


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"])
def test_each_write_and_norm_is_fused_into_a_read(family, tmp_path, monkeypatch):
    model, launches = small_model(family), []
    cpu = launching.launcher("cpu")
    step, write = cpu.step, cpu.write

    def logged_step(inputs, outputs):
        writes, normalises = inputs.branch_output is not None, inputs.norm_weight is not None
        launches.append(["write"] * writes + ["read"] + ["norm"] * normalises)
        step(inputs, outputs)

    with engine_for(saved(model, tmp_path)) as engine:
        monkeypatch.setattr(cpu, "step", logged_step)
        monkeypatch.setattr(cpu, "write", lambda *inputs: (launches.append(["write"]), write(*inputs)))
        ask(engine, random_prompts(5), new_tokens=1)
    between = [["write", "read", "norm"]] * (2 * model.config.num_hidden_layers - 1)
    assert launches == [["read", "norm"], *between, ["write"]]


def test_mtp_tensors_are_skipped_and_new_weights_take_effect(tmp_path):
    saved(model := small_model("deepseek_v3", num_mtp_layers=1), tmp_path)
    with engine_for(tmp_path, enable_prefix_caching=False) as engine:
        assert largest_error(model, ask(engine, random_prompts(9))) < 1e-4

        # Reload weights from a model in the same process, as a reinforcement-learning trainer does. vLLM's CPU build
        # repacks its linear layers, so those cannot be reloaded.
        others = small_model("deepseek_v3").state_dict()
        new = {name: each for name, each in others.items() if any(part in name for part in ("_hc.", "norm", ".gate."))}
        model.load_state_dict(new, strict=False)
        model_inside(engine).load_weights(new.items())
        assert largest_error(model, ask(engine, random_prompts(9))) < 1e-4


def test_a_checkpoint_that_lacks_a_connection_is_refused(tmp_path):
    weights = load_file(file := saved(small_model("llama"), tmp_path) / "model.safetensors")
    del weights["model.layers.1.ffn_hc.fn"]
    save_file(weights, file)
    with pytest.raises(ValueError, match=r"layers\.1\.ffn_hc\.fn"), engine_for(tmp_path):
        pass
