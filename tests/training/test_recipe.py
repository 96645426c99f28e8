import pytest

from mhc_configuration.presets import PRESETS
from mhc_training.recipe import RECIPES, decayed_parameter_names
from support.small_models import fresh_model


def test_every_preset_has_a_recipe_that_fills_its_context():
    assert {name: recipe.sequence_length for name, recipe in RECIPES.items()} == {
        name: preset["max_position_embeddings"] for name, preset in PRESETS.items()
    }


@pytest.mark.parametrize(("preset", "tokens"), [("3b", 39.3e9), ("9b", 105e9), ("27b", 262e9), ("3b-1t", 1.05e12)])
def test_tokens_match_table_5(preset, tokens):
    recipe = RECIPES[preset]
    assert float(f"{recipe.steps * recipe.batch_size * recipe.sequence_length:.3g}") == tokens


def test_the_papers_schedule():
    factors = {0: 1 / 2000, 999: 0.5, 1999: 1, 23_999: 1, 24_000: 0.316, 26_999: 0.316, 27_000: 0.1, 29_999: 0.1}
    assert {step: RECIPES["3b"].learning_rate_factor(step) for step in factors} == factors


def test_warm_up_shrinks_with_a_run_but_does_not_grow():
    assert [RECIPES["3b"].with_steps(steps).warmup_steps for steps in (1, 300, 60_000)] == [1, 20, 2000]


def test_the_global_batch_is_kept_on_any_number_of_processes():
    assert [RECIPES["small"].split_batch(processes) for processes in (1, 2, 8)] == [(4, 4), (4, 2), (2, 1)]
    with pytest.raises(ValueError, match="3 processes"):
        RECIPES["small"].split_batch(3)


def test_base_scale_and_norms_do_not_decay():
    model = fresh_model(hc_collapse="learned")
    names = {name for name, _ in model.named_parameters()}
    spared = {name for name in names if name.endswith(("base", "scale", "norm.weight"))}
    assert set(decayed_parameter_names(model)) == names - spared
