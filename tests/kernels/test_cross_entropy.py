"""The fused cross-entropy against torch's own in float64."""

import pytest
import torch

from mhc_kernels.cross_entropy import CrossEntropyVariant, loss_and_gradient
from mhc_kernels.self_check import find_disagreement
from support.kernel_cases import BACKENDS, FUSED, TOLERANCE, device_for, relative_error


def assert_matches_torch(backend, logits, targets):
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    loss, gradient = loss_and_gradient(logits.to(device_for(backend)), targets.to(device_for(backend)), backend)
    assert (loss.dtype, gradient.dtype) == (torch.float32, logits.dtype)
    assert relative_error(loss.cpu(), expected) < 1e-6
    assert relative_error(gradient.cpu(), torch.autograd.grad(expected, exact)[0]) < TOLERANCE[logits.dtype]
    assert not gradient.cpu()[targets == -100].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(3, torch.float32), (129_280, torch.float32), (5001, torch.bfloat16)]
)
def test_it_matches_float64(backend, vocabulary, dtype):
    targets = torch.tensor([0, -100, vocabulary - 1, vocabulary // 2])
    assert_matches_torch(backend, (4 * torch.randn(4, vocabulary)).to(dtype), targets)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_far_from_zero_and_masked_ones(backend):
    logits = 30 * torch.randn(3, 37) + torch.tensor([[-500.0], [500.0], [0.0]])
    logits[2, 5:] = -torch.inf
    assert_matches_torch(backend, logits, torch.tensor([36, 1, 4]))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_logit_gives_no_finite_loss(backend, value):
    logits = torch.randn(2, 37, device=device_for(backend))
    logits[1, 20] = value
    assert not loss_and_gradient(logits, logits.new_zeros(2).long(), backend)[0].isfinite()


@pytest.mark.parametrize("target", [-1, 37])
def test_a_target_outside_the_vocabulary_is_refused(target):
    with pytest.raises(RuntimeError, match="out of bounds"):
        loss_and_gradient(torch.randn(2, 37), torch.tensor([0, target]), "cpu")


@pytest.mark.parametrize("backend", FUSED)
def test_it_passes_its_self_check(backend):
    variant = CrossEntropyVariant(torch.device(device_for(backend)), torch.float32, 100)
    assert find_disagreement(backend, variant, elements=1) is None
