"""Runs of several lengths are scored on the same held-out tokens."""

import json

import pytest

from mhc_cli.main import main
from mhc_training.loop.trainer import RecipeTrainer
from mhc_training.study.running import Study
from support.runs import rows, sentences, train, train_command, write_json_lines


def compare(folder, lengths, *flags):
    shared = train_command(folder, "study", max_steps=2, num_hidden_layers=1, learning_rate=0.0, bias_update_rate=0.0)
    return ["compare", *shared[1:], "--seeds", "1", "--kinds", "mhc", "--vary", f"sequence_length={lengths}", *flags]


@pytest.mark.usefixtures("quick_reports")
def test_models_that_learn_nothing_have_one_loss_at_any_length(tmp_path, monkeypatch, refusal):
    scored, score = {}, RecipeTrainer.score

    def watched(trainer, batch):
        scored.setdefault(trainer.plan.recipe.sequence_length, {})[batch["input_ids"].numpy().tobytes()] = None
        return score(trainer, batch)

    monkeypatch.setattr(RecipeTrainer, "score", watched)
    assert main(compare(tmp_path, "16,8")) == 0
    assert main(compare(tmp_path, "16,8,32")) == 0
    assert list(scored[8]) == list(scored[16]) == list(scored[32]) != []
    arms = json.loads((tmp_path / "study/summary.json").read_text())["presets"]["tiny"]["kinds"]
    assert [arm["gap_at_equal_tokens"]["mean"] for arm in arms.values()] == [0, 0, 0]
    assert "must begin with its shortest sequence_length" in refusal(*compare(tmp_path, "16,4"))


def test_presets_with_one_tokenizer_share_their_held_out_tokens(tmp_path):
    planner = Study(tmp_path, {}, kinds=["residual", "mhc"], presets=["tiny", "deep"])._planner
    lengths = {
        variant.preset: planner.settings_of(variant, 0).get("eval_sequence_length") for variant in planner.variants
    }
    assert lengths == {"tiny": 128, "deep": None}


def test_a_run_scores_what_a_shorter_one_would(tmp_path, refusal):
    held_out = str(write_json_lines(tmp_path / "test.jsonl", sentences(9, seed=5)))
    settings = {"max_steps": 1, "num_hidden_layers": 1, "eval_on_start": True, "eval_data": held_out}
    short = train(tmp_path, "short", sequence_length=8, **settings)
    long = train(tmp_path, "long", eval_sequence_length=8, **settings)
    assert rows(long)[0]["eval_loss"] == rows(short)[0]["eval_loss"]
    assert "must be from 2 to sequence_length (16)" in refusal(*train_command(tmp_path, eval_sequence_length=17))
    assert "eval_sequence_length = 8, not 4" in refusal(
        *train_command(tmp_path, "long", **settings), "--resume", "--eval-sequence-length", 4
    )
