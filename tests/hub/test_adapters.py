"""Adapters that are loaded from the Hub, or merged and pushed to it."""

import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mhc_cli.main import main
from modeling_mhc.io.sources import ModelSource
from support.adapters import saved_adapter
from support.exports import export, saved_model, small_tokenizer
from support.hub import REPO
from support.small_models import assert_same, random_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns about tied and resized embeddings.
TEMPLATE, END = "{{ messages[0].content }}<|end|>", 380


@pytest.fixture
def chat_adapter(tmp_path):
    """On a tied head, with a larger vocabulary, its own template and its own end token. Gives PEFT's model too."""
    base = saved_model(tmp_path / "base", tie_word_embeddings=True, vocab_size=380)
    GenerationConfig(eos_token_id=0, do_sample=True, temperature=0.6).save_pretrained(base)
    adapted = saved_adapter(base, tmp_path / "adapter", LoraConfig(target_modules=["lm_head"]), vocab_size=384)
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", adapted


def test_an_adapter_on_the_hub_brings_its_tokenizer(hub, tmp_path, chat_adapter):
    (folder, adapted), ids = chat_adapter, random_ids()
    hub.replace_files(folder)
    for source in (ModelSource.find(str(tmp_path / "base"), adapter=REPO), ModelSource.find(REPO, adapter=None)):
        model, tokenizer = source.load(torch.device("cpu"), "float32")
        assert (tokenizer.chat_template, tokenizer.eos_token_id) == (TEMPLATE, END)
        assert model.generation_config.eos_token_id == [0, END]
        assert_same(model(ids).logits, adapted(ids).logits)


def test_a_pushed_adapter_is_the_model_that_was_trained(hub, chat_adapter):
    (folder, adapted), ids = chat_adapter, random_ids()
    (folder / "LICENSE").write_text("Free")
    assert main(["push", str(folder), REPO]) == 0
    model = AutoModelForCausalLM.from_pretrained(REPO)
    assert_same(model(ids).logits, adapted(ids).logits)
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([0, END], 0.6)
    assert (AutoTokenizer.from_pretrained(REPO).chat_template, hub.files["LICENSE"]) == (TEMPLATE, b"Free")


def test_an_exported_adapter_is_the_model_that_was_trained(chat_adapter):
    (folder, adapted), ids = chat_adapter, random_ids()
    xing = export(folder, "xing4_0")
    model, _ = ModelSource.find(str(xing), adapter=None).load(torch.device("cpu"), "float32")
    assert_same(model(ids).logits, adapted(ids).logits)
    assert json.loads((xing / "generation_config.json").read_text())["eos_token_id"] == [0, END]


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_damaged_file_on_the_hub_is_named(hub, tmp_path, refusal, file):
    hub.replace_files(saved_model(tmp_path / "model"))
    hub.files[file] = hub.files[file][:-9]
    assert f"{file} is damaged" in refusal("generate", REPO, "--prompt", "In")
