"""`mhc compare`."""

import json
import math
import signal
from functools import partial

import pytest
import torch

from mhc_cli.main import main
from mhc_training.loop.trainer import RecipeTrainer
from mhc_training.recipe import RECIPES, Recipe
from support.faults import signal_at
from support.processes import ROOT
from support.reports import make_reports_quick
from support.runs import byte_tokenizer, in_children, record, rows, sentences, snapshot, train_command, write_json_lines
from support.small_models import small_config
from support.studies import compare_command, summary_of


@pytest.mark.usefixtures("quick_reports")
def test_kinds_see_the_same_data_and_a_stopped_study_resumes(tmp_path, monkeypatch, capsys, refusal):
    batches, step = [], RecipeTrainer.training_step

    def watched(trainer, model, inputs, *args):
        batches.append(inputs["input_ids"])
        if len(batches) == 6:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, model, inputs, *args)

    monkeypatch.setattr(RecipeTrainer, "training_step", watched)
    command, runs = compare_command(tmp_path, "--seeds", 2), tmp_path / "study/runs"
    assert main(command) == 128 + signal.SIGTERM
    first_run = snapshot(runs / "tiny-residual-seed0")
    assert main(["compare", "--output-dir", str(tmp_path / "study")]) == 0
    assert snapshot(runs / "tiny-residual-seed0") == first_run

    by_run = torch.stack(batches).unflatten(0, (2, 3, 4))  # No step ran twice.
    assert (by_run == by_run[:, :1]).all()
    assert not torch.equal(by_run[0], by_run[1])
    residual, hc, mhc = (rows(runs / f"tiny-{kind}-seed1") for kind in ("residual", "hc", "mhc"))
    assert [hc[0]["loss"], mhc[0]["loss"]] == pytest.approx([residual[0]["loss"]] * 2, abs=1e-4)
    assert (residual[-1]["gain_backward"], mhc[-1]["gain_backward"]) == (1, pytest.approx(1, abs=1e-4))
    assert hc[-1]["gain_forward"] > 1.01

    entry = summary_of(tmp_path)["presets"]["tiny"]["kinds"]["mhc"]
    assert entry["gap_at_equal_tokens"]["by_seed"]["1"] == mhc[-1]["eval_loss"] - residual[-1]["eval_loss"]
    assert "tiny, mhc against residual" in capsys.readouterr().out
    assert {"loss", "cost", "training", "gains"} <= (figures := {path.stem for path in runs.parent.glob("*.png")})
    assert (tmp_path / "study/report.html").read_text().count("<img") == len(figures)
    assert "has max_steps = 4, not 5" in refusal(*command, "--max-steps", 5)


@pytest.mark.slow
def test_each_kind_is_compared_at_its_best_rate_on_each_budget_across_a_kill(tmp_path, capsys):
    grid = "--kinds", "residual,mhc", "--seeds", 1, "--learning-rates", "1e-2,1e-5", "--max-steps", "2,4"
    command, runs = compare_command(tmp_path, *grid, learning_rate=0.5), tmp_path / "study/runs"
    kill = partial(signal_at, signal.SIGKILL, "transformers.Trainer.training_step", call=11)
    assert in_children(command, kill)[0] == [-signal.SIGKILL]
    finished = snapshot(runs / "tiny-mhc-steps2-lr0.01-seed0")
    assert main(["compare", "--output-dir", str(runs.parent)]) == 0
    assert snapshot(runs / "tiny-mhc-steps2-lr0.01-seed0") == finished != {}
    assert len(list(runs.iterdir())) == 8

    results = summary_of(tmp_path)["presets"]["tiny"]
    for steps, budget in ((2, results["smaller_budgets"][0]), (4, results)):
        mhc, residual = (rows(runs / f"tiny-{kind}-steps{steps}-lr0.01-seed0")[-1] for kind in ("mhc", "residual"))
        entry = budget["kinds"]["mhc"]
        assert (mhc["step"], entry["learning_rate"], len(entry["by_learning_rate"])) == (steps, 0.01, 2)
        assert entry["gap_at_equal_tokens"]["mean"] == mhc["eval_loss"] - residual["eval_loss"]
    said = "tiny at 256 tokens, mhc: its best learning rate, 0.01, is at the edge of the grid. Add higher"
    assert said in capsys.readouterr().out
    for name in ("ladder", "rates", "gains"):
        assert b"<svg" in (runs.parent / f"{name}.svg").read_bytes()
        assert b"/CIDFontType2" in (runs.parent / f"{name}.pdf").read_bytes()


@pytest.mark.usefixtures("quick_reports")
def test_a_study_grows_with_the_recipe_that_it_began_with(tmp_path, monkeypatch):
    command = compare_command(tmp_path, "--kinds", "residual,mhc", "--seeds", 1, learning_rate=None, warmup_steps=None)
    with monkeypatch.context() as before_retuning:
        before_retuning.setitem(RECIPES, "tiny", Recipe(256, 8, 8, 360, 180, 100, learning_rate=0.02))
        assert main(command) == 0
    assert main([*command, "--learning-rates", "0.02", "--max-steps", "4,6"]) == 0
    recipes = {path.name: record(path)["recipe"] for path in (tmp_path / "study/runs").glob("tiny-mhc-*")}
    first = recipes["tiny-mhc-seed0"]
    assert recipes == {
        "tiny-mhc-seed0": first,
        "tiny-mhc-steps6-lr0.02-seed0": first | {"max_steps": 6, "warmup_steps": 3},
    }


