"""Saving, loading and dtypes. These tests guard each private name that `modeling_mhc/pretrained.py` uses."""

import json

import pytest
import torch
from accelerate import infer_auto_device_map
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import modeling_mhc
from modeling_mhc import MHCDeepseekV3ForCausalLM
from support.processes import ROOT, run_python
from support.small_models import (
    assert_same,
    fresh_model,
    is_connection,
    random_ids,
    small_config,
    stirred_model,
    stock_model,
)


def assert_equal_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("auto_class", "name"),
    [
        (AutoModel, "MHCDeepseekV3Model"),
        (AutoModelForCausalLM, "MHCDeepseekV3ForCausalLM"),
        (AutoModelForSequenceClassification, "MHCDeepseekV3ForSequenceClassification"),
    ],
)
def test_a_sharded_round_trip(tmp_path, auto_class, name):
    model = stirred_model(auto_class, hc_collapse="learned")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded = auto_class.from_pretrained(tmp_path)
    assert type(loaded) is getattr(modeling_mhc, name)
    assert_equal_weights(loaded, model)


def test_auto_model_takes_the_decoder_of_a_language_model(tmp_path):
    model = stirred_model()
    model.save_pretrained(tmp_path)
    assert_equal_weights(AutoModel.from_pretrained(tmp_path), model.model)


def test_a_stock_checkpoint_keeps_its_experts_and_its_function(tmp_path):
    stock, ids = stock_model(small_config()), random_ids()
    stock.save_pretrained(tmp_path)
    loaded, report = MHCDeepseekV3ForCausalLM.from_pretrained(tmp_path, hc_collapse="learned", output_loading_info=True)
    assert_same(loaded(ids).logits, stock(ids).logits)
    assert set(report["missing_keys"]) == set(filter(is_connection, loaded.state_dict()))

    loaded.save_pretrained(tmp_path / "again")
    assert_equal_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), loaded)


def test_one_missing_weight_leaves_its_neighbours_alone(tmp_path):
    model = stirred_model()
    weights = model.state_dict()
    del weights["model.layers.1.attn_hc.scale"]
    model.save_pretrained(tmp_path, state_dict=weights)
    torch.nn.init.constant_(model.model.layers[1].attn_hc.scale, 0.01)
    assert_equal_weights(AutoModelForCausalLM.from_pretrained(tmp_path), model)


@pytest.mark.slow
def test_a_fresh_process_gets_fast_experts_and_no_heavy_imports():
    code = """
import sys
from support.small_models import *
print(*sorted({"datasets", "lm_eval", "matplotlib", "numba"} & set(sys.modules)), end="")
model = fresh_model()
print(model.config._experts_implementation, stock_model(small_config()).config._experts_implementation)
"""
    ours, stock = run_python(code, cwd=ROOT / "tests").stdout.split()
    assert ours == stock != "eager"


@pytest.mark.parametrize("budget", ["90KB", "110KB", "130KB"])
def test_a_device_map_never_splits_a_layer(budget):
    model = fresh_model()
    device_map = infer_auto_device_map(model, {"cpu": budget}, no_split_module_classes=model._no_split_modules)
    assert set(device_map.values()) == {"cpu", "disk"}
    assert max(name.count(".") for name in device_map) <= 2


@pytest.mark.parametrize("route", ["from_pretrained", "from_config", "to", "bfloat16"])
def test_connections_and_routers_stay_float32(tmp_path, route):
    model = stirred_model(hc_collapse="learned")
    model.model.layers[1].mlp.gate.e_score_correction_bias += 1.001
    original = {name: value.clone() for name, value in model.state_dict().items()}
    model.save_pretrained(tmp_path)
    narrowed = {
        "from_pretrained": lambda: AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16),
        "from_config": lambda: AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16),
        "to": lambda: model.to("cpu", torch.bfloat16),
        "bfloat16": model.bfloat16,
    }[route]()
    for name, value in narrowed.state_dict().items():
        kept = is_connection(name) or ".gate." in name
        assert value.dtype == (torch.float32 if kept else torch.bfloat16), name
        if kept and route != "from_config":
            assert torch.equal(value, original[name]), name


def test_float64_reaches_the_connections():
    model = stirred_model(experts_implementation="eager").double()
    assert model(random_ids(), output_hc_maps=True).hc_maps[0].res.dtype == torch.float64


def test_float16_with_the_papers_eps_is_refused(tmp_path):
    model = fresh_model()
    model.save_pretrained(tmp_path)
    for attempt in (
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16),
        lambda: AutoModelForCausalLM.from_config(small_config(), dtype=torch.float16),
        lambda: torch.autocast("cpu", torch.float16)(model)(random_ids()),
        model.half,
    ):
        with pytest.raises(ValueError, match=r"rms_norm_eps.*bfloat16"):
            attempt()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert fresh_model(rms_norm_eps=1e-9).half()(random_ids()).logits.isfinite().all()


@pytest.mark.parametrize("sample", ["format_1", "format_2", "format_3", "format_4"])
def test_a_checkpoint_of_each_format_still_gives_its_logits(sample):
    folder = ROOT / "tests/data" / sample
    expected = json.loads((folder / "logits.json").read_text())
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(model(torch.tensor(expected["input_ids"])).logits, torch.tensor(expected["logits"]))


def test_a_stored_block_of_multi_token_prediction_still_gives_its_loss():
    expected = json.loads((ROOT / "tests/data/mtp_format_3/loss.json").read_text())
    model, ids = AutoModelForCausalLM.from_pretrained(ROOT / "tests/data/mtp_format_3"), torch.tensor(expected["ids"])
    assert_same(model(ids, labels=ids, output_mtp_loss=True).mtp_loss.item(), expected["mtp_loss"])


@pytest.mark.parametrize("shard_size", ["1GB", "5KB"])
def test_load_state_dict_takes_saved_experts_as_trainer_needs_to_resume(tmp_path, shard_size):
    saved, model = stirred_model(), fresh_model()
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    for shard in tmp_path.glob("*.safetensors"):
        assert not model.load_state_dict(load_file(shard), strict=False).unexpected_keys
    assert_equal_weights(model, saved)


@pytest.mark.slow
def test_remote_code_leads_to_the_package_and_saves_as_the_package_does(tmp_path):
    stirred_model().save_pretrained(tmp_path / "first")
    code = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("first", trust_remote_code=True)
model.save_pretrained("again")
print(type(model).__module__)
"""
    assert run_python(code, cwd=tmp_path).stdout == "modeling_mhc.model\n"
    first, again = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("first", "again")
    )
    assert first == again
