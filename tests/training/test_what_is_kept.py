"""What a model or a text brought, and what a run must not add to it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, GenerationConfig

from mhc_cli.main import main
from mhc_training.config.plan import make_plan
from mhc_training.data.sequences import pack
from mhc_training.data.shards import open_shards
from support.processes import FSDP2, ROOT, two_ranks
from support.runs import byte_tokenizer, in_children, record, sentences, train, train_command, write_json_lines
from support.small_models import fresh_model
from support.stock_models import saved, stock

END = "<|endoftext|>"


@pytest.mark.parametrize("way", ["whole", "same tokenizer", "resumed", "sharded"])
def test_tuning_keeps_the_generation_config(tmp_path, way):
    base = saved(fresh_model(vocab_size=300, eos_token_id=2), tmp_path / "base")
    GenerationConfig(eos_token_id=[2, 299], pad_token_id=7, do_sample=True, top_k=20).save_pretrained(base)
    command = train_command(tmp_path, model=str(base), vocab_size=None, max_steps=2)
    if way == "sharded":
        assert in_children(command, environments=two_ranks(**FSDP2))[0] == [0, 0]
    else:
        assert main([*command, *["--tokenizer", str(base)] * (way == "same tokenizer")]) == 0
    if way == "resumed":
        shutil.rmtree(base)
        assert main(["train", "--output-dir", str(tmp_path / "run"), "--resume", "--max-steps", "3"]) == 0
    kept = GenerationConfig.from_pretrained(tmp_path / "run")
    # Token 0 is added to the end tokens because it ended the training documents.
    assert (kept.eos_token_id, kept.pad_token_id, kept.top_k) == ([2, 299, 0], 7, 20)


def test_the_families_own_balance_loss_is_on_in_pretraining_and_is_not_saved(tmp_path):
    data = str(write_json_lines(tmp_path / "text.jsonl", sentences(100)))
    sizes = "--hidden-size", "32", "--num-hidden-layers", "1", "--sequence-length", "16", "--max-steps", "1"
    run = tmp_path / "run"
    assert main(["train", "--model-type", "qwen3_moe", "--data", data, *sizes, "--output-dir", str(run)]) == 0
    assert record(run)["model"]["output_router_logits"]
    ids = torch.tensor([[0, 5, 6], [4, 5, 6]])
    for folder in (run, run / "checkpoint-1"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert not model.config.output_router_logits
        model.generate(ids, attention_mask=ids > 0, max_new_tokens=2)

    stock("mixtral").config.save_pretrained(tmp_path / "stock")
    starts = {"model": str(run), "preset": "tiny"}, {"model_config": str(tmp_path / "stock")}, {"model": str(run)}
    plans = [make_plan(start | {"vocab_size": 4096}, tmp_path / "next") for start in starts]
    assert [plan.config.output_router_logits for plan in plans] == [True, True, False]

    # Earlier releases saved the config with output_router_logits on.
    config = json.loads((run / "config.json").read_text()) | {"output_router_logits": True}
    (run / "config.json").write_text(json.dumps(config))
    assert main(["eval", str(run), "--text", data, "--batch-size", "2", "--output-dir", str(tmp_path / "scores")]) == 0


def test_a_long_document_gets_the_tokenizers_own_ids():
    tokenizer, document = byte_tokenizer(), "We the people.\n\n" * 30_000
    # SentencePiece also prepends a marker to each text.
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend("_")
    [tokens] = pack([document], tokenizer, length=10**6)
    assert tokens.tolist() == [*tokenizer(document).input_ids, tokenizer.eos_token_id]


@pytest.mark.parametrize(("flags", "ends"), [((), 100), (("--special-tokens", "parse"), 200)])
def test_a_token_that_is_spelled_out_stays_text_unless_asked(tmp_path, capsys, refusal, flags, ends):
    data = write_json_lines(tmp_path / "text.jsonl", [f"{each} {END} And so on." for each in sentences(100)])
    byte_tokenizer().save_pretrained(tokenizer := tmp_path / "bytes")
    command = ["tokenize", str(data), "--tokenizer", str(tokenizer), "--output-dir", str(tmp_path / "shards")]
    assert main([*command, *flags]) == 0
    assert (f"100 documents spell out {END}" in capsys.readouterr().err) == (not flags)
    shards = open_shards(tmp_path / "shards")[1]
    assert sum((block == 0).sum() for shard in shards for block in shard.read_blocks(range(shard.blocks))) == ends
    other = "--special-tokens", "text" if flags else "parse"
    assert "was made with --special-tokens" in refusal(*command, *other)

    runs = [
        train(tmp_path, "text", *flags, data=str(data), tokenizer=str(tokenizer), max_steps=1),
        train(tmp_path, "tokens", data=str(tmp_path / "shards"), max_steps=1),
    ]
    assert record(runs[0])["outcome"] == record(runs[1])["outcome"]
    assert "special_tokens" in refusal("train", "--output-dir", runs[0], "--resume", *other)

    assert main(["eval", str(runs[0]), "--text", str(data), *flags, "--output-dir", str(tmp_path / "scores")]) == 0
    [scores] = json.loads((tmp_path / "scores/results.json").read_text())["results"].values()
    assert scores["text"]["bytes"] - scores["text"]["tokens"] == (ends - 100) * (len(END) - 1)


def test_shards_within_a_folder_of_text_are_named(tmp_path, capsys, refusal):
    for name in ("a", "b"):
        shutil.copytree(ROOT / "tests/data/shards_format_1", tmp_path / name)
    assert f"such as {tmp_path / 'a'}. To train on shards" in refusal("data", tmp_path)
    write_json_lines(tmp_path / "text.jsonl", sentences(3))
    assert main(["data", str(tmp_path)]) == 0
    report = capsys.readouterr().err
    assert "3 documents" in report
    assert f"{tmp_path / 'a'}, {tmp_path / 'b'}: left out. To train on shards" in report


@pytest.mark.parametrize(("change", "cause"), [(dict.pop, "it lacks"), (None, "the model has no place for")])
def test_an_adapter_is_loaded_whole_or_not_at_all(tmp_path, refusal, change, cause):
    base = saved(fresh_model(vocab_size=290), tmp_path / "base")
    file = train(tmp_path, model=str(base), lora=True, max_steps=1) / "adapter_model.safetensors"
    tensors = load_file(file)
    name = next(name for name in tensors if "lora_B" in name)
    change(tensors, name) if change else tensors.update({name.replace("layers.0", "layers.9"): tensors[name].clone()})
    save_file(tensors, file)
    assert cause in refusal("generate", file.parent, "--prompt", "We")
