"""A kind's own settings, `config.hc_options`, and what it tells the optimizer."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from mhc_configuration.kinds import KINDS
from mhc_training import parameter_groups
from modeling_mhc import Constraint, add_hyper_connections, check_connection, register_connection, register_constraint
from support.own_kinds import CODE, write
from support.processes import ROOT
from support.small_models import assert_same, fresh_model, random_ids, small_config, stirred_model
from support.stock_models import saved, stock

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")
LOW_RANK = (ROOT / "examples/low_rank.py").read_text()


@pytest.fixture
def register(tmp_path):
    """Registers the example, after any replacements in its text."""

    def with_edits(*edits):
        text = LOW_RANK
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        run_plugins([write(tmp_path / "low_rank.py", text)])

    return with_edits


WITH_SHARE = ('{"rank": 4}', '{"rank": 4, "share": 1.0}'), ("x + x @", "x + self.share * x @")
WITH_SHARE += (("        rank = ", '        self.share = config.hc_options["share"]\n        rank = '),)


def test_a_saved_model_keeps_its_options_when_the_defaults_change(tmp_path, register):
    register(*WITH_SHARE)
    check_connection("low_rank", hc_options={"rank": 2})
    model, ids = stirred_model(hc_kind="low_rank", hc_options={"share": 2}), random_ids()
    assert model.model.layers[0].attn_hc.up.shape == (4, 32)
    model.save_pretrained(folder := tmp_path / "model")
    assert json.loads((folder / "config.json").read_text())["hc_options"] == {"rank": 4, "share": 2.0}
    register(*WITH_SHARE, ('"rank": 4', '"rank": 8'))
    assert_same(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits)


def test_an_override_changes_only_the_option_that_it_names(tmp_path, register):
    register(*WITH_SHARE)
    fresh_model(hc_kind="low_rank", hc_options={"rank": 2, "share": 3.0}).save_pretrained(tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", hc_options={"share": 0.5})
    assert (loaded.config.hc_options, loaded.model.layers[0].attn_hc.share) == ({"rank": 2, "share": 0.5}, 0.5)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model", hc_kind="residual").config.hc_options == {}


@pytest.mark.parametrize(("default", "loads"), [("1.0", True), ("2.0", False)])
def test_a_class_may_gain_an_option_whose_default_keeps_its_function(tmp_path, register, default, loads):
    register()
    stirred_model(hc_kind="low_rank").save_pretrained(tmp_path / "model")
    register(*WITH_SHARE, ('"share": 1.0', f'"share": {default}'))
    if loads:
        assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.hc_options == {"rank": 4, "share": 1.0}
    else:
        with pytest.raises(ValueError, match="is not the one that this model was saved with"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_an_option_that_is_edited_after_the_build_is_not_saved(tmp_path, register):
    register()
    (model := fresh_model(hc_kind="low_rank")).config.hc_options["rank"] = 8
    with pytest.raises(ValueError, match="edited after the model was built: hc_options"):
        model.save_pretrained(tmp_path / "model")
    assert small_config(hc_kind="low_rank").hc_options == {"rank": 4}


def test_an_upgrade_takes_options(tmp_path, register):
    register()
    model, ids = stock("llama"), random_ids()
    expected = model(ids).logits
    add_hyper_connections(model, hc_kind="low_rank", hc_options={"rank": 3})
    loaded = AutoModelForCausalLM.from_pretrained(saved(model, tmp_path / "model"))
    assert loaded.model.layers[0].attn_hc.up.shape[0] == 3
    assert_same(loaded(ids).logits, expected)
    flags = "--hc-kind", "low_rank", "--hc-options", "{rank: 2}", "--output-dir", str(tmp_path / "upgraded")
    assert main(["upgrade", str(saved(stock("llama"), tmp_path / "llama")), *flags]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "upgraded").model.layers[0].attn_hc.up.shape[0] == 2


def test_a_constraint_has_options_too():
    @register_constraint("lazy", options={"stay": 0.9})
    class Lazy(Constraint):
        def initial_logits(self):
            return torch.zeros(self.n, self.n)

        def __call__(self, logits):
            return self.options["stay"] * torch.eye(self.n) + (1 - self.options["stay"]) * logits.softmax(-1)

    maps = fresh_model(hc_kind="lazy", hc_options={"stay": 0.6})(random_ids(), output_hc_maps=True).hc_maps[0]
    assert_same(maps.res[0, 0], 0.6 * torch.eye(4) + 0.1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hc_options": {"rnak": 4}}, "'rnak', which is not an option of low_rank. Its options are rank"),
        ({"hc_options": {"rank": 4}, "hc_kind": "mhc"}, "not an option of mhc. It has none"),
        ({"hc_options": {"rank": 2.5}}, "hc_options.rank must be of type int; got 2.5"),
        ({"hc_options": {"rank": True}}, "hc_options.rank must be of type int; got True"),
        ({"hc_options": [4]}, "hc_options"),
    ],
)
def test_options_are_checked_by_name_and_type(register, fields, message):
    register()
    with pytest.raises(ValueError, match=message):
        small_config(**{"hc_kind": "low_rank"} | fields)


@pytest.mark.parametrize("options", [["rank"], {"a b": 1}, {"rank": [1]}, {"eps": float("nan")}, {"f": abs}])
def test_an_option_that_could_not_be_saved_or_typed_is_refused(options):
    with pytest.raises((TypeError, ValueError), match="option"):
        register_connection("odd", options=options)


def rules_by_name(model, **scales):
    names = {weight: name for name, weight in model.named_parameters()}
    groups = parameter_groups(model, 0.1, learning_rate=1.0, **scales)
    return {
        names[weight]: (group.get("lr", 1.0), group["weight_decay"]) for group in groups for weight in group["params"]
    }


def test_a_connection_and_its_head_set_their_learning_rates_and_decay(register):
    head = (
        "class Head(nn.Linear):\n    lr_scales, no_weight_decay = {'bias': 7}, ['weight']\n\n"
        "    def __init__(self, config):\n        super().__init__(config.hidden_size, config.hidden_size)\n\n"
        "    def forward(self, state):\n        return super().forward(state[0])\n\n\n@register_"
    )
    register(("@register_", head), ("    def read(", "    head = Head\n\n    def read("))
    rules = rules_by_name(fresh_model(hc_kind="low_rank"), hc_lr_scale=3)
    assert (rules["model.layers.1.ffn_hc.up"], rules["model.layers.1.ffn_hc.down"]) == ((1.5, 0.1), (3, 0))
    assert (rules["model.hc_head.weight"], rules["model.hc_head.bias"]) == ((3, 0), (21, 0))
    assert rules["lm_head.weight"] == (1, 0.1)


def test_embedding_skip_is_never_trained_without_its_scale():
    rules = rules_by_name(model := fresh_model(hc_kind="embedding_skip"))
    assert [rules[f"model.layers.0.attn_hc.{name}_scale"] for name in ("hidden", "embedding")] == [(1, 0), (100, 0)]
    with pytest.raises(ValueError, match="embedding_scale has a learning-rate scale of its own"):
        parameter_groups(model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (('{"up": 0.5}', '{"upp": 0.5}'), "lr_scales has 'upp', which is not among its parameters: down, up"),
        (('{"up": 0.5}', '{"up": -1}'), r"lr_scales\['up'\] must be finite and at least 0"),
        (('("down",)', '"down"'), "no_weight_decay must be a tuple"),
        (('("down",)', '("gone",)'), "no_weight_decay has 'gone'"),
    ],
)
def test_a_hint_that_would_do_nothing_is_refused(register, edit, message):
    register(edit)
    with pytest.raises(ValueError, match=message):
        fresh_model(hc_kind="low_rank")


def test_a_users_own_embedding_skip_and_the_built_in_one_are_never_mistaken(tmp_path):
    built_in, ids = KINDS["embedding_skip"], random_ids()
    fresh_model(hc_kind="embedding_skip").save_pretrained(tmp_path / "built in")
    try:
        run_plugins([write(tmp_path / "mine.py", CODE, '"mine"', '"embedding_skip"')])
        (model := stirred_model(hc_kind="embedding_skip")).save_pretrained(tmp_path / "own")
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "own")(ids).logits, model(ids).logits)
        with pytest.raises(ValueError, match="a class of yours has taken that name"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "built in")
    finally:
        KINDS["embedding_skip"] = built_in
    with pytest.raises(ValueError, match="whose class is not registered"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "own")
