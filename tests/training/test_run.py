"""Whole runs of a very small model."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file

from mhc_training.corpus import Corpus
from mhc_training.recipe import Recipe
from mhc_training.run import train
from mhc_training.sequences import PackedSequences
from mhc_training.tokenizer import train_tokenizer
from mhc_training.trainer import RecipeTrainer, training_arguments
from support.small_models import fresh_model, small_config

RECIPE = Recipe(16, batch_size=4, micro_batch_size=2, steps=30, warmup_steps=4, learning_rate=1e-2)
SENTENCE = "The state of our union is strong, and its people are free. "
CORPUS = Corpus([SENTENCE * 40], [SENTENCE * 4])


def run(folder, recipe=RECIPE, seed=0, stream_recompute=False, **overrides):
    train(
        small_config(vocab_size=270, **overrides), recipe, CORPUS, folder, seed=seed, stream_recompute=stream_recompute
    )
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", ["mhc", "residual"])
def test_it_learns_and_records(tmp_path, kind):
    rows = run(tmp_path, hc_kind=kind)
    assert {row["step"]: row["learning_rate"] for row in rows} == pytest.approx(
        {1: 0.0025, 10: 0.01, 20: 0.01, 30: 0.001}
    )
    assert set(rows[-1]) == {
        "step",
        "loss",
        "eval_loss",
        "grad_norm",
        "learning_rate",
        "tokens_per_second",
        "expert_max_violation",
    }
    assert rows[-1]["eval_loss"] < rows[0]["loss"] / 3
    bias = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert 0 < bias.abs().max() <= 0.03 + 1e-6


def test_the_seed_alone_decides_the_weights(tmp_path):
    def weights(name, **options):
        run(tmp_path / name, RECIPE.with_steps(3), **options)
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert weights("first") == weights("again", stream_recompute=True) != weights("other", seed=1)


def test_the_optimizer_is_the_papers(tmp_path):
    data = PackedSequences(CORPUS.train, train_tokenizer(CORPUS.train, 257, 16), 16)
    optimizer = RecipeTrainer(
        fresh_model(), training_arguments(RECIPE, tmp_path, 0), RECIPE, data, data
    ).create_optimizer()
    assert isinstance(optimizer, torch.optim.AdamW)
    groups = [
        (g["betas"], g["eps"], g["weight_decay"], max(p.ndim for p in g["params"])) for g in optimizer.param_groups
    ]
    assert groups == [((0.9, 0.95), 1e-20, 0.1, 3), ((0.9, 0.95), 1e-20, 0, 1)]


def test_a_run_that_diverges_stops_and_saves_no_model(tmp_path):
    with pytest.raises(FloatingPointError, match="at step 10"):
        run(tmp_path, dataclasses.replace(RECIPE, learning_rate=1e30))
    assert not list(tmp_path.glob("*.safetensors"))
