"""The kind `depth_attention` on its fused kernels. `test_rivals.py` compares it with its definition."""

from unittest import mock

import pytest
import torch

from mhc_kernels.cpu import launch
from modeling_mhc.hf_compat import enable_checkpointing
from support.kernel_cases import TOLERANCE, relative_error
from support.small_models import gradients, random_ids, stirred_model


@pytest.fixture
def model():
    return stirred_model(hc_kind="depth_attention", first_k_dense_replace=3).train()


def launches_of(model, name):
    gradients(model, random_ids())  # The first step in a process also launches the kernels' self-check.
    with mock.patch.object(launch, name, wraps=getattr(launch, name)) as fill:
        gradients(model, random_ids())
    return [inputs for (inputs, _), _ in fill.call_args_list]


def as_vector(by_name):
    return torch.cat([each.flatten() for each in by_name.values()])


def test_each_sublayer_and_the_head_is_one_launch(model):
    launched = launches_of(model, "attend")
    assert [len(inputs.blocks) + 1 for inputs in launched] == [1, 2, 2, 3, 3, 4, 4]
    assert [inputs.branch_output is not None for inputs in launched] == [False, False, True, False, True, False, False]
    assert [len(inputs.norm_weights) for inputs in launched] == [1] * 6 + [0]


def test_each_backward_launch_gets_the_gradients_of_the_later_ones(model):
    head, *sublayers = launches_of(model, "attend_backward")
    assert not head.later_d_blocks
    assert [len(inputs.later_d_blocks) for inputs in sublayers] == [3, 2, 2, 1, 1, 0]


def test_the_backend_is_set_for_the_head_too(model):
    model.set_hc_backend("reference")
    assert launches_of(model, "attend") == []


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(model, is_reentrant):
    expected = as_vector(gradients(model, ids := random_ids()))
    enable_checkpointing(model, {"use_reentrant": is_reentrant})
    assert relative_error(as_vector(gradients(model, ids)), expected) < TOLERANCE[torch.float32]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["the model", "each layer"])
def test_torch_compile_keeps_the_gradients(model, part):
    torch.compiler.reset()
    expected = as_vector(gradients(model, ids := random_ids()))
    for module in [model] if part == "the model" else model.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(as_vector(gradients(model, ids)), expected) < TOLERANCE[torch.float32]
