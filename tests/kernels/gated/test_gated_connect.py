from functools import partial

import pytest
import torch

from mhc_kernels import gated_residual
from support.gated_cases import assert_matches_float64, make_inputs, on_backend


@pytest.mark.parametrize("as_modules", [False, True])
def test_the_reference_follows_the_formula(as_modules):
    inputs = make_inputs(dtype=torch.float64, weight_dtype=torch.float64)
    assert_matches_float64(partial(on_backend, "reference", as_modules=as_modules), inputs)


def test_it_is_qwens():
    qwen = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")
    module = qwen.Qwen4TextGatedResidual(qwen.Qwen4TextConfig(hidden_size=24, hc_count=4, hc_lowrank=5))
    torch.nn.init.normal_(module.hc_norm.weight, std=0.3)
    streams = torch.randn(2, 5, 4, 24)
    x, _, post = module(streams.flatten(-2))
    expected = streams + post[..., None] * x.tanh()[..., None, :]
    norm, *projections = module.children()
    torch.testing.assert_close(gated_residual(streams, torch.tanh, *module.parameters()), expected)
    torch.testing.assert_close(gated_residual(streams, torch.tanh, norm.weight, *projections), expected)
