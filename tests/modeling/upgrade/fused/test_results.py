"""`use_fused_kernels`, against the same model as Transformers runs it."""

import copy
import json
import pickle

import pytest
import torch

from mhc_cli.main import main
from mhc_eval import inspect_model
from modeling_mhc import use_fused_kernels
from support.fused_models import (
    DESIGN_OF,
    IS_OLD_TRANSFORMERS,
    READS,
    assert_same_step,
    count_reads,
    every_design,
    every_type,
    for_types,
    logits_and_gradients,
    stock_and_fused,
    with_every_expert,
)
from support.kernel_cases import device_for, needs_triton, relative_error
from support.runs import sentences, write_json_lines
from support.small_models import assert_same, random_ids
from support.stock_models import saved, stir, stock


@every_type
def test_logits_and_every_gradient_match_and_the_kernels_make_every_read(model_type, launches):
    (original, fused), ids = stock_and_fused(model_type, backend=None), random_ids(length=20)
    assert_same_step(original, fused, ids)
    read = READS[DESIGN_OF[model_type]]
    assert launches["cpu", read] == launches["cpu", f"{read}_backward"] == count_reads(original, ids) > 0


@needs_triton
@pytest.mark.slow
@pytest.mark.gpu
@for_types("deepseek_v4", "hy_v4", "qwen4", "inkling2")
def test_on_triton(model_type, launches):
    fewer_rounds = {"hc_sinkhorn_iters": 2} if model_type == "deepseek_v4" else {}
    original, fused = (each.to(device_for("triton")) for each in stock_and_fused(model_type, "triton", **fewer_rounds))
    ids = random_ids(batch=1, length=8).to(device_for("triton"))
    assert_same_step(original, fused, ids)
    assert launches["triton", READS[DESIGN_OF[model_type]]] == count_reads(original, ids)


@for_types("deepseek_v4", "glm5_next", "hy_v4")
def test_the_norms_and_the_first_write_of_each_layer_are_fused(model_type, launches):
    _, fused = stock_and_fused(model_type)
    layers = fused.get_decoder().layers
    with torch.profiler.profile() as recording, torch.no_grad():
        fused(input_ids=random_ids())
    assert launches["cpu", "write"] == len(layers)
    for layer in layers:
        layer.input_layernorm.register_forward_hook(lambda *_: None)
    with torch.profiler.profile() as with_hooks, torch.no_grad():
        fused(input_ids=random_ids())
    norms = [sum(event.name == "aten::rsqrt" for event in each.events()) for each in (recording, with_hooks)]
    assert norms[1] - norms[0] == len(layers)


@every_type
def test_cached_generation_and_hidden_states_match(model_type):
    ids, mask = random_ids(), torch.ones(2, 12, dtype=torch.long)
    mask[0, :3] = 0
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "output_hidden_states": True}
    expected, actual = (
        model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=4, **options)
        for model in stock_and_fused(model_type)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    for ours, theirs in zip(actual.logits, expected.logits, strict=True):
        assert relative_error(ours, theirs) < 1e-4
    for step, expected_step in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert max(relative_error(*pair) for pair in zip(step, expected_step, strict=True)) < 1e-4


@for_types("hy_v4", "inkling2_loop")
@torch.no_grad()
def test_on_a_cpu_auto_leaves_a_few_tokens_to_the_light_stock_code(model_type, launches):
    (original, fused), ids = stock_and_fused(model_type, "auto"), random_ids(batch=1, length=5)
    assert torch.equal(fused(ids[:, :4]).logits, original(ids[:, :4]).logits)
    assert not launches
    for model, tokens in ((fused, ids), (use_fused_kernels(copy.deepcopy(original), backend="cpu"), ids[:, :1])):
        launches.clear()
        model(tokens)
        assert launches["cpu", READS[DESIGN_OF[model_type]]] == count_reads(original, tokens)


