"""`mhc compare --model`."""

import json

import pytest
import torch

from mhc_cli.main import main
from support.chats import CHATML, VOCABULARY, chat_tokenizer, loss_by_hand, some_chats, write_chats
from support.hub import REPO, hub_with_client
from support.runs import record, rows, sentences, snapshot, weights, write_json_lines
from support.stock_models import stock

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.fixture
def original(tmp_path):
    (model := stock("llama", vocab_size=VOCABULARY)).save_pretrained(tmp_path / "model")
    chat_tokenizer(CHATML).save_pretrained(tmp_path / "model")
    return model


def compare(folder, *flags):
    return list(map(str, ("compare", "--model", folder / "model", "--output-dir", folder / "study", *flags)))


def test_each_kind_starts_as_the_stock_model_and_gets_its_own_learning_rate(tmp_path, original, capsys, refusal):
    data, held_out = (
        write_chats(tmp_path / "a.jsonl", some_chats(4)),
        write_chats(tmp_path / "b.jsonl", some_chats(2, 1)),
    )
    flags = "--lora", "--lora-rank", 2, "--kinds", "residual,mhc", "--seeds", 1, "--data", data, "--eval-data", held_out
    command, runs = compare(tmp_path, *flags, "--global-batch-size", 2), tmp_path / "study/runs"
    assert main([*command, "--dry-run"]) == 0
    assert not (tmp_path / "study").exists()
    assert main(command) == 0
    assert "| Trainable parameters |" in capsys.readouterr().out

    start = loss_by_hand(original, some_chats(2, 1))
    assert [rows(run)[0]["eval_loss"] for run in runs.iterdir()] == pytest.approx(
        [start] * len(list(runs.iterdir())), rel=1e-5
    )
    summary = json.loads((tmp_path / "study/summary.json").read_text())
    assert (summary["model"], summary["baseline"]) == ("model", "residual")
    for kind, entry in summary["presets"]["fine-tuning"]["kinds"].items():
        trials = {
            each["learning_rate"]: each["eval_loss"]["mean"] for each in entry["by_learning_rate"] if each["eval_loss"]
        }
        (run,) = runs.glob(f"fine-tuning-{kind}-*-seed0")
        assert len(trials) > 2
        assert record(run)["recipe"]["learning_rate"] == entry["learning_rate"] == min(trials, key=trials.get)
        assert entry["trainable_parameters"] == sum(each.numel() for each in weights(run).values())
        # One pass, in two steps.
        assert entry["tokens"] == sum(
            len(chat_tokenizer(CHATML).apply_chat_template(each).input_ids) for each in some_chats(4)
        )

    before = snapshot(runs)
    (tmp_path / "model").rename(tmp_path / "moved")
    assert main(["compare", "--output-dir", str(tmp_path / "study"), "--model", str(tmp_path / "moved")]) == 0
    assert snapshot(runs) == before
    stock("llama", vocab_size=VOCABULARY).save_pretrained(tmp_path / "moved")
    assert "began with other weights" in refusal("compare", "--output-dir", tmp_path / "study")


def test_arms_with_and_without_lora_on_text(tmp_path, original):
    data = write_json_lines(tmp_path / "text.jsonl", sentences(100))
    flags = "--vary", "lora=false,true", "--seeds", 1, "--data", data, "--max-steps", 1, "--sequence-length", 16
    assert main(compare(tmp_path, *flags, "--learning-rate", 0)) == 0
    runs = {
        run.name.removeprefix("fine-tuning-").removesuffix("-seed0"): weights(run)
        for run in tmp_path.glob("study/runs/*")
    }
    assert sorted(path.name for path in tmp_path.glob("study/models/[!.]*")) == ["mhc", "residual"]
    torch.testing.assert_close(runs["residual+lora=False"], weights(tmp_path / "model"), rtol=0, atol=0)
    adapter = runs["residual+lora=True"]
    torch.testing.assert_close({key: runs["mhc+lora=True"][key] for key in adapter}, adapter, rtol=0, atol=0)


def test_a_study_stays_on_the_commit_that_it_began_with(tmp_path, original, monkeypatch):
    data, expected = write_json_lines(tmp_path / "text.jsonl", sentences(100)), weights(tmp_path / "model")
    flags = "--data", data, "--seeds", 1, "--max-steps", 1, "--sequence-length", 16, "--learning-rate", 0
    command = [*compare(tmp_path, *flags), "--model", REPO, "--kinds"]
    with hub_with_client(monkeypatch, tmp_path) as hub:
        hub.replace_files(tmp_path / "model")
        assert main([*command, "hc,mhc"]) == 0
        stock("llama", vocab_size=VOCABULARY).save_pretrained(tmp_path / "model")
        hub.replace_files(tmp_path / "model")
        assert main([*command, "residual,mhc"]) == 0
    torch.testing.assert_close(weights(tmp_path / "study/runs/fine-tuning-residual-seed0"), expected, rtol=0, atol=0)


def test_refusals_come_before_anything_is_written(tmp_path, original, refusal):
    flags = "--data", write_chats(tmp_path / "a.jsonl", some_chats(30)), "--max-steps", 2
    assert "cannot be upgraded to hc_kind 'gated'" in refusal(*compare(tmp_path, *flags, "--kinds", "residual,gated"))
    assert "--model or --presets" in refusal(*compare(tmp_path, *flags, "--presets", "tiny"))
    assert "one sequence_length" in refusal(*compare(tmp_path, *flags, "--vary", "sequence_length=128,256"))
    assert not (tmp_path / "study").exists()
