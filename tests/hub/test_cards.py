"""What a card claims."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from mhc_cli.main import main
from mhc_cli.preset_cards import preset_cards
from modeling_mhc.io.sources import ModelSource
from support.processes import ROOT, python_blocks
from support.reports import make_reports_quick
from support.runs import rows, train
from support.small_models import stirred_model


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-folder")
    run, data = train(folder), str(folder / "corpus.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        make_reports_quick(patch)
        assert main(["inspect", str(run), "--data", data, "--max-tokens", "50", "--output-dir", str(run / "look")]) == 0
    assert main(["eval", str(run), "--text", data, "--limit", "2", "--output-dir", str(run / "scores")]) == 0
    return run


@pytest.fixture
def run(measured, tmp_path):
    return shutil.copytree(measured, tmp_path / "run")


def dry_push(capsys, run, *flags):
    capsys.readouterr()
    assert main(["push", str(run), "me/model", "--dry-run", *map(str, flags)]) == 0
    files, _, card = capsys.readouterr().out.partition("\n\n")
    return files, ModelCard(card)


def test_it_has_the_runs_facts_and_no_path(run, capsys):
    files, card = dry_push(capsys, run)
    parameters = ModelSource(str(run), None).load(torch.device("cpu"), "auto")[0].num_parameters()
    facts = f"| Parameters | {parameters:,} |", "local files: 100 documents", "6, each of 4 sequences of 16 tokens"
    for fact in (*facts, f"{rows(run)[-1]['eval_loss']:.3f} nats", "](stability.png)", "bits\\_per\\_byte"):
        assert fact in card.text
    assert "stability.png" in files
    assert card.data.eval_results is None
    assert not re.search("secret-folder|corpus", card.content)


def test_only_whole_benchmarks_are_indexed_and_names_stay_text(run, capsys):
    results = json.loads((run / "scores/results.json").read_text())
    (tasks,) = results["results"].values()
    whole = tasks["text"] | {"limited": False, "local": False, "metric": "acc", "score": 50.0, "samples": 1838}
    odd_name = "a: b\n---\n| <b>{{7*7}}"
    tasks |= {
        "piqa": whole | {"local": True},
        "mmlu": whole | {"limited": True},
        "hellaswag": whole | {"local": True},
        "gsm8k": whole | {"inputs": {"model": "another"}},
        odd_name: whole,
    }
    (run / "scores/results.json").write_text(json.dumps(results))
    _, card = dry_push(capsys, run)
    assert [each.dataset_name for each in card.data.eval_results] == ["PIQA", odd_name]
    assert "| a: b --- \\| \\<b\\>{{7\\*7}} | acc |" in card.text
    assert re.search("not benchmark results.*MMLU.*HellaSwag", card.text, re.DOTALL)
    assert "GSM8K" not in card.content


def test_nothing_is_claimed_for_other_weights(run, capsys, refusal):
    stirred_model(vocab_size=290).save_pretrained(run)
    files, card = dry_push(capsys, run)
    for sentence in ("No record of training", "No full benchmark", "Not measured for this checkpoint"):
        assert sentence in card.text
    assert "stability.png" not in files + card.text
    assert "not measured on these weights" in refusal("push", run, "a/b", "--dry-run", "--results", run / "scores")


def test_a_run_with_no_fingerprint_is_known_by_its_last_checkpoint(run, capsys):
    record = json.loads((run / "run.json").read_text())
    del record["model_stamp"], record["outcome"]
    (run / "run.json").write_text(json.dumps(record))
    assert "6, each of 4 sequences" in dry_push(capsys, run)[1].text


def test_the_presets_cards_are_current():
    kept = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "hub_cards").glob("*.md")}
    assert kept == preset_cards(), "run `make cards`"
    assert all("No weights exist" in card for card in kept.values())


def test_a_presets_snippet_builds_the_model_of_its_card(capsys):
    exec(*python_blocks("hub_cards/3b.md"), {})
    assert f"| Parameters | {int(capsys.readouterr().out):,} |" in (ROOT / "hub_cards/3b.md").read_text()


def test_a_residual_run_claims_no_connections(tmp_path, capsys):
    assert "| Trained | all weights |" in dry_push(capsys, train(tmp_path, hc_kind="residual", max_steps=1))[1].text


def test_a_score_of_the_first_scorer_is_on_no_card(run, capsys):
    results = json.loads((run / "scores/results.json").read_text())
    (tasks,) = results["results"].values()
    tasks["bbh"] = tasks["text"] | {"limited": False, "metric": "exact_match"}
    for version, is_shown in ((3, True), (1, False)):
        (run / "scores/results.json").write_text(json.dumps(results | {"format_version": version}))
        card = dry_push(capsys, run)[1]
        assert ("| BBH |" in card.text, bool(card.data.eval_results)) == (is_shown, is_shown)
