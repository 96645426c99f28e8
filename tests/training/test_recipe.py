import pytest
import torch

from mhc_configuration.presets import PRESETS
from mhc_training import parameter_groups, step_schedule
from mhc_training.recipe import RECIPES
from support.small_models import fresh_model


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


def test_the_papers_schedule():
    schedule = step_schedule(torch.optim.SGD([torch.zeros(1)]), warmup_steps=2000, total_steps=30_000)
    factors = {0: 1 / 2000, 999: 0.5, 1999: 1, 23_999: 1, 24_000: 0.316, 26_999: 0.316, 27_000: 0.1, 29_999: 0.1}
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
