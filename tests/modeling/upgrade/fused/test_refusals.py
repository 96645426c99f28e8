"""What `use_fused_kernels` does not know is refused, and left as it was."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from modeling_mhc import use_fused_kernels
from modeling_mhc.upgrade.fused.families import family_in
from support.fused_models import every_type, for_types, stock_and_fused
from support.stock_models import stock


def assert_refused(model, match):
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=match):
        use_fused_kernels(model)
    assert list(map(type, model.modules())) == classes


def changed(forward, change):
    def changed_forward(*args, **kwargs):
        return tree_map_only(torch.Tensor, change, forward(*args, **kwargs))

    changed_forward.__wrapped__ = forward
    return changed_forward


@every_type
def test_a_change_to_any_class_that_the_kernels_replace_is_refused(model_type):
    original, fused = stock_and_fused(model_type)
    replaced = {type(a) for a, b in zip(original.modules(), fused.modules(), strict=True) if type(a) is not type(b)}
    for name, module in original.get_decoder().layers[1].named_modules():
        if name.endswith(("layernorm", "input_norm", "hc_norm", "_input.norm")) and "self_attn" not in name:
            replaced.add(type(module))
    assert len(replaced) >= 3
    for stock_class in replaced:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stock_class, "forward", changed(stock_class.forward, lambda each: 1.01 * each + 0.01))
            assert_refused(original, r"in Transformers 5\S+ does not compute what")


@for_types("hy_v4")
def test_a_change_to_the_gradient_alone_is_refused(model_type, monkeypatch):
    model = stock(model_type)
    connection = type(model.model.layers[0].attn_hc)
    monkeypatch.setattr(connection, "forward", changed(connection.forward, torch.Tensor.detach))
    assert_refused(model, "HYV4DecoderLayer in Transformers 5")


@for_types("qwen4_exp")
def test_a_layer_that_gives_its_sublayers_other_arguments_is_refused(model_type, monkeypatch):
    model = stock(model_type)
    layer = type(model.model.layers[0])
    forward = layer.forward

    def with_one_more(*args, **kwargs):
        return forward(*args, **kwargs, one_more=True)

    with_one_more.__wrapped__ = forward
    monkeypatch.setattr(layer, "forward", with_one_more)
    assert_refused(model, "Qwen4ExpTextDecoderLayer in Transformers 5")


def test_a_transformers_that_lacks_a_class_is_refused(monkeypatch):
    model = stock("deepseek_v4")
    family_in.cache_clear()
    monkeypatch.delattr(sys.modules[type(model).__module__], "DeepseekV4HyperHead")
    assert_refused(model, "in Transformers 5")


def test_other_models_and_modules_are_refused_by_name():
    assert_refused(stock("llama"), "inkling2_loop; got LlamaForCausalLM")
    model = stock("deepseek_v4")
    model.model.layers[2].ffn_hc = torch.nn.Identity()
    assert_refused(model, "has a Identity where Transformers' own ffn_hc should be")

    layer = (model := stock("deepseek_v4")).model.layers[2]
    layer.forward = lambda hidden_states, **kwargs: hidden_states
    assert_refused(model, "Another library has replaced the forward pass of this model's DeepseekV4DecoderLayer")
    del layer.forward
    layer.__class__ = type("Mine", (type(layer),), {})
    assert_refused(model, "has a Mine where Transformers' own DeepseekV4DecoderLayer should be")


@for_types("qwen4_exp")
def test_the_probe_runs_in_any_mode_and_leaves_the_random_state_alone(model_type):
    model = stock(model_type)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        use_fused_kernels(model)
    assert torch.equal(torch.get_rng_state(), state)
