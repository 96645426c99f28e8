"""The step into which the last write and the next norm are fused, for every gate."""

import itertools

import pytest
import torch

from mhc_kernels import reference
from mhc_kernels.connect import read, rms_norm
from mhc_kernels.reference import Norm, Settings, Weights
from support.kernel_cases import BACKENDS, FUSED, TOLERANCE, device_for, relative_error
from support.step_cases import GATES, make_inputs, results

CASES = [
    *((kind, 19, 4, 40, torch.float32, True) for kind in GATES),
    *((kind, 19, 4, 64, torch.bfloat16, True) for kind in GATES),
    ("mhc", 19, 3, 200, torch.float16, False),
    ("mhc", 19, 4, 40, torch.float32, False),
    ("mhc", 5, 4, 300, torch.float32, True),
    ("lite", 5, 3, 40, torch.float32, True),
    ("lite", 5, 5, 40, torch.float32, True),
    ("hc", 5, 5, 40, torch.float32, True),
    ("kronecker", 5, 8, 40, torch.float32, True),
    ("single_pass", 5, 4, 300, torch.float32, False),
]


def on_each_backend(case):
    """Triton's interpreter takes long, so there the other kinds' further sizes and dtypes are slow tests."""
    is_quick = case[0] == "mhc" or case[1:] == (19, 4, 40, torch.float32, True)
    *others, triton = BACKENDS
    yield from ((backend, *case) for backend in others)
    yield pytest.param(*triton.values, *case, marks=[*triton.marks, *[pytest.mark.slow] * (not is_quick)])


@pytest.mark.parametrize(
    ("backend", "kind", "tokens", "n", "width", "dtype", "has_norm"),
    [each for case in CASES for each in on_each_backend(case)],
    ids=str,
)
def test_fused_and_unfused_match_float64(backend, kind, tokens, n, width, dtype, has_norm):
    upstream, inputs = make_inputs(kind, tokens, n, width, dtype)
    expected = results("float64", kind, upstream, inputs, has_norm)
    fused, unfused = (results(backend, kind, upstream, inputs, has_norm, is_fused) for is_fused in (True, False))
    assert torch.equal(fused["output"], unfused["output"])
    for actual, name in itertools.product((fused, unfused), expected):
        # Scale's gradient is a sum whose terms cancel, so rounding dominates it.
        if dtype != torch.float32 and name.startswith("scale"):
            rounded = results("reference", kind, upstream, inputs, has_norm)
            assert relative_error(actual[name], rounded[name]) < 2 * TOLERANCE[dtype], name
        else:
            # The errors of two connections add up.
            assert relative_error(actual[name], expected[name]) < 2 * TOLERANCE[dtype], name


@pytest.mark.parametrize("backend", FUSED)
def test_the_free_gate_keeps_its_digits_while_fn_is_nearly_zero(backend):
    upstream, inputs = make_inputs("hc", 19, 4, 40, torch.float32)
    inputs["fn1"] *= 1e-5
    actual, expected = (results(way, "hc", upstream, inputs)["scale1"] for way in (backend, "float64"))
    assert relative_error(actual, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("n", [1, 3, 5])
def test_the_permutations_are_in_lexicographic_order(n):
    expected = torch.eye(n)[torch.tensor(list(itertools.permutations(range(n))))]
    assert torch.equal(reference.permutations(n, torch.device("cpu")).float(), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_worked_out_by_hand(backend):
    def on_device(*values):
        return torch.tensor(values, device=device_for(backend))

    # With a zero projection, the maps equal `base`: pre, post and comb.
    weights = Weights(
        on_device(*[[0.0] * 2] * 4),
        on_device(1.0, 1, 2, 0, 1, 0, 0, 1),
        on_device(1.0, 1, 1),
        Settings(1, 0, 1e-6, gate=GATES["hc"]),
    )
    _, carry, writer = read(on_device([[1.0, 0], [0, 1]]), weights, backend)
    norm = Norm(on_device(5.0, 10), 0.0, torch.float32)
    hidden, (streams, _), _ = read((writer, carry, on_device([0.0, 3])), weights, backend, norm)
    assert streams.tolist() == [[[1, 6], [0, 1]]]
    assert hidden[0].tolist() == pytest.approx([1, 14])  # The sum is [1, 7], whose rms is 5.


@pytest.mark.parametrize("backend", FUSED)
def test_a_write_from_another_backend_is_finished_by_that_one(backend):
    upstream, inputs = make_inputs("mhc", 5, 4, 40, torch.float32)
    streams, fn, base, scale, *_ = (each.to(device_for(backend)).requires_grad_() for each in inputs.values())
    weights, gradients = Weights(fn, base, scale, Settings(3, 1e-6, 1e-6)), []
    for first in ("reference", backend):
        hidden, carry, writer = read(streams, weights, first)
        hidden, carry, writer = read((writer, carry, hidden), weights, backend)
        gradients.append(torch.autograd.grad(writer(carry, hidden), (streams, base), upstream.to(streams.device)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(torch.float32,) * 2, (torch.bfloat16, torch.float32)], ids=str)
def test_the_baselines_norm_matches_float64(dtype, weight_dtype):
    hidden, weight, upstream = (
        torch.randn(3, 999, 100).to(dtype),
        torch.randn(100, dtype=weight_dtype),
        torch.randn(3, 999, 100),
    )
    x, wide = hidden.double().requires_grad_(), weight.double().requires_grad_()
    exact = wide * x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()
    output = rms_norm(hidden.requires_grad_(), Norm(weight.requires_grad_(), 0.1, weight_dtype), "cpu")
    actual = output, *torch.autograd.grad(output, (hidden, weight), upstream)
    for got, wanted in zip(actual, (exact, *torch.autograd.grad(exact, (x, wide), upstream.double())), strict=True):
        assert relative_error(got, wanted) < TOLERANCE[got.dtype]
