"""The kind `gated` on its fused kernels. `test_rivals.py` compares it with Transformers' module."""

from unittest import mock

import pytest
import torch

from mhc_kernels.cpu import launch
from modeling_mhc.hf_compat import enable_checkpointing
from support.small_models import assert_same, gradients, random_ids, stirred_model


@pytest.mark.parametrize(("backend", "writes"), [("auto", [False, True, True, True, False]), ("reference", [])])
def test_each_sublayer_and_the_head_is_one_step(backend, writes):
    model = stirred_model(hc_kind="gated", num_hidden_layers=2)
    model.set_hc_backend(backend)
    model(random_ids())  # Get the kernels' self-check out of the way.
    with mock.patch.object(launch, "gated_step", wraps=launch.gated_step) as step:
        model(random_ids())
    assert [inputs.branch_output is not None for (inputs, _), _ in step.call_args_list] == writes


@pytest.mark.parametrize("way", ["plain", "checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_gradients_are_the_references(way):
    model, ids = stirred_model(hc_kind="gated", num_hidden_layers=2, first_k_dense_replace=2).train(), random_ids()
    model.set_hc_backend("reference")
    expected = gradients(model, ids)
    model.set_hc_backend("cpu")
    if way == "checkpointed":
        enable_checkpointing(model)
    if way == "compiled":
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    assert_same(gradients(model, ids), expected)
