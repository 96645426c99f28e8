"""What was stored before a text had one BOS token, and before the scores of MATH and of chats were corrected."""

import json
import shutil

import pytest

from mhc_cli.main import main
from mhc_eval.benchmarks.results import Results
from mhc_hub.evidence import gather_evidence
from mhc_training.data.samples import sample_sequences
from mhc_training.data.sources import DataOptions, open_source
from mhc_training.loop.trainer import RecipeTrainer
from support.chats import CHATML, bare_ids, chat, chat_tokenizer
from support.processes import ROOT
from support.runs import record, rows, sentences, snapshot, train, write_json_lines


@pytest.fixture
def chats(tmp_path):
    """The settings for texts that spell out their BOS and end tokens."""
    chat_tokenizer(opening=["<s>"]).save_pretrained(tmp_path / "tokenizer")
    data = write_json_lines(tmp_path / "chats.jsonl", [f"<s>{text}</s>" for text in sentences(40)])
    return {"data": str(data), "tokenizer": str(tmp_path / "tokenizer"), "special_tokens": "parse"}


def test_a_run_of_format_3_keeps_its_sequences(tmp_path, chats, refusal):
    whole = train(tmp_path, "whole", **chats, repeat_special_tokens=True, max_steps=3, save_steps=2)
    assert rows(whole) != rows(train(tmp_path, "new", **chats, max_steps=3, save_steps=2))
    stopped, stored = shutil.copytree(whole, tmp_path / "stopped"), record(whole)
    shutil.rmtree(stopped / "checkpoint-3")
    for name in ("config.json", "model.safetensors"):
        (stopped / name).unlink()
    del stored["settings"]["repeat_special_tokens"]
    (stopped / "run.json").write_text(json.dumps(stored | {"format_version": 3}))
    resume = ["train", "--output-dir", str(stopped), "--resume"]
    message = refusal(*resume, "--repeat-special-tokens", "false")
    assert "repeat_special_tokens = True" in message
    assert "--special-tokens parse" in message  # In the line that carries on.
    assert main(resume) == 0
    assert rows(stopped) == rows(whole)


def test_stored_shards_are_written_again_as_they_began(tmp_path, chats, capsys, monkeypatch):
    shards = tmp_path / "shards"
    command = ["tokenize", chats["data"], "--tokenizer", chats["tokenizer"], "--special-tokens", "parse"]
    command += ["--output-dir", str(shards)]
    with monkeypatch.context() as patch:
        patch.setattr("mhc_training.data.sequences.without_opening", lambda ids, opening: [*ids, 258])
        assert main(command) == 0
    manifest = json.loads((shards / "mhc-shards.json").read_text())
    del manifest["repeat_special_tokens"]
    (shards / "mhc-shards.json").write_text(json.dumps(manifest))
    before = {path: content for path, content in snapshot(shards).items() if path.suffix == ".tokens"}
    (shards / "train-0000.tokens").unlink()
    assert main(command) == 0
    assert {path: path.read_bytes() for path in before} == before
    train(tmp_path, data=str(shards), max_steps=1)
    assert "has the BOS token twice" in capsys.readouterr().err


def test_scores_that_would_change_are_kept_but_in_no_table_or_card(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/results_format_3", tmp_path / "scores")
    stored = json.loads((folder / "results.json").read_text())
    text = stored["results"]["model"]["text"]

    def entry(name, metric, **fields):
        counts = {"score": 12.3, "in_percent": True, "truncated_prompts": 0, "answer_limit": None}
        return text | counts | {"metric": metric, "samples_file": f"samples/model/{name}.jsonl"} | fields

    changed = {
        "math": entry("math.2", "exact_match"),
        "minerva_math": entry("minerva_math", "exact_match", lm_eval={"minerva_math": {"math_verify,none": 0.1}}),
        "triviaqa": entry("triviaqa", "exact_match", chat=True),
        "wikitext": entry("wikitext", "word_perplexity"),
    }
    sound = {"text": text, "gsm8k": entry("gsm8k", "exact_match", score=50.0)}
    first_math = entry("math", "exact_match", score=12.31)
    stored |= {"results": {"model": changed | sound}, "not_comparable": {"model": {"math": first_math}}}
    (folder / "results.json").write_text(json.dumps(stored))
    (folder / ".mhc-files.json").unlink(missing_ok=True)
    assert gather_evidence(tmp_path, text["inputs"]["model"], folder, None).results == sound

    results = Results(folder)
    assert results.entries == {"model": sound}
    with results.folder.locked():
        results.add("model", "math", entry("", "math_verify", score=45.6, protocol=2), [])
    saved = json.loads((folder / "results.json").read_text())
    assert list(saved["not_comparable"]["model"].values()) == [first_math, *changed.values()]
    assert saved["results"]["model"]["math"]["samples_file"] == "samples/model/math.3.jsonl"
    table = (folder / "results.md").read_text()
    assert ("45.6" in table, "12.3" in table) == (True, False)


def test_an_inspected_text_has_one_bos_token(tmp_path):
    tokenizer, path = chat_tokenizer(opening=["<s>"]), write_json_lines(tmp_path / "a.jsonl", ["<s>We", "We"])
    source = open_source(DataOptions(str(path), special_tokens="parse"))
    assert list(sample_sequences(source, tokenizer, 9, 9)) == [bare_ids(tokenizer, "<s>We")] * 2


def test_a_masked_run_lets_a_reply_see_its_question(tmp_path, monkeypatch):
    (tokenizer := chat_tokenizer(CHATML, end="<|im_end|>")).save_pretrained(tmp_path / "tokenizer")
    texts = [tokenizer.apply_chat_template(chat(f"{number:03}", "b"), tokenize=False) for number in range(99)]
    batches, step = [], RecipeTrainer.training_step
    monkeypatch.setattr(RecipeTrainer, "training_step", lambda *args: batches.append(args[2]) or step(*args))
    settings = {"data": str(write_json_lines(tmp_path / "chats.jsonl", texts)), "special_tokens": "parse"}
    length = len(bare_ids(tokenizer, texts[0])) + 1
    settings |= {"tokenizer": str(tmp_path / "tokenizer"), "sequence_length": 2 * length, "max_steps": 1}
    train(tmp_path, "run", "--document-masking", **settings)
    assert batches[0]["position_ids"][0].tolist() == [*range(length)] * 2
