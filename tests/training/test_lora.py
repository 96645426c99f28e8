"""`lora_config`, and the ways in which `mhc train` tunes a model."""

import copy
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_cli.main import main
from mhc_training import ExpertBalancer, lora_config
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.sources import ModelSource
from support.processes import two_ranks
from support.runs import in_children, rows, train, train_command, weights
from support.small_models import assert_same, fresh_model, is_connection, random_ids
from support.stock_models import saved, stock


def changed_weights(before, after):
    return {name for name, value in before.items() if not torch.equal(value, after[name])}


@pytest.mark.parametrize(
    ("make", "also_saved", "parts"),
    [
        (fresh_model, [], ["mlp.shared_experts.up_proj.weight", "self_attn.kv_b_proj.weight"]),
        (lambda: fresh_model(q_lora_rank=8, hc_collapse="learned"), ["gate"], ["self_attn.q_a_proj.weight"]),
        (lambda: add_hyper_connections(stock("qwen3_moe")), [], ["self_attn.v_proj.weight"]),
    ],
)
def test_an_adapter_holds_all_that_training_changed(tmp_path, make, also_saved, parts):
    base, ids = AutoModelForCausalLM.from_pretrained(saved(make(), tmp_path / "base")), random_ids()
    model = get_peft_model(copy.deepcopy(base), lora_config(base, 4, modules_to_save=also_saved)).train()
    balancer, optimizer = ExpertBalancer(model, rate=0.1), torch.optim.AdamW(model.parameters(), lr=0.02)
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        balancer.step()
        optimizer.step()
    model.save_pretrained(tmp_path / "adapter")

    expected, loaded = model.eval()(ids).logits, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_same(loaded(ids).logits, expected)
    merged = AutoModelForCausalLM.from_pretrained(saved(loaded.merge_and_unload(), tmp_path / "merged"))
    assert_same(merged(ids).logits, expected)
    changed = changed_weights(base.state_dict(), merged.state_dict())
    for part in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj", "attn_hc.fn", *parts):
        assert f"model.layers.1.{part}" in changed
    for name in ("model.layers.1.mlp.gate.e_score_correction_bias", "model.hc_head.hc_fn"):
        assert (name in changed) == bool(also_saved)


def test_an_adapters_update_is_scaled_by_two_at_any_rank():
    configs = lora_config(fresh_model()), lora_config(fresh_model(), 4), lora_config(fresh_model(), r=8)
    assert [(config.r, config.lora_alpha) for config in configs] == [(16, 32), (4, 8), (8, 16)]


def test_an_adapter_of_a_model_that_was_upgraded_in_memory(tmp_path):
    source, ids = stock("llama"), random_ids()
    base = add_hyper_connections(copy.deepcopy(source))
    model = get_peft_model(base, lora_config(base))
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.02).step()
    model.save_pretrained(tmp_path)
    assert_same(PeftModel.from_pretrained(add_hyper_connections(source), tmp_path)(ids).logits, model(ids).logits)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"))


def test_connections_only_trains_nothing_else(base, tmp_path):
    changed = changed_weights(weights(base), weights(train(tmp_path, "tuned", "--model", base, "--connections-only")))
    assert changed == set(filter(is_connection, weights(base)))


@pytest.mark.parametrize("flags", [["--lora"], ["--lora", "--freeze-connections"]])
def test_a_lora_run_resumes_to_the_same_adapter(base, tmp_path, refusal, flags):
    settings = {"model": str(base), "lr_scheduler_type": "constant_with_warmup"}
    whole = train(tmp_path, "whole", *flags, **settings)
    parts = train(tmp_path, "parts", *flags, **settings, max_steps=2)
    assert main(["train", "--output-dir", str(parts), "--resume", "--max-steps", "6"]) == 0
    adapter = load_file(whole / "adapter_model.safetensors")
    torch.testing.assert_close(load_file(parts / "adapter_model.safetensors"), adapter, rtol=0, atol=0)
    assert any(map(is_connection, adapter)) == ("--freeze-connections" not in flags)
    assert "lora_rank" in refusal("train", "--output-dir", parts, "--resume", "--lora-rank", 2)


