"""What is made to be shared names no folder of this machine, and a log is short."""

import json
import shutil

import pytest

from mhc_cli.main import main
from support.runs import byte_tokenizer, snapshot, train, train_command


@pytest.mark.slow
def test_no_report_model_or_shard_has_a_path(tmp_path):
    (home := tmp_path / "secret/work").mkdir(parents=True)
    model, text = train(home, max_steps=1), str(home / "*.jsonl")
    adapter = train(home, "adapter", model=str(model), lora=True, max_steps=1)
    (home / "notes.jsonl").write_text('{"body": "A field that gets a note."}')
    byte_tokenizer().save_pretrained(home / "bytes")
    commands = [
        ["eval", model, adapter, model / "checkpoint-1", "--text", text, "--limit", 1],
        ["eval", model, "--peft", adapter, "--text", text, "--limit", 1],
        ["inspect", model, "--data", text, "--max-tokens", 16],
        ["tokenize", text, "--tokenizer", home / "bytes"],
        ["export", adapter, "--format", "xing4_0"],
        ["export", model, "--format", "gguf", "--allow-drift"],
        ["compare", *train_command(home, max_steps=1)[1:3], "--kinds", "residual,mhc", "--seeds", 1],
    ]
    for number, command in enumerate(commands):
        assert main([*map(str, command), "--output-dir", str(tmp_path / f"out/{number}")]) == 0
    for path, content in snapshot(tmp_path / "out").items():
        if path.name not in ("study.json", "run.json", "training_args.bin", "trainer_state.json"):  # To resume with.
            assert str(tmp_path).encode() not in content, path
            assert b"secret" not in content, path
            assert "secret" not in str(path)


def test_models_whose_folders_have_one_name_keep_their_own_scores(tmp_path):
    first = train(tmp_path, "model", max_steps=1)
    second = shutil.copytree(first, tmp_path / "other/model")

    def scored(*models):
        flags = "--text", tmp_path / "corpus.jsonl", "--limit", 1, "--output-dir", tmp_path / "scores"
        assert main(["eval", *map(str, (*models, *flags))]) == 0
        return list(json.loads((tmp_path / "scores/results.json").read_text())["results"])

    assert scored(first) == ["model"]
    marked, plain = scored(second)
    assert (marked[:7], plain) == ("model (", "model")
    assert scored(first, second) == [plain, marked]

    stored = json.loads((file := tmp_path / "scores/results.json").read_text())  # As earlier releases named them.
    file.write_text(json.dumps(stored | {"format_version": 2, "results": {str(first): stored["results"]["model"]}}))
    assert scored(first) == ["model"]


def test_a_log_that_is_no_terminal_gets_a_few_lines(tmp_path, capsys):
    train(tmp_path, max_steps=40, logging_steps=1, save_steps=100, num_hidden_layers=1)
    log = capsys.readouterr().err
    assert "\r" not in log
    assert log.count("Step ") == 10
    assert log.count("\n") < 25
