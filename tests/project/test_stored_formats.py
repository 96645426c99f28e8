"""What earlier releases stored. The samples are never written again."""

import json
import pickle
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, TrainingArguments

from mhc_cli.main import main
from mhc_eval.benchmarks.results import Results
from mhc_training.config.plan import make_plan
from mhc_training.recipe import Recipe
from mhc_training.study import Study
from modeling_mhc.io.adapters import find_base
from support.processes import ROOT
from support.runs import record, rows, sentences
from support.small_models import assert_same

UPGRADED = ROOT / "tests/data/upgraded_format_1"


def test_an_upgraded_model_and_its_adapter_give_their_logits():
    expected = {key: torch.tensor(value) for key, value in json.loads((UPGRADED / "logits.json").read_text()).items()}
    model, report = AutoModelForCausalLM.from_pretrained(UPGRADED, output_loading_info=True)
    assert not any(report.values())
    assert_same(model(expected["input_ids"]).logits[0, -1], expected["logits"])
    adapted = PeftModel.from_pretrained(model, UPGRADED / "adapter")
    assert_same(adapted(expected["input_ids"]).logits[0, -1], expected["adapted_logits"])


def test_an_inspection_is_still_known_as_its_models(capsys):
    assert main(["push", str(UPGRADED), "me/model", "--dry-run", "--stability", str(UPGRADED)]) == 0
    assert "Measured on 8 tokens" in capsys.readouterr().out


def test_a_study_keeps_its_grid_and_settings(tmp_path):
    study = Study(shutil.copytree(ROOT / "tests/data/study_format_1", tmp_path / "study"), {})
    runs = [(run["folder"].name, run["steps"]) for run in study.results()]
    assert (len(runs), runs[-1]) == (18, ("deep-mhc-seed2", 300))


def test_a_study_of_format_1_keeps_the_recipe_of_its_release(tmp_path, monkeypatch):
    recipes = []

    def plan_only(study, settings, path):
        recipes.append((plan := make_plan(settings, path)).recipe)
        assert (plan.config.hc_sinkhorn_order, plan.settings["special_tokens"]) == ("columns_first", "parse")
        return signal.SIGTERM

    monkeypatch.setattr(Study, "_train", plan_only)
    folder = shutil.copytree(ROOT / "tests/data/study_format_1", tmp_path / "study")
    for _ in range(2):  # The second reads the file as the first wrote it anew.
        Study(folder, {}).train()
    assert recipes == [Recipe(256, 8, 8, max_steps=300, warmup_steps=34, save_steps=100, learning_rate=3e-3)] * 2


def test_the_class_that_a_checkpoints_training_args_pickle_names_is_still_there():
    assert issubclass(pickle.loads(b"cmhc_training.arguments\nRunArguments\n."), TrainingArguments)


def test_an_adapter_of_format_2_finds_its_base_and_its_results_are_its_own():
    sample = ROOT / "tests/data/run_format_2"
    assert find_base(sample / "adapter", "gone") == str((sample / "run/checkpoint-2").resolve())
    results = Results(sample / "scores")
    results.check_room({"model": ["text"]})
    assert results.entries["model"]["text"]["samples"] == 1


@pytest.mark.parametrize(
    ("version", "form", "special_tokens"), [(2, "columns_first", "parse"), (3, "rows_first", "text")]
)
def test_a_stopped_study_goes_on_as_it_began(tmp_path, monkeypatch, version, form, special_tokens):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/data/study_format_{version}", tmp_path / "sample"))
    assert main(["compare", "--output-dir", "study"]) == 0
    stopped, added = (tmp_path / f"sample/study/runs/tiny-{kind}-seed0" for kind in ("mhc", "residual"))
    for run in (stopped, added):
        assert record(run)["model"]["hc_sinkhorn_order"] == form
        assert record(run)["settings"].get("special_tokens", "text") == special_tokens
    assert [row["step"] for row in rows(stopped)] == [1, 2]


@pytest.mark.parametrize("version", [1, 2])
def test_shards_give_their_text(capsys, version):
    assert main(["data", str(ROOT / f"tests/data/shards_format_{version}"), "--show", "99"]) == 0
    assert sorted(map(json.loads, capsys.readouterr().out.splitlines())) == sentences(30)