@pytest.mark.usefixtures("only_built_in_kinds")
def test_a_plugins_kind_that_diverges_is_a_result(tmp_path, capsys):
    plugin = tmp_path / "wild.py"
    source = (ROOT / "examples/orthogonal.py").read_text()
    plugin.write_text(source.replace("matrix_exp(logits - logits.mT)", "matrix_exp(logits + 1e3)"))
    assert main(["--plugin", str(plugin), *compare_command(tmp_path, "--kinds", "mhc,orthogonal", "--seeds", 1)]) == 0
    summary = summary_of(tmp_path)
    assert summary["baseline"] == "mhc"
    assert summary["presets"]["tiny"]["kinds"]["orthogonal"]["eval_loss"] is None
    assert "orthogonal, seed 0 is left out of the final results. Training diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kinds", "mhc"], "at least two"),
        (["--kinds", "mhc,nonesuch"], "hc_kind must be one of"),
        (["--presets", "tiny,huge"], "preset must be one of"),
        (["--learning-rates", "1e-3,0.001"], "--learning-rates: has 0.001 twice"),
        (["--learning-rates=1e-3,-1e-3"], "--learning-rates: must be a number above 0; got '-1e-3'"),
        (["--learning-rates", "1e-3,nan"], "got 'nan'"),
        (["--learning-rates", ","], "--learning-rates: must be a number"),
        (["--learning-rates", "1e-3", "--learning-rates", "1e-2"], "--learning-rates: is given twice"),
        (["--learning-rates", "1e-3,1e-2", "--learning-rate", "1e-3"], "not both"),
        (["--max-steps", "4,4"], "--max-steps: has 4 twice"),
        (["--hc-kind", "hc"], "use --kinds"),
        (["--resume"], "resume is not a setting"),
        (["--optim", "sgd", "--adam-beta2", 0.5], "adam_beta2 would have no effect: sgd is not Adam"),
        (["--vary", "optim=sgd,adamw_torch", "--vary", "adam_beta2=0.5"], "adam_beta2 would have no effect"),
        (["--kinds", "mhc,lite", "--hc-mult", 8], "5, 6 for lite"),
    ],
)
def test_mistakes_are_refused_before_any_run(tmp_path, refusal, flags, message):
    assert message in refusal(*compare_command(tmp_path, *flags))
    assert not (tmp_path / "study").exists()


PAIR = "--kinds", "residual,mhc", "--seeds", 1


@pytest.mark.usefixtures("quick_reports")
def test_the_list_of_runs_is_checked(tmp_path, refusal):
    assert main(command := compare_command(tmp_path, *PAIR, max_steps=1)) == 0
    path = tmp_path / "study/study.json"
    stored = json.loads(path.read_text())
    assert [row["folder"] for row in stored["runs"]] == ["tiny-residual-seed0", "tiny-mhc-seed0"]
    for change, message in (({"folder": "../other"}, "which is no folder in"), ({"seed": []}, "damaged list of runs")):
        path.write_text(json.dumps(stored | {"runs": [row | change for row in stored["runs"]]}))
        assert message in refusal(*command)
    path.write_text(json.dumps(stored))
    run = tmp_path / "study/runs/tiny-mhc-seed0"
    assert main(["train", "--output-dir", str(run), "--resume", "--max-steps", "2"]) == 0
    assert "tiny-mhc-seed0 differs from its study in length or learning rate" in refusal(*command)


def test_a_signal_in_a_runs_last_step_stops_the_study(tmp_path):
    terminate = partial(signal_at, signal.SIGTERM, "transformers.Trainer.training_step", call=4)
    assert in_children(compare_command(tmp_path, *PAIR), terminate)[0] == [128 + signal.SIGTERM]
    assert [path.parent.name for path in tmp_path.glob("study/runs/*/config.json")] == ["tiny-residual-seed0"]


def test_a_loss_that_is_huge_but_finite_has_diverged(tmp_path, refusal, monkeypatch):
    with monkeypatch.context() as until_the_last_report:
        make_reports_quick(until_the_last_report)
        assert main(compare_command(tmp_path, *PAIR, learning_rate=30.0)) == 0
    for note in tmp_path.glob("study/runs/*/diverged.txt"):
        assert 100 < rows(note.parent)[-1]["eval_loss"] < math.inf
        note.rename(note.with_name("config.json"))  # An earlier release took it for finished.
    assert main(compare_command(tmp_path, *PAIR, learning_rate=30.0)) == 0
    for entry in summary_of(tmp_path)["presets"]["tiny"]["kinds"].values():
        assert "the loss went from" in entry["diverged"]["0"]
    assert "Training diverged" in refusal(*train_command(tmp_path, learning_rate=30.0))


@pytest.mark.parametrize("changed", ["corpus", "held-out text", "tokenizer", "model's config"])
@pytest.mark.usefixtures("quick_reports")
def test_an_input_that_changed_under_its_name_is_refused(tmp_path, refusal, changed):
    def write_inputs(changed):
        write_json_lines(tmp_path / "corpus.jsonl", sentences(100, seed=int(changed == "corpus")))
        write_json_lines(tmp_path / "test.jsonl", sentences(9, seed=5 + (changed == "held-out text")))
        (tokenizer := byte_tokenizer()).add_tokens(["union"] * (changed == "tokenizer"))
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        small_config(routed_scaling_factor=2.0 + (changed == "model's config")).save_pretrained(tmp_path / "config")

    names = {"eval_data": "test.jsonl", "tokenizer": "tokenizer", "model_config": "config"}
    command = compare_command(tmp_path, *PAIR, max_steps=1, **{key: str(tmp_path / names[key]) for key in names})
    write_inputs(None)
    assert main(command) == 0
    write_inputs(changed)
    assert f"The {changed} has changed since" in refusal(*command, "--kinds", "hc")
