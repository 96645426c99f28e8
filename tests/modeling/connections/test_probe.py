"""A user's class is known by what it computes."""

import json
import random
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_cli.plugins import run_plugins
from modeling_mhc import MHCDeepseekV3Config
from support.own_kinds import write
from support.processes import ROOT, run_python
from support.small_models import assert_same, fresh_model, random_ids, small_config

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")

SAMPLE = ROOT / "tests/data/own_kind_format_4"  # A config with 61 layers of width 1024, and its class.
CODE = (SAMPLE / "elaborate.py").read_text()


@pytest.fixture
def register(tmp_path):
    return lambda *edit, text=CODE: run_plugins([write(tmp_path / "elaborate.py", text, *edit)])


@pytest.fixture
def folder(tmp_path, register):
    register()
    small_config(hc_kind="elaborate", hidden_size=256).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def stored_probe(folder):
    return json.loads((folder / "config.json").read_text())["mhc_connection"].get("probe")


@pytest.mark.parametrize(
    ("old", "new", "method"),
    [
        ("embeddings / 2", "embeddings / 3", "start"),
        (".tanh() @", ".sin() @", "read"),  # This edit has no effect while `up` is zero.
        ("x + update +", "x + 1.01 * update +", "read"),
        ("x + update +", "x + update * (self.index != 3) +", "read"),
        ("x + update +", "x + update * (x.shape[-1] < 200) +", "read"),
        ("+ self.eps)", "+ 10 * self.eps)", "read"),
        ("self.signs * velocity", "velocity", "read"),
        ("    head = Head", "    head, has_own_norm = Head, True", "read"),
        ("clamp(-5, 5)", "clamp(-4, 4)", "write"),
        ("[0.9]", "[0.91]", "write"),
        ("temperature.sqrt()", "temperature.pow(0.4)", "write"),
        ("velocity + root * output", "velocity - root * output", "write"),
        ("return state[0]\n", "return state[1]\n", "hidden"),
        ("self.blend * state[1]", "self.blend.tanh() * state[1]", "head"),
        ("    head = Head", "", "head"),
    ],
)
def test_a_change_is_refused_and_its_method_is_named(folder, register, old, new, method):
    register(old, new)
    with pytest.raises(ValueError, match=f"'elaborate' is not the one .* other results in {method}\\. Restore"):
        AutoConfig.from_pretrained(folder)


def test_a_class_that_now_fails_is_refused_with_its_error(folder, register):
    register("velocity.square()", "velocity.squared()")
    with pytest.raises(ValueError, match="it fails with AttributeError: 'Tensor' object has no attribute 'squared'"):
        AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    "edit",
    [
        ("        x, velocity = state\n", "        x, velocity = state  # A comment.\n"),
        ("Elaborate", "Renamed"),
        ("velocity", "momentum"),
        ("self.down(normed).tanh() @ self.up", "((2 * self.down(normed)).sigmoid() * 2 - 1) @ self.up"),
        (".tanh() @ self.up", ".tanh().double().matmul(self.up.double()).float()"),
        ("self.blend = nn.Parameter(torch.zeros(", "self.blend = nn.Parameter(torch.randn("),
        # This edit changes the random numbers that the constructor draws.
        ("        self.index, self.eps", "        torch.rand(5)\n        self.index, self.eps"),
    ],
)
def test_an_edit_that_keeps_the_function_is_accepted(folder, register, edit):
    register(*edit)
    assert AutoConfig.from_pretrained(folder).hc_kind == "elaborate"


def test_a_class_with_steps_is_allowed_its_own_rounding_and_no_more(tmp_path, register):
    text, sums = CODE.replace("+ shuffled,", "+ (velocity * 1024).floor() % 2,"), []
    # The edit mimics the rounding of another CPU.
    for name, edit in (("before", ()), ("after", ("* 1024)", "* 1024 * (1 + 2**-22))"))):
        register(*edit, text=text)
        small_config(hc_kind="elaborate", hidden_size=128).save_pretrained(tmp_path / name)
        sums.append(np.array(stored_probe(tmp_path / name)["sums"]["read"]))
    assert np.abs(sums[0] - sums[1]).max() > 2e-4  # This is twice the tolerance for a smooth class.
    AutoConfig.from_pretrained(tmp_path / "before")
    register("x + update +", "x - update +", text=text)
    with pytest.raises(ValueError, match="other results in read"):
        AutoConfig.from_pretrained(tmp_path / "before")


def test_a_stored_probe_still_matches_and_shows_a_change_to_one_sublayer_in_122(register):
    register()
    assert AutoConfig.from_pretrained(SAMPLE).num_hidden_layers == 61
    register("x + update +", "x + update * (1.1 if self.index == 97 else 1) +")
    with pytest.raises(ValueError, match="other results in read"):
        AutoConfig.from_pretrained(SAMPLE)


