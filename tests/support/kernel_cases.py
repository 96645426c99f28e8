"""Inputs for `hyper_connect`, and the comparison of a backend with the float64 reference."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

from mhc_kernels import hyper_connect
from mhc_kernels.connect import connect

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}

ON_GPU = torch.cuda.is_available()  # Asked once: ttsem later claims that there is one.
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is Linux only")
FUSED = ["cpu", pytest.param("triton", marks=[needs_triton, pytest.mark.gpu])]
BACKENDS = ["reference", *FUSED]


class Case(NamedTuple):
    streams: torch.Tensor
    fn: torch.Tensor
    base: torch.Tensor
    scale: torch.Tensor
    upstream: torch.Tensor

    def to(self, target):
        return Case(*(tensor.to(target) for tensor in self))


def device_for(backend):
    return torch.device("cuda" if backend == "triton" and ON_GPU else "cpu")


def make_case(tokens=(37,), n=4, width=64, dtype=torch.float32, logit_std=1.0):
    """Half of the logits' variance comes from the streams and half from `base`."""
    rows, spread = n * (n + 2), logit_std / 2**0.5
    streams, upstream = torch.randn(2, *tokens, n, width).to(dtype)
    fn = torch.randn(rows, n * width) * spread / (n * width) ** 0.5
    return Case(streams, fn, torch.randn(rows) * spread, torch.tensor([0.8, 1.2, 1.0]), upstream)


def evaluate(backend, case, branch=torch.tanh, connect=hyper_connect, **settings):
    """The output and every gradient, by name."""
    *inputs, upstream = case.to(device_for(backend))
    streams, *weights = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = connect(streams, branch, *weights, backend=backend, **settings)
    results = output, *torch.autograd.grad(output, leaves, upstream)
    names = "output", "d_streams", "d_fn", "d_base", "d_scale"
    return {name: result.detach().cpu() for name, result in zip(names, results, strict=True)}


def with_free_maps(streams, branch, fn, base, scale, backend):
    def make_maps(x, project):
        return scale.sum() * project(x, fn, 1e-6).tanh() + base

    return connect(streams, branch, make_maps, backend)[0]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def assert_matches_float64(backend, case, **settings):
    """Returns both sets of results."""
    actual = evaluate(backend, case, **settings)
    expected = evaluate("reference", case.to(torch.float64), **settings)
    assert actual["output"].dtype == case.streams.dtype
    for name in expected:
        assert relative_error(actual[name], expected[name]) < TOLERANCE[case.streams.dtype], name
    return actual, expected


def assert_identical(first, second):
    for name in first:
        assert torch.equal(first[name], second[name]), name


def float32_can_resolve(case, **settings):
    """False if nudging the inputs by one float32 rounding moves an exact result by a tenth of the tolerance.

    With few tokens a gradient can be a sum that happens to cancel, and then no float32 arithmetic can match it.
    """
    exact = case.to(torch.float64)
    expected = evaluate("reference", exact, **settings)
    for _ in range(4):
        nudged = Case(*(tensor * (1 + 2**-24 * torch.randn_like(tensor)) for tensor in exact))
        for name, moved in evaluate("reference", nudged, **settings).items():
            if relative_error(moved, expected[name]) > TOLERANCE[torch.float32] / 10:
                return False
    return True
