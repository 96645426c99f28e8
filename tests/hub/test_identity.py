"""A name on the Hub may come to mean other weights or rows."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from mhc_cli.main import main
from modeling_mhc.io.sources import ModelSource
from support.hub import REPO
from support.runs import record, train, train_command, weights
from support.small_models import assert_same, random_ids, stirred_model
from support.stock_models import saved


@pytest.fixture
def versions(tmp_path, hub):
    """Two models, of which the Hub has the first."""
    folders = [saved(stirred_model(vocab_size=290), tmp_path / name) for name in ("first", "second")]
    hub.replace_files(folders[0])
    return folders


def logits(name, ids, adapter=None):
    return ModelSource.find(str(name), adapter and str(adapter)).load(torch.device("cpu"), "float32")[0](ids).logits


def test_an_adapter_stays_on_the_commit_that_it_was_trained_on(tmp_path, hub, versions, refusal, monkeypatch):
    settings, ids = {"model": REPO, "lora": True, "lr_scheduler_type": "constant_with_warmup"}, random_ids()
    whole, part = train(tmp_path, "whole", **settings), train(tmp_path, "part", **settings, max_steps=2)
    assert record(whole)["model_commit"] == hub.head("main")
    expected = logits(versions[0], ids, adapter=whole)

    hub.replace_files(versions[1])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another cache"))
    assert_same(logits(whole, ids), expected)
    assert_same(AutoPeftModelForCausalLM.from_pretrained(whole)(ids).logits, expected)
    assert main([*train_command(tmp_path, "part", **settings), "--resume"]) == 0
    torch.testing.assert_close(weights(part), weights(whole), rtol=0, atol=0)

    scoring = "--text", tmp_path / "corpus.jsonl", "--output-dir", tmp_path / "scores"
    for base in (REPO, versions[1]):
        assert "was trained on other weights" in refusal("eval", base, "--peft", whole, *scoring)


def test_a_score_is_not_kept_for_other_weights(tmp_path, hub, versions, refusal, caplog):
    (tmp_path / "text.txt").write_text("We the people")
    command = ["eval", REPO, "--text", str(tmp_path / "text.txt"), "--output-dir", str(tmp_path / "scores")]
    assert main(command) == main(command) == 0
    assert list(json.loads((tmp_path / "scores/results.json").read_text())["results"]) == [REPO]
    hub.replace_files(versions[1])
    assert "with another model" in refusal(*command)