@pytest.mark.slow
def test_a_stored_probe_matches_with_other_instructions_and_threads():
    code = "import elaborate, transformers; transformers.AutoConfig.from_pretrained('.')"
    others = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": 2}
    run_python(code, cwd=SAMPLE, PYTHONDONTWRITEBYTECODE=1, **others)


@contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


@pytest.mark.parametrize(
    "surroundings",
    [
        partial(setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
        partial(setting, torch.set_default_dtype, torch.float64, torch.float32),
        partial(setting, torch.set_float32_matmul_precision, "medium", "highest"),
        partial(setting, torch.manual_seed, 7, 0),
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        torch.inference_mode,
        init_empty_weights,
    ],
    ids=["bf16", "float64", "fast products", "seed", "autocast", "meta", "inference", "empty weights"],
)
@pytest.mark.parametrize("kind", ["elaborate", "orthogonal"])
def test_the_callers_settings_make_no_difference(tmp_path, register, monkeypatch, surroundings, kind):
    register()
    run_plugins([str(ROOT / "examples/orthogonal.py")])
    config = small_config(hc_kind=kind, hidden_size=256, num_hidden_layers=1, hc_collapse="learned")
    config.save_pretrained(tmp_path / "usual")
    monkeypatch.setenv("MHC_BACKEND", "triton")
    with surroundings():
        config.save_pretrained(tmp_path / "other")
        AutoConfig.from_pretrained(tmp_path / "usual")
    assert stored_probe(tmp_path / "other") == stored_probe(tmp_path / "usual") is not None


def test_it_leaves_the_callers_random_numbers_alone(tmp_path, register):
    draws = "__import__('random').random(), __import__('numpy').random.rand(), torch.rand(1)"
    register("        x, velocity = state\n", f"        x, velocity = state\n        {draws}\n")

    def next_numbers(saves):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(5)
        if saves:
            small_config(hc_kind="elaborate").save_pretrained(tmp_path)
            AutoConfig.from_pretrained(tmp_path)
        return torch.rand(1).item(), torch.initial_seed(), random.random(), np.random.rand()

    assert next_numbers(saves=True) == next_numbers(saves=False)


def test_overridden_fields_are_no_change_to_the_class(folder):
    overrides = {"hc_eps": 1e-2, "num_hidden_layers": 1, "hidden_size": 64}
    stored = json.loads((folder / "config.json").read_text())
    for config in (AutoConfig.from_pretrained(folder, **overrides), MHCDeepseekV3Config(**stored | overrides)):
        assert config.hc_eps == 1e-2
    assert not hasattr(AutoConfig.from_pretrained(folder, hc_kind="mhc"), "mhc_connection")


def test_a_class_may_read_a_field_that_is_set_after_the_config_is_made(tmp_path, register):
    register("config.hc_eps", "config.my_eps")
    config = small_config(hc_kind="elaborate")
    config.my_eps = 0.1
    config.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).my_eps == 0.1
    assert stored_probe(tmp_path)


def test_a_large_model_is_built_at_its_full_width_only_once(tmp_path, register, capsys):
    register("        self.index, self.eps", "        print(config.hidden_size)\n        self.index, self.eps")
    MHCDeepseekV3Config(hc_kind="elaborate", hidden_size=7168, num_hidden_layers=61).save_pretrained(tmp_path)
    assert Counter(capsys.readouterr().out.split()) == {"128": 3 * 122, "7168": 1}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    "edit",
    [
        # At the probe's narrow width the weights would be empty, which would hide a change.
        ("config.hidden_size // 4", "config.hidden_size // 256"),
        ("velocity.square().mean(", "velocity.reshape(*x.shape[:2], 512).square().mean("),
    ],
)
def test_a_class_that_cannot_be_narrowed_is_run_at_its_full_width(tmp_path, register, edit):
    register(text=(text := CODE.replace(*edit)))
    small_config(hc_kind="elaborate", hidden_size=512).save_pretrained(tmp_path)
    register("x + update +", "x + update * (self.index != 3) +", text=text)
    with pytest.raises(ValueError, match="other results in read"):
        AutoConfig.from_pretrained(tmp_path)


def test_a_class_that_cannot_be_run_is_saved_and_loaded_with_a_warning(tmp_path, register, caplog):
    register("        x, velocity = state\n", "        x, velocity = state\n        assert len(x) == 2, 'Not here'\n")
    picky, ids = fresh_model(hc_kind="elaborate"), random_ids()
    picky.save_pretrained(tmp_path / "model")
    assert "cannot be run on a CPU in float32 (AssertionError: Not here)" in caplog.text
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids).logits, picky(ids).logits)
    assert "the class cannot be checked" in caplog.text


def test_a_damaged_entry_is_named(folder):
    stored = json.loads((folder / "config.json").read_text())
    with pytest.raises(ValueError, match="mhc_connection is damaged"):
        MHCDeepseekV3Config(**stored | {"mhc_connection": "elaborate"})
