"""Each of vLLM's ways to split, adapt and speed up a model either gives the right answer or is refused."""

import re

import pytest
import torch
from peft import get_peft_model
from vllm import EngineArgs
from vllm.lora.request import LoRARequest

from mhc_training.lora import lora_config
from support.stock_models import FAMILIES, saved
from support.vllm_engines import LATENT, ask, cases, engine_for, largest_error, random_prompts, small_model

DENSE = [family for family in FAMILIES if family not in ("mixtral", "qwen3_moe")]


@cases(
    [("deepseek_v3", {"q_lora_rank": 32})],
    [
        ("deepseek_v3", LATENT | {"q_lora_rank": 32}),
        ("llama", {"num_key_value_heads": 1}),
        # Tensor parallelism splits each of these families differently.
        *((family, {}) for family in ("qwen3_moe", "phi3", "gemma3_text", "olmo2")),
    ],
)
def test_tensor_parallelism(family, fields, tmp_path, record_property):
    model = small_model(family, **fields)
    with engine_for(saved(model, tmp_path), tensor_parallel_size=2) as engine:
        replies = ask(engine, random_prompts(1, 7, 40))
    record_property("error", error := largest_error(model, replies))
    assert error < 1e-4


def with_adapter(model, folder, **options):
    tuned = get_peft_model(model, lora_config(model, 8, init_lora_weights=False, **options))
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload()


@cases([("llama", {})], [(family, {}) for family in DENSE[1:]])
def test_an_adapter_serves_beside_its_base(family, fields, tmp_path):
    torch.manual_seed(1)
    base = small_model(family, **fields)
    torch.manual_seed(1)
    merged = with_adapter(small_model(family, **fields), tmp_path / "adapter", train_connections=False)
    with engine_for(saved(base, tmp_path / "base"), enable_lora=True) as engine:
        adapted = ask(engine, random_prompts(7, 40), lora_request=LoRARequest("mine", 1, str(tmp_path / "adapter")))
        plain = ask(engine, random_prompts(7, 40))
    assert largest_error(merged, adapted) < 1e-4
    assert largest_error(base, plain) < 1e-4


def test_an_adapter_that_holds_connections_is_refused(tmp_path):
    base = saved(model := small_model("llama"), tmp_path / "base")
    with_adapter(model, tmp_path / "adapter")
    with engine_for(base, enable_lora=True) as engine, pytest.raises(ValueError, match=r"modules_to_save.*attn_hc"):
        engine.llm_engine.add_lora(LoRARequest("mine", 1, str(tmp_path / "adapter")))


@pytest.mark.slow
def test_drafting_from_the_prompt(tmp_path):
    model, drafts = small_model("llama"), {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with engine_for(saved(model, tmp_path), speculative_config=drafts) as engine:
        replies = ask(engine, [[5, 6, 7] * 8, *random_prompts(30)], new_tokens=24)
    assert largest_error(model, replies) < 1e-4


RESCALED = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "fields", "options", "message"),
    [
        ("llama", {}, {"pipeline_parallel_size": 2}, "streams. Use --tensor-parallel-size 2"),
        (
            "deepseek_v3",
            {"num_mtp_layers": 1},
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
            "serve --use-mtp",
        ),
        ("deepseek_v3", {}, {"enable_lora": True}, "Merge the adapter"),
        ("mixtral", {}, {"enable_lora": True}, "Merge the adapter"),
        ("mixtral", {"hidden_act": "gelu"}, {}, "SiLU in place of hidden_act 'gelu'"),
        ("deepseek_v3", {"v_head_dim": 64}, {}, "values wider than the keys"),
        ("llama", RESCALED, {"max_model_len": 300}, "Pass --max-model-len 256"),
        ("gemma3_text", {}, {"dtype": "float16"}, "does not support float16"),
    ],
    ids=["pipeline", "mtp", "lora-latent", "lora-experts", "activation", "values", "rope", "float16"],
)
def test_it_is_refused_before_a_worker_starts(family, fields, options, message, tmp_path):
    folder = saved(small_model(family, **fields), tmp_path)
    with pytest.raises(ValueError, match=re.escape(message)):
        EngineArgs(str(folder), **options).create_engine_config()


def test_a_drafter_that_reads_between_the_layers_is_refused(tmp_path):
    with engine_for(saved(small_model("llama"), tmp_path)) as engine, pytest.raises(ValueError, match="ngram"):
        engine.apply_model(lambda model: model.set_aux_hidden_state_layers((1,)))
