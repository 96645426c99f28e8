import dataclasses
import json

import pytest
import torch

from mhc_cli.main import main
from mhc_configuration.presets import PRESETS
from mhc_training import parameter_groups, step_schedule
from mhc_training.recipe import RECIPES, fine_tuning_recipe
from support.runs import record, rows, train, train_command, weights
from support.small_models import fresh_model, is_connection, stirred_model
from support.stock_models import saved


def test_every_preset_has_a_recipe_that_fills_its_context():
    assert {name: recipe.sequence_length for name, recipe in RECIPES.items()} == {
        name: preset["max_position_embeddings"] for name, preset in PRESETS.items()
    }


@pytest.mark.parametrize(
    ("preset", "tokens", "rate"),
    [("3b", 39.3e9, 8.6e-4), ("9b", 105e9, 5.9e-4), ("27b", 262e9, 4e-4), ("3b-1t", 1.05e12, 9e-4)],
)
def test_table_5(preset, tokens, rate):
    recipe = RECIPES[preset]
    assert float(f"{recipe.max_steps * recipe.global_batch_size * recipe.sequence_length:.3g}") == tokens
    assert (recipe.learning_rate, recipe.warmup_steps) == (rate, 2000)
    assert (recipe.adam_beta1, recipe.adam_beta2, recipe.adam_epsilon, recipe.weight_decay) == (0.9, 0.95, 1e-20, 0.1)
    assert (recipe.max_grad_norm, recipe.bias_update_rate, recipe.sequence_loss_weight) == (1, 0.001, 1e-4)
    assert (recipe.embedding_lr_scale, recipe.hc_lr_scale, recipe.decay_share) == (1, 1, 0)


def test_the_papers_schedule():
    schedule = step_schedule(torch.optim.SGD([torch.zeros(1)]), warmup_steps=2000, total_steps=30_000)
    factors = {0: 1 / 2000, 999: 0.5, 1999: 1, 23_999: 1, 24_000: 0.316, 26_999: 0.316, 27_000: 0.1, 29_999: 0.1}
    assert {step: schedule.lr_lambdas[0](step) for step in factors} == factors


def test_a_linear_decay():
    schedule = step_schedule(torch.optim.SGD([torch.zeros(1)]), warmup_steps=10, total_steps=100, decay_share=0.25)
    factors = {0: 0.1, 9: 1, 75: 1, 80: 0.8, 99: 0.04, 100: 0, 101: 0}
    assert {step: schedule.lr_lambdas[0](step) for step in factors} == factors


def test_warm_up_shrinks_with_a_run_but_does_not_grow():
    assert [RECIPES["3b"].overridden(max_steps=steps).warmup_steps for steps in (1, 300, 60_000)] == [1, 20, 2000]
    assert RECIPES["3b"].overridden(max_steps=300, warmup_steps=99).warmup_steps == 99


def test_the_global_batch_is_kept_on_any_number_of_processes():
    split = RECIPES["small"].split_batch
    assert [split(processes, None, None) for processes in (1, 2, 8)] == [(4, 4), (4, 2), (2, 1)]
    assert (split(2, 8, None), split(2, None, 8)) == ((8, 1), (1, 8))
    for impossible in ((3, None, None), (32, None, None), (2, 3, None), (2, 4, 4)):
        with pytest.raises(ValueError, match=r"global_batch_size \(16\) must be the product"):
            split(*impossible)


def test_base_scale_and_norms_do_not_decay():
    model = fresh_model(hc_collapse="learned")
    model.lm_head.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters() if name != "lm_head.weight"}
    decay = {names[p]: group["weight_decay"] for group in parameter_groups(model) for p in group["params"]}
    assert decay == {name: 0 if name.endswith(("base", "scale", "norm.weight")) else 0.1 for name in names.values()}