@every_type
def test_the_state_dict_saving_and_undoing(model_type, tmp_path):
    original, fused = stock_and_fused(model_type)
    classes = list(map(type, original.modules()))
    assert list(map(type, fused.modules())) != classes
    assert use_fused_kernels(fused) is fused
    assert list(fused.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(fused.state_dict(), original.state_dict(), rtol=0, atol=0)

    for name, model in (("fused", fused), ("stock", original)):
        model.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("fused", "stock")]
    assert files[0] == files[1]

    assert list(map(type, use_fused_kernels(fused, False).modules())) == classes
    assert [vars(each).keys() for each in fused.modules()] == [vars(each).keys() for each in original.modules()]


@every_design
def test_copies_stay_fused(model_type):
    _, fused = stock_and_fused(model_type)
    for duplicate in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert list(map(type, duplicate.modules())) == list(map(type, fused.modules()))
        assert torch.equal(duplicate(ids := random_ids()).logits, fused(ids).logits)


@pytest.mark.slow
@for_types("deepseek_v4", "qwen4_exp", "inkling2")
@pytest.mark.parametrize("way", ["weights", "autocast"])
def test_in_bf16_it_is_as_close_to_float32_as_the_stock_model(model_type, way, tmp_path, launches):
    if IS_OLD_TRANSFORMERS and (model_type, way) == ("deepseek_v4", "weights"):
        pytest.skip("The stock model itself fails there: its float32 norms feed bf16 linear layers")
    (original, _), ids = stock_and_fused(model_type, **with_every_expert(model_type)), random_ids(length=20)
    exact = logits_and_gradients(original, ids)
    if way == "weights":  # Loading keeps some weights in float32.
        original = type(original).from_pretrained(saved(original, tmp_path), dtype=torch.bfloat16)
    errors, dtypes = [], []
    for model in (original, use_fused_kernels(copy.deepcopy(original), backend="cpu")):
        forward = torch.autocast("cpu", enabled=way == "autocast")(model.train())
        results = logits_and_gradients(model, ids, forward)
        dtypes.append([value.dtype for value in results.values()])
        errors.append(torch.tensor([relative_error(value, exact[name]) for name, value in results.items()]))
    assert launches
    assert dtypes[1] == dtypes[0]
    assert errors[1][0] < 1.5 * errors[0][0]
    assert errors[1].nanmedian() < 1.5 * errors[0].nanmedian()


@for_types("qwen4_moe")
def test_the_block_that_transformers_makes_for_multi_token_prediction(model_type, launches):
    from transformers.modeling_layers import MtpModel

    original, fused = stock_and_fused(model_type, num_mtp_layers=1)
    expected, actual = MtpModel(original, 1), MtpModel(fused, 1)
    for parameter in expected.layers.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    actual.load_state_dict(expected.state_dict())
    inputs = random_ids(batch=1), torch.randn(1, 12, 128), None, torch.arange(12).expand(4, 1, 12), None
    (_, logits, _), (_, expected_logits, _) = actual(*inputs), expected(*inputs)
    assert relative_error(logits, expected_logits) < 1e-4
    assert launches["cpu", READS["gated"]] == 3


@pytest.mark.parametrize("model_type", ["deepseek_v4", "glm5_next"])
@pytest.mark.usefixtures("quick_reports")
def test_mhc_inspect_takes_the_types_with_mhc(tmp_path, model_type):
    model, data = stir(stock(model_type)), write_json_lines(tmp_path / "text.jsonl", sentences(1))
    folder = saved(model, tmp_path / "model")
    assert main(["inspect", str(folder), "--data", str(data), "--output-dir", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "stability.json").read_text())
    assert report["composite_gain_forward"] == pytest.approx([1] * 6, abs=1e-4)
    assert (len(report["expert_load"]) >= 2, report["uses_sinkhorn"]) == (True, True)
    expected = inspect_model(model, ids := random_ids())
    assert_same(inspect_model(use_fused_kernels(model), ids)["stream_spread"], expected["stream_spread"])
