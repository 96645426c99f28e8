"""`use_fused_kernels`, against the same model as Transformers runs it."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from mhc_cli.main import main
from mhc_eval import inspect_model
from modeling_mhc import use_fused_kernels
from modeling_mhc.hf_compat import enable_checkpointing
from support.kernel_cases import relative_error
from support.runs import sentences, write_json_lines
from support.small_models import assert_same, random_ids
from support.stock_models import saved, stir, stock

both_types = pytest.mark.parametrize("model_type", ["deepseek_v4", "glm5_next"])


def logits_and_gradients(model, ids):
    model.zero_grad()
    output = model.train()(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def rounding_of_sum(model, name):
    """The head's scale multiplies its `fn`, so its gradient is the sum of `fn * fn.grad / scale`, which can cancel."""
    if not name.endswith("hc_head.hc_scale"):
        return 0
    head = model.get_submodule(name.removesuffix(".hc_scale"))
    return torch.finfo(torch.float32).eps * (head.hc_fn * head.hc_fn.grad / head.hc_scale).abs().sum()


@both_types
@pytest.mark.parametrize("checkpointing", [False, True])
def test_logits_and_every_gradient_match(model_type, checkpointing):
    original, ids = stir(stock(model_type)), random_ids(length=20)
    fused = use_fused_kernels(copy.deepcopy(original))
    if checkpointing:
        enable_checkpointing(fused)
    with torch.profiler.profile() as recording:
        actual = logits_and_gradients(fused, ids)
    assert sum(event.name == "_StepBackward" for event in recording.events()) == 6
    expected = logits_and_gradients(original, ids)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= 1e-4 * value.norm() + rounding_of_sum(original, name), name


@both_types
def test_generation_the_state_dict_and_undoing(model_type):
    model, ids = stir(stock(model_type)), random_ids()
    weights, classes = copy.deepcopy(model.state_dict()), list(map(type, model.modules()))
    expected, report = model.generate(ids, max_new_tokens=8, do_sample=False), inspect_model(model, ids)
    assert use_fused_kernels(use_fused_kernels(model)) is model
    assert torch.equal(model.generate(ids, max_new_tokens=8, do_sample=False), expected)
    assert list(model.state_dict()) == list(weights)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_same(inspect_model(model, ids)["stream_spread"], report["stream_spread"])
    assert list(map(type, stock(model_type).modules())) == classes
    assert list(map(type, use_fused_kernels(model, False).modules())) == classes


def test_under_an_adapter_that_saves_the_connections():
    config = LoraConfig(target_modules=["q_b_proj"], modules_to_save=["attn_hc"])
    model, ids = get_peft_model(stir(stock("deepseek_v4")), config), random_ids()
    expected = model(ids).logits
    assert relative_error(use_fused_kernels(model)(ids).logits, expected) < 1e-4


@pytest.mark.parametrize("changed", [v4.DeepseekV4HyperConnection, v4.DeepseekV4DecoderLayer])
def test_a_transformers_that_computes_otherwise_is_refused(monkeypatch, changed):
    forward, model = changed.forward, stock("deepseek_v4")
    monkeypatch.setattr(changed, "forward", lambda self, x, **kwargs: forward(self, 2 * x, **kwargs))
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match="DeepseekV4DecoderLayer in Transformers 5"):
        use_fused_kernels(model)
    assert list(map(type, model.modules())) == classes


def test_other_models_are_refused_by_name():
    with pytest.raises(ValueError, match="got LlamaForCausalLM"):
        use_fused_kernels(stock("llama"))
    model = stock("deepseek_v4")
    model.model.layers[2].ffn_hc = torch.nn.Identity()
    with pytest.raises(ValueError, match="has a Identity where"):
        use_fused_kernels(model)
    assert type(model.model.layers[0]) is v4.DeepseekV4DecoderLayer


@both_types
@pytest.mark.usefixtures("quick_reports")
def test_mhc_inspect_takes_them(tmp_path, model_type):
    model, data = stir(stock(model_type)), write_json_lines(tmp_path / "text.jsonl", sentences(1))
    assert (
        main(["inspect", str(saved(model, tmp_path / "model")), "--data", str(data), "--output-dir", str(tmp_path)])
        == 0
    )
    report = json.loads((tmp_path / "stability.json").read_text())
    assert report["composite_gain_forward"] == pytest.approx([1] * 6, abs=1e-4)
    assert (len(report["expert_load"]) >= 2, report["uses_sinkhorn"]) == (True, True)
