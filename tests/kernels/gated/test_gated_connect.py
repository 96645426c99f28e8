from functools import partial

import pytest
import torch

from mhc_kernels import gated_residual
from mhc_kernels.gated.variants import gated_step_variant
from support.gated_cases import assert_matches_float64, make_inputs, on_backend, weights_of


@pytest.mark.parametrize("as_modules", [False, True])
def test_the_reference_follows_the_formula(as_modules):
    inputs = make_inputs(dtype=torch.float64, weight_dtype=torch.float64)
    assert_matches_float64(partial(on_backend, "reference", as_modules=as_modules), inputs)


def test_it_is_qwens():
    qwen = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")
    module = qwen.Qwen4TextGatedResidual(qwen.Qwen4TextConfig(hidden_size=32, hc_count=4, hc_lowrank=5))
    torch.nn.init.normal_(module.hc_norm.weight, std=0.3)
    streams = torch.randn(2, 5, 4, 32)
    x, _, post = module(streams.flatten(-2))
    expected = streams + post[..., None] * x.tanh()[..., None, :]
    norm, *projections = module.children()
    torch.testing.assert_close(gated_residual(streams, torch.tanh, *module.parameters()), expected)
    torch.testing.assert_close(gated_residual(streams, torch.tanh, norm.weight, *projections), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"streams": torch.zeros(32)}, r"shape \[..., n, C\]"),
        ({"streams": torch.zeros(2, 4, 32, dtype=torch.int64)}, "floating point"),
        ({"norm_weight": torch.zeros(32)}, r"norm_weight must have shape \[128\]"),
        ({"up": torch.zeros(5, 128)}, r"up must have shape \[128, 5\]"),
        ({"down": torch.zeros(0, 128)}, "rank"),
        ({"down": torch.zeros(5, 128, device="meta")}, "down is on meta"),
        ({"inject": None}, "inject must be"),
        ({"norm_eps": -1.0}, "norm_eps"),
        ({"branch": lambda x: x[..., 1:]}, "branch must return the shape"),
        ({"branch": lambda x: x.double()}, "branch returned torch.float64"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"backend": "cpu", "norm_weight": torch.zeros(128, dtype=torch.float64)}, "not torch.float64"),
    ],
)
def test_bad_input_is_refused(changes, message):
    inputs = make_inputs()
    arguments = weights_of(inputs, "first")._asdict() | {"streams": inputs["streams"], "branch": torch.tanh}
    with pytest.raises(ValueError, match=message):
        gated_residual(**arguments | changes)


def test_a_second_derivative_is_refused_and_torch_func_gets_the_reference():
    inputs = make_inputs()

    def loss(streams):
        return on_backend("auto", inputs | {"streams": streams})[1].square().sum()

    streams = inputs["streams"].requires_grad_()
    (gradient,) = torch.autograd.grad(loss(streams), streams, create_graph=True)
    torch.testing.assert_close(torch.func.grad(loss)(streams), gradient)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


def test_the_check_allows_for_tf32_only_if_the_user_does():
    fields = torch.device("cuda"), torch.float32, 4, 32, True, "step", None, torch.float32, torch.float32
    assert gated_step_variant(*fields).blas_precision is None
    flags = torch.backends.cuda.matmul
    before, flags.fp32_precision = flags.fp32_precision, "tf32"
    try:
        assert gated_step_variant(*fields).blas_precision == torch.float16
    finally:
        flags.fp32_precision = before