def test_each_scale_multiplies_the_step_of_its_own_weights(tmp_path):
    start = saved(stirred_model(vocab_size=290), tmp_path / "start")
    flags = "--embedding-lr-scale", 5, "--hc-lr-scale", 3, "--preset", "3b"
    run = train(tmp_path, "run", *flags, model=str(start), max_steps=1, warmup_steps=0, weight_decay=0)
    for name, before in weights(start).items():  # Adam's first step is the learning rate times the gradient's sign.
        if not name.endswith("correction_bias"):
            expected = 0.05 if "embed" in name else 0.03 if is_connection(name) else 0.01
            assert float((weights(run)[name] - before).abs().max()) == pytest.approx(expected, rel=1e-3), name
    assert rows(run)[0]["learning_rate"] == 0.01


def test_a_new_rate_on_resuming_keeps_the_scales(tmp_path):
    run = train(tmp_path, max_steps=2, embedding_lr_scale=5, hc_lr_scale=1, lr_scheduler_type="constant_with_warmup")
    assert main(["train", "--output-dir", str(run), "--resume", "--max-steps", "4", "--learning-rate", "0.002"]) == 0
    groups = torch.load(run / "checkpoint-4/optimizer.pt")["param_groups"]
    assert [group["lr"] for group in groups] == [0.002, 0.002, 0.01]


def test_a_run_resumes_from_its_record_and_not_from_the_preset(tmp_path, monkeypatch):
    unset = dict.fromkeys(["learning_rate", "warmup_steps"])
    whole, parts = (train(tmp_path, name, **unset, save_total_limit=3) for name in ("whole", "parts"))
    for step in (4, 6):
        (parts / f"checkpoint-{step}/manifest.json").write_text("")
    monkeypatch.setitem(RECIPES, "tiny", RECIPES["3b"])
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["3b"])
    assert main(["train", "--output-dir", str(parts), "--resume"]) == 0
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    assert record(parts)["recipe"].keys() == dataclasses.asdict(RECIPES["3b"]).keys()


def test_a_trained_model_gets_one_pass_at_a_low_rate(tmp_path):
    start = saved(stirred_model(vocab_size=290), tmp_path / "start")
    unset = dict.fromkeys(["learning_rate", "warmup_steps", "max_steps", "global_batch_size", "save_steps"])
    run = record(train(tmp_path, model=str(start), **unset, sequence_length=64, per_device_train_batch_size=3))
    recipe = run["recipe"]
    assert (run["preset"], recipe["learning_rate"], recipe["global_batch_size"]) == ("fine-tuning", 1e-4, 9)
    assert (recipe["weight_decay"], recipe["adam_epsilon"], recipe["embedding_lr_scale"]) == (0, 1e-8, 1)
    characters = sum(len(json.loads(line)["text"]) + 1 for line in (tmp_path / "corpus.jsonl").open())
    assert recipe["max_steps"] == pytest.approx(0.95 * characters / (9 * 64), abs=1)  # A token is a byte.


def test_a_wider_model_is_tuned_at_a_lower_rate():
    rates = [fine_tuning_recipe(width, whole, 1).learning_rate for width in (576, 4096) for whole in (True, False)]
    assert rates == [1e-4, 1e-3, 2e-5, 2e-4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--embedding-lr-scale -1", "--embedding-lr-scale: must be a number"),
        ("--hc-lr-scale nan", "--hc-lr-scale: must be a number"),
        ("--hc-lr-scale ten", "--hc-lr-scale: must be a number"),
        ("--hc_lr_scale=-2", "hc_lr_scale must be at least 0"),
        ("--hc-lr-scale 2 --hc-lr-scale 3", "--hc-lr-scale: is given twice"),
        ("--hc-lr-scale 2 --hc_lr_scale 3", "hc_lr_scale is given twice"),
        ("--learning-rate .nan", "learning_rate must be at least 0"),
        ("--decay-share 1.5", "decay_share must be from 0 to 1"),
        ("--decay-share 0.5 --lr-scheduler-type cosine", "decay_share would have no effect"),
        ("--optim Muon", "optim must be one of muon,"),
        ("--optim galore_adamw --embedding-lr-scale 4", "makes its own groups"),
    ],
)
def test_a_bad_rate_is_refused_by_name(tmp_path, refusal, flags, message):
    assert message in refusal(*train_command(tmp_path), *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_scale_needs_its_rate():
    with pytest.raises(ValueError, match="need the learning_rate"):
        parameter_groups(fresh_model(), embedding_lr_scale=10)