def test_lora_on_two_processes_gives_one_processs_losses(base, tmp_path):
    one = train(tmp_path, "one", "--lora", model=str(base))
    statuses, log = in_children([*train_command(tmp_path, "two", model=str(base)), "--lora"], environments=two_ranks())
    assert statuses == [0, 0], log
    assert rows(tmp_path / "two")[-1]["eval_loss"] == pytest.approx(rows(one)[-1]["eval_loss"], rel=1e-4)


def test_flags_that_cannot_hold_together(base, tmp_path, refusal):
    command = train_command(tmp_path)
    assert "Pass --model" in refusal(*command, "--lora")
    assert "cannot be combined with --lora" in refusal(*command, "--model", base, "--lora", "--connections-only")
    assert "hidden matrices" in refusal(*command, "--model", base, "--lora", "--optim", "muon")
    assert "embedding is frozen" in refusal(*command, "--model", base, "--lora", "--embedding-lr-scale", 2)
    assert "needs --lora" in refusal(*command, "--model", base, "--lora-rank", 4)


def test_an_adapter_knows_its_base_by_content(base, tmp_path, refusal, capsys):
    own_base = shutil.copytree(base, tmp_path / "here/base")
    train(
        tmp_path / "here", "adapter", "--lora", model=str(own_base), data=str(base.parent / "corpus.jsonl"), max_steps=2
    )

    def sample(adapter):
        capsys.readouterr()
        assert main(["generate", str(adapter), "--prompt", "In", "--temperature", "0", "--max-new-tokens", "5"]) == 0
        return capsys.readouterr().out

    expected = sample(tmp_path / "here/adapter")
    adapter = (tmp_path / "here").rename(tmp_path / "there") / "adapter"
    assert sample(adapter) == sample(adapter / "checkpoint-2") == expected
    assert main(["train", "--output-dir", str(adapter), "--resume", "--max-steps", "3"]) == 0

    fresh_model(vocab_size=290).save_pretrained(tmp_path / "there/base")
    assert "has other weights now" in refusal("generate", adapter, "--prompt", "In")
    assert "has other weights now" in refusal("train", "--output-dir", adapter, "--resume", "--max-steps", 4)


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        (["--rope-theta", 500000], "rope_parameters"),
        (["--max-position-embeddings", 128], "max_position_embeddings"),
        (["--sequence-length", 5000], "as sequence_length would"),
        (["--hc-sinkhorn-iters", 2], "hc_sinkhorn_iters"),
    ],
)
def test_a_change_that_the_adapter_would_lose_is_refused(base, tmp_path, refusal, flags, field):
    message = refusal(*train_command(tmp_path, model=str(base)), "--lora", *flags)
    assert "--lora cannot change" in message
    assert field in message


def test_an_earlier_adapter_keeps_the_config_of_its_run(base, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        # Run formats up to 3 had no such check.
        patch.setattr("mhc_training.config.plan._check_base_is_unchanged", lambda *_: None)
        flags = "--lora", "--rope-theta", 50, "--max-position-embeddings", 128
        adapter = train(tmp_path, "adapter", *flags, model=str(base), max_steps=1)
    assert main(["train", "--output-dir", str(adapter), "--resume", "--max-steps", "2"]) == 0

    rope, ids = {"rope_type": "default", "rope_theta": 50.0}, random_ids()
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope), adapter)
    assert (AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits - expected(ids).logits).abs().max() > 0.01
    for folder in (adapter, adapter / "checkpoint-2"):
        model, _ = ModelSource.find(str(folder), adapter=None).load(torch.device("cpu"), "float32")
        assert_same(model(ids).logits, expected(ids).logits)
        assert model.config.max_position_embeddings == 128


def test_an_adapter_cannot_drop_its_bases_mtp_block(tmp_path, refusal):
    base = saved(fresh_model(vocab_size=290, num_mtp_layers=1), tmp_path / "base")
    assert "cannot remove" in refusal("train", "--model", base, "--lora", "--num-mtp-layers", 0, "--dry-run")


def test_an_adapter_keeps_the_end_tokens_of_its_run(base, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = "~"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    adapter = train(tmp_path, "adapter", "--lora", "--tokenizer", tmp_path / "tokenizer", model=str(base), max_steps=1)
    generation = ModelSource.find(str(adapter), adapter=None).load_generation_config()
    assert generation.eos_token_id == tokenizer.convert_tokens_to_ids("~")
