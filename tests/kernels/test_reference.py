"""The reference against things that owe it nothing: Transformers' module, finite differences and sums by hand."""

import math

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from mhc_kernels import hyper_connect, reference
from support.kernel_cases import evaluate, make_case, relative_error


def transformers_connect(streams, branch, fn, base, scale, backend, iters=20):
    n, width = streams.shape[-2:]
    module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=width, hc_mult=n, hc_sinkhorn_iters=iters))
    post, comb, hidden = torch.func.functional_call(module, {"fn": fn, "base": base, "scale": scale}, streams)
    return torch.einsum("bsij,bsic->bsjc", comb, streams) + torch.einsum("bsj,bsc->bsjc", post, branch(hidden))


@pytest.mark.parametrize("logit_std", [1, 3, 10])
@pytest.mark.parametrize(("n", "iters"), [(2, 20), (4, 20), (4, 1), (8, 5)])
def test_agrees_with_transformers(n, iters, logit_std):
    case = make_case((2, 9), n, logit_std=logit_std)
    expected = evaluate("reference", case, connect=transformers_connect, iters=iters)
    for name, actual in evaluate("reference", case, iters=iters).items():
        assert relative_error(actual, expected[name]) < 1e-5, name


@pytest.mark.parametrize("logit_std", [1, 10])
def test_gradcheck(logit_std):
    inputs = [t.requires_grad_() for t in make_case((2,), n=3, width=3, logit_std=logit_std).to(torch.float64)[:4]]
    assert torch.autograd.gradcheck(lambda x, *w: hyper_connect(x, torch.tanh, *w, backend="reference"), inputs)


def test_one_round_by_hand():
    # The softmax gives rows (1/2, 1/2) and (1/4, 3/4), whose columns sum to 3/4 and 5/4.
    logits = torch.tensor([[0, 0], [0, math.log(3)]])
    torch.testing.assert_close(
        reference.sinkhorn(logits, reference.Settings(1, 0, 0)), torch.tensor([[2 / 3, 2 / 5], [1 / 3, 3 / 5]])
    )


def test_sinkhorn_is_doubly_stochastic_for_mild_logits():
    comb = reference.sinkhorn(torch.randn(50, 4, 4), reference.Settings(20, 1e-6, 0))
    for axis in (-1, -2):
        torch.testing.assert_close(comb.sum(axis), torch.ones(50, 4), atol=1e-3, rtol=0)
