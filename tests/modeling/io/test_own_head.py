"""A checkpoint whose config says "tied", but whose head differs. `from_pretrained` keeps that head."""

import json

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from support.exports import export, saved_model
from support.runs import train, train_command, weights
from support.small_models import SIZES, assert_same, random_ids
from support.stock_models import saved, stock


def said_to_be_tied(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return folder


def is_tied(folder):
    return json.loads((folder / "config.json").read_text())["tie_word_embeddings"]


def test_an_export_keeps_the_head(tmp_path):
    folder = said_to_be_tied(saved_model(tmp_path / "model"))
    head = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    tensors = {each.name: each.data for each in GGUFReader(export(folder, "gguf")).tensors}
    assert torch.equal(torch.tensor(tensors["output.weight"]), head)
    assert torch.equal(weights(xing := export(folder, "xing4_0"))["lm_head.weight"], head)
    assert not is_tied(xing)


@pytest.mark.parametrize("kept", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_head_that_is_the_embedding_stays_tied(tmp_path, kept):
    stored = weights(folder := saved_model(tmp_path / "model", tie_word_embeddings=True))
    embedding = stored.pop("model.embed_tokens.weight")
    save_file(stored | {key: embedding.clone() for key in kept}, folder / "model.safetensors")
    assert is_tied(xing := export(folder, "xing4_0"))
    assert torch.equal(weights(xing)["model.embed_tokens.weight"], embedding)


def test_an_upgrade_says_that_it_is_untied(tmp_path):
    source, ids = stock("qwen3"), random_ids()
    folder = said_to_be_tied(saved(source, tmp_path / "stock"))
    assert main(["upgrade", str(folder), "--output-dir", str(tmp_path / "up")]) == 0
    assert not is_tied(tmp_path / "up")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "up")(ids).logits, source(ids).logits)


def test_a_run_resumes_with_both(tmp_path, refusal):
    settings = dict.fromkeys(SIZES) | {"lr_scheduler_type": "constant_with_warmup", "save_steps": 1}
    settings["model"] = str(folder := saved_model(tmp_path / "model"))
    assert "is not its embedding" in refusal(*train_command(tmp_path, **settings), "--tie-word-embeddings")
    said_to_be_tied(folder)
    whole, parts = train(tmp_path, "whole", **settings, max_steps=2), train(tmp_path, "parts", **settings, max_steps=1)
    assert main(["train", "--output-dir", str(parts), "--resume", "--max-steps", "2"]) == 0
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    assert not is_tied(parts)
