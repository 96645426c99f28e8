"""An adapter that a command loads or merges computes what PEFT's model did when it was saved."""

import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM

from modeling_mhc import add_hyper_connections
from modeling_mhc.io.sources import ModelSource
from support.adapters import saved_adapter
from support.small_models import assert_same, random_ids
from support.stock_models import saved, stir, stock

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns about tied and resized embeddings.
BOTH = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    families = {"tied": "llama", "scaled": "gemma3_text", "untied": "qwen3"}
    return {name: saved(stir(add_hyper_connections(stock(each))), folder / name) for name, each in families.items()}


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)


def merged_and_loaded(source, folder):
    weights = source.merged_weights(None)
    weights.config.save_pretrained(folder)
    weights.save(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("base", "config", "vocab_size", "stays_tied"),
    [
        pytest.param("tied", lora(), None, True, id="neither"),
        pytest.param("tied", lora(target_modules=["lm_head"]), None, False, id="head"),
        pytest.param("scaled", lora(target_modules=["embed_tokens"]), None, False, id="embedding"),
        pytest.param("tied", lora(target_modules=BOTH), 270, False, id="both, resized"),
        pytest.param("tied", lora(target_modules=BOTH, ensure_weight_tying=True), None, True, id="both alike"),
        pytest.param("tied", lora(modules_to_save=["lm_head"]), None, False, id="whole head"),
        pytest.param("tied", lora(modules_to_save=BOTH, ensure_weight_tying=True), 270, True, id="whole, alike"),
        pytest.param("tied", lora(trainable_token_indices=[5, 265]), 270, True, id="new tokens"),
        pytest.param("untied", lora(), 270, False, id="only resized"),
        pytest.param("tied", IA3Config(target_modules=["lm_head"], feedforward_modules=[]), None, False, id="IA3"),
    ],
)
def test_embeddings_and_heads(tmp_path, bases, base, config, vocab_size, stays_tied):
    ids = torch.cat([random_ids(), torch.tensor([[5, (vocab_size or 260) - 5]] * 2)], 1)
    expected = saved_adapter(bases[base], tmp_path / "adapter", config, vocab_size)(ids).logits
    source = ModelSource.find(str(tmp_path / "adapter"), adapter=None)
    assert_same(source.load(torch.device("cpu"), "float32")[0](ids).logits, expected)
    merged = merged_and_loaded(source, tmp_path / "merged")
    assert_same(merged(ids).logits, expected)
    assert merged.config.tie_word_embeddings == stays_tied


def test_a_base_in_bfloat16_is_merged_as_precisely_as_it_is_saved(tmp_path):
    base = saved(add_hyper_connections(stock("llama")).bfloat16(), tmp_path / "base")
    adapted = saved_adapter(base, tmp_path / "adapter", lora(), dtype=torch.float32)
    name = "model.layers.0.self_attn.q_proj.weight"
    merged = ModelSource.find(str(tmp_path / "adapter"), adapter=None).merged_weights("float32").read(name)
    layer = adapted.get_decoder().layers[0].self_attn.q_proj
    assert_same(merged, layer(torch.eye(32)).T)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds a learned prompt"),
        (lora(alora_invocation_tokens=[5]), "only after its invocation tokens"),
    ],
)
def test_an_adapter_that_no_weights_can_stand_for_is_not_merged(tmp_path, bases, refusal, config, reason):
    saved_adapter(bases["tied"], tmp_path, config)
    assert reason in refusal("push", tmp_path, "me/model", "--dry-run")


def test_a_folder_is_an_adapter_or_a_model_by_its_weights(tmp_path, bases, refusal):
    ids = random_ids()
    expected = saved_adapter(bases["tied"], tmp_path, lora())(ids).logits
    shutil.copy(bases["tied"] / "config.json", tmp_path)
    model, _ = ModelSource.find(str(tmp_path), adapter=None).load(torch.device("cpu"), "float32")
    assert_same(model(ids).logits, expected)
    assert "is an adapter, and not a whole model" in refusal("train", "--model", tmp_path, "--dry-run")
    shutil.copytree(bases["tied"], tmp_path, dirs_exist_ok=True)
    assert "both a model and an adapter" in refusal("push", tmp_path, "me/model", "--dry-run")
