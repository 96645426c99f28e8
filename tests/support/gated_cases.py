"""Two gated residual connections and a head, on any backend and by their formula in float64."""

from functools import partial

import torch
from torch.nn import functional

from mhc_kernels.gated.connect import GatedWeights, GatedWrite, gated_read, gated_write

NORM_EPS = 1e-6
THIN, THICK = 5, 70  # Ranks. The CPU has one kernel for the first, and leaves the second's products to the BLAS.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def make_inputs(tokens=(3, 7), n=4, width=32, rank=THIN, dtype=torch.float32, weight_dtype=torch.float32, device="cpu"):
    size, inputs = n * width, {"streams": torch.randn(*tokens, n, width).to(dtype)}
    for name in ("first", "second", "head"):
        weights = {
            "norm_weight": torch.randn(size) / 4,
            "down": n * torch.randn(rank, size) / size**0.5,
            "up": 2 * torch.randn(size, rank) / rank**0.5,
            "inject": n * torch.randn(n, size) / size**0.5,
        }
        inputs |= {f"{name} {key}": each.to(weight_dtype) for key, each in weights.items()}
    del inputs["head inject"]
    return {name: each.to(device) for name, each in inputs.items()}


def weights_of(inputs, name, as_modules=False):
    def called(weight, values):
        return functional.linear(values, weight.to(values.dtype))

    projections = [inputs.get(f"{name} {key}") for key in ("down", "up", "inject")]
    if as_modules:
        projections = [None if each is None else partial(called, each) for each in projections]
    return GatedWeights(inputs[f"{name} norm_weight"], *projections, NORM_EPS)


def on_backend(backend, inputs, as_modules=False):
    """The first write is fused into the second read, and the second is not."""
    x, streams, post = gated_read(inputs["streams"], weights_of(inputs, "first", as_modules), backend)
    x, streams, post = gated_read(
        GatedWrite(streams, post, x.tanh()), weights_of(inputs, "second", as_modules), backend
    )
    streams = gated_write(GatedWrite(streams, post, x.tanh()), backend)
    return streams, gated_read(streams, weights_of(inputs, "head", as_modules), backend).branch_input


def by_formula(inputs):
    streams = inputs["streams"]
    n = streams.shape[-2]
    for name in ("first", "second", "head"):
        norm_weight, down, up, inject, _ = weights_of(inputs, name)
        z = torch.rms_norm(streams, streams.shape[-1:], eps=NORM_EPS).flatten(-2) * (1 + norm_weight)
        x = (z * (functional.silu(z @ down.T / n) @ up.T).sigmoid()).view(streams.shape).mean(-2)
        if inject is not None:
            streams = streams + 2 * (z @ inject.T / n).sigmoid()[..., None] * x.tanh()[..., None, :]
    return streams, x


def results(function, inputs, frozen=()):
    """Gives both outputs, and the gradient of each input whose name does not end in one of `frozen`."""
    leaves = {name: each.detach().requires_grad_(not name.endswith(frozen)) for name, each in inputs.items()}
    outputs, generator = function(leaves), torch.Generator().manual_seed(0)
    upstream = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    trained = {name: each for name, each in leaves.items() if each.requires_grad}
    gradients = torch.autograd.grad(outputs, list(trained.values()), upstream)
    named = {f"gradient of {name}": each for name, each in zip(trained, gradients, strict=True)}
    return {"streams": outputs[0].detach(), "head": outputs[1].detach()} | named


def errors_with_gradients(function, inputs, frozen=()):
    actual = results(function, inputs, frozen)
    expected = results(by_formula, {name: each.double() for name, each in inputs.items()}, frozen)
    for name, result in actual.items():
        assert result.dtype == inputs.get(name.removeprefix("gradient of "), inputs["streams"]).dtype, name
    return {name: float((actual[name] - each).norm() / each.norm()) for name, each in expected.items()}


def assert_matches_float64(function, inputs, precision=None, frozen=()):
    """`precision` is the products' dtype, if that is lower than any input's."""
    errors = errors_with_gradients(function, inputs, frozen) | errors_without_gradients(function, inputs)
    tolerance = max(TOLERANCES[precision or each.dtype] for each in inputs.values())
    assert all(error <= tolerance for error in errors.values()), errors


def errors_without_gradients(function, inputs):
    with torch.no_grad():
        actual, expected = function(inputs), by_formula({name: each.double() for name, each in inputs.items()})
    named = zip(("streams", "head"), actual, expected, strict=True)
    return {f"{name}, without gradients": float((one - other).norm() / other.norm()) for name, one, other in named}
